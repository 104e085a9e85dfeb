"""Plan a graph: which anchors share a kernel, and in what order kernels and unfused ops run.

Anchors are taken in graph order. Each tries to join the FusionOps that make what it reads, and then those that read
the same data. Then each that only reduces across the rows of another tries to join that. Last, products that share an
operand try to join.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fuser.fusion.alike import Maker
from fuser.fusion.crossing import obstacle_to_crossing
from fuser.fusion.dag import Dag
from fuser.fusion.failures import fallible_steps, may_fail_after_writing, writes_an_input
from fuser.fusion.fusion_op import DIFFERENT_AXES, FusionOp, Refusal, fuse, overwritable
from fuser.graph.ir import Graph, Node, Value, leaves
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.uses import overwritten_by
from fuser.groups.group import OpLoweringGroup, covered_nodes
from fuser.groups.space import Space
from fuser.runtime.program.records import NO_HINTS, Hints
from fuser.symbolic.sizes import typical

SIBLINGS_TRIED = 4  # the latest readers of a buffer; trying all would take quadratic time


@dataclass(frozen=True, eq=False)
class Fused:
    """One launch. `buffers` are the group's arguments; it makes those in `results`."""

    group: OpLoweringGroup
    buffers: list[Value]
    results: list[Value]
    nodes: list[Node]
    overwritable: list[Value]  # operands whose memory its one result could have

    @property
    def line(self) -> str:
        """The user's line to blame for a failure: that of an op that checks its data, or else that of the last op."""
        nodes = [node for node in self.nodes if node.attrs.keys() & {"failure", "route"}] or self.nodes[::-1]
        return next((node.origin.line for node in nodes if node.origin.line), "")

    @property
    def hints(self) -> Hints:
        """The hints of its last op that has any."""
        given = (node.origin.hints for node in reversed(self.nodes) if node.op != "store")
        return next((each for each in given if each != NO_HINTS), NO_HINTS)


@dataclass(frozen=True)
class FusionPlan:
    steps: list[Fused | Node]
    refusals: list[Refusal]


