"""Turn arithmetic on positions into indices, so that a mask such as `query - key < 128` shows its bounds."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fuser.graph.primitives import dtypes
from fuser.kernel.body import Body
from fuser.kernel.ir import Apply, Cast, Constant, KernelIR, Op, Position, Ref
from fuser.kernel.ranges import Range, range_of
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Index, bounds

GREATEST = 1 << 30  # of a constant that becomes part of an index
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    name: getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]
}


def with_plain_masks(kernel: KernelIR) -> KernelIR:
    """Its indices may then exceed every offset, so a target with narrow indices must ask `index_numbers`."""
    body, moved = Body(kernel.facts), dict[Ref, Ref]()
    ranges: list[Range | None] = []
    for ref, op in enumerate(kernel.body):
        ranges += (range_with_positions(each, ranges, kernel.facts) for each in body.ops[len(ranges) :])
        args = tuple(moved[arg] for arg in op.args)
        known = range_of(replace(op, args=args), ranges) if isinstance(op, Apply) and op.dtype == torch.bool else None
        if known and known.low == known.high:  # For example, a clamped distance needs no check as a table's index.
            moved[ref] = body.constant(bool(known.low), torch.bool)
            continue
        simpler = (rule(body, replace(op, args=args)) for rule in (_as_index, _through_a_choice))
        found = next((each for each in simpler if each is not None), None) if isinstance(op, Apply | Cast) else None
        moved[ref] = body.copy(op, moved) if found is None else found
    return body.finish(kernel)


def range_with_positions(op: Op, known: Sequence[Range | None], facts: Facts, most: int = 1 << 61) -> Range | None:
    """As `range_of`, for points inside the axes. The caller knows that no position exceeds `most`."""
    if not isinstance(op, Position):
        return range_of(op, known)
    span = bounds(op.index, facts) if op.index.is_affine else None
    low, high = (facts.interval(span[0])[0], facts.interval(span[1])[1]) if span else (-most, most)
    return Range(int(max(low, -most)), int(min(high, most))) if low <= high else Range(-most, most)


def _index_of(op: Op) -> Index | None:
    if isinstance(op, Position):
        return op.index
    is_whole = isinstance(op, Constant) and op.dtype == torch.int64
    if isinstance(op, Constant) and is_whole and (sizes.is_symbolic(op.value) or abs(op.value) < GREATEST):
        return Index((), op.value) if not sizes.functions_in(op.value, sizes.HostFunction) else None
    return None


def _as_index(body: Body, op: Op) -> Ref | None:
    indices = [index for arg in op.args if (index := _index_of(body.ops[arg])) is not None]
    if not isinstance(op, Apply) or len(indices) < len(op.args) or not any(index.terms for index in indices):
        return None
    match op.name, indices:
        case "add" | "sub", [a, b]:
            return body.add(Position(dtype=op.dtype, index=a + b if op.name == "add" else a - b))
        case "neg", [a]:
            return body.add(Position(dtype=op.dtype, index=a * -1))
        case "lt" | "le", [a, b]:
            return body.below(a - b, int(op.name == "le"))
        case "gt" | "ge", [a, b]:
            return body.below(b - a, int(op.name == "ge"))
    return None


def _through_a_choice(body: Body, op: Op) -> Ref | None:
    """`where(c, 1.0, 0.0) == 0`, as a triangle of ones is used, is `not c`."""
    choice = body.ops[op.args[0]]
    if not (isinstance(choice, Apply) and choice.name == "select"):
        return None
    numbers = [body.ops[arg] for arg in (*choice.args[1:], *op.args[1:])]
    values = [each.value for each in numbers if isinstance(each, Constant) and not sizes.is_symbolic(each.value)]
    if len(values) < len(numbers):
        return None
    if isinstance(op, Cast) and (op.dtype.is_floating_point or op.dtype == torch.bool):
        results = [dtypes.convert(value, op.dtype) for value in values]
    elif isinstance(op, Apply) and op.name in _COMPARISONS:
        results = [_COMPARISONS[op.name](value, values[2]) for value in values[:2]]
    else:
        return None
    if op.dtype == torch.bool and results[0] != results[1]:
        return choice.args[0] if results[0] else body.compute("not", choice.args[0])
    return body.select(choice.args[0], *(body.constant(result, op.dtype) for result in results))
