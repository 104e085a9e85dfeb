"""Interpolation and its gradient, one axis at a time.

Each place of the result is a weighted sum of a few taps into the input. In the gradient, each place of the input looks
through the few results that could have tapped it, so there is no scatter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fuser.aten.rules.registry import RULES, Unfusible, along
from fuser.graph.emitter import Emitter, replaced
from fuser.graph.ir import Value
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

MODES = {  # of each ATen op
    **{f"upsample_nearest{n}d": "nearest" for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": "nearest-exact" for n in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
}
TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "cubic": 4}
EXACT_FACTORS = (2, 4, 8, 16, 32)  # A float holds their reciprocals, so no place is rounded down.
CUBIC_SLOPE = -0.75
NO_PLANE = Failure("RuntimeError", "interpolation needs a plane that is not empty")


class Stretch(NamedTuple):
    """What happens along one axis."""

    axis: int
    size: Size
    length: Size  # of the result
    mode: str
    align_corners: bool
    factor: float | None  # if the user gave one, and it is not only what the sizes imply

    @property
    def copies(self) -> int | None:
        """How often each element is repeated, if that is all."""
        ratio = None if self.factor else sizes.exact_quotient(self.length, self.size)
        return ratio if ratio == 1 or (TAPS[self.mode] == 1 and ratio in EXACT_FACTORS) else None


def _is_ambiguous(b: Emitter, mode: str, size: Size, factor: float) -> bool:
    """Some of eager's kernels ignore a factor that leaves the size as it was, or just doubles it, and some do not."""
    if size == 1 or int(factor) not in ((1, 2) if TAPS[mode] == 1 else (1,)):
        return False
    return not (factor % 1 and b.facts.at_most(math.ceil(1 / (factor % 1)), size))


def _stretches(
    b: Emitter, mode: str, shape: Sequence[Size], counts: Sequence[Size], settings: Sequence[float | None]
) -> list[Stretch]:
    """The last axis first."""
    align_corners, factors = (False, settings) if TAPS[mode] == 1 else (bool(settings[0]), settings[1:])
    stretches = []
    for axis, (count, factor) in enumerate(zip(counts, [*factors, None, None, None]), len(shape) - len(counts)):
        size = shape[axis]
        if not factor or factor < 0 or align_corners or (factor in (1, *EXACT_FACTORS) and count == int(factor) * size):
            factor = None
        elif _is_ambiguous(b, mode, size, factor):
            raise Unfusible("its factor is too near a whole number for this size")
        stretches.append(Stretch(axis, size, count, mode, align_corners, factor))
    return stretches[::-1]


def _scale(b: Emitter, stretch: Stretch, dtype: torch.dtype) -> Value:
    """The distance in the input between two places of the result."""
    if stretch.factor:
        return b.full((), 1 / stretch.factor, dtype)
    size, count = (sizes.sub(each, int(stretch.align_corners)) for each in (stretch.size, stretch.length))
    return b.div(b.full((), size, dtype), b.full((), b.facts.maximum(count, 1), dtype))


def _cubic_weights(b: Emitter, t: Value) -> list[Value]:
    def near(d: Value) -> Value:
        return b.add(b.mul(b.mul(b.sub(b.mul(d, CUBIC_SLOPE + 2), CUBIC_SLOPE + 3), d), d), 1)

    def far(d: Value) -> Value:
        inner = b.add(b.mul(b.sub(b.mul(d, CUBIC_SLOPE), 5 * CUBIC_SLOPE), d), 8 * CUBIC_SLOPE)
        return b.sub(b.mul(inner, d), 4 * CUBIC_SLOPE)

    return [far(b.add(t, 1)), near(t), near(b.sub(1, t)), far(b.add(b.sub(1, t), 1))]


def _taps(b: Emitter, stretch: Stretch, places: Value, dtype: torch.dtype) -> tuple[list[Value], list[Value]]:
    """For `places` of the result: each tap's place in the input, and unless there is only one tap, their weights."""
    last, is_nearest = sizes.sub(stretch.size, 1), TAPS[stretch.mode] == 1
    dtype = torch.float32 if is_nearest else dtype
    places, scale = b.cast(places, dtype), _scale(b, stretch, dtype)
    centred = stretch.mode != "nearest" and not stretch.align_corners
    if is_nearest:
        return [b.minimum(b.cast(b.mul(b.add(places, 0.5) if centred else places, scale), torch.int64), last)], []
    source = b.fma(b.add(places, 0.5), scale, -0.5) if centred else b.mul(places, scale)
    source = b.maximum(source, 0) if stretch.mode == "linear" else source
    whole = b.minimum(b.floor(source), last)
    first, t = b.cast(whole, torch.int64), b.minimum(b.sub(source, whole), 1)
    if stretch.mode == "linear":
        return [first, b.minimum(b.add(first, 1), last)], [b.sub(1, t), t]
    return [b.maximum(b.minimum(b.add(first, offset), last), 0) for offset in (-1, 0, 1, 2)], _cubic_weights(b, t)


