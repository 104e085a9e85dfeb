"""Bounds on a kernel's integer values, from their types and their arithmetic alone, and what those simplify.

For example, `table[(codes & 15).long()]` needs no check of its index if the table has 16 entries, nor any 64-bit
arithmetic. A bound holds for the garbage of a masked load too, since that still has its type.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fuser.graph.primitives import dtypes
from fuser.kernel.body import Body
from fuser.kernel.ir import Apply, Cast, Constant, KernelIR, Op, Ref
from fuser.symbolic.index import Atom, Index, Indirect

_EXACT_UP_TO = {torch.bfloat16: 1 << 8, torch.float16: 1 << 11}  # Every integer up to here is one of its values.
_SAME_IN_32_BITS = (
    "add",
    "sub",
    "mul",
    "and",
    "or",
    "minimum",
    "maximum",
    "select",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
)


class Range(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    def within(self, other: Range) -> bool:
        return other.low <= self.low and self.high <= other.high


def of_type(dtype: torch.dtype) -> Range:
    return Range(int(dtypes.lowest(dtype)), int(dtypes.highest(dtype)))


def ranges_of(ops: Sequence[Op]) -> list[Range | None]:
    """For each op, or None if it is a float."""
    found: list[Range | None] = []
    for op in ops:
        found.append(range_of(op, found))
    return found


def range_of(op: Op, known: Sequence[Range | None]) -> Range | None:
    if op.dtype.is_floating_point:
        return None
    args, found = [each for ref in op.args if (each := known[ref])], None
    if isinstance(op, Constant) and isinstance(op.value, int):
        found = Range(int(op.value), int(op.value))
    elif isinstance(op, Cast) and args:
        found = args[0]
    elif isinstance(op, Apply) and len(args) == len(op.args):
        found = of_primitive(op.name, args)
    return found if found and found.within(of_type(op.dtype)) else of_type(op.dtype)  # Otherwise it may wrap.


def of_primitive(name: str, args: Sequence[Range]) -> Range | None:
    match name, args:
        case "add", (a, b):
            return Range(a.low + b.low, a.high + b.high)
        case "sub", (a, b):
            return Range(a.low - b.high, a.high - b.low)
        case "mul", (a, b):
            return Range(min(x * y for x in a for y in b), max(x * y for x in a for y in b))
        case "neg", (a,):
            return Range(-a.high, -a.low)
        case "abs", (a,):
            return Range(max(a.low, -a.high, 0), max(a.high, -a.low))
        case "quotient", (a, b) if b.low >= 1:
            return Range(min(a.low, 0), max(a.high, 0))
        case "fmod", (a, b) if b.low >= 1:
            return Range(0 if a.low >= 0 else 1 - b.high, b.high - 1)
        case "and", (a, b) if max(a.low, b.low) >= 0:
            return Range(0, min(each.high for each in args if each.low >= 0))
        case "or" | "xor", (a, b) if min(a.low, b.low) >= 0:
            return Range(0, (1 << max(a.high, b.high).bit_length()) - 1)
        case "shift_right", (a, b) if b.within(Range(0, 63)):
            return Range(min(a.low >> count for count in b), max(a.high >> count for count in b))
        case "shift_left", (a, b) if b.within(Range(0, 63)):
            return Range(min(a.low << count for count in b), max(a.high << count for count in b))
        case "minimum", (a, b):
            return Range(min(a.low, b.low), min(a.high, b.high))
        case "maximum", (a, b):
            return Range(max(a.low, b.low), max(a.high, b.high))
        case "select", (_, a, b):
            return Range(min(a.low, b.low), max(a.high, b.high))
        case "lt", (a, b):
            return Range(int(a.high < b.low), int(a.low < b.high))
        case "le", (a, b):
            return Range(int(a.high <= b.low), int(a.low <= b.high))
        case "gt" | "ge", (a, b):
            return of_primitive({"gt": "lt", "ge": "le"}[name], (b, a))
    return None


def with_ranges_used(kernel: KernelIR) -> KernelIR:
    """Without the comparisons whose answers are known, the 64-bit arithmetic that 32 bits hold, or idle roundings."""
    body = _RangedBody(kernel)
    moved: dict[Ref, Ref] = {}
    for ref, op in enumerate(kernel.body):
        moved[ref] = body.copy(op, moved)
    return body.finish(kernel)


class _RangedBody(Body):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel.facts)
        self._ranges: list[Range | None] = []

    def ranges(self) -> list[Range | None]:
        for op in self.ops[len(self._ranges) :]:
            self._ranges.append(range_of(op, self._ranges))
        return self._ranges

    def add(self, op: Op) -> Ref:
        known = range_of(op, self.ranges())
        if isinstance(op, Apply) and op.dtype == torch.bool and known and known.low == known.high:
            return self.constant(bool(known.low), torch.bool)
        if isinstance(op, Cast) and (exact := self._before_idle_rounding(op)) is not None:
            return exact
        if isinstance(op, Cast) and self.dtype(op.args[0]) == torch.int64:
            op = replace(op, args=(self._narrow(op.args[0]),))
        if isinstance(op, Apply) and known and known.within(of_type(torch.int32)) and self._can_narrow(op):
            args = tuple(self._in_32_bits(ref) if self.dtype(ref) == torch.int64 else ref for ref in op.args)
            dtype = torch.int32 if op.dtype == torch.int64 else op.dtype
            return self.cast(super().add(replace(op, args=args, dtype=dtype)), op.dtype)
        places = (atom for atom in op.index.atoms if isinstance(atom, Indirect))
        narrowed: dict[Atom, Index] = {old: Index.of(replace(old, value=self._narrow(old.value))) for old in places}
        return super().add(replace(op, index=op.index.replace(narrowed, self.facts)))

    def _narrow(self, ref: Ref) -> Ref:
        """The integer that it was widened from, or else itself."""
        op = self.ops[ref]
        is_widened = isinstance(op, Cast) and op.dtype == torch.int64 and dtypes.category(self.dtype(op.args[0])) == 1
        return op.args[0] if is_widened else ref

    def _can_narrow(self, op: Apply) -> bool:
        wide = [self.ranges()[ref] for ref in op.args if self.dtype(ref) == torch.int64]
        fit = all(each and each.within(of_type(torch.int32)) for each in wide)
        return bool(wide) and fit and op.name in _SAME_IN_32_BITS

    def _in_32_bits(self, ref: Ref) -> Ref:
        op = self.ops[ref]
        return self.constant(op.value, torch.int32) if isinstance(op, Constant) else self.cast(ref, torch.int32)

    def _before_idle_rounding(self, cast: Cast) -> Ref | None:
        """The float32 of a small integer, if `cast` only brings that back from half precision."""
        half = self.ops[cast.args[0]]
        if cast.dtype != torch.float32 or not isinstance(half, Cast) or half.dtype not in _EXACT_UP_TO:
            return None
        single, most = self.ops[half.args[0]], _EXACT_UP_TO[half.dtype]
        whole = self.ranges()[single.args[0]] if isinstance(single, Cast) else None
        return half.args[0] if whole and whole.within(Range(-most, most)) else None