def plan_fusion(graph: Graph) -> FusionPlan:
    """`place_anchors` must have run."""
    planner = _Planner(graph)
    for node in graph.nodes:
        if KIND_OF[node.op] is Kind.NON_FUSIBLE or node.output.is_buffer:
            planner.add(node)
    planner.join_crossing()
    planner.join_products()
    return planner.finish()


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.dag = graph, Dag()
        self.units: dict[int, FusionOp | Node] = {}
        self.maker: dict[Value, int] = {}
        self.readers: dict[Value, list[int]] = {}  # by memory
        self.last_ordered: list[int] = []
        self.last_barrier: list[int] = []
        self.fallible, self.may_have_failed = fallible_steps(graph), list[int]()
        self.refusals: list[Refusal] = []
        self.alike = Maker(graph.facts)
        self.position = {node: position for position, node in enumerate(graph.nodes)}

    def add(self, node: Node) -> None:
        fusible = KIND_OF[node.op] is not Kind.NON_FUSIBLE
        nodes = covered_nodes([node]) if fusible else [node]
        operands = list(dict.fromkeys(value for each in nodes for value in each.inputs if value.is_buffer))
        is_call = node.op == "call"
        # Any later op may rely on a size that this one learns or checks, and no operand shows that it does.
        is_barrier = node.op == "require" or (is_call and (node.attrs["binds"] or node.attrs["barrier"]))
        is_ordered = is_barrier or (is_call and node.attrs["ordered"])

        before = [self.maker[value] for value in operands if value in self.maker]
        before += [reader for value in overwritten_by(node) for reader in self.readers.get(value.memory, [])]
        if writes_an_input(node):
            before += self.may_have_failed
        vertex = self.dag.add([*before, *self.last_barrier, *(self.last_ordered if is_ordered else [])])
        self.units[vertex] = self.alike.pattern(node, nodes) if fusible else node
        if is_barrier:
            self.last_barrier = [vertex]
        if is_ordered:
            self.last_ordered = [vertex]
        if node in self.fallible:
            self.may_have_failed.append(vertex)
        self.maker |= dict.fromkeys(node.outputs, vertex)
        if fusible:
            for partner in list(self.partners(vertex)):
                self.try_to_fuse(self.dag.find(partner), self.dag.find(vertex))
        for value in operands:
            self.readers.setdefault(value.memory, []).append(vertex)

    def partners(self, vertex: int) -> Iterator[int]:
        """What `vertex` should try to fuse with: the makers of what it reads, and then other readers of that."""
        unit = self.units[vertex]
        assert isinstance(unit, FusionOp)
        largest_first = sorted(dict.fromkeys(read.buffer for read in unit.reads), key=lambda each: -typical(each.numel))
        producers = [self.maker[buffer] for buffer in largest_first if buffer in self.maker]
        # A sibling saves something only by sharing data as large as the work itself.
        axes = frozenset(unit.space.axes)
        whole = dict.fromkeys(read.buffer.memory for read in unit.reads if read.offset.axes == axes)
        siblings = [reader for buffer in whole for reader in self.readers.get(buffer, [])[: -SIBLINGS_TRIED - 1 : -1]]
        yield from dict.fromkeys(map(self.dag.find, [*producers, *siblings]))

    def try_to_fuse(self, *pair: int) -> None:
        first, second = sorted(pair, key=self.dag.rank.__getitem__)
        a, b = self.units[first], self.units[second]
        if first == second or not (isinstance(a, FusionOp) and isinstance(b, FusionOp)):
            return
        if not self.dag.can_merge(first, second):
            self.refusals.append(Refusal(a.anchors[-1], b.anchors[-1], "another op must run between them"))
        elif may_fail_after_writing((*a.anchors, *b.anchors), self.fallible):
            self.refusals.append(Refusal(a.anchors[-1], b.anchors[-1], "one writes an argument and the other can fail"))
        elif isinstance(fused := fuse(a, b, self.graph.facts), Refusal):
            self.refusals.append(fused)
        else:
            self.merge(first, second, fused)

    def join_crossing(self) -> None:
        """Try the refused pairs again, as `crossing` allows. That needs to see all that waits for each reduction."""
        for position, refusal in enumerate(self.refusals):
            pair = (self.dag.find(self.maker[each.output]) for each in (refusal.first, refusal.second))
            first, second = sorted(pair, key=self.dag.rank.__getitem__)
            a, b = self.units[first], self.units[second]
            assert isinstance(a, FusionOp) and isinstance(b, FusionOp)
            if first == second or not (a.space.reduced and b.space.reduced) or not self.dag.can_merge(first, second):
                continue
            if may_fail_after_writing((*a.anchors, *b.anchors), self.fallible):
                continue
            for rows, across in ((a, b), (b, a)):
                if isinstance(fused := fuse(rows, across, self.graph.facts, obstacle_to_crossing), FusionOp):
                    self.merge(first, second, fused)
                    break
                if refusal.reason == DIFFERENT_AXES != fused.reason:
                    self.refusals[position] = fused

    def join_products(self) -> None:
        """This comes last, since a kernel has room for few products, and those that feed one result save more."""
        multiplying: dict[Value, list[int]] = {}  # by an operand
        for vertex in self.dag.in_order():
            unit = self.units[self.dag.find(vertex)]
            for operand in dict.fromkeys(each.buffer for each in unit.operands) if isinstance(unit, FusionOp) else ():
                for sibling in multiplying.setdefault(operand, [])[-SIBLINGS_TRIED:]:
                    self.try_to_fuse(self.dag.find(sibling), self.dag.find(vertex))
                multiplying[operand].append(vertex)

    def merge(self, first: int, second: int, fused: FusionOp) -> None:
        self.dag.merge(first, second)
        self.units[second] = fused
        del self.units[first]

    def finish(self) -> FusionPlan:
        find = self.dag.find
        returned = {leaf for leaf in leaves(self.graph.outputs) if isinstance(leaf, Value)}
        steps: list[Fused | Node] = []
        for vertex in self.dag.in_order():
            if not isinstance(unit := self.units[vertex], FusionOp):
                steps.append(_as_launch(unit, self.alike) if unit.op == "attention" else unit)
                continue
            anchors = sorted(unit.anchors, key=self.position.__getitem__)
            stored = (anchor.output for anchor in anchors if anchor.op == "store")
            results = [
                v for v in stored if v in returned or any(find(each) != vertex for each in self.readers.get(v, []))
            ]
            nodes = covered_nodes(anchors)
            group, buffers = self.alike.group(anchors, nodes, _in_graph_order(unit, self.position), results)
            steps.append(Fused(group, buffers, results, nodes, list(overwritable(unit, results))))

        def still_apart(refusal: Refusal) -> bool:
            return find(self.maker[refusal.first.output]) != find(self.maker[refusal.second.output])

        return FusionPlan(steps, list(filter(still_apart, self.refusals)))


def _as_launch(attention: Node, alike: Maker) -> Fused:
    anchors, space = attention.attrs["body"]
    results = [anchor.output for anchor in anchors if anchor.op == "store"]
    nodes = covered_nodes(anchors)
    return Fused(*alike.group(anchors, nodes, space, results), results, nodes, [])


def _in_graph_order(unit: FusionOp, position: dict[Node, int]) -> Space:
    """Its space with the anchors in graph order, so that axes are numbered alike whatever order they merged in."""
    return Space(unit.space.reduced, dict(sorted(unit.space.alignment.items(), key=lambda item: position[item[0]])))
