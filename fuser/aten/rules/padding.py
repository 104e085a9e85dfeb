"""Padding by reflection and by replication, and their gradients. A negative amount crops the padded tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fuser.aten.rules.registry import RULES
from fuser.aten.rules.shapes import among_zeros, flip, paddings
from fuser.graph.emitter import Emitter, replaced
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

MOST_ADDED = 4  # A border up to this wide is summed by plain additions, which fuse where a reduction would not.

# Makes the two borders along an axis, given their widths, which are not negative.
Borders = Callable[[Emitter, Value, int, Size, Size], list[Value]]


def _reflections(b: Emitter, x: Value, axis: int, before: Size, after: Size) -> list[Value]:
    starts = 1, sizes.sub(x.shape[axis], sizes.add(after, 1))
    return [flip(b, b.slice(x, axis, start, count), [axis]) for start, count in zip(starts, (before, after))]


def _replicas(b: Emitter, x: Value, axis: int, before: Size, after: Size) -> list[Value]:
    edges = (b.slice(x, axis, start, 1) for start in (0, sizes.sub(x.shape[axis], 1)))
    return [b.broadcast(edge, replaced(x.shape, axis, count)) for edge, count in zip(edges, (before, after))]


def _parts(b: Emitter, amount: Size) -> tuple[Size, Size]:
    """How much is added, and how much is cropped."""
    return b.facts.maximum(amount, 0), b.facts.maximum(sizes.mul(amount, -1), 0)


def pad(borders: Borders, b: Emitter, x: Value, amounts: Sequence[Size]) -> Value:
    for axis, before, after in paddings(x, amounts):
        (added, cropped), length = _parts(b, before), sizes.total([before, x.shape[axis], after])
        first, last = borders(b, x, axis, added, _parts(b, after)[0])
        x = b.slice(b.concat([first, x, last], axis), axis, cropped, length)
    return x


def _summed(b: Emitter, border: Value, axis: int) -> Value:
    if isinstance(count := border.shape[axis], int) and count <= MOST_ADDED:
        return functools.reduce(b.add, (b.slice(border, axis, place, 1) for place in range(count)))
    return b.reduce("sum", border, [axis], True)


def pad_backward(reflects: bool, b: Emitter, grad: Value, x: Value, amounts: Sequence[Size]) -> Value:
    grad = b.widen(grad)
    for axis, *pair in paddings(x, amounts):
        (before, after), cropped = zip(*(_parts(b, each) for each in pair))
        size, whole = x.shape[axis], b.pad(grad, axis, cropped[0], cropped[1], 0)
        grad = b.slice(whole, axis, before, size)
        for start, count, is_last in ((0, before, False), (sizes.add(before, size), after, True)):
            if count != 0:
                border = b.slice(whole, axis, start, count)
                border = flip(b, border, [axis]) if reflects else _summed(b, border, axis)
                place = sizes.sub(size, sizes.add(border.shape[axis], int(reflects))) if is_last else int(reflects)
                grad = b.add(grad, among_zeros(b, border, axis, place, 1, size))
    return b.narrow(grad, x.dtype)


for _n in (1, 2, 3):
    for _name, _borders in ((f"reflection_pad{_n}d", _reflections), (f"replication_pad{_n}d", _replicas)):
        RULES[_name] = functools.partial(pad, _borders)
        RULES[f"{_name}_backward"] = functools.partial(pad_backward, _borders is _reflections)
