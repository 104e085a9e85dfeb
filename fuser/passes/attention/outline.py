"""Make an `attention` op of each team of exits. The op reads and writes only buffers, and becomes one kernel.

It holds its own copy of all that it computes: the scores, with their masks and biases, the exits, and the elementwise
work and changes of layout that follow those.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from fuser.graph.checks import checks_of
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.primitives.movement import MOVEMENT, Point
from fuser.graph.uses import Users, remove_dead_nodes, users_of
from fuser.graph.views import unmoved
from fuser.groups.group import covered_nodes
from fuser.groups.space import Outlined, Space
from fuser.passes.anchors import new_store
from fuser.passes.attention.places import in_operand, in_result, is_pointwise, keeps_elements
from fuser.passes.attention.scores import Exit, Scores, computed_from, dimensions_taken, is_marked
from fuser.passes.attention.teams import Team, teams_of
from fuser.passes.index_bounds import reads_simply
from fuser.symbolic.index import Index

# The most ops that are taken in: for a mask or a bias, for an operand that a program reads once, such as rotated
# queries, for an operand that every program reads, and after the exits.
MOST_FOR_SCORES, MOST_READ_ONCE, MOST_READ_BY_ALL, MOST_AFTER = 200, 40, 6, 64
LEAST_TABLE_COST = ELEMENTWISE["exp"].cost


def outline_attention(graph: Graph) -> None:
    """The graph must have no dead nodes."""
    if not (marked := dict.fromkeys(filter(is_marked, graph.nodes))):
        return
    users, candidates, found = users_of(graph), computed_from(marked, graph.nodes), list[Scores]()
    while marked:
        found.append(Scores(next(iter(marked)), candidates, users, graph.facts))
        for product in found[-1].products:
            del marked[product]
    stores = {node.inputs[0]: node for node in reversed(graph.nodes) if node.op == "store"}
    graph.nodes, position = list(graph.nodes), dict(zip(graph.nodes, itertools.count()))
    for scores in found:
        span = [position[each.node] for each in scores.exits if each.node in position]
        teams, ready = teams_of(scores, graph.nodes[min(span) : max(span) + 1])
        for team in teams:
            _Outliner(graph, scores, team, ready, users, stores, position).run()
    remove_dead_nodes(graph)


def _is_light(node: Node) -> bool:
    return KIND_OF[node.op] < Kind.REDUCTION and not node.output.is_buffer


def _closure(value: Value, most: int) -> list[Node] | None:
    """The light ops that compute it, and the heavy ones that those read. None if there are more than `most`."""
    found: dict[Node, None] = {}
    pending = [value]
    while pending and len(found) <= most:
        if (node := (value := pending.pop()).node) and not value.is_buffer and node not in found:
            found[node] = None
            pending += node.inputs if _is_light(node) else ()
    return list(found) if len(found) <= most else None


def _is_a_costly_table(value: Value) -> bool:
    """Storing it must not round it, since another kernel may compute the same scores without storing it."""
    if sum(size != 1 for size in value.shape) < 2 or (value.dtype.itemsize < 4 and value.op != "cast"):
        return False
    nodes = _closure(value, MOST_READ_ONCE) or ()
    return any(node.op in ELEMENTWISE and ELEMENTWISE[node.op].cost >= LEAST_TABLE_COST for node in nodes)


class _Outliner:
    def __init__(
        self,
        graph: Graph,
        scores: Scores,
        team: Team,
        ready: Mapping[Value, int],
        users: Users,
        stores: dict[Value, Node],
        position: dict[Node, int],
    ) -> None:
        self.graph, self.scores, self.team, self.ready, self.users, self.stores = (
            graph,
            scores,
            team,
            ready,
            users,
            stores,
        )
        self.exits = {each.node: each for each in team.exits if each.side}
        self.position = position  # of each of the graph's nodes. `insert` keeps it so.
        self.last = max(self.position[each.node] for each in team.exits)  # The new op goes after this one.
        self.after: dict[Value, Point] = {}  # the exits' results, and what is computed from them here
        self.copies: dict[Value, Value] = {}
        self.alignment: dict[Node, Point] = {}
        self.anchors: list[Node] = []
        self.first: list[Node] = []  # the stores that must come before the new op
        self.replaced: dict[Node, Value] = {}  # the nodes that become copies of a result

    def run(self) -> None:
        stores = self.take_in_what_follows()
        for store in stores:
            self.write(store.inputs[0], self.after[store.inputs[0]], store.output, store)
        for value in [value for value in self.after if self.is_needed_outside(value, stores)]:
            self.hand_out(value, {store.inputs[0]: store.output for store in stores})
        for exit_ in (each for each in self.team.exits if each.side is None):
            self.write_loose(exit_)
        self.insert(stores)

    # What follows the exits

    def take_in_what_follows(self) -> list[Node]:
        """Fill `after`. Returns the stores of those values."""
        route, stores = self.scores.route, []
        for node, exit_ in self.exits.items():
            is_a_product = node.op == "contract"
            column = Index.of(route.new_axis(node.output.shape[-1 - exit_.position])) if is_a_product else Index()
            self.after[node.output] = self.scores.result_of(exit_, column).at
        end = max(map(self.last_use, self.after))
        for node in itertools.islice(self.graph.nodes, min(map(self.position.__getitem__, self.exits)), None):
            if self.position[node] > end:
                break
            source = next((operand for operand in node.inputs if operand in self.after), None)
            if source is not None and node.op == "store":
                stores.append(node)
            elif source is not None and (is_pointwise(node) or keeps_elements(node)) and len(self.after) < MOST_AFTER:
                at = in_result(node, self.scores.now(self.after[source]), route)
                if at is not None and all(self.is_at_hand(each, at) for each in node.inputs if each is not source):
                    self.after[node.output], end = at, max(end, self.last_use(node.output))
        return stores

    def last_use(self, value: Value) -> int:
        """Its store may be one that an earlier attention has added, which `users` lacks."""
        readers = [*self.users.get(value, ()), *([self.stores[value]] if value in self.stores else ())]
        return max((self.position.get(each, 0) for each in readers), default=0)

    def is_at_hand(self, value: Value, at: Point, depth: int = 0) -> bool:
        """Whether the kernel can have this element when it has finished the exits at that place."""
        node, now = value.node, self.scores.now
        if value in self.after:
            return now(self.after[value]) == now(at)
        if node is None or value.is_buffer:
            is_earlier = node is None or self.position.get(node, self.last + 1) <= self.last
            return is_earlier and self.ready.get(value, 0) <= self.team.turn
        if depth > 12 or not (is_pointwise(node) or node.op in (*MOVEMENT, "full")):
            return False
        return all(
            self.is_at_hand(each, in_operand(node, now(at), self.scores.route), depth + 1) for each in node.inputs
        )

    def is_needed_outside(self, value: Value, stores: list[Node]) -> bool:
        pending, seen = [value], set(stores).union(self.exits)
        leaving = {each.node for each in self.scores.exits}
        while pending:
            for user in (user for user in self.users.get(pending.pop(), ()) if user not in seen):
                seen.add(user)
                if not _is_light(user) or user in leaving:
                    return True
                pending += [] if user.output in self.after else [user.output]
        return False

    def hand_out(self, value: Value, written: Mapping[Value, Value]) -> None:
        """Let the graph read `value` from memory. If it only rearranges what is written anyway, that serves."""
        source = value
        while source not in written and source.node and keeps_elements(source.node):
            source = source.node.inputs[0]
        source = source if source in written else value
        assert source.node is not None
        self.replaced[source.node] = written.get(source) or self.write_new(value, self.after[value])

    # The op's own nodes

    def copy(self, value: Value) -> Value:
        if value.is_buffer or value in self.copies:
            return self.copies.get(value, value)
        node = value.node
        assert node is not None
        if node in self.scores.products or node in self.exits:
            inputs = [self.copy(x) if x in self.scores else self.operand(node, i) for i, x in enumerate(node.inputs)]
        elif not _is_light(node):
            return self.stored(value)
        else:
            is_scores = value in self.scores
            inputs = [self.leaf(x) if is_scores and x not in self.scores else self.copy(x) for x in node.inputs]
        self.copies[value] = _like(node, inputs)
        if exit_ := self.exits.get(node):
            at, copied = self.scores.at(exit_.operand), self.copies[value].node
            assert copied is not None
            self.alignment[copied] = at if node.op == "reduce" else (at[dimensions_taken(exit_)[0]],)
        return self.copies[value]

    def leaf(self, value: Value) -> Value:
        """Something that the scores are combined with, such as a mask. It is computed tile by tile if it can be."""
        if (nodes := _closure(value, MOST_FOR_SCORES)) is None:
            return self.stored(value)
        copied = self.copy(value)
        return (
            copied
            if not self.exits.keys().isdisjoint(nodes) or reads_simply(copied, self.graph.facts)
            else self.stored(value)
        )

    def operand(self, product: Node, position: int) -> Value:
        """One that comes from another product is stored, so that the other's kernel computes it."""
        value = product.inputs[position]
        source, side = unmoved(value), next(iter(self.exits.values())).side
        assert side is not None
        is_own = product not in self.exits and self.scores.at(product.output)[position - 2].axes.isdisjoint(
            self.scores.axes(side)
        )
        nodes = _closure(source, MOST_READ_ONCE if is_own else MOST_READ_BY_ALL)
        is_cheap = nodes is not None and all(_is_light(node) and not any(checks_of(node)) for node in nodes)
        if source.is_buffer or (is_cheap and source not in self.stores):
            self.store_tables(source)
            inner = self.copy(source)
        else:
            inner = self.stored(source)
        moved = _moved_like(value, source, inner)
        return moved if reads_simply(moved, self.graph.facts) else self.stored(value)

    def store_tables(self, value: Value) -> None:
        """Read from memory what is costly and broadcast, as the cosines of a rotary embedding are over the heads."""
        if (node := value.node) is None or value.is_buffer or value in self.copies:
            return
        if node.op == "broadcast" and _is_a_costly_table(table := unmoved(value)):
            self.copies[table] = self.stored(table)
            return
        for each in node.inputs:
            self.store_tables(each)

    def stored(self, value: Value) -> Value:
        assert value.node is not None
        store = self.stores.setdefault(value, new_store(value, value.node))
        if self.position.get(store, self.last + 1) > self.last and store not in self.first:
            self.first.append(store)
        return store.output

    def write(self, value: Value, at: Point, buffer: Value, blamed: Node) -> None:
        self.anchors.append(Node("store", (self.copy(value),), {}, (buffer,), blamed.origin))
        self.alignment[self.anchors[-1]] = at

    def write_new(self, value: Value, at: Point) -> Value:
        assert value.node is not None
        buffer = new_store(value, value.node).output
        self.write(value, at, buffer, value.node)
        return buffer

    def write_loose(self, exit_: Exit) -> None:
        """A scatter that adds, as a table's gradient does, is done tile by tile. Anything else reads stored scores."""
        node, at = exit_.node, self.scores.at(exit_.operand)
        table, *indices, _ = node.inputs if node.op == "scatter" else (exit_.operand, exit_.operand)
        if node.op != "scatter" or node.attrs["combine"] != "sum" or any(x in self.scores for x in (table, *indices)):
            buffer = self.write_new(exit_.operand, at)
            node.inputs = tuple(buffer if operand is exit_.operand else operand for operand in node.inputs)
            return
        self.first.append(target := new_store(table, node))
        result = replace(target.output, base=target.output)
        operands = target.output, *map(self.leaf, indices), self.copy(exit_.operand)
        self.anchors.append(Node("assign", operands, node.attrs, (result,), node.origin))
        self.alignment[self.anchors[-1]], self.replaced[node] = at, result

    # The graph

    def insert(self, stores: list[Node]) -> None:
        inside = covered_nodes(self.anchors)
        inputs = dict.fromkeys(operand for node in inside for operand in node.inputs if operand.is_buffer)
        space = Space(frozenset(), {node: self.scores.now(at) for node, at in self.alignment.items() if node in inside})
        attrs = {"body": Outlined(tuple(self.anchors), space), "can_fail": any(any(checks_of(node)) for node in inside)}
        outputs = tuple(anchor.output for anchor in self.anchors)
        op = Node("attention", tuple(inputs), attrs, outputs, self.scores.first.origin)
        for value in outputs:
            value.node = op
        for node, result in self.replaced.items():
            node.op, node.inputs, node.attrs = "reshape", (result,), {}
        for store in stores:
            self.stores.pop(store.inputs[0], None)
        nodes, gone = self.graph.nodes, {*stores, *self.first}
        start = min(self.position[each.node] for each in self.team.exits)  # Nothing before it moves.
        end = max([self.last, *(self.position.pop(node, 0) for node in gone)]) + 1
        earlier = [node for node in nodes[start : self.last + 1] if node not in gone]
        later = [node for node in nodes[self.last + 1 : end] if node not in gone]
        free, waiting = _split_by_need(earlier, set(outputs))
        nodes[start:end] = [*free, *self.first, op, *waiting, *later]
        self.position.update(zip(nodes[start:], itertools.count(start)))


def _split_by_need(nodes: list[Node], values: set[Value]) -> tuple[list[Node], list[Node]]:
    """The nodes that do not need any of `values`, and those that do."""
    free, waiting = [], []
    for node in nodes:
        if values.isdisjoint(node.inputs):
            free.append(node)
        else:
            waiting.append(node)
            values.update(node.outputs)
    return free, waiting


def _like(node: Node, inputs: list[Value]) -> Value:
    result = replace(node.output)
    result.node = Node(node.op, tuple(inputs), node.attrs, (result,), node.origin)
    return result


def _moved_like(value: Value, source: Value, new_source: Value) -> Value:
    """`value` is a rearrangement of `source`. This is the same of `new_source`."""
    if value is source:
        return new_source
    assert value.node is not None
    return _like(value.node, [_moved_like(value.node.inputs[0], source, new_source)])
