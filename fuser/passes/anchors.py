"""Decide which pure values may have to live in memory, and put a `store` after each.

Every other value is sunk into its consumers and recomputed there. A store added here is only a candidate: if all of
its readers fuse with it, it is never written.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.primitives.movement import MOVEMENT
from fuser.graph.views import dense_strides
from fuser.passes.cleanup import users_of
from fuser.passes.prices import LAUNCH_BYTES, WORTH_STORING
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import typical

DEEPEST, COSTLIEST = 64, 600  # Bounds on one pattern, which keep lowering shallow and kernels quick to compile.


@dataclass(frozen=True)
class Price:
    """Of computing one element from buffers."""

    instructions: float = 0
    depth: int = 0
    bytes_from: Mapping[Value, float] = field(default_factory=dict)


def _elements(value: Value) -> int:
    return max(typical(value.numel), 1)


def _expands(node: Node, operand: Value) -> bool:
    if node.op == "broadcast":
        return any(step != 1 for step in node.attrs["steps"])
    return node.op in ("window", "gather") and operand is node.inputs[0] and _elements(node.output) > _elements(operand)


def _price(node: Node, prices: Mapping[Value, Price]) -> Price:
    instructions: float = ELEMENTWISE[node.op].cost if node.op in ELEMENTWISE else node.op in ("concat", "gather")
    if node.op == "cast" and node.output.device.type == "cpu":
        types = {node.output.dtype, node.inputs[0].dtype}  # AVX2 cannot do this one, so its loop would not vectorise.
        instructions = WORTH_STORING * (torch.int64 in types and any(each.is_floating_point for each in types))
    depth = 0
    bytes_from: dict[Value, float] = {}
    for operand in dict.fromkeys(node.inputs):
        price = Price(1, 0, {operand: operand.dtype.itemsize}) if operand.is_buffer else prices[operand]
        # A gather's reads are scattered, so each counts however small the table.
        is_table = node.op == "gather" and operand is node.inputs[0]
        share = 1 if is_table else min(_elements(operand) / _elements(node.output), 1)
        instructions += min(price.instructions, 2) if node.op == "broadcast" and share < 1 else price.instructions
        depth = max(depth, price.depth + 1)
        for buffer, amount in price.bytes_from.items():
            bytes_from[buffer] = max(bytes_from.get(buffer, 0), amount * share)
    return Price(instructions, depth, bytes_from)


def _worth_storing(node: Node, price: Price, users: Sequence[Node]) -> bool:
    value = node.output
    if (
        KIND_OF[node.op] >= Kind.REDUCTION
        or price.depth > DEEPEST
        or price.instructions > COSTLIEST
        or len(price.bytes_from) > 32
    ):
        return True
    if any(_expands(node, operand) for operand in node.inputs) and node.op != "gather":
        return False
    is_shared, is_expanded = len(users) > 1, any(_expands(user, value) for user in users)
    reads_more = sum(price.bytes_from.values()) > 1.5 * value.dtype.itemsize
    if price.instructions > WORTH_STORING:
        return is_shared or is_expanded
    return reads_more and (is_shared or (is_expanded and 2 * _elements(value) > LAUNCH_BYTES))


def new_store(value: Value, node: Node) -> Node:
    buffer = Value(value.dtype, ShapeOrData(value.shape), value.device, dense_strides(value))
    buffer.node = Node("store", (value,), {}, (buffer,), node.origin)
    return buffer.node


def read_before_writing(graph: Graph) -> None:
    """Store all that is computed from a buffer's old contents before anything overwrites one.

    A pure value is read only when it is stored, which for a result or an assignment's source would be too late.
    """
    stores = {node.inputs[0]: node.output for node in graph.nodes if node.op == "store"}
    turns: dict[Node | None, int] = {}  # 1 from a call that writes in place onward, and 2 from an assignment
    latest = 0
    for node in graph.nodes:
        if node.op == "assign":
            target, source = node.inputs
            if source not in stores:
                store = new_store(source, node)
                turns[store], stores[source] = turns.get(source.node, 0), store.output
            node.inputs = target, stores[source]
        is_call = node.op == "call"
        writes = is_call and node.attrs["barrier"] and any(each.base for each in node.outputs)
        own = 2 if node.op == "assign" else max(writes, latest * (is_call and node.attrs["ordered"]))
        turns[node] = max([own, *(turns.get(each.node, 0) for each in node.inputs)])
        latest = max(latest, turns[node])
    graph.nodes = sorted(filter(None, turns), key=turns.__getitem__)


def place_anchors(graph: Graph) -> None:
    """Afterwards every reduction, scan and scatter has one user, a store."""
    users = users_of(graph)
    prices: dict[Value, Price] = {}
    home: dict[Value, Value] = {}
    placed: dict[Node, None] = {}
    for node in graph.nodes:
        if node in placed:
            continue
        node.inputs = tuple(home.get(value, value) for value in node.inputs)
        placed[node] = None
        if KIND_OF[node.op] is Kind.NON_FUSIBLE or node.output.is_buffer:
            continue
        value = node.output
        price = prices[value] = _price(node, prices) if node.op != "scatter" else Price()
        its_users = users.get(value, [])
        # Others may as well read a store that is there anyway, unless they could read its source for no more.
        is_free = not price.bytes_from or (node.op in MOVEMENT and price.instructions <= 1)
        is_free = is_free and KIND_OF[node.op] < Kind.REDUCTION
        store = next((user for user in its_users if user.op == "store" and not is_free), None)
        # If its only user widens it, it is this that should be stored, in half the bytes.
        widened = [
            each.output for each in its_users if each.op == "cast" and each.output.dtype.itemsize > value.dtype.itemsize
        ]
        readers = users.get(widened[0], []) if len(its_users) == len(widened) == 1 else its_users
        if store is None and _worth_storing(node, price, readers):
            store = new_store(value, node)
        if store is not None:
            placed[store] = None
            home[value] = store.output
    graph.nodes = list(placed)
