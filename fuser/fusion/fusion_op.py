"""FusionOp: some anchors in one iteration space, with the offset of everything that they read and write."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser.graph.ir import Node, Value
from fuser.graph.primitives.kinds import ALONE, IN_ORDER
from fuser.graph.views import fills_its_span
from fuser.groups.buffer import Buffer
from fuser.groups.group import OpLoweringGroup, covered_nodes, make_group
from fuser.groups.space import Space
from fuser.kernel.axes import MOST_PRODUCTS
from fuser.kernel.ir import KernelIR, Load
from fuser.kernel.lower import lower
from fuser.kernel.products import as_products, outer_effects
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Atom, Axis, Index, Terms, dot, flatten
from fuser.symbolic.route import Route

MOST_BUFFERS, MOST_OPS = 48, 800  # Past these a kernel spills registers, and takes long to compile.
DIFFERENT_AXES = "they reduce over different axes"


class BufferAccess(NamedTuple):
    buffer: Value
    offset: Index


@dataclass(frozen=True, eq=False)
class FusionOp:
    """Some anchors, which are stores and assignments, that can run as one kernel.

    Take a kernel over `[row, column]` that reduces along `column`. An anchor can be one of three kinds:

    - it writes an element for each point, as a norm's result does, and so uses all the axes;
    - it writes an element for each row, as the norm's mean does, and so uses all but the reduced axes;
    - it writes an element for each column, as a weight's gradient does, and so uses all but the `crossed` axes.

    A product's space is that of its result. The axis that it sums over is not in that space, so what it reads along
    that axis is listed apart, in `operands`.
    """

    anchors: tuple[Node, ...]
    space: Space
    reads: tuple[BufferAccess, ...]
    writes: tuple[BufferAccess, ...]
    ops: int
    crossed: frozenset[Axis] = frozenset()  # the axes of its reductions across the rows, such as `row` above
    products: int = 0  # how many accumulators its products take
    operands: tuple[BufferAccess, ...] = ()  # Each offset is that of the sum's first term.
    sides: frozenset[frozenset[Axis]] = frozenset()  # its products' row axes, and their column axes

    def along(self, route: Route) -> FusionOp:
        def moved(accesses: Sequence[BufferAccess]) -> tuple[BufferAccess, ...]:
            return tuple(BufferAccess(buffer, route(at)) for buffer, at in accesses)

        return replace(
            self,
            space=self.space.along(route),
            reads=moved(self.reads),
            writes=moved(self.writes),
            crossed=frozenset(route.axes(self.crossed)),
            operands=moved(self.operands),
            sides=frozenset(frozenset(route.axes(side)) for side in self.sides),
        )


@dataclass(frozen=True)
class Refusal:
    """Why two FusionOps stay apart."""

    first: Node
    second: Node
    reason: str


def _scatters(anchor: Node) -> bool:
    return "route" in anchor.attrs


def is_a_top(anchor: Node) -> bool:
    """Whether it writes only the start of each row that its loops walk, as `topk` does."""
    source = anchor.inputs[-1]
    if source.node and source.op == "sort":
        return source.shape != source.node.inputs[0].shape
    return "padded" in anchor.attrs and source.op != "reduce"


@sizes.memoised
def _without_divisions(axes: tuple[Axis, ...], offsets: tuple[Index, ...], facts: Facts) -> Route:
    route = Route(facts, axes)
    route.remove_divisions(offsets)
    return route


def group_of(anchor: Node, facts: Facts) -> tuple[OpLoweringGroup, list[Value], list[Node]]:
    """The group of one anchor alone, its buffers, and the nodes that its space places."""
    source = anchor.inputs[-1]
    reduction = source.node if source.op in ("reduce", *IN_ORDER) else None
    shape = list(reduction.inputs[0].shape if reduction else source.shape)
    if source.op == "reduce_scans":  # Its terms are written out.
        shape.pop()
    for dim, length in anchor.attrs.get("padded", ()):  # See `fuser.passes.top_rows`.
        shape[dim] = length
    axes = [Axis(number, size) for number, size in enumerate(shape)]
    reduced = [axes[dim] for dim in reduction.attrs["axes"]] if reduction else []
    at = tuple(Index.of(axis) for axis in axes if axis not in reduced or source.op in IN_ORDER)
    alignment = {reduction: tuple(map(Index.of, axes)), anchor: at} if reduction else {anchor: at}
    space = Space(frozenset(axis for axis in reduced if axis.extent != 1), alignment)
    return *make_group([anchor], space, [anchor.output] if anchor.op == "store" else [], facts), list(alignment)


def pattern(anchor: Node, facts: Facts, lowered: dict[str, KernelIR]) -> FusionOp:
    """One store or assignment, with the pure ops that it takes in. `lowered` caches kernels by their text."""
    group, buffers, placed = group_of(anchor, facts)
    if group.text not in lowered:
        lowered[group.text] = lower(group)
    kernel = lowered[group.text]
    buffer_of = {argument.buffer: buffer for argument, buffer in zip(group.arguments, buffers)}
    reads, operands = (
        tuple(dict.fromkeys(BufferAccess(buffer_of[buffer], offset) for buffer, offset in loads))
        for loads in _loads(kernel)
    )
    space = Space(group.space.reduced, dict(zip(placed, group.space.alignment.values())))  # under its axes' numbers
    place = Index() if _scatters(anchor) else dot(space.alignment[anchor], anchor.output.strides or ())
    written = BufferAccess(anchor.output, place)

    unit = FusionOp((anchor,), space, reads, (written,), len(kernel.body))
    if kernel.is_alone:  # It joins nothing, so only what it reads matters.
        read = (each for each in (*reads, *operands) if each.buffer is not anchor.output)
        return replace(unit, reads=tuple(BufferAccess(each.buffer, Index()) for each in read))
    if kernel.contracts:
        # Several are the parts of one product, which `sink_products` has put here. They leave no room for more.
        # Nor does Winograd's way, which has loops of its own.
        first, *others = kernel.contracts.values()
        products, found = MOST_PRODUCTS if others or first.transformed else 1, as_products(kernel)
        sides = frozenset(map(frozenset, (found.rows, found.columns)))
        unit = replace(unit, products=products, operands=operands, sides=sides)
    return unit.along(_without_divisions(space.axes, tuple(each.offset for each in reads), facts))


def _loads(kernel: KernelIR) -> tuple[list[tuple[Buffer, Index]], list[tuple[Buffer, Index]]]:
    """What a pattern reads at each point, and what its products' operands read."""
    loads = {ref: op for ref, op in enumerate(kernel.body) if isinstance(op, Load)}
    if not kernel.contracts:
        return [(op.buffer, op.index) for op in loads.values()], []
    at_points = set(kernel.needed_for(outer_effects(kernel), kernel.contracts.__contains__))
    in_operands = set(kernel.needed_for(kernel.contracts)) | (loads.keys() - at_points)
    first_term: dict[Atom, Index] = dict.fromkeys(kernel.contracted, Index())
    return (
        [(op.buffer, op.index) for ref, op in loads.items() if ref in at_points],
        [(op.buffer, op.index.replace(first_term, kernel.facts)) for ref, op in loads.items() if ref in in_operands],
    )


