"""Lower a group to a kernel, by asking each store for its value at its place in the loops.

A value is computed wherever it is asked for, so movement ops become index arithmetic. A half-precision value stays in
float32 until it is stored, cast, or meets a discontinuous op.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch

from fuser.graph.primitives import dtypes
from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.graph.primitives.movement import MOVEMENT, Point
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.groups.group import GroupOp, OpLoweringGroup
from fuser.kernel.body import Body
from fuser.kernel.ir import (
    Assert,
    Contract,
    Groups,
    KernelIR,
    Load,
    Part,
    Position,
    Reduce,
    Ref,
    Rounding,
    Scan,
    Scatter,
    Sort,
    Store,
    UserScan,
)
from fuser.kernel.recurrences import write_recurrence
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, Indirect, dot, extent_of
from fuser.symbolic.sizes import Shape, Size


def lower(group: OpLoweringGroup) -> KernelIR:
    lowering = _Lowering(group)
    for op in group.ops:
        if op.op in ("store", "assign"):
            lowering.write(op)
    counts = {sizes.product(known.shape) for known in group.shapes.values()}
    spans = {sizes.total(map(sizes.mul, group.shape(each.value), each.strides)) for each in group.arguments}
    elements = {
        buffer: sizes.product(size for size, stride in zip(group.shape(value), strides) if stride != 0)
        for value, buffer, strides in group.arguments
    }
    # Where a leaf's rows have one element, a reduction across them is the only one left.
    reduced = group.space.reduced or next((op.axes for op in lowering.body.ops if isinstance(op, Reduce)), frozenset())
    reduced = frozenset() if group.is_attention else reduced
    axes = lowering.of_recurrence or (*lowering.of_groups, *group.space.axes, *lowering.contracted.values())
    empty = KernelIR(group.name, axes, reduced, (), group.facts, frozenset(counts | spans), elements)
    return lowering.body.finish(replace(empty, is_recurrent=bool(lowering.of_recurrence)))


class _Lowering:
    """`guard` is true wherever `at` lies inside the value; it is not when a concatenation asks all of its pieces."""

    def __init__(self, group: OpLoweringGroup) -> None:
        self.group, self.body = group, Body(group.facts)
        self.producers = {op.result: op for op in group.ops}
        self.arguments = {each.value: each for each in group.arguments}
        self.always = self.body.constant(True, torch.bool)
        self.known: dict[tuple[int, Point, Ref], Ref] = {}
        self.anchors: dict[int, Ref] = {}
        # Products of one depth and type share an axis, and so can share an operand.
        self.contracted: dict[tuple[Size, torch.dtype], Axis] = {}
        self.of_groups: list[Axis] = []  # the batch axis of a grouped product whose result lacks it
        self.of_recurrence: tuple[Axis, ...] = ()  # all of its axes

    def write(self, op: GroupOp) -> None:
        at = self.group.space.alignment[op.result]
        if "route" in op.attrs:
            self.anchors[op.result] = self.scatter(op, at)
            return
        argument = self.arguments.get(op.inputs[0] if op.op == "assign" else op.result)
        if argument and (source := self.producers.get(op.inputs[-1])) and source.op == "recurrence":
            self.of_recurrence = write_recurrence(self.group, self.body, source, argument, self.value)
            return
        inside = self.inside(op.inputs[-1], at)
        ref = self.value(op.inputs[-1], at, inside)
        if argument:
            # Later ops here must see the very number that other kernels will read.
            ref = self.body.cast(ref, argument.buffer.dtype)
            index, args = dot(at, argument.strides), (ref,) if inside == self.always else (ref, inside)
            self.body.add(Store(dtype=argument.buffer.dtype, args=args, index=index, buffer=argument.buffer))
        elif any(each.op == "assign" and op.result in each.inputs for each in self.group.ops):
            ref = self.body.cast(ref, self.group.dtypes[op.result])
        self.anchors[op.result] = ref

    def inside(self, value: int, at: Point) -> Ref:
        """Whether a value has an element at its place in the loops. A sorted row's top is shorter than its loop."""
        if not any(op.op == "sort" or "padded" in op.attrs for op in self.group.ops):
            return self.always
        cut = ((index, size) for index, size in zip(at, self.group.shape(value)) if extent_of(index.axes) != size)
        return functools.reduce(functools.partial(self.body.compute, "and"), starmap(self.body.below, cut), self.always)

    def scatter(self, op: GroupOp, origin: Point) -> Ref:
        """If no step of its route can fail, an element whose index is out of range is neither read nor written."""
        body, (target, *indices, source), at = self.body, op.inputs, origin
        strides = sizes.contiguous_strides(self.group.shape(source))
        number, in_range = body.add(Position(dtype=torch.int64, index=dot(at, strides))), self.always
        gathers = [dict(attrs) for name, _, _, attrs in op.attrs["route"] if name == "gather"]
        for name, shape, operand_shape, attrs in op.attrs["route"]:
            if name == "gather":
                at, in_range = self.follow(dict(attrs), indices, operand_shape, at, in_range, writes=True)
            else:
                at = MOVEMENT[name](at, dict(attrs), shape, operand_shape, self.group.facts)
        ref = self.value(source, origin, self.always if any(each["failure"] for each in gathers) else in_range)
        _, buffer, strides = self.arguments[target]
        args = body.cast(ref, buffer.dtype), in_range, number
        body.add(
            Scatter(dtype=buffer.dtype, args=args, index=dot(at, strides), buffer=buffer, kind=op.attrs["combine"])
        )
        return ref

    def value(self, value: int, at: Point, guard: Ref) -> Ref:
        if value in self.anchors:  # Fusion has made sure that `at` is its own place.
            return self.anchors[value]
        at = tuple(Index() if size == 1 else index for index, size in zip(at, self.group.shape(value)))
        if (key := (value, at, guard)) not in self.known:
            op = self.producers.get(value)
            self.known[key] = self.evaluate(op, at, guard) if op else self.load(value, at, guard)
        return self.known[key]

    def rounded(self, value: int, at: Point, guard: Ref) -> Ref:
        return self.body.cast(self.value(value, at, guard), self.group.dtypes[value])

    def load(self, value: int, at: Point, guard: Ref) -> Ref:
        _, buffer, strides = self.arguments[value]
        index, shape = dot(at, strides), self.group.shape(value)
        is_safe = index == Index() and self.group.facts.less(0, sizes.product(shape))
        return self.body.add(Load(dtype=buffer.dtype, args=() if is_safe else (guard,), index=index, buffer=buffer))

    def evaluate(self, op: GroupOp, at: Point, guard: Ref) -> Ref:
        body, group, dtype = self.body, self.group, self.group.dtypes[op.result]
        if op.op in MOVEMENT:
            (source,) = op.inputs
            moved = MOVEMENT[op.op](at, op.attrs, group.shape(op.result), group.shape(source), group.facts)
            return self.value(source, moved, guard)
        match op.op:
            case "full":
                return body.constant(op.attrs["value"], dtype)
            case "iota":
                return body.add(Position(dtype=torch.int64, index=at[0]))
            case "narrow":
                return self.value(op.inputs[0], at, guard)
            case "cast":
                widens = dtype.is_floating_point and dtype.itemsize >= 4
                return body.cast((self.value if widens else self.rounded)(op.inputs[0], at, guard), dtype)
            case "checked":
                # A condition that is the same for every element may be tested outside their loop, which may be empty.
                has_elements = body.below(Index(), sizes.product(group.shape(op.result)))
                reached = body.compute("and", guard, has_elements)
                self.check(self.value(op.inputs[1], at, guard), reached, op.attrs["failure"])
                return self.value(op.inputs[0], at, guard)
            case "select":
                return body.select(*(self.value(each, at, guard) for each in op.inputs))
            case "concat":
                return self.concat(op, at, guard)
            case "gather":
                source, *indices = op.inputs
                return self.value(source, *self.follow(op.attrs, indices, group.shape(source), at, guard))
            case "contract":
                return self.contract(op, at, guard)
            case "scan":
                operand, place = self.value(op.inputs[0], at, guard), at[op.attrs["axes"][0]]
                scan = Scan(dtype=dtype, args=(operand,), index=place, kind=op.attrs["kind"])
                return body.add(scan) if group.space.reduced else operand
            case "grouped_contract":
                return self.grouped_contract(op, at)
            case "user_scan":
                terms, place = tuple(self.value(each, at, guard) for each in op.inputs), at[op.attrs["axes"][0]]
                scan = UserScan(dtype=body.dtype(terms[0]), args=terms, index=place, combiner=op.attrs["combiner"])
                return self.part(op, scan, terms)
            case "sort":
                return self.sort(op)
            case "reduce_scans":
                (source,), reduction = op.inputs, REDUCTIONS[op.attrs["kind"]]
                written_out = [self.value(source, (*at, Index((), i)), guard) for i in range(group.shape(source)[-1])]
                first = body.constant(reduction.identity(dtype), dtype)
                return functools.reduce(functools.partial(body.compute, reduction.combine), written_out, first)
            case "reduce":
                place = group.space.alignment[op.result]
                inside = self.inside(op.inputs[0], place)
                operand = self.value(op.inputs[0], place, inside)
                if inside != self.always:
                    operand = body.select(
                        inside, operand, body.constant(REDUCTIONS[op.attrs["kind"]].identity(dtype), dtype)
                    )
                axes = frozenset[Axis]().union(*(place[dim].axes for dim in op.attrs["axes"]))
                return (
                    body.add(Reduce(dtype=dtype, args=(operand,), kind=op.attrs["kind"], axes=axes))
                    if axes
                    else operand
                )
        fetch = self.rounded if ELEMENTWISE[op.op].jumps else self.value
        return body.compute(op.op, *(fetch(each, at, guard) for each in op.inputs), rough="rough" in op.attrs)

    def part(self, op: GroupOp, scan: Scan, of_one_element: tuple[Ref, ...]) -> Ref:
        position = op.attrs["part"]
        if not scan.index.axes:
            return of_one_element[position]
        return self.body.add(Part(dtype=self.group.dtypes[op.result], args=(self.body.add(scan),), position=position))

    def sort(self, op: GroupOp) -> Ref:
        at, (axis,) = self.group.space.alignment[op.result], op.attrs["axes"]
        keys, count = self.value(op.inputs[0], at, self.always), self.group.shape(op.result)[axis]
        how = {name: op.attrs[name] for name in ("kind", "descending", "most")}
        sort = Sort(dtype=self.body.dtype(keys), args=(keys,), index=at[axis], count=count, **how)
        return self.part(op, sort, (keys, self.body.constant(0, torch.int64)))

    def grouped_contract(self, op: GroupOp, at: Point) -> Ref:
        """It has a kernel to itself. Its operands are read as if every group took all of them."""
        (left, right, ends), (*_, row, column), ragged = op.inputs, at, op.attrs["ragged"]
        number, dtype = max(axis.number for axis in self.group.space.axes), self.group.dtypes[left]
        depth = self.contracted[self.group.shape(left)[-1], dtype] = Axis(number + 1, self.group.shape(left)[-1])
        self.of_groups = [Axis(number + 2, self.group.shape(ends)[0])] if ragged == "rows" else []
        k, batch = Index.of(depth), map(Index.of, self.of_groups)
        args = self.rounded(left, (row, k), self.always), self.rounded(right, (*batch, k, column), self.always)
        how = {"tf32": op.attrs["tf32"], "groups": Groups(self.arguments[ends].buffer, ragged, op.attrs["failure"])}
        return self.body.add(Contract(dtype=dtypes.working(dtype), args=args, axes=k.axes, **how))

    def contract(self, op: GroupOp, at: Point, guard: Ref) -> Ref:
        (left, right, *transformed), (*batch, row, column) = op.inputs, at
        depth, k = self.group.shape(left)[-1], Index()
        if depth == 0:
            return self.body.constant(0, self.group.dtypes[op.result])
        if op.result in self.group.space.alignment:
            (k,) = self.group.space.alignment[op.result]
        elif depth != 1:
            number = max((axis.number for axis in (*self.group.space.axes, *self.contracted.values())), default=-1)
            k = Index.of(self.contracted.setdefault((depth, self.group.dtypes[left]), Axis(number + 1, depth)))
        operands = self.rounded(left, (*batch, row, k), guard), self.rounded(right, (*batch, k, column), guard)
        rounding = Rounding.LATE if "rounds_late" in op.attrs else Rounding.AT_ONCE
        rounding = rounding if self.group.dtypes[op.result] == self.group.dtypes[left] else Rounding.NEVER
        product = self.body.contract(operands, k.axes, op.attrs["tf32"], rounding)
        if "strip" not in op.attrs or not isinstance(plain := self.body.ops[product], Contract):
            return product
        buffer = self.arguments[transformed[0]].buffer if transformed else None
        return self.body.add(replace(plain, strip=op.attrs["strip"], is_coded="coded" in op.attrs, transformed=buffer))

    def check(self, ok: Ref, guard: Ref, failure: Failure) -> None:
        ok = self.body.compute("or", ok, self.body.compute("not", guard))
        self.body.add(Assert(dtype=torch.bool, args=(ok,), failure=failure))

    def concat(self, op: GroupOp, at: Point, guard: Ref) -> Ref:
        body, axis = self.body, op.attrs["axis"]
        start: Size = 0
        reached, choices = guard, []
        for position, piece in enumerate(op.inputs):
            end = sizes.add(start, self.group.shape(piece)[axis])
            before_end = self.always if position == len(op.inputs) - 1 else body.below(at[axis], end)
            inside = body.compute("and", reached, before_end)
            if body.truth(inside) is not False:
                choices.append((before_end, self.value(piece, (*at[:axis], at[axis] - start, *at[axis + 1 :]), inside)))
            start, reached = end, body.compute("and", guard, body.compute("not", before_end))
        result = choices.pop()[1] if choices else body.constant(0, self.group.dtypes[op.result])
        for condition, choice in reversed(choices):
            result = body.select(condition, choice, result)
        return result

    def follow(
        self, attrs: Mapping[str, Any], indices: list[int], shape: Shape, at: Point, guard: Ref, writes: bool = False
    ) -> tuple[Point, Ref]:
        """Where a gather's indices lead, and whether that place may be touched. It uses them up.

        A bad index reads element 0, if there is one, and writes nothing. A gather with no `failure` promises that its
        indices are in range wherever its result is used, and they are not checked.
        """
        body = self.body
        zero, point, reachable = body.constant(0, torch.int64), [], guard
        for axis, size in zip(attrs["axes"], shape):
            if axis is not None:
                point.append(at[axis])
                continue
            ref = self.value(indices.pop(0), at, guard)
            wanted = body.ops[ref]
            if attrs["failure"] is None and not writes:
                point.append(wanted.index if isinstance(wanted, Position) else Index.of(Indirect(ref, size)))
                continue
            low_enough = body.compute("lt", ref, body.constant(size, torch.int64))
            if isinstance(wanted, Position):
                low_enough = body.below(wanted.index, size)
            ok = body.compute("and", body.compute("ge", ref, zero), low_enough)
            if attrs["failure"]:
                self.check(ok, guard, attrs["failure"])
            if isinstance(wanted, Position) and body.truth(ok) and not writes:  # Positions may repeat.
                point.append(wanted.index)
            else:
                point.append(Index.of(Indirect(body.select(ok, ref, zero), size)))
                reachable = body.compute("and", reachable, ok if writes else body.below(Index(), size))
        return tuple(point), reachable
