"""Take a kernel apart around its products, so that a library can do those.

    before    kernels that write each operand to a workspace, unless it is already a strided matrix in memory
    calls     the library's products, each with its bias
    after     a kernel for the effects, which reads the sums. There is none if the calls have written every result.

The library rounds a half-precision sum only where eager does. Any other is passed on in float32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.axes import tidy_loops
from fuser.kernel.body import Body
from fuser.kernel.extraction import Extraction, Workspace
from fuser.kernel.ir import Apply, Assert, Cast, Derivation, KernelIR, Load, Ref, Rounding, Store
from fuser.kernel.products import Product, Products, outer_effects, points
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Axis, Index, extent_of
from fuser.symbolic.sizes import Shape, Size, typical

Dimensions: TypeAlias = Sequence[Sequence[Axis]]  # for each dimension of a tensor, its axes, the outermost first


class Location(NamedTuple):
    """Where a value lies, for each point of some axes."""

    buffer: Buffer
    at: Index


class StridedTensor(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size


class LibraryCall(NamedTuple):
    left: StridedTensor
    right: StridedTensor
    result: StridedTensor
    bias: StridedTensor | None


def take_apart(products: Products) -> KernelParts:
    """A library adds a bias only to each column, so the side that becomes the columns may decide what is copied."""
    return min(map(KernelParts, (products, products.transposed())), key=lambda parts: parts.workspace_bytes)


class KernelParts:
    def __init__(self, products: Products) -> None:
        self.products, self.kernel = products, products.kernel
        self.workspaces: list[Workspace] = []
        self._effects = outer_effects(self.kernel)  # that are left for `after`
        self._stages: dict[frozenset[Axis], Extraction] = {}  # the kernels of `before`, by their axes
        self._staged: dict[tuple[object, ...], Location] = {}
        self._sums: dict[Ref, Callable[[Body], Ref]] = {}  # how `after` reads each
        self.calls = [self._call(*each) for each in self._joined()]
        for depth in products.by_depth:
            for check in (*products.checks(depth, of_left=True), *products.checks(depth, of_left=False)):
                self._stage(self.kernel.varies[check]).take([check])

    @property
    def workspace_bytes(self) -> int:
        return sum(typical(each.length) * each.buffer.dtype.itemsize for each in self.workspaces)

    @functools.cached_property
    def before(self) -> list[KernelIR]:
        return [self._finished(stage, axes) for axes, stage in self._stages.items()]

    @functools.cached_property
    def after(self) -> list[KernelIR]:
        (extraction := Extraction(self.kernel, self._sums)).take(self._effects)
        return [self._finished(extraction, set(self.kernel.axes) - self.kernel.contracted)] if self._effects else []

    def _joined(self) -> Iterator[tuple[list[Product], Axis]]:
        """The products of each call, and a new axis that counts them as part of the columns.

        There is usually one. But a rotary embedding splits a product in two, and the library must see the weight whole.
        """
        alike: dict[object, list[Product]] = {}
        for product in self.products.products:
            ((left, right),) = product.pairs
            place = self._place([right])
            key = (left, product.axes, place.buffer, place.at.terms) if place else product.ref
            alike.setdefault(key, []).append(product)
        number = max(axis.number for axis in self.kernel.axes) + 1
        for family in alike.values():
            family.sort(key=lambda each: typical(self.kernel.body[each.pairs[0][1]].index.constant))
            piece = Axis(number, len(family))
            place = self._place([each.pairs[0][1] for each in family], piece)
            if place and self._strided(place, [_ordered([*self.products.columns, piece], [place])]):
                yield family, piece
            else:
                yield from (([each], Axis(number, 1)) for each in family)

    def _call(self, family: Sequence[Product], piece: Axis) -> LibraryCall:
        kernel, lefts, rights = self.kernel, [family[0].pairs[0][0]], [each.pairs[0][1] for each in family]
        left, right = self._place(lefts), self._place(rights, piece)
        stores = (kernel.body[ref] for ref in self._effects)
        written = next((Location(op.buffer, op.index) for op in stores if isinstance(op, Store)), None)
        batch = [_ordered(self.products.batch, [left, right, written])] if self.products.batch else []
        rows, depth = _ordered(self.products.rows, [left, written]), _ordered(family[0].axes, [left, right])
        columns = _ordered([*self.products.columns, piece], [right, written])

        dtype, sums, bias = kernel.body[lefts[0]].dtype, [each.ref for each in family], None
        rounding = min(kernel.contracts[ref].rounding for ref in sums) if dtype.itemsize < 4 else Rounding.AT_ONCE
        biased = [found for ref in sums if (found := self._with_bias(ref, dtype))]
        if len(biased) == len(sums) and not batch and rounding >= Rounding.LATE:
            sums, bias = [total for total, _ in biased], self._operand([each for _, each in biased], piece, [columns])
        elif rounding != Rounding.AT_ONCE:
            dtype = torch.float32
        factors = (
            self._operand(lefts, piece, [*batch, rows, depth]),
            self._operand(rights, piece, [*batch, depth, columns]),
        )
        return LibraryCall(*factors, self._result(sums, piece, [*batch, rows, columns], dtype), bias)

    def _with_bias(self, product: Ref, dtype: torch.dtype) -> tuple[Ref, Ref] | None:
        """If all that is done with a product is to add a value of `dtype` to each column: that sum, and that value."""
        body, users = self.kernel.body, [ref for ref, op in enumerate(self.kernel.body) if product in op.uses]
        match [body[ref] for ref in users]:
            case [Apply(name="add", args=(first, second))]:
                bias = second if first == product else first
                bias = body[bias].args[0] if isinstance(body[bias], Cast) and body[bias].dtype != dtype else bias
                varies, needed = self.kernel.varies[bias], self.kernel.needed_for([bias])
                is_a_row = varies and varies <= set(self.products.columns)
                if is_a_row and body[bias].dtype == dtype and self.kernel.contracts.keys().isdisjoint(needed):
                    return users[0], bias
        return None

    def _place(self, refs: Sequence[Ref], piece: Axis | None = None) -> Location | None:
        """If the values are plain loads, at even steps in one buffer. `piece` picks among them."""
        loads = [op for ref in refs if isinstance(op := self.kernel.body[ref], Load) and not op.args]
        if len(loads) < len(refs) or not loads[0].index.is_affine or loads[0].buffer.by_value:
            return None
        first, step = loads[0], sizes.sub(loads[:2][-1].index.constant, loads[0].index.constant)
        if any(op != replace(first, index=first.index + sizes.mul(step, i)) for i, op in enumerate(loads)):
            return None
        return Location(first.buffer, first.index + Index.of(piece) * step if piece else first.index)

    def _strided(self, place: Location, dimensions: Dimensions) -> StridedTensor | None:
        """None if some dimension's elements do not lie at even steps, going up."""
        strides = tuple(place.at.coefficient(axes[-1]) if axes else 1 for axes in dimensions)
        for axes, stride in zip(dimensions, strides):
            steps = (sizes.mul(stride, extent_of(axes[position + 1 :])) for position in range(len(axes)))
            if list(steps) != list(map(place.at.coefficient, axes)) or not self.kernel.facts.at_most(0, stride):
                return None
        return StridedTensor(place.buffer, tuple(map(extent_of, dimensions)), strides, place.at.constant)

    def _operand(self, refs: Sequence[Ref], piece: Axis, dimensions: Dimensions) -> StridedTensor:
        place = self._place(refs, piece)
        if not (found := place and self._strided(place, dimensions)):
            if (key := (*refs, *map(tuple, dimensions))) not in self._staged:
                self._staged[key] = self._write(refs, piece, dimensions)
            found = self._strided(self._staged[key], dimensions)
        assert found is not None
        return found

    def _write(self, refs: Sequence[Ref], piece: Axis, dimensions: Dimensions) -> Location:
        """Compute an operand into a workspace, whose matrices lie as its largest source does."""
        kernel, varies = self.kernel, frozenset[Axis]().union(*(self.kernel.varies[ref] for ref in refs))
        batch, sides = [axes for axes in dimensions[:-2] if not varies.isdisjoint(axes)], dimensions[-2:]
        loads = [op for ref in kernel.needed_for(refs) if isinstance(op := kernel.body[ref], Load)]
        for largest in sorted(loads, key=lambda op: -points(kernel.along(op.index)))[:1]:
            sides = sorted(sides, key=lambda axes: -min(_step(largest.index, axis) for axis in axes))
        axes = [axis for each in (*batch, *sides) for axis in each]
        workspace, stage = self._workspace(kernel.body[refs[0]].dtype, axes), self._stage(set(axes) - {piece})
        for number, value in enumerate(stage.take(refs)):
            at = _of_piece(workspace.index, piece, number, kernel.facts)
            stage.body.add(Store(dtype=workspace.buffer.dtype, args=(value,), index=at, buffer=workspace.buffer))
        return Location(workspace.buffer, workspace.index)

    def _result(self, sums: Sequence[Ref], piece: Axis, dimensions: Dimensions, dtype: torch.dtype) -> StridedTensor:
        """Where the library writes: in one of the kernel's own results if it can, and else in a workspace."""
        if not (place := self._take_store(sums[0], dimensions, dtype) if len(sums) == 1 else None):
            workspace = self._workspace(dtype, [axis for axes in dimensions for axis in axes])
            place = Location(workspace.buffer, workspace.index)
        for number, ref in enumerate(sums):
            load = Load(dtype=dtype, index=_of_piece(place.at, piece, number, self.kernel.facts), buffer=place.buffer)
            self._sums[ref] = functools.partial(_read, load, self.kernel.body[ref].dtype)
        found = self._strided(place, dimensions)
        assert found is not None
        return found

    def _take_store(self, total: Ref, dimensions: Dimensions, dtype: torch.dtype) -> Location | None:
        """Find a store of `total` that the library can do, and take it off the effects.

        It then comes before the other effects. So it must not be to memory whose old contents those may read, as an
        argument is, or a result that has taken a checked operand's memory.
        """
        body = self.kernel.body
        has_checks = any(isinstance(body[ref], Assert) for ref in self._effects)
        for ref in self._effects:
            if type(op := body[ref]) is not Store or op.dtype != dtype or not op.index.is_affine:
                continue
            is_total = op.args[0] == total or body[op.args[0]] == Cast(dtype=dtype, args=(total,))
            is_safe = (op.buffer.fresh and not has_checks) or len(self._effects) == 1
            found = self._strided(place := Location(op.buffer, op.index), dimensions)
            if is_total and is_safe and found and 1 in found.strides[-2:]:
                self._effects.remove(ref)
                return place
        return None

    def _workspace(self, dtype: torch.dtype, axes: Sequence[Axis]) -> Workspace:
        self.workspaces.append(Workspace(f"matrix{len(self.workspaces)}", dtype, axes))
        return self.workspaces[-1]

    def _stage(self, axes: Iterable[Axis]) -> Extraction:
        return self._stages.setdefault(frozenset(axes), Extraction(self.kernel))

    def _finished(self, extraction: Extraction, axes: frozenset[Axis] | set[Axis]) -> KernelIR:
        kernel, lengths = self.kernel, {each.buffer: each.length for each in self.workspaces}
        kept, reach = tuple(axis for axis in kernel.axes if axis in axes), kernel.reach.union(lengths.values())
        outline = replace(kernel, axes=kept, body=(), elements={**kernel.elements, **lengths}, reach=reach)
        return tidy_loops(extraction.body.finish(replace(outline, derivation=Derivation.AROUND_A_LIBRARY)))


def _step(at: Index, axis: Axis) -> float:
    return abs(typical(at.coefficient(axis))) or float("inf")


def _ordered(axes: Iterable[Axis], places: Iterable[Location | None]) -> list[Axis]:
    """As they lie in the first of `places` that there is."""
    at = next((place.at for place in places if place), Index())
    return sorted((axis for axis in axes if axis.extent != 1), key=lambda axis: -_step(at, axis))


def _of_piece(at: Index, piece: Axis, number: int, facts: Facts) -> Index:
    return at.replace({piece: Index((), number)}, facts)


def _read(load: Load, dtype: torch.dtype, body: Body) -> Ref:
    return body.cast(body.add(load), dtype)
