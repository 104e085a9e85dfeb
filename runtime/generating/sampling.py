"""Draw each sequence's next token from its logits.

This runs between two steps of the model, so it never sorts the vocabulary, nor takes a running total over all of it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser.runtime.errors import UsageError
from fuser.runtime.generating.settings import real_number, whole_number

_BLOCK = 256  # about the square root of a vocabulary
_MOST_FACTOR = 1e30  # for the logits, so that float32 holds it and its inverse


@dataclass(frozen=True)
class Sampler:
    """The steps come in `transformers`' order: the temperature, then `top_k`, then `top_p`."""

    temperature: float
    top_k: int  # 0 keeps all
    top_p: float
    random: np.random.Generator

    def __call__(self, logits: np.ndarray) -> list[int]:
        with np.errstate(over="ignore", under="ignore"):
            return [self._token(row) for row in logits]

    def _token(self, logits: np.ndarray) -> int:
        if not np.isfinite(greatest := logits.max()):
            raise RuntimeError(f"there is no token to sample, since the greatest logit is {greatest}")
        tokens = None
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[tokens]
        weights = logits - greatest
        weights *= min(max(1 / self.temperature, 1 / _MOST_FACTOR), _MOST_FACTOR)
        np.exp(weights, out=weights)
        if self.top_p < 1:
            kept = _nucleus(weights, self.top_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        start = _BLOCK * self._draw(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        place = start + self._draw(weights[start : start + _BLOCK])
        return place if tokens is None else int(tokens[place])

    def _draw(self, weights: np.ndarray) -> int:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted((1 - self.random.random()) * totals[-1]))


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The places of the fewest weights that make up that share of the total. The tiny ones together cannot matter."""
    total = float(weights.sum())
    likely = np.flatnonzero(weights >= (1 - share) * total / len(weights))
    likely = likely[np.argsort(-weights[likely])]
    return likely[: weights[likely].cumsum(dtype=np.float64).searchsorted(share * total) + 1]


def sampler_for(
    draw_seed: Callable[[], int],
    do_sample: Any = None,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    seed: Any = None,
) -> Sampler | None:
    """None means greedy choice. Any of `temperature`, `top_k` and `top_p` asks for sampling, as `do_sample` does."""
    if not isinstance(do_sample, bool | None):
        raise UsageError(f"'do_sample' is {do_sample!r:.60}; expected True or False")
    if do_sample is None:
        do_sample = any(each is not None for each in (temperature, top_k, top_p))
    temperature, top_k, top_p = (
        1.0 if temperature is None else real_number("temperature", temperature, lambda t: t >= 0, "0 or more"),
        0 if top_k is None else whole_number("top_k", top_k),
        1.0 if top_p is None else real_number("top_p", top_p, lambda p: 0 < p <= 1, "above 0, and at most 1"),
    )
    seed = None if seed is None else whole_number("seed", seed)
    if not do_sample or temperature == 0:
        return None
    return Sampler(temperature, top_k, top_p, np.random.default_rng(draw_seed() if seed is None else seed))
