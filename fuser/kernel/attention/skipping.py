"""Which parts of a walk a schedule may leave out, as further values of the kernel.

A mask that is a formula of positions, such as a causal or a sliding one, gives each row a first position and an end.
So does a comparison with a length in memory. Any other mask gives a test, which a schedule can try on a whole tile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from fuser.kernel.attention.hiding import Condition, Hiding, Proviso
from fuser.kernel.attention.walk import Walk
from fuser.kernel.body import Body
from fuser.kernel.ir import Apply, Below, KernelIR, Load, Position, Ref
from fuser.symbolic.index import Axis, Index

FAR = 1 << 40  # A limit from memory is clamped to this, so that adding to it cannot overflow.


@dataclass(frozen=True)
class Skipping:
    """Any of its refs may be None. None of them needs a product, but `regular` may need the walk's `top`.

    A schedule may leave out the scores outside `first` to `end`, and those where `hidden` is true, provided that
    `regular` is true throughout. That fails for a row that is wholly hidden, since its hidden scores then count.
    """

    walk: Walk  # Its kernel has the extra ops. All refs that it had before are unchanged.
    first: Ref | None  # int64s from 0 to the extent of the innermost walked axis, which vary along no walked axis
    end: Ref | None
    inside: Mapping[Ref, bool]  # the masks that gave those, each with its value at all positions from `first` to `end`
    hidden: Ref | None
    # It varies along the rows or along the walk, and not both. If it needs `top`, it means the final one: the schedule
    # walks with skipping, and if some row then fails the test, starts again without.
    regular: Ref | None


def skipping_of(walk: Walk) -> Skipping:
    kernel, body = walk.kernel, Body(walk.kernel.facts)
    for op in kernel.body:
        body.add(op)
    assert len(body.ops) == len(kernel.body)
    conditions = Hiding(walk, body).conditions()
    extended = replace(kernel, body=tuple(body.ops))
    conditions = {key: provisos for key, provisos in conditions.items() if _can_test(walk, extended, provisos)}

    along, firsts, ends, inside, tests = walk.walked[-1], list[Ref](), list[Ref](), {}, []
    for condition in conditions:
        if (found := _limit(condition, along, extended, body)) is None:
            tests.append(condition.ref if condition.truth else body.compute("not", condition.ref))
        else:
            (ends if found[1] else firsts).append(found[0])
            inside[condition.ref] = not condition.truth
    zero, extent = (body.constant(each, torch.int64) for each in (0, along.extent))
    first = _combined(body, "minimum", [_combined(body, "maximum", [zero, *firsts]), extent]) if firsts else None
    end = _combined(body, "maximum", [_combined(body, "minimum", [extent, *ends]), zero]) if ends else None
    hidden = _combined(body, "or", tests)
    regular = _combined(body, "and", _regular(walk, body, frozenset[Proviso]().union(*conditions.values())))
    return Skipping(replace(walk, kernel=replace(kernel, body=tuple(body.ops))), first, end, inside, hidden, regular)


def _combined(body: Body, name: str, refs: Iterable[Ref | None]) -> Ref | None:
    given = [ref for ref in refs if ref is not None]
    return functools.reduce(lambda a, b: body.compute(name, a, b), given) if given else None


def _can_test(walk: Walk, kernel: KernelIR, provisos: Iterable[Proviso]) -> bool:
    """Whether each shift is a number for each query, and is known before the walk or else is its maximum."""
    shifts = [proviso.shift for proviso in provisos]
    varies = frozenset[Axis]().union(*(kernel.varies[shift] for shift in shifts))
    needed = kernel.needed_for(shifts, lambda ref: ref == walk.top)
    return (varies.isdisjoint(walk.rows) or varies.isdisjoint(walk.walked)) and kernel.contracts.keys().isdisjoint(
        needed
    )


def _limit(condition: Condition, along: Axis, kernel: KernelIR, body: Body) -> tuple[Ref, bool] | None:
    """If the condition holds on just one side of a position: that position, and whether it holds from there on."""
    op, limit, truth = kernel.body[condition.ref], None, condition.truth
    if isinstance(op, Below):
        index = op.index - op.limit
    elif isinstance(op, Apply) and op.name in ("lt", "le", "gt", "ge"):
        lesser, greater = op.args if op.name in ("lt", "le") else op.args[::-1]
        is_strict = op.name in ("lt", "gt")
        if not isinstance(kernel.body[lesser], Position):  # `a < b` is `not b <= a`.
            lesser, greater, is_strict, truth = greater, lesser, not is_strict, not truth
        if not isinstance(kernel.body[lesser], Position) or kernel.varies[greater] & kernel.walked:
            return None
        index, limit = kernel.body[lesser].index - int(not is_strict), greater
    else:
        return None
    # The comparison is now `index < limit`, where a missing limit is 0.
    step = index.coefficient(along)
    if step not in (1, -1) or kernel.along(rest := index - Index.of(along) * step) & kernel.walked:
        return None
    room = body.add(Position(dtype=torch.int64, index=rest * -1))
    if limit is not None:
        low, high = (body.constant(each, torch.int64) for each in (-FAR, FAR))
        room = body.compute("add", room, body.compute("minimum", body.compute("maximum", limit, low), high))
    if step == 1:  # It is true before `room`.
        return room, not truth
    return body.compute("sub", body.constant(1, torch.int64), room), truth


def _regular(walk: Walk, body: Body, provisos: frozenset[Proviso]) -> list[Ref]:
    """A query whose saved maximum or sum is not finite is not regular, since its hidden scores give NaN in eager."""
    kernel, tests = walk.kernel, []
    for shift, fill in sorted(provisos):
        wide = body.widen(shift)
        if fill > -math.inf:
            tests.append(body.compute("gt", wide, body.constant(fill / 2, body.dtype(wide))))
        if walk.top is None:
            in_walk = kernel.needed_for(
                [*(each.weight for each in walk.outer), *walk.sums], kernel.contracts.__contains__
            )
            for ref in (ref for ref in in_walk if kernel.varies[ref] == kernel.varies[shift]):
                if isinstance(op := kernel.body[ref], Load) and op.dtype.is_floating_point and not op.args:
                    size = body.compute("abs", ref)
                    tests.append(body.compute("lt", size, body.constant(math.inf, body.dtype(size))))
    return list(dict.fromkeys(tests))
