"""Run a request on a program's entry points, and remember what that leaves in its cache.

`CacheContents` never claims more than the cache holds, whichever call fails or is interrupted.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from fuser.runtime.errors import UsageError
from fuser.runtime.generating.requests import GenerationRequest
from fuser.runtime.generating.rules import LogitsEditor

RunEntry = Callable[..., np.ndarray]  # takes an entry point's name, and then its operands


@dataclass
class CacheContents:
    request: GenerationRequest | None = None  # the last, whose source has been encoded
    length: int = 0  # how many of its tokens the cache holds
    has_nan: bool = False  # A mask does not hide NaN, so then the whole cache must be replaced.
    lock: threading.RLock = field(default_factory=threading.RLock)

    def has_source_of(self, request: GenerationRequest) -> bool:
        return self.request is not None and all(map(np.array_equal, self.request.source, request.source))

    def shared_with(self, request: GenerationRequest) -> int:
        """How many of the prompt's first tokens the cache holds. The last is always read, for its logits."""
        if not (last := self.request) or len(last.tokens) < len(request.tokens) or not self.has_source_of(request):
            return 0
        part = np.s_[: len(request.tokens), : min(self.length, request.start - 1)]
        pairs = (last.tokens, request.tokens), (last.visible, request.visible), (last.positions, request.positions)
        is_same = np.all([theirs[part] == ours[part] for theirs, ours in pairs], axis=(0, 1))
        return len(is_same) if is_same.all() else int(is_same.argmin())


def new_tokens(run: RunEntry, contents: CacheContents, request: GenerationRequest) -> Iterator[list[int | None]]:
    """Each step's token for each sequence, or None once that has stopped. They are also put in `request.tokens`."""
    rules, editor = request.rules, LogitsEditor(request)
    stops, stopped = set(rules.eos_token_id), list[int]()
    padding = rules.pad_token_id if rules.pad_token_id is not None else next(iter(rules.eos_token_id), 0)
    for length in range(request.start, request.end):
        with contents.lock:
            if length == request.start:
                logits = _read_prompt(run, contents, request)
            elif contents.request is request:
                logits = run("step", request.tokens[:, length - 1 : length].copy())
            else:
                raise UsageError("another call has taken this stream's cache; give each its own program.instance()")
            contents.length = length
            contents.has_nan = bool(np.isnan(logits[:, 0]).any())
        editor.edit(logits, length)
        chosen: list = request.sampler(logits) if request.sampler else logits.argmax(1).tolist()
        request.tokens[:, length] = chosen
        for row in stopped:
            request.tokens[row, length], chosen[row] = padding, None
        stopped += [row for row, token in enumerate(chosen) if token in stops]
        yield chosen
        if len(stopped) == len(chosen):
            return


def _read_prompt(run: RunEntry, contents: CacheContents, request: GenerationRequest) -> np.ndarray:
    kept, is_encoded = contents.shared_with(request), contents.has_source_of(request)
    contents.request, contents.length = None, kept
    if request.source and not is_encoded:
        run("encode", *request.source)
    contents.request = request
    run("seek", request.visible, request.positions, np.array(kept, np.int64))
    return run("step" if kept == request.start - 1 else "read", request.tokens[:, kept : request.start].copy())
