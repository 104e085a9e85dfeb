"""One interface to `tokenizers`, whose own changed at version 1. `transformers` may insist on an earlier one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tokenizers

_IS_COMPILED = hasattr(tokenizers, "CompiledTokenizer")


class FileTokenizer:
    """It neither pads nor truncates, whatever was set when it was saved."""

    def __init__(self, description: str) -> None:
        self._description = description
        self.own = self._new()  # the library's object, which has `encode` and `decode`
        added = self.own.added_tokens if _IS_COMPILED else self.own.get_added_tokens_decoder()
        self.special_tokens: list[str] = [each.content for each in added.values() if each.special]

    def encode_literally(self, text: str) -> list[int]:
        """A special token's name is taken as ordinary text."""
        if _IS_COMPILED:
            return self.own.encode(text, add_special_tokens=False, encode_special_tokens=True).ids
        return self._literal.encode(text, add_special_tokens=False).ids

    def new_stream(self) -> Callable[[int], str | None]:
        """A function from each next token to the text that it completes."""
        if _IS_COMPILED:
            return self.own.decode_stream(skip_special_tokens=True).step
        return functools.partial(tokenizers.decoders.DecodeStream(skip_special_tokens=True).step, self.own)

    @functools.cached_property
    def _literal(self) -> Any:
        tokenizer = self._new()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _new(self) -> Any:
        tokenizer: Any = tokenizers.Tokenizer.from_str(self._description)
        if _IS_COMPILED:
            tokenizer.padding = tokenizer.truncation = None
            return tokenizer.compile()
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