def hazards(writer: FusionOp, reader: FusionOp) -> Iterator[tuple[BufferAccess, BufferAccess]]:
    """Each write with each read of the same memory. In one kernel, the two must be at the same element."""
    written = {each.buffer.memory: each for each in writer.writes}
    return ((written[read.buffer.memory], read) for read in reader.reads if read.buffer.memory in written)


@sizes.memoised
def _routes(
    ours: tuple[Axis, ...], theirs: tuple[Axis, ...], pairs: tuple[tuple[Terms, Terms], ...], facts: Facts
) -> tuple[Route, Route]:
    """Two routes. The first renumbers `theirs`, so that none is among `ours`. The second merges the two sets of axes.

    Each pair holds the terms of an offset over `ours` and of one over `theirs`, which should become equal.
    """
    apart = Route(facts, [*ours, *theirs])
    apart.mapping = {axis: Index.of(apart.new_axis(axis.extent)) for axis in theirs}
    theirs = tuple(apart.axes(theirs))
    route = Route(facts, [*ours, *theirs])
    for x, y in pairs:
        route.match(Index(x), apart(Index(y)), ours, theirs)
    left, right = route.axes(ours), route.axes(theirs)
    route.match(
        flatten([x for x in left if x not in right]), flatten([y for y in right if y not in left]), ours, theirs
    )
    return apart, route


def _align(a: FusionOp, b: FusionOp, facts: Facts) -> tuple[FusionOp, FusionOp]:
    """Put both in one space.

    Axes are matched first by the buffers that one writes and the other reads, then by those that both read, and last
    by their extents alone.
    """
    pairs = [(write.offset, read.offset) for write, read in hazards(a, b)]
    pairs += [(read.offset, write.offset) for write, read in hazards(b, a)]
    both = (*itertools.product(a.reads, b.reads), *itertools.product(a.operands, b.operands))
    shared = [(x.offset, y.offset) for x, y in both if x.buffer is y.buffer]
    pairs += sorted(shared, key=lambda pair: -len(pair[0].terms))
    strides = dict.fromkeys((x.terms, y.terms) for x, y in pairs)  # Where an access starts matches no axes.
    apart, route = _routes(a.space.axes, b.space.axes, tuple(strides), facts)
    is_moved = not route.mapping.keys().isdisjoint(a.space.axes)  # It seldom is, and may hold many patterns by now.
    return a.along(route) if is_moved else a, b.along(apart).along(route)


def _extents(axes: Sequence[Axis]) -> str:
    return f"[{', '.join(sizes.show(axis.extent) for axis in axes)}]"


