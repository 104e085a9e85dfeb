"""Interpolation and its gradient, one axis at a time.

Each place of the result is a weighted sum of a few elements of the input, its taps. In the gradient, each place of the
input checks its candidates, the few places of the result that might have tapped it, so there is no scatter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fuser.aten.rules.registry import MOST_WRITTEN_OUT, RULES, Unfusible, along, tabulated, tabulated_places, taken
from fuser.aten.rules.shapes import select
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
EXACT_FACTORS = (2, 4, 8, 16, 32)  # Their reciprocals are exact floats, so nearest interpolation is plain repetition.
CUBIC_SLOPE = -0.75
NO_PLANE = Failure("RuntimeError", "interpolation needs a plane that is not empty")


class Stretch(NamedTuple):
    """What happens along one axis."""

    axis: int
    size: Size
    length: Size  # of the result
    mode: str
    align_corners: bool
    factor: float | None  # the user's scale factor, unless it is just `length / size`

    @property
    def is_centred(self) -> bool:
        """Whether positions are measured from the centres of the elements, half a place in."""
        return self.mode != "nearest" and not self.align_corners

    @property
    def copies(self) -> int | None:
        """If the result only repeats each element, how many times."""
        ratio = None if self.factor else sizes.exact_quotient(self.length, self.size)
        return ratio if ratio == 1 or (TAPS[self.mode] == 1 and ratio in EXACT_FACTORS) else None


def _is_ambiguous(b: Emitter, mode: str, size: Size, factor: float) -> bool:
    """Some of eager's kernels ignore a factor that leaves the size as it was, or just doubles it, and some do not."""
    if size == 1 or int(factor) not in ((1, 2) if TAPS[mode] == 1 else (1,)):
        return False
    return not (factor % 1 and b.facts.at_most(math.ceil(1 / (factor % 1)), size))


def stretches_of(
    b: Emitter, mode: str, shape: Sequence[Size], counts: Sequence[Size], settings: Sequence[float | None]
) -> list[Stretch]:
    """One for each interpolated axis, starting from the last. `settings` are the op's arguments after its sizes."""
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


def scale_of(b: Emitter, stretch: Stretch, dtype: torch.dtype) -> Value:
    """The distance in the input between two places of the result."""
    if stretch.factor:
        return b.full((), 1 / stretch.factor, dtype)
    size, count = (sizes.sub(each, int(stretch.align_corners)) for each in (stretch.size, stretch.length))
    return b.div(b.full((), size, dtype), b.full((), b.facts.maximum(count, 1), dtype))


def cubic_weights(b: Emitter, t: Value) -> list[Value]:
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
    places, scale = b.cast(places, dtype), scale_of(b, stretch, dtype)
    centred = stretch.is_centred

    def clamped(place: Value) -> Value:
        return b.maximum(b.minimum(place, last), 0)

    if is_nearest:
        return [clamped(b.cast(b.mul(b.add(places, 0.5) if centred else places, scale), torch.int64))], []
    source = b.fma(b.add(places, 0.5), scale, -0.5) if centred else b.mul(places, scale)
    source = b.maximum(source, 0) if stretch.mode == "linear" else source
    whole = b.minimum(b.floor(source), last)
    first, t = b.cast(whole, torch.int64), b.minimum(b.sub(source, whole), 1)
    if stretch.mode == "linear":
        return [clamped(first), clamped(b.add(first, 1))], [b.sub(1, t), t]
    return [clamped(b.add(first, offset)) for offset in (-1, 0, 1, 2)], cubic_weights(b, t)


def _repeated(b: Emitter, x: Value, axis: int, copies: int) -> Value:
    spread = b.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    if axis == x.rank - 1 and copies <= 8:  # A concatenation is unrolled. A broadcast would make a very short loop.
        spread = b.concat([spread] * copies, axis + 1)
    else:
        spread = b.broadcast(spread, replaced(spread.shape, axis + 1, copies))
    return b.reshape(spread, replaced(x.shape, axis, sizes.mul(x.shape[axis], copies)))


def interpolate(mode: str, b: Emitter, x: Value, counts: Sequence[Size], *settings: float | None) -> Value:
    if not x.dtype.is_floating_point and TAPS[mode] > 1:
        raise Unfusible("it averages integers")
    y = b.widen(x) if TAPS[mode] > 1 else x
    for stretch in stretches_of(b, mode, x.shape, counts, settings):
        axis = stretch.axis
        if stretch.copies:
            y = _repeated(b, y, axis, stretch.copies)
            continue
        places, weights = _taps(b, stretch, along(b, b.iota(stretch.length, x.device), axis, x.rank), y.dtype)
        if axis == x.rank - 1:
            places = [tabulated_places(b, place, stretch.size) for place in places]
            weights = [tabulated(b, weight) for weight in weights]
        tapped = [taken(b, y, {axis: place}, replaced(y.shape, axis, stretch.length), NO_PLANE) for place in places]
        y = functools.reduce(b.add, map(b.mul, tapped, weights)) if weights else tapped[0]
    return b.narrow(y, x.dtype)


