"""Lower a recurrence: a kernel whose products read what its own previous step wrote.

Its axes are the steps, the batch, a piece's columns and the products' depth. A schedule must take the steps in order,
and finish one for some of the batch before it starts their next. Step 0 only writes the first state, and sums nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fuser.graph.primitives.movement import Point
from fuser.groups.group import Argument, GroupOp, OpLoweringGroup
from fuser.kernel.body import Body
from fuser.kernel.ir import Combiner, Contract, Load, Ref, Store
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, dot


def write_recurrence(
    group: OpLoweringGroup, body: Body, op: GroupOp, history: Argument, value: Callable[[int, Point, Ref], Ref]
) -> tuple[Axis, ...]:
    """`value` gives an operand at a point, under a guard. It returns the kernel's axes."""
    (matrix, *others), states, cell = op.inputs, op.attrs["states"], op.attrs["cell"]
    (length, batch, width), depth, dtype = group.shape(others[-1]), group.shape(matrix)[0], history.buffer.dtype
    axes = tuple(Axis(number, size) for number, size in enumerate((sizes.add(length, 1), batch, width, depth)))
    step, row, column, k = map(Index.of, axes)
    now = step * -1 + length if op.attrs["reverse"] else step
    earlier, given = (now + 1, now) if op.attrs["reverse"] else (now - 1, now - 1)
    always, is_first = body.constant(True, torch.bool), body.below(step, 1)
    is_later = body.compute("not", is_first)

    def of_piece(number: int) -> Index:
        return column + sizes.mul(width, number)

    def recalled(at: Index, *mask: Ref) -> Ref:
        return body.add(
            Load(dtype=dtype, args=mask, index=dot((earlier, row, at), history.strides), buffer=history.buffer)
        )

    factors = (value(matrix, (k, of_piece(number)), always) for number in range(op.attrs["sums"]))
    sums = [body.add(Contract(dtype=dtype, args=(recalled(k), w), axes=k.axes, tf32=op.attrs["tf32"])) for w in factors]
    state = [recalled(of_piece(number), is_later) for number in range(states)]
    rows = [value(each, (given, row, column), is_later) for each in others[states:]]
    for number, result in enumerate(_inlined(body, cell, [*sums, *state, *rows])):
        first = value(others[number], (row, column), always) if number < states else body.constant(0, dtype)
        place = dot((now, row, of_piece(number)), history.strides)
        body.add(Store(dtype=dtype, args=(body.select(is_first, first, result),), index=place, buffer=history.buffer))
    return axes


def _inlined(body: Body, function: Combiner, operands: Sequence[Ref]) -> list[Ref]:
    moved = {ref: operand for ref, operand in zip(function.parameters, operands) if ref is not None}
    for ref in function.kernel.needed_for(function.results, moved.__contains__):
        moved[ref] = body.copy(function.kernel.body[ref], moved)
    return [moved[ref] for ref in function.results]
