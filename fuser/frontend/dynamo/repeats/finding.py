"""Find the sequences of nodes that one of Dynamo's graphs repeats. It looks at the nodes alone, and not at modules.

Each node gets a token, which is equal for nodes that compute alike, and an outline, which is its token without the
numbers. A run of outlines is cut into blocks of one period. A node whose numbers change along the run is one of three:

- arithmetic, such as `y + t`. It stays in its block, and `numbers.py` gives each copy its own number.
- a node that needs nothing from the block, such as `x[:, t]`. It runs before the block, and its result is an input.
- any other, such as `out[:, t] = h`. It ends one block, and the next begins after it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from fuser.aten.importer.sources import users_line
from fuser.frontend.dynamo.describing.graphs import fetched, operands_of
from fuser.frontend.dynamo.describing.values import Unhashable
from fuser.frontend.dynamo.nodes import changes_state, example_of, spelling, written_operands
from fuser.frontend.dynamo.repeats.layouts import layout_of, memory_of, offset_of
from fuser.frontend.dynamo.repeats.numbers import number_in
from fuser.frontend.dynamo.repeats.runs import STAMP_COST, runs_in

CUTS_TRIED = 100
_NUMBER = re.compile(r"(?<![\w.])-?\d[\d.]*(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class Occurrence:
    nodes: Sequence[fx.Node]
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    with_numbers: Sequence[fx.Node]  # the nodes whose numbers may differ from those of the next occurrence
    kind: Hashable  # Those of one kind compute the same function of their numbers, and of inputs laid out alike.


class _Changes(NamedTuple):
    """The places in a run whose numbers change from period to period."""

    arithmetic: set[int]
    others: set[int]


def find_instances(module: fx.GraphModule) -> list[Occurrence]:
    finder = _Finder([node for node in module.graph.nodes if node.op not in ("placeholder", "output")])
    runs = sorted(runs_in(finder.outlines, finder.weight_before))
    return [found for run in runs for found in finder.occurrences(*run)]


def _token_and_outline(node: fx.Node) -> tuple[Hashable, Hashable]:
    try:
        operands = str(operands_of(node, lambda _: 0))
    except Unhashable:
        return node, node
    rest = node.op, node.op == "get_attr" or node.target, layout_of(example_of(node)), users_line(node)
    return (operands, rest), (operands if node.op == "get_attr" else _NUMBER.sub("", operands), rest)


def _numbered(items: Sequence[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(each, len(numbers)) for each in items]


def _weight(node: fx.Node) -> int:
    """About how many nodes must be traced for it. A call with many operands, such as a GRU's cell, is many ops."""
    block = node.op == "get_attr" and fetched(node)
    return len(block.graph.nodes) if isinstance(block, fx.GraphModule) else max(len(node.all_input_nodes) - 1, 1)


class _Finder:
    def __init__(self, nodes: list[fx.Node]) -> None:
        self.nodes, self.place = nodes, {node: place for place, node in enumerate(nodes)}
        pairs = list(map(_token_and_outline, nodes))
        self.tokens, self.outlines = (_numbered([pair[which] for pair in pairs]) for which in (0, 1))
        self.weight_before = [0, *itertools.accumulate(map(_weight, nodes))]
        self.last_use = [max((self.place.get(user, len(nodes)) for user in node.users), default=0) for node in nodes]
        self.described: dict[fx.Node, Hashable] = {}  # inputs, which the blocks of a loop share

    def changes(self, start: int, end: int, period: int) -> _Changes:
        """Numbers that only take turns, as two kinds of layer do, make occurrences of several kinds instead."""
        found = _Changes(set(), set())
        for first in range(start, start + period):
            places = range(first, end, period)
            distinct = len({self.tokens[each] for each in places})
            if distinct > 1 and all(number_in(self.nodes[each]) is not None for each in places):
                found.arithmetic.update(places)
            elif 2 * distinct > len(places) and distinct > 1:
                found.others.update(places)
        return found

    def occurrences(self, start: int, end: int, period: int) -> list[Occurrence]:
        """Cut a run where that saves most, and then where the fewest values pass between blocks."""
        changes = self.changes(start, end, period)

        def price(first: int) -> tuple[int, int]:
            crossing = sum(last >= first + period for last in self.last_use[first : first + period])
            return -((end - first) // period), crossing

        def within(first: int) -> list[Occurrence]:
            blocks = self.blocks(first, first + period, changes.others)
            return [found for block in blocks if (found := self.occurrence(block, changes.arithmetic))]

        best, most = None, 0
        for first in sorted(range(start, min(start + period, end - 2 * period + 1)), key=price)[:CUTS_TRIED]:
            gain = sum(sum(map(_weight, each.nodes)) - STAMP_COST for each in within(first))
            if (gain := gain * ((end - first) // period - 1)) > most:
                best, most = first, gain
                if not changes.others:
                    break
        return [] if best is None else [it for first in range(best, end - period + 1, period) for it in within(first)]

    def blocks(self, start: int, end: int, changing: set[int]) -> Iterator[list[int]]:
        """The places of each block between `start` and `end`. None of the `changing` places is in one."""
        block: list[int] = []
        for place in range(start, end):
            if place not in changing:
                block.append(place)
            elif not self.can_run_before(self.nodes[place], block):
                yield block
                block = []
        yield block

    def can_run_before(self, node: fx.Node, block: list[int]) -> bool:
        is_pure = spelling(node) and memory_of(example_of(node)) is not None and not written_operands(node)
        if not is_pure or any(self.place.get(each) in block for each in node.all_input_nodes):
            return False
        read = {memory_of(example_of(each)) for each in node.all_input_nodes}
        return not any(
            changes_state(each) or any(memory_of(example_of(it)) in read for it in written_operands(each))
            for each in map(self.nodes.__getitem__, block)
        )

    def occurrence(self, block: list[int], arithmetic: set[int]) -> Occurrence | None:
        """None unless only sizes and ordinary tensors go in, and only tensors with memory of their own come out."""
        nodes = [self.nodes[place] for place in block]
        if sum(map(_weight, nodes)) <= STAMP_COST:
            return None
        operands, inside = [each for node in nodes for each in _operands(node)], set(nodes)
        inputs = list(dict.fromkeys(each for each in operands if each not in inside))
        outputs = [self.nodes[place] for place in block if self.last_use[place] > block[-1]]
        given = [memory_of(each) for each in map(example_of, inputs) if not isinstance(each, torch.SymInt)]
        made = {memory_of(example_of(each)) for each in outputs}
        if not (given and made) or None in (*given, *made) or len(made) < len(outputs) or not made.isdisjoint(given):
            return None
        if any(offset_of(example_of(each)) != 0 for each in outputs):
            return None
        number = {node: position for position, node in enumerate([*inputs, *nodes])}
        kind = (
            tuple(self.without_number(place) if place in arithmetic else self.tokens[place] for place in block),
            tuple(number[each] for each in (*operands, *outputs)),
            tuple(map(self.description, inputs)),
            tuple(map(given.index, given)),
        )
        return Occurrence(nodes, inputs, outputs, [self.nodes[place] for place in block if place in arithmetic], kind)

    def without_number(self, place: int) -> Hashable:
        return self.outlines[place], isinstance(number_in(self.nodes[place]), float)

    def description(self, given: fx.Node) -> Hashable:
        if given not in self.described:
            example = example_of(given)
            self.described[given] = layout_of(example), getattr(example, "requires_grad", None)
        return self.described[given]


def _operands(node: fx.Node) -> list[fx.Node]:
    """An operand that is used twice is listed twice, unlike in `all_input_nodes`."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return found