def _candidates(b: Emitter, stretch: Stretch) -> tuple[Value, Size]:
    """For each place of the input, the first of a run of places of the result that holds all that tap it.

    The run's length comes second. It has room at both ends, since a tap's position is rounded.
    """
    taps, centred = TAPS[stretch.mode], stretch.is_centred
    own, scale = b.cast(b.iota(stretch.size), torch.float64), b.cast(scale_of(b, stretch, torch.float32), torch.float64)
    lowest_source = b.add(own, 0 if taps == 1 else 0.5 * centred - taps / 2)
    first = b.sub(b.div(lowest_source, b.maximum(scale, 1e-30)), 0.5 * centred)
    size, count = (sizes.sub(length, int(stretch.align_corners)) for length in (stretch.size, stretch.length))
    size = b.facts.maximum(size, 1)  # With its corners aligned, an input of one place is tapped by every result.
    if isinstance(size, int) and isinstance(count, int):
        width = taps * (stretch.factor or max(count, 1) / size)
        error = (count + width) * 2.0**-21  # a few float32 roundings, in places of the result
        reach: Size = int(width + 2 * error) + 1
        start = b.floor(b.add(first, width + error + 1 - reach))
    else:
        whole = math.ceil(taps * stretch.factor) if stretch.factor else sizes.ceildiv(sizes.mul(taps, count), size)
        start, reach = b.ceil(b.sub(first, 1)), sizes.add(whole, 2)
    return b.cast(b.maximum(start, 0), torch.int64), reach


def _gradient_along(b: Emitter, grad: Value, stretch: Stretch) -> Value:
    """The tables here have a row for each place of the input, and a column for each of its candidates."""
    axis, rank, size, (start, reach) = stretch.axis, grad.rank, stretch.size, _candidates(b, stretch)
    candidates = b.add(b.reshape(start, (size, *[1] * (rank - axis))), b.iota(reach))
    inside, candidates = b.lt(candidates, stretch.length), b.minimum(candidates, sizes.sub(stretch.length, 1))
    places, weights = _taps(b, stretch, candidates, grad.dtype)
    hits = [b.eq(place, along(b, b.iota(size), axis, rank + 1)) for place in places]
    tables = [candidates, b.and_(inside, functools.reduce(b.or_, hits))]
    if weights:
        tables.append(functools.reduce(b.add, (b.where(hit, weight, 0) for hit, weight in zip(hits, weights))))

    def terms(shape: Sequence[Size], candidates: Value, is_hit: Value, weight: Value | None = None) -> Value:
        found = taken(b, grad, {axis: candidates}, shape, NO_PLANE)
        return b.where(is_hit, b.mul(found, weight) if weight else found, 0)

    shape = replaced(grad.shape, axis, size)
    if not (b.for_c and isinstance(reach, int) and reach <= MOST_WRITTEN_OUT):
        return b.reduce("sum", terms((*shape, reach), *tables), [rank])
    tables, total = [tabulated(b, table) for table in tables], b.full(shape, 0, grad.dtype, grad.device)
    for column in range(reach):
        total = b.add(total, terms(shape, *(select(b, table, -1, column) for table in tables)))
    return total


def interpolate_backward(
    mode: str, b: Emitter, grad: Value, counts: Sequence[Size], shape: Sequence[Size], *settings: float | None
) -> Value:
    stretches = stretches_of(b, mode, shape, counts, settings)[::-1]
    if all(stretch.copies for stretch in stretches):
        split = [size for stretch in stretches for size in (stretch.size, stretch.copies)]
        return b.reduce("sum", b.reshape(grad, (*shape[:2], *split)), range(3, 2 + len(split), 2))
    # The last axis costs the most for each element, so it goes where the tensor is smallest.
    *outer, last = stretches
    growing = [stretch for stretch in outer if sizes.typical(stretch.size) > sizes.typical(stretch.length)]
    y = b.widen(grad)
    for stretch in [*(stretch for stretch in outer if stretch not in growing), last, *growing]:
        y = y if stretch.copies == 1 else _gradient_along(b, y, stretch)
    return b.narrow(y, grad.dtype)


for _name, _mode in MODES.items():
    RULES[f"{_name}.default"] = functools.partial(interpolate, _mode)
    RULES[f"{_name}_backward"] = functools.partial(interpolate_backward, _mode)
