"""What `fuser.export_generator` returns, and `fuser.load` for its file."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fuser.runtime.archive.manifest import CHAT_TEMPLATE, TOKENIZER, Archive, Generation
from fuser.runtime.errors import UsageError, naming_missing_packages
from fuser.runtime.generating.decoding import CacheContents, new_tokens
from fuser.runtime.generating.requests import GenerationRequest, input_name, request_for
from fuser.runtime.loading import arguments, optional_torch
from fuser.runtime.loading.dispatch import Dispatcher, Once
from fuser.runtime.loading.instance import Instance

if TYPE_CHECKING:
    from fuser.runtime.generating.text import TextCodec


class GeneratingInstance(Instance):
    """A language model with a cache of its own. Threads that call `generate` on one instance take turns."""

    def __init__(self, dispatcher: Dispatcher, text: Once[TextCodec] | None = None) -> None:
        super().__init__(dispatcher)
        assert dispatcher.archive.manifest.generation
        self._generation: Generation = dispatcher.archive.manifest.generation
        self._contents = CacheContents()
        self._text = text or Once(functools.partial(_text_codec, self._archive))

    @property
    def max_length(self) -> int:
        return self._generation.max_length

    @property
    def max_batch(self) -> int:
        return self._generation.max_batch

    @property
    def tokenizer(self) -> Any:
        """The file's tokenizer, as the object of `tokenizers` that has `encode` and `decode`."""
        return self._text().tokenizer

    @property
    def chat_template(self) -> str | None:
        template = self._archive.members.get(CHAT_TEMPLATE)
        return None if template is None else template.decode(errors="replace")

    def generate(self, inputs: Any = None, attention_mask: Any = None, *, streamer: Any = None, **given: Any) -> Any:
        """Continue the prompts, greedily by default. The keywords are `transformers`' own, and `seed`.

        Tokens give tokens, as `transformers` returns them. A string or a conversation gives the new text alone, and a
        list of those gives a list.
        """
        request, form = self._request(inputs, attention_mask, given)
        if streamer is not None:
            streamer.put(form.as_given(request.tokens[:, : request.start]))
        steps: list[list[int | None]] = []
        with self._contents.lock:
            for chosen in self._new_tokens(request):
                if streamer is not None:
                    streamer.put(form.as_given(request.tokens[:, request.start + len(steps)]))
                steps.append(chosen)
        if streamer is not None:
            streamer.end()
        if form.is_text:
            return form.unbatched([self._text().decode(tokens) for tokens in zip(*steps)])
        return form.as_given(request.tokens[:, : request.start + len(steps)])

    def stream(self, inputs: Any = None, attention_mask: Any = None, **given: Any) -> Iterator[Any]:
        """As `generate`, but it yields each step's tokens, of shape [batch], or each new piece of the text."""
        request, form = self._request(inputs, attention_mask, given)
        steps = self._new_tokens(request)
        if form.is_text:
            return map(form.unbatched, self._text().pieces(steps, len(request.tokens)))
        return (form.as_given(request.tokens[:, length]) for length, _ in enumerate(steps, request.start))

    def instance(self) -> Self:
        return type(self)(self._dispatcher, self._text)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        with (contents := self._contents).lock:
            fork = super().__deepcopy__(memo)
            fork._contents = CacheContents(contents.request, contents.length, contents.has_nan)
        return fork

    def __copy__(self) -> Self:
        same = super().__copy__()
        same._contents = self._contents
        return same

    def _request(self, inputs: Any, attention_mask: Any, given: dict[str, Any]) -> tuple[GenerationRequest, _InputForm]:
        name = input_name(self._generation)
        if inputs is not None and given.get(name) is not None:
            raise UsageError(f"generate was given {name!r} twice")
        given = {**given, name: given.get(name) if inputs is None else inputs, "attention_mask": attention_mask}
        if (form := _InputForm(given[name])).is_text:
            if name != "input_ids" or attention_mask is not None:
                raise UsageError("text takes no 'attention_mask'" if name == "input_ids" else f"{name!r} is not text")
            prompts = given[name] if form.is_a_batch else [given[name]]
            given[name], given["attention_mask"] = self._text().encode(prompts)
        return request_for(self._archive.manifest, given, form.draw_seed), form

    def _new_tokens(self, request: GenerationRequest) -> Iterator[list[int | None]]:
        with (contents := self._contents).lock:
            if contents.has_nan:
                self._state.forget()
                contents.request, contents.has_nan = None, False
        yield from new_tokens(self._run_entry, contents, request)

    def _run_entry(self, name: str, *operands: np.ndarray) -> Any:
        outputs = self._run_flat(self._callee(name), operands)[1]
        return outputs[0] if outputs else None

    def _run(
        self, name: str | None, args: Sequence[Any], kwargs: Mapping[str, Any], make: arguments.MakeObject | None = None
    ) -> Any:
        """The caller may run the entry points too, and then nothing is known of the cache."""
        self._contents.request = None
        return super()._run(name, args, kwargs, make)


class _InputForm:
    """How the prompts were given, which is how the results are."""

    def __init__(self, inputs: Any) -> None:
        is_one = _is_a_text_prompt(inputs)
        self.is_a_batch = not is_one
        self.is_text = is_one or (isinstance(inputs, list | tuple) and any(map(_is_a_text_prompt, inputs)))
        self.device = inputs.device if optional_torch.is_tensor(inputs) else None

    def as_given(self, tokens: np.ndarray) -> Any:
        return tokens.copy() if self.device is None else optional_torch.imported().tensor(tokens, device=self.device)

    def unbatched(self, texts: list[str]) -> str | list[str]:
        return texts if self.is_a_batch else texts[0]

    def draw_seed(self) -> int:
        if self.device is None:
            return int(np.random.randint(1 << 62, dtype=np.int64))
        return int(optional_torch.imported().randint(1 << 62, (), device="cpu"))


def _is_a_text_prompt(value: Any) -> bool:
    """A string, or a conversation."""
    return isinstance(value, str) or (isinstance(value, list | tuple) and any(isinstance(m, Mapping) for m in value))


def _text_codec(archive: Archive[memoryview]) -> TextCodec:
    if TOKENIZER not in archive.members:
        raise UsageError(f"{archive.origin}: it has no tokenizer; give it tokens, or export it with tokenizer=")
    with naming_missing_packages("text"):
        from fuser.runtime.generating.text import TextCodec

    return TextCodec(archive)
