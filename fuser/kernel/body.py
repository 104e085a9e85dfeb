"""Write a kernel body. An op that is already there is not added again, and what is known now is folded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fuser.graph.primitives import dtypes
from fuser.graph.primitives.elementwise import ELEMENTWISE, Typing
from fuser.kernel import float8
from fuser.kernel.ir import (
    Apply,
    Assert,
    Below,
    Bitcast,
    Cast,
    Constant,
    Contract,
    KernelIR,
    Load,
    Op,
    Position,
    Ref,
    Rounding,
)
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Atom, Axis, Index, Indirect, is_below
from fuser.symbolic.sizes import Scalar, Size


class Body:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.ops: list[Op] = []
        self._refs: dict[Op, Ref] = {}

    def add(self, op: Op) -> Ref:
        if (folded := self._fold(op)) is not None:
            return folded
        ref = self._refs.setdefault(op, len(self.ops))
        if ref == len(self.ops):
            self.ops.append(op)
        return ref

    def copy(self, op: Op, moved: Mapping[Ref, Ref], axes: Mapping[Atom, Index] | None = None) -> Ref:
        """Add an op of another body, whose operands are here under the refs in `moved`."""
        indirect = (atom for atom in op.index.atoms if isinstance(atom, Indirect))
        atoms: dict[Atom, Index] = {old: Index.of(replace(old, value=moved[old.value])) for old in indirect}
        index = op.index.replace({**atoms, **(axes or {})}, self.facts)
        return self.add(replace(op, args=tuple(moved[ref] for ref in op.args), index=index))

    def finish(self, kernel: KernelIR) -> KernelIR:
        """`kernel` with this body, without the ops that no effect needs, nor the axes of products among those."""
        draft, live = replace(kernel, body=tuple(self.ops)), Body(self.facts)
        moved: dict[Ref, Ref] = {}
        for ref in draft.needed_for(ref for ref in draft.effects if not self._always_holds(ref)):
            moved[ref] = live.copy(self.ops[ref], moved)
        finished = replace(kernel, body=tuple(live.ops))
        unused = (kernel.contracted | draft.contracted) - finished.contracted
        return replace(finished, axes=tuple(axis for axis in kernel.axes if axis not in unused)) if unused else finished

    def _always_holds(self, effect: Ref) -> bool:
        op = self.ops[effect]
        return isinstance(op, Assert) and self.truth(op.args[0]) is True

    def dtype(self, ref: Ref) -> torch.dtype:
        return self.ops[ref].dtype

    def truth(self, ref: Ref) -> bool | None:
        op = self.ops[ref]
        return bool(op.value) if isinstance(op, Constant) and op.dtype == torch.bool else None

    def constant(self, value: Scalar, dtype: torch.dtype) -> Ref:
        if dtype in dtypes.QUARTERS:
            return self.cast(self.constant(value, torch.float32), dtype)
        if sizes.is_symbolic(value):
            passed = torch.int64 if dtypes.of_scalar(value) == torch.int64 else torch.float64
            passed = dtypes.wide(dtype) if dtype.is_floating_point else passed  # The host converts it, and only once.
            return self.cast(self.add(Constant(dtype=passed, value=value, spelled=sizes.show(value))), dtype)
        value = dtypes.convert(value, dtype)
        return self.add(Constant(dtype=dtype, value=value, spelled=repr(value)))

    def cast(self, ref: Ref, dtype: torch.dtype) -> Ref:
        source = self.dtype(ref)
        if source != dtype and source in dtypes.QUARTERS:
            return self.cast(float8.decode(self, ref), dtype)
        if source != dtype and dtype in dtypes.QUARTERS:
            return float8.encode(self, self.cast(ref, torch.float32), dtype)
        if source != dtype and torch.float32 not in (source, dtype) and {source, dtype} & {*dtypes.HALVES}:
            return self.cast(self.cast(ref, torch.float32), dtype)  # as in eager; targets need convert nothing else
        if source.is_floating_point and dtypes.category(dtype) == 1 and dtype.itemsize < 4:
            # Through the type that eager goes through, so that it wraps and does not saturate.
            ref = self.cast(ref, torch.int32 if dtype.is_signed else torch.int64)
        return self.add(Cast(dtype=dtype, args=(ref,)))

    def bitcast(self, ref: Ref, dtype: torch.dtype) -> Ref:
        return self.add(Bitcast(dtype=dtype, args=(ref,)))

    def widen(self, ref: Ref) -> Ref:
        return self.cast(ref, dtypes.wide(self.dtype(ref)))

    def compute(self, name: str, *args: Ref, rough: bool = False) -> Ref:
        args = tuple(map(self.widen, args))
        dtype = torch.bool if ELEMENTWISE[name].typing is Typing.COMPARE else self.dtype(args[0])
        return self.add(Apply(dtype=dtype, args=args, name=name, rough=rough))

    def select(self, condition: Ref, a: Ref, b: Ref) -> Ref:
        if self.dtype(a) != self.dtype(b):
            a, b = self.widen(a), self.widen(b)
        return self.add(Apply(dtype=self.dtype(a), args=(condition, a, b), name="select"))

    def contract(self, operands: Sequence[Ref], axes: frozenset[Axis], tf32: bool, rounding: Rounding) -> Ref:
        """With no `axes` it is plain arithmetic. A sum starts from 0.0, so is never -0.0."""
        dtype = dtypes.working(self.dtype(operands[0]))
        if axes:
            return self.add(Contract(dtype=dtype, args=tuple(operands), axes=axes, tf32=tf32, rounding=rounding))
        wide, total = [self.cast(each, dtype) for each in operands], self.constant(0, dtype)
        for left, right in zip(wide[::2], wide[1::2]):
            total = self.compute("add", self.compute("mul", left, right), total)
        return total

    def below(self, index: Index, limit: Size) -> Ref:
        return self.add(Below(dtype=torch.bool, index=index, limit=limit))

    def _fold(self, op: Op) -> Ref | None:
        match op:
            case Cast(args=(ref,)):
                return self._fold_cast(ref, op.dtype)
            case Below() if (known := is_below(op.index, op.limit, self.facts)) is not None:
                return self.constant(known, torch.bool)
            case Below() if op.index.constant != 0:
                return self.below(Index(op.index.terms), sizes.sub(op.limit, op.index.constant))
            case Position() if not op.index.terms:
                return self.constant(op.index.constant, torch.int64)
            case Load(args=(mask,)) if (known := self.truth(mask)) is not None:
                return self.add(replace(op, args=())) if known else self.constant(0, op.dtype)
            case Apply(name="select", args=(condition, a, b)) if (known := self.truth(condition)) is not None:
                return a if known else b
            case Apply(name="not", args=(ref,)) if (known := self.truth(ref)) is not None:
                return self.constant(not known, torch.bool)
            case Apply(name="and" | "or", args=(a, b)):
                for one, other in ((a, b), (b, a)):
                    if (known := self.truth(one)) is not None:
                        return other if known == (op.name == "and") else one
            case Apply(name="lt" | "le" | "gt" | "ge", args=(a, b)):
                return self._fold_order(op.name, a, b)
        return None

    def _fold_cast(self, ref: Ref, dtype: torch.dtype) -> Ref | None:
        source = self.ops[ref]
        if source.dtype == dtype:
            return ref
        if isinstance(source, Constant) and not sizes.is_symbolic(source.value) and dtype.is_floating_point:
            return self.constant(source.value, dtype)
        if isinstance(source, Cast) and dtype in dtypes.HALVES and self.dtype(source.args[0]) == dtype:
            return source.args[0]
        return None

    def _fold_order(self, name: str, a: Ref, b: Ref) -> Ref | None:
        """Positions are compared as indices, which are narrower and whose ranges are known."""
        indices = []
        for op in (self.ops[a], self.ops[b]):
            if isinstance(op, Position):
                indices.append(op.index)
            elif isinstance(op, Constant) and type(op.value) is int and abs(op.value) < 1 << 16:
                indices.append(Index((), op.value))
            else:
                return None
        lesser, greater = indices if name in ("lt", "le") else indices[::-1]
        return self.below(lesser - greater, int(name in ("le", "ge")))