def _taken(b: Emitter, x: Value, axis: int, places: Value, shape: Sequence[Size]) -> Value:
    return b.gather(x, [places if each == axis else each for each in range(x.rank)], shape, NO_PLANE)


def _repeated(b: Emitter, x: Value, axis: int, copies: int) -> Value:
    spread = b.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    if axis == x.rank - 1 and copies <= 8:  # Pieces are unrolled, where a broadcast would leave a very short loop.
        spread = b.concat([spread] * copies, axis + 1)
    else:
        spread = b.broadcast(spread, replaced(spread.shape, axis + 1, copies))
    return b.reshape(spread, replaced(x.shape, axis, sizes.mul(x.shape[axis], copies)))


def interpolate(mode: str, b: Emitter, x: Value, counts: Sequence[Size], *settings: float | None) -> Value:
    if not x.dtype.is_floating_point and TAPS[mode] > 1:
        raise Unfusible("it averages integers")
    y = b.widen(x) if TAPS[mode] > 1 else x
    for stretch in _stretches(b, mode, x.shape, counts, settings):
        axis = stretch.axis
        if stretch.copies:
            y = _repeated(b, y, axis, stretch.copies)
            continue
        places, weights = _taps(b, stretch, along(b, b.iota(stretch.length, x.device), axis, x.rank), y.dtype)
        tapped = [_taken(b, y, axis, each, replaced(y.shape, axis, stretch.length)) for each in places]
        y = functools.reduce(b.add, map(b.mul, tapped, weights)) if weights else tapped[0]
    return b.narrow(y, x.dtype)


def _candidates(b: Emitter, stretch: Stretch) -> Value:
    """For each place of the input, a row of places of the result that holds all that tap it."""
    taps, margin = TAPS[stretch.mode], 1  # The margin allows for rounding, on either side.
    size, count = (sizes.sub(each, int(stretch.align_corners)) for each in (stretch.size, stretch.length))
    if stretch.factor:
        reach: Size = math.ceil(taps * stretch.factor)
    else:  # With its corners aligned, an input of one place is tapped by every result.
        reach = sizes.ceildiv(sizes.mul(taps, count), b.facts.maximum(size, 1))
    reach = sizes.add(reach, 2 * margin)
    own, scale = b.cast(b.iota(stretch.size), torch.float64), b.cast(_scale(b, stretch, torch.float32), torch.float64)
    centred = stretch.mode != "nearest" and not stretch.align_corners
    lowest = b.add(own, 0 if taps == 1 else 0.5 * centred - taps / 2)
    start = b.ceil(b.sub(b.div(lowest, b.maximum(scale, 1e-30)), 0.5 * centred + margin))
    start = b.cast(b.maximum(start, 0), torch.int64)
    return b.add(b.reshape(start, [stretch.size, 1]), b.iota(reach))


def interpolate_backward(
    mode: str, b: Emitter, grad: Value, counts: Sequence[Size], shape: Sequence[Size], *settings: float | None
) -> Value:
    y, rank, stretches = b.widen(grad), grad.rank, _stretches(b, mode, shape, counts, settings)
    if all(stretch.copies for stretch in stretches):
        split = [size for stretch in stretches[::-1] for size in (stretch.size, stretch.copies)]
        return b.reduce("sum", b.reshape(grad, (*shape[:2], *split)), range(3, 2 + len(split), 2))
    for stretch in (each for each in stretches[::-1] if each.copies != 1):
        axis, candidates = stretch.axis, _candidates(b, stretch)
        size, reach = candidates.shape
        candidates = b.reshape(candidates, (size, *[1] * (rank - axis - 1), reach))
        inside, candidates = b.lt(candidates, stretch.length), b.minimum(candidates, sizes.sub(stretch.length, 1))
        places, weights = _taps(b, stretch, candidates, y.dtype)
        hits = [b.eq(each, along(b, b.iota(size), axis, rank + 1)) for each in places]
        terms = _taken(b, y, axis, candidates, (*replaced(y.shape, axis, size), reach))
        if weights:
            terms = b.mul(terms, functools.reduce(b.add, (b.where(*pair, 0) for pair in zip(hits, weights))))
        y = b.reduce("sum", b.where(b.and_(inside, functools.reduce(b.or_, hits)), terms, 0), [rank])
    return b.narrow(y, grad.dtype)


for _name, _mode in MODES.items():
    RULES[f"{_name}.default"] = functools.partial(interpolate, _mode)
    RULES[f"{_name}_backward"] = functools.partial(interpolate_backward, _mode)