def _scan_orders(unit: FusionOp) -> Iterator[Index]:
    return (at[node.attrs["axes"][0]] for node, at in unit.space.alignment.items() if node.op in IN_ORDER)


def conflict(a: FusionOp, b: FusionOp) -> str | None:
    """What stops two FusionOps, already in one space, from running side by side at each point."""
    for one, other in ((a, b), (b, a)):
        scattered = {anchor.output.memory for anchor in one.anchors if _scatters(anchor)}
        if any(access.buffer.memory in scattered for access in (*other.reads, *other.writes)):
            return "one scatters to memory that the other reads or writes"
        if scattered and (other.space.reduced or other.products):
            return "one scatters and the other reduces"
        if {each.buffer.memory for each in one.writes} & {each.buffer.memory for each in other.operands}:
            return "one writes an operand of the other's product"
    for write, read in (*hazards(a, b), *hazards(b, a)):
        if write.offset != read.offset or read.buffer not in (write.buffer, write.buffer.base):
            return "one reads elements other than those that the other writes at the same point"
    for one, other in ((a, b), (b, a)):
        tops = {anchor.output for anchor in one.anchors if is_a_top(anchor)}
        readers = (anchor for anchor in other.anchors if tops and "padded" not in anchor.attrs)
        if any(not tops.isdisjoint(node.inputs) for node in covered_nodes(list(readers))):
            return "one reads the top of the other's sorted rows in loops of its own"
    return None


def _obstacle(a: FusionOp, b: FusionOp) -> str | None:
    if reason := conflict(a, b):
        return reason
    if any(anchor.inputs[-1].op in ALONE for anchor in (*a.anchors, *b.anchors)):
        return "one is a grouped or a recurrent product"
    reduced = a.space.reduced | b.space.reduced
    if reduced and (a.products or b.products):
        return "one reduces, and the other is a product"
    if a.products + b.products > MOST_PRODUCTS:
        return "the kernel would have too many products"
    if a.products and b.products and a.sides != b.sides:
        return "their products have different rows or columns"
    if a.space.reduced and b.space.reduced and a.space.reduced != b.space.reduced:
        return DIFFERENT_AXES
    if len({*_scan_orders(a), *_scan_orders(b)}) > 1:
        return "they scan in different orders"
    everything = {*a.space.axes, *b.space.axes}
    if any(set(each.space.axes) not in (everything, everything - reduced) for each in (a, b)):
        return f"cannot prove that loops {_extents(a.space.axes)} and {_extents(b.space.axes)} are the same"
    return None


def fuse(
    a: FusionOp, b: FusionOp, facts: Facts, obstacle: Callable[[FusionOp, FusionOp], str | None] = _obstacle
) -> FusionOp | Refusal:
    """`obstacle` is given the two in one space, and returns a reason to keep them apart or None.

    If it lets both reduce over different axes, those of `a` become the rows, and those of `b` cross them.
    """

    def refusal(reason: str) -> Refusal:
        return Refusal(a.anchors[-1], b.anchors[-1], reason)

    if a.anchors[0].output.device != b.anchors[0].output.device:
        return refusal("they are on different devices")
    buffers = {access.buffer for each in (a, b) for access in (*each.reads, *each.writes, *each.operands)}
    if len(buffers) > MOST_BUFFERS or a.ops + b.ops > MOST_OPS:
        return refusal("the kernel would be too large")
    left, right = _align(a, b, facts)
    if reason := obstacle(left, right):
        return refusal(reason)
    space = Space(left.space.reduced or right.space.reduced, {**left.space.alignment, **right.space.alignment})
    crossed = left.crossed if right.space.reduced == space.reduced else right.space.reduced
    reads, writes = tuple(dict.fromkeys((*left.reads, *right.reads))), (*left.writes, *right.writes)
    products = a.products + b.products, (*left.operands, *right.operands), left.sides or right.sides
    return FusionOp((*a.anchors, *b.anchors), space, reads, writes, a.ops + b.ops, crossed, *products)


def overwritable(unit: FusionOp, results: Sequence[Value]) -> Iterator[Value]:
    """The operands whose memory a pointwise kernel's one result could take: each is read just where that is written."""
    anchors = unit.anchors
    if len(results) != 1 or any(a.op != "store" or a.inputs[0].op in ("reduce", *IN_ORDER) for a in anchors):
        return
    result, place = next(each for each in unit.writes if each.buffer is results[0])
    elsewhere = {*(read.buffer for read in unit.reads if read.offset != place), *(each.output for each in anchors)}
    elsewhere.update(each.buffer for each in unit.operands)
    for buffer in dict.fromkeys(read.buffer for read in unit.reads if read.buffer not in elsewhere):
        is_alike = (buffer.dtype, buffer.device, buffer.numel) == (result.dtype, result.device, result.numel)
        if is_alike and fills_its_span(buffer) and fills_its_span(result):
            yield buffer
