"""Choose what forward saves: the cheapest values from which backward can compute the rest. It is a minimum cut.

Each value is an edge whose capacity is the price of saving it. A value that backward may recompute is fed by its
operands, and any other is a source. The values that backward wants are the sinks.
"""

from __future__ import annotations

from collections.abc import Iterator

from fuser.graph.ir import Node, Phase, Value, leaves
from fuser.graph.primitives.dtypes import HALVES
from fuser.graph.primitives.elementwise import ELEMENTWISE, Typing
from fuser.graph.primitives.kinds import ALONE, KIND_OF, Kind
from fuser.graph.primitives.movement import MOVEMENT
from fuser.graph.uses import has_effect
from fuser.passes.attention.scores import computed_from, is_marked
from fuser.passes.partition.flow import Network
from fuser.passes.partition.joint import Joint
from fuser.passes.prices import Prices
from fuser.symbolic.sizes import typical

HOLDING = 1  # Added to the price of a byte that forward writes anyway, since saving it keeps it allocated for longer.


def choose_saved(joint: Joint, prices: Prices) -> list[Value]:
    """Among equally cheap choices it takes the one that recomputes least."""
    costs, network = _Costs(joint, prices), Network()
    numbers = {value: number for number, value in enumerate(costs.candidates())}
    for value, number in numbers.items():
        network.add_edge(2 * number, 2 * number + 1, costs.price_of_saving(value))
        if costs.recomputes(value):
            for each in costs.sources(value):
                network.add_edge(2 * numbers[each] + 1, 2 * number)
        else:
            network.sources.add(2 * number)
    after = network.behind_the_cut(2 * numbers[value] + 1 for value in joint.wanted if value in numbers)
    return [value for value, number in numbers.items() if 2 * number not in after and 2 * number + 1 in after]


def _unmoved(value: Value) -> Value:
    """The value whose numbers `value` rearranges."""
    while value.node and value.op in (*MOVEMENT, "view", "store"):
        value = value.node.inputs[0]
    return value


def _compares_floats(node: Node) -> bool:
    """Whether it compares two float tensors with each other, and not one with a constant."""
    compares = node.op in ELEMENTWISE and ELEMENTWISE[node.op].typing is Typing.COMPARE
    return compares and len({each for each in node.inputs if each.dtype.is_floating_point and each.op != "full"}) == 2


def _of_attention(nodes: list[Node]) -> tuple[set[Value], set[Value]]:
    """Its scores, and the half-precision values that come from their maxima and sums alone.

    Forward's kernel does not round those. If backward took them rounded, its weights would not sum to 1.
    """
    scores = computed_from(set(filter(is_marked, nodes)), nodes)
    statistics: set[Value] = set()
    of_weights: set[Value] = set()  # what no product, reduction or call has gone into, such as a sink
    for node in nodes if scores else ():
        if KIND_OF[node.op] < Kind.REDUCTION and all(each in of_weights or not each.node for each in node.inputs):
            of_weights.add(node.output)
        given = [each for each in node.inputs if each.node and each not in of_weights]
        sources = scores if node.op == "reduce" else statistics if KIND_OF[node.op] < Kind.REDUCTION else set()
        if given and sources.issuperset(given) and not node.output.is_buffer:
            statistics.add(node.output)
    return scores, {each for each in statistics if each.dtype in HALVES}


