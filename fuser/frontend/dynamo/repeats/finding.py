"""Find the sequences of nodes that one of Dynamo's graphs repeats. It looks at the nodes alone, and not at modules.

Each node gets a token, which is equal for nodes that compute alike. A run is a stretch of tokens that repeats with some
period, as `abcabcabc` does with period 3. A run is cut into blocks of one period, and each block is an `Instance`.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import fx

from fuser.aten.importer.sources import users_line
from fuser.frontend.dynamo.describing.graphs import fetched, operands_of
from fuser.frontend.dynamo.describing.values import Unhashable
from fuser.frontend.dynamo.nodes import example_of
from fuser.torch_private import fakes

STAMP_COST = 4  # Tracing a stamp takes about as long as tracing so many nodes.
LEAST_GAIN = 8  # A run must save this many nodes, to pay for starting AOTAutograd once more.
PERIODS_TRIED, CUTS_TRIED = 24, 100


@dataclass(frozen=True)
class Occurrence:
    nodes: Sequence[fx.Node]
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    kind: Hashable  # Instances of one kind compute the same function of inputs that are laid out alike.


def layout_of(value: Any) -> Hashable:
    """A value's type, sizes and strides, with expressions for symbolic sizes, so that comparing them adds no guard."""
    if isinstance(value, fakes.Symbolic):
        return int(found) if (found := fakes.expression_of(value)[0]).is_Integer else found
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return value.dtype, value.device, *map(layout_of, (value.shape, value.stride(), value.storage_offset()))
    if isinstance(value, tuple | list):
        return tuple(map(layout_of, value))
    return value if type(value) is int else type(value).__name__


def find_instances(module: fx.GraphModule) -> list[Occurrence]:
    finder = _Finder([node for node in module.graph.nodes if node.op not in ("placeholder", "output")])
    blocks = sorted(block for run in finder.runs() for block in finder.blocks(*run))
    return [found for block in blocks if (found := finder.instance(*block))]


def _token(node: fx.Node) -> Hashable:
    try:
        operands = str(operands_of(node, lambda _: 0))
    except Unhashable:
        return node
    return node.op, node.op == "get_attr" or node.target, operands, layout_of(example_of(node)), users_line(node)


def _weight(node: fx.Node) -> int:
    """How many nodes must be traced for it: more than one if it fetches a branch or a loop's body."""
    block = node.op == "get_attr" and fetched(node)
    return len(block.graph.nodes) if isinstance(block, fx.GraphModule) else 1


def _storage(node: fx.Node) -> Any:
    """None for anything but an ordinary tensor that begins where its memory does."""
    value = example_of(node)
    is_plain = type(value) is fakes.FakeTensor and value.layout == torch.strided and not value.is_nested
    is_plain = is_plain and not (value.is_conj() or value.is_neg() or layout_of(value.storage_offset()) != 0)
    return value.untyped_storage() if is_plain else None


class _Finder:
    def __init__(self, nodes: list[fx.Node]) -> None:
        self.nodes, self.place = nodes, {node: place for place, node in enumerate(nodes)}
        numbers: dict[Hashable, int] = {}
        self.tokens = numpy.array([numbers.setdefault(_token(node), len(numbers)) for node in nodes])
        self.weight_before = [0, *itertools.accumulate(map(_weight, nodes))]
        self.last_use = [max((self.place.get(user, len(nodes)) for user in node.users), default=0) for node in nodes]

    def periods(self) -> list[int]:
        """Periods to try: the commonest distances between two occurrences of the same three tokens.

        A period that is too short to pay for a stamp is also tried as its largest multiple up to 32.
        """
        latest: dict[tuple[int, ...], int] = {}
        distances, tokens = Counter[int](), self.tokens.tolist()
        for place, few in enumerate(zip(tokens, tokens[1:], tokens[2:])):
            distances[place - latest.get(few, place)] += 1
            latest[few] = place
        common = [each for each, _ in distances.most_common(PERIODS_TRIED) if each]
        return [*common, *(32 // each * each for each in common if each <= 2 * STAMP_COST)]

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Each is a start, an end and a period. None overlap, and the one that saves most is taken first."""
        tokens, periods = self.tokens.copy(), self.periods()
        while True:
            best, most = (0, 0, 0), LEAST_GAIN - 1
            for period in periods:
                alike = (tokens[:-period] == tokens[period:]) & (tokens[period:] >= 0)
                edges = numpy.flatnonzero(numpy.diff(alike, prepend=False, append=False)).reshape(-1, 2)
                for start, stop in edges[edges[:, 1] - edges[:, 0] >= period].tolist():
                    count = (stop - start) // period + 1
                    weight = self.weight_before[start + period] - self.weight_before[start]
                    if (gain := (count - 1) * weight - count * STAMP_COST) > most:
                        best, most = (start, stop + period, period), gain
            if not best[2]:
                return
            yield best
            tokens[best[0] : best[1]] = -1

    def blocks(self, start: int, end: int, period: int) -> list[tuple[int, int]]:
        """Cut a run where that gives the most blocks, and then the fewest values that pass between blocks."""

        def price(first: int) -> tuple[int, int]:
            crossing = sum(last >= first + period for last in self.last_use[first : first + period])
            return -((end - first) // period), crossing

        for first in sorted(range(start, min(start + period, end - 2 * period + 1)), key=price)[:CUTS_TRIED]:
            if self.instance(first, first + period):
                return [(each, each + period) for each in range(first, end - period + 1, period)]
        return []

    def instance(self, start: int, end: int) -> Occurrence | None:
        """None unless only sizes and ordinary tensors go in, and only tensors with memory of their own come out."""
        nodes = self.nodes[start:end]
        operands = [each for node in nodes for each in _operands(node)]
        inputs = list(dict.fromkeys(each for each in operands if self.place.get(each, -1) < start))
        outputs = [node for node, last in zip(nodes, self.last_use[start:end]) if last >= end]
        given = [_storage(each) for each in inputs if not isinstance(example_of(each), torch.SymInt)]
        made = set(map(_storage, outputs))
        if not (given and made) or None in (*given, *made) or len(made) < len(outputs) or not made.isdisjoint(given):
            return None
        number = {node: position for position, node in enumerate([*inputs, *nodes])}
        kind = (
            self.tokens[start:end].tobytes(),
            tuple(number[each] for each in (*operands, *outputs)),
            tuple((layout_of(each), getattr(each, "requires_grad", None)) for each in map(example_of, inputs)),
            tuple(map(given.index, given)),
        )
        return Occurrence(nodes, inputs, outputs, kind)


def _operands(node: fx.Node) -> list[fx.Node]:
    """An operand that is used twice is listed twice, unlike in `all_input_nodes`."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return found
