"""Between text and tokens, with the tokenizer and the chat template that a file holds."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fuser.runtime.archive.manifest import CHAT_TEMPLATE, TOKENIZER, Archive
from fuser.runtime.errors import UnsupportedError, UsageError, naming_missing_packages
from fuser.runtime.generating.tokenizing import FileTokenizer


class TextCodec:
    def __init__(self, archive: Archive[memoryview]) -> None:
        assert archive.manifest.generation
        self.archive, self.generation = archive, archive.manifest.generation
        try:
            self._versioned = FileTokenizer(archive.members[TOKENIZER].decode())
        except Exception as error:  # `tokenizers` raises `Exception` itself.
            raise UnsupportedError(f"{archive.origin}: this `tokenizers` cannot read its tokenizer: {error}") from None
        self.tokenizer, special = self._versioned.own, self._versioned.special_tokens
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")

    def encode(self, prompts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and their mask. A decoder's are padded on the left, and an encoder's on the right."""
        rows = [self._plain(each) if isinstance(each, str) else self._conversation(each) for each in prompts]
        if not all(rows):
            raise UsageError("a prompt is empty; expected text of at least one token")
        lengths = np.array([len(each) for each in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        mask = mask if self.generation.encoder_input else mask[:, ::-1]
        tokens = np.full(mask.shape, self.generation.rules.pad_token_id or 0, np.int64)
        tokens[mask] = np.concatenate(rows)
        return tokens, mask

    def decode(self, tokens: Iterable[int | None]) -> str:
        return self.tokenizer.decode([each for each in tokens if each is not None], skip_special_tokens=True)

    def pieces(self, steps: Iterable[list[int | None]], batch: int) -> Iterator[list[str]]:
        """Each sequence's text as it comes. A character whose bytes span several tokens waits for the last of them."""
        decoders = [self._versioned.new_stream() for _ in range(batch)]
        seen, shown = [], [0] * batch
        for tokens in steps:
            seen.append(tokens)
            pieces = ["" if token is None else decoder(token) or "" for decoder, token in zip(decoders, tokens)]
            shown = [count + len(piece) for count, piece in zip(shown, pieces)]
            if any(pieces):
                yield pieces
        if any(rest := [self.decode(tokens)[count:] for tokens, count in zip(zip(*seen), shown)]):
            yield rest

    def _plain(self, text: str) -> list[int]:
        return self.tokenizer.encode(_checked(text)).ids

    def _conversation(self, messages: Any) -> list[int]:
        """Only the template writes special tokens. One that a message spells out is text, and cannot end its turn."""
        stand_in = uuid.uuid4().hex
        spelled: dict[str, str] = {}

        def hidden(value: Any) -> Any:
            if isinstance(value, str):
                return self._special.sub(lambda m: spelled.setdefault(m[0], f"{stand_in}{len(spelled)};"), value)
            if isinstance(value, Mapping):
                return {hidden(key): hidden(item) for key, item in value.items()}
            return [hidden(item) for item in value] if isinstance(value, list | tuple) else value

        text = _checked(self._rendered(hidden(_checked_messages(messages))))
        if not spelled:
            return self.tokenizer.encode(text, add_special_tokens=False).ids
        originals, tokens = list(spelled), list[int]()
        for number, part in enumerate(self._special.split(text)):
            part = re.sub(rf"{stand_in}(\d+);", lambda match: originals[int(match[1])], part)
            tokens += [self.tokenizer.token_to_id(part)] if number % 2 else self._versioned.encode_literally(part)
        return tokens

    def _rendered(self, messages: list[Any]) -> str:
        if not self.generation.has_chat_template:
            raise UsageError(f"{self.archive.origin}: it has no chat template; give it a string")
        with naming_missing_packages("a conversation"):
            from fuser.runtime.generating.templates import rendered

        return rendered(self.archive.members[CHAT_TEMPLATE].decode(), messages, self.generation.special_tokens)


def _checked(text: str) -> str:
    if found := re.search("[\ud800-\udfff]", text):
        raise UsageError(f"the prompt is not valid Unicode: it holds {found[0]!a}")
    return text


def _checked_messages(messages: Any) -> Any:
    def is_a_message(each: Any) -> bool:
        return isinstance(each, Mapping) and "role" in each and ("content" in each or "tool_calls" in each)

    if not (isinstance(messages, list | tuple) and messages and all(map(is_a_message, messages))):
        raise UsageError("a prompt must be a string, or a list of messages such as {'role': 'user', 'content': 'Hi'}")
    return messages
