"""Apply `TokenRules` to the logits of each step, as `transformers`' logits processors do, and in their order."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fuser.runtime.generating.requests import GenerationRequest


class LogitsEditor:
    """Each rule touches only the logits of the tokens that it names."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request, rules = request, request.rules
        self.phrases = [each for each in rules.bad_words_ids if len(each) > 1]
        self.bad_words = [each[0] for each in rules.bad_words_ids if len(each) == 1]
        self.bad_words = [each for each in self.bad_words if each not in rules.eos_token_id]
        self.suppressed = np.array(rules.suppress_tokens, np.int64)
        self.least_length = request.start + rules.min_new_tokens if rules.min_new_tokens else rules.min_length
        self.beginning = request.start + (request.start == 1 and rules.forced_bos_token_id is not None)

    def edit(self, logits: np.ndarray, length: int) -> None:
        """`logits` are of the token that follows the first `length`."""
        request, rules = self.request, self.request.rules
        if rules.repetition_penalty != 1 or rules.no_repeat_ngram_size or self.phrases:
            for row, tokens, visible in zip(logits, request.tokens[:, :length], request.visible):
                self._edit_for_history(row, tokens, int(visible.argmax()))
        if self.bad_words:
            logits[:, self.bad_words] = -np.inf
        if length < self.least_length:
            logits[:, list(rules.eos_token_id)] = -np.inf
        if length == 1 and rules.forced_bos_token_id is not None:
            _force(logits, [rules.forced_bos_token_id])
        if length == request.end - 1 and rules.forced_eos_token_id:
            _force(logits, list(rules.forced_eos_token_id))
        if rules.suppress_tokens:
            logits[:, self.suppressed] = -np.inf
        if length == self.beginning:
            logits[:, list(rules.begin_suppress_tokens)] = -np.inf

    def _edit_for_history(self, logits: np.ndarray, tokens: np.ndarray, padding: int) -> None:
        penalty, size = self.request.rules.repetition_penalty, self.request.rules.no_repeat_ngram_size
        if penalty != 1:
            seen = logits[tokens[padding:]]
            logits[tokens[padding:]] = np.where(seen < 0, seen * penalty, seen / penalty)
        if 0 < size <= len(tokens):
            ngrams = sliding_window_view(tokens, size)
            logits[ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1]] = -np.inf
        for *opening, last in self.phrases:
            if tokens[-len(opening) :].tolist() == opening:
                logits[last] = -np.inf


def _force(logits: np.ndarray, tokens: list[int]) -> None:
    logits[:] = -np.inf
    logits[:, tokens] = 0
