"""The least and the greatest value of each int64 in a kernel, as far as positions and constants decide them.

For example, `(query - key).clamp(-32, 31) + 32` lies from 0 to 63. So it needs no check as an index into a table of 64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fuser.kernel.ir import Apply, Constant, Op, Position
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import bounds


class IntegerRange(NamedTuple):
    low: float
    high: float

    def within(self, most: float) -> bool:
        return -most <= self.low and self.high <= most


ANY = IntegerRange(-math.inf, math.inf)
GREATEST = 1 << 61  # Sums of two numbers up to this cannot wrap around.


def range_of(op: Op, earlier: Sequence[IntegerRange], facts: Facts, most: float = GREATEST) -> IntegerRange:
    """`earlier` has the ranges of the ops before it. The caller knows that no position exceeds `most`."""
    found, operands = ANY, [earlier[arg] for arg in op.args]
    match op, operands:
        case Op(dtype=dtype), _ if dtype != torch.int64:
            return ANY
        case Constant(value=value), _ if not sizes.functions_in(value, sizes.HostFunction):
            found = IntegerRange(*facts.interval(value))
        case Position(index=index), _:
            span = bounds(index, facts) if index.is_affine else None
            low, high = (facts.interval(span[0])[0], facts.interval(span[1])[1]) if span else ANY
            found = IntegerRange(max(low, -most), min(high, most))
        case Apply(name="minimum"), [a, b]:
            found = IntegerRange(*map(min, a, b))
        case Apply(name="maximum"), [a, b]:
            found = IntegerRange(*map(max, a, b))
        case Apply(name="select"), [_, a, b]:
            found = IntegerRange(min(a.low, b.low), max(a.high, b.high))
        case Apply(name=name), _ if all(each.within(GREATEST) for each in operands):
            found = _of_arithmetic(name, operands)
    return found if found.low <= found.high else ANY


def _of_arithmetic(name: str, operands: Sequence[IntegerRange]) -> IntegerRange:
    match name, operands:
        case "add", [a, b]:
            return IntegerRange(a.low + b.low, a.high + b.high)
        case "sub", [a, b]:
            return IntegerRange(a.low - b.high, a.high - b.low)
        case "neg", [a]:
            return IntegerRange(-a.high, -a.low)
        case "abs", [a]:
            return IntegerRange(max(a.low, -a.high, 0), max(a.high, -a.low))
        case "mul", [a, b]:
            corners = [x * y for x in a for y in b]
            return found if (found := IntegerRange(min(corners), max(corners))).within(GREATEST) else ANY
        case "quotient", [a, b] if b.low >= 1:
            return IntegerRange(min(a.low, 0), max(a.high, 0))
        case "fmod", [a, b] if b.low >= 1:
            return IntegerRange(0 if a.low >= 0 else 1 - b.high, b.high - 1)
    return ANY


def truth_of(op: Op, earlier: Sequence[IntegerRange]) -> bool | None:
    """The result of a comparison, if the ranges of its operands decide it."""
    if not (isinstance(op, Apply) and op.name in ("lt", "le", "gt", "ge")):
        return None
    lesser, greater = (earlier[arg] for arg in (op.args if op.name in ("lt", "le") else op.args[::-1]))
    if op.name in ("lt", "gt"):
        return True if lesser.high < greater.low else False if lesser.low >= greater.high else None
    return True if lesser.high <= greater.low else False if lesser.low > greater.high else None