class _Costs:
    def __init__(self, joint: Joint, prices: Prices) -> None:
        self.joint, self.prices = joint, prices
        nodes = [node for node in joint.graph.nodes if node not in joint.late]
        self.kept = set(map(_unmoved, joint.kept))
        # Recomputing may round differently. In the gradient of `amax`, `x == x.amax()` could then be false everywhere.
        self.kept.update(node.output for node in nodes if _compares_floats(node))
        self.kept.update(_unmoved(each) for node in joint.backward if _compares_floats(node) for each in node.inputs)

        results = (each for each in leaves(joint.graph.outputs[: joint.results]) if isinstance(each, Value))
        operands = (each for each in joint.wanted if each.is_buffer and not self.is_checkpointed(each))
        self.held = {_unmoved(each) for each in (*results, *operands) if each.node in joint.forward}
        self.written = {node.inputs[0] for node in joint.forward if node.op == "store"}
        self.scores, self.rounded_statistics = _of_attention(nodes)
        # Attention reads its operands from memory. Saving queries, keys and values apart would copy one projection.
        products = (node for node in nodes if node.op == "contract" and {node.output, *node.inputs} & self.scores)
        self.written.update(_unmoved(each) for node in products for each in node.inputs)
        self.distant = {node for node in self._joining_across_calls(nodes) if node.output not in self.scores}

    def _joining_across_calls(self, nodes: list[Node]) -> Iterator[Node]:
        """The ops that use a large tensor from before some product or call, as the sum in `x + mlp(x)` uses `x`.

        They are not recomputed, or each layer's backward would add up all the earlier layers again. The tensor is noted
        as written, since it must be in memory while the call runs.
        """
        calls_before: dict[Value, int] = {}
        largest_result: dict[Value, int] = {}  # of the calls that a value is directly computed from
        for node in nodes:
            depth = max((calls_before.get(each, 0) for each in node.inputs), default=0)
            is_call = node.op in ("contract", *ALONE) or (node.op == "call" and bool(node.attrs["reason"]))
            for value in node.outputs:
                calls_before[value] = depth + is_call
                inherited = max((largest_result.get(each, 0) for each in node.inputs), default=0)
                largest_result[value] = min(inherited, typical(value.numel)) if not is_call else typical(value.numel)
            for each in node.inputs if node.op in ELEMENTWISE else ():
                if calls_before.get(each, 0) < depth and 2 * largest_result.get(each, 0) > typical(node.output.numel):
                    self.written.add(each)
                    yield node

    def is_checkpointed(self, value: Value) -> bool:
        node = value.node
        return node is not None and node.origin.phase is Phase.CHECKPOINTED and not has_effect(node)

    def recomputes(self, value: Value) -> bool:
        """Whether backward may compute `value` again. A scan's states are often far larger than what they come from."""
        if (node := value.node) is None or has_effect(node) or (value in self.kept and node.inputs):
            return False
        if self.is_checkpointed(value) or value in self.scores or value.op == "user_scan":
            return True
        is_stored = node.op == "store" and node in self.joint.forward
        return not (
            is_stored
            or node.op == "call"
            or Kind.REDUCTION <= KIND_OF[node.op] < Kind.NON_FUSIBLE
            or node in self.distant
        )

    def sources(self, value: Value) -> list[Value]:
        assert value.node is not None
        return [each for each in value.node.inputs if each not in self.joint.graph.constants]

    def candidates(self) -> list[Value]:
        """What backward wants, and all from which it could compute that."""
        found = dict.fromkeys(each for each in self.joint.wanted if each not in self.joint.graph.constants)
        pending = list(found)
        while pending:
            if self.recomputes(value := pending.pop()):
                pending += (new := [each for each in dict.fromkeys(self.sources(value)) if each not in found])
                found |= dict.fromkeys(new)
        return list(found)

    def price_of_saving(self, value: Value) -> int | None:
        """The price of saving `value`, or None if it must not be saved."""
        if self.recomputes(value) and (value.op == "view" or self.is_checkpointed(value)):
            return None
        if self.recomputes(value) and (value in self.scores or value in self.rounded_statistics):
            return None
        price = self.prices.read  # Backward reads it in any case.
        if value.memory in self.joint.changing:
            price += self.prices.write  # Forward must copy it.
        elif value.node is not None and value not in self.held:
            is_written = value in self.written or (value.is_buffer and value.node in self.joint.forward)
            price += HOLDING if is_written else self.prices.write
        return price * max(typical(value.numel), 1) * value.dtype.itemsize
