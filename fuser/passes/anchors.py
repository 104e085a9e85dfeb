"""Decide which pure values may have to live in memory, and put a `store` after each.

Every other value is sunk into its consumers and recomputed there. A store added here is only a candidate: if all of
its readers fuse with it, it is never written.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fuser.graph.freezing import is_frozen
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.primitives.movement import MOVEMENT
from fuser.graph.uses import Users, users_of
from fuser.graph.views import dense_strides, unmoved
from fuser.groups.group import covered_nodes
from fuser.passes.prices import Prices
from fuser.passes.rewriting import Examples, likely
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import typical

# Bounds on what one pattern takes in, which keep lowering shallow and kernels quick to compile.
DEEPEST, COSTLIEST, MOST_BUFFERS = 64, 600, 32
MOST_DECODING = 32  # instructions for an element of a compressed weight. A lookup table takes about 30 on a CPU.
MOST_SCALING = 3  # instructions: a load, a constant's broadcast and a multiplication
READING, WRITING_IN_CALLS, ASSIGNING = range(3)  # the turns of `read_before_writing`


@dataclass(frozen=True)
class _Work:
    """What it takes to compute one element of a value from buffers."""

    instructions: float = 0
    depth: int = 0
    bytes_from: Mapping[Value, float] = field(default_factory=dict)
    multiplies: bool = False  # It takes a matrix product.
    picks_rows: bool = False  # It takes rows from a table, as an embedding does.


def _elements(value: Value) -> int:
    return max(typical(value.numel), 1)


def _repeats(node: Node, operand: Value) -> bool:
    """Whether `node` reads each element of `operand` several times."""
    if node.op == "broadcast":
        return any(step != 1 for step in node.attrs["steps"])
    return node.op in ("window", "gather") and operand is node.inputs[0] and _elements(node.output) > _elements(operand)


def _own_instructions(node: Node, prices: Prices) -> float:
    if node.op in ELEMENTWISE:
        return ELEMENTWISE[node.op].cost
    if node.op == "cast":
        types = node.output.dtype, node.inputs[0].dtype
        return prices.int64_conversion if torch.int64 in types and any(t.is_floating_point for t in types) else 0
    if node.op == "gather" and node.attrs["axes"][-1:] == (None,):
        return prices.row_gather
    return 1 if node.op in ("concat", "gather") else 0


def _work_of(node: Node, known: Mapping[Value, _Work], prices: Prices) -> _Work:
    instructions, depth, multiplies = _own_instructions(node, prices), 0, node.op == "contract"
    bytes_from: dict[Value, float] = {}
    for operand in dict.fromkeys(node.inputs):
        work = _Work(1, 0, {operand: operand.dtype.itemsize}) if operand.is_buffer else known[operand]
        # A gather's reads are scattered, so each counts in full however small the table is.
        is_table = node.op == "gather" and operand is node.inputs[0]
        share = 1 if is_table else min(_elements(operand) / _elements(node.output), 1)
        instructions += min(work.instructions, 2) if node.op == "broadcast" and share < 1 else work.instructions
        depth, multiplies = max(depth, work.depth + 1), multiplies or work.multiplies
        for buffer, amount in work.bytes_from.items():
            bytes_from[buffer] = max(bytes_from.get(buffer, 0), amount * share)
    picks_rows = node.op == "gather" and node.attrs["axes"][-1:] != (None,)
    picks_rows |= any(known[each].picks_rows for each in node.inputs if not each.is_buffer)
    return _Work(instructions, depth, bytes_from, multiplies, picks_rows)


def _worth_storing(node: Node, work: _Work, users: Sequence[Node], prices: Prices) -> bool:
    value = node.output
    is_too_large = work.depth > DEEPEST or work.instructions > COSTLIEST or len(work.bytes_from) > MOST_BUFFERS
    if work.multiplies:  # Only the rest of the user's own op, such as adding a bias, comes before a product's store.
        return len(users) != 1 or users[0].op not in ELEMENTWISE or users[0].origin is not node.origin
    if KIND_OF[node.op] >= Kind.REDUCTION or is_too_large:
        return True
    if node.op != "gather" and any(_repeats(node, operand) for operand in node.inputs):
        return False  # Its operand is smaller, and so is the better one to store.
    is_shared, is_repeated = len(users) > 1, any(_repeats(user, value) for user in users)
    if work.instructions > prices.worth_storing:
        return is_shared or is_repeated
    pays_for_a_launch = 2 * _elements(value) > prices.launch_bytes
    if is_repeated and pays_for_a_launch and work.instructions >= prices.costly_in_a_row:
        return True
    if work.picks_rows and is_shared and _is_decoded(value, work):  # Else it would pass for a compressed weight.
        return True
    reads_more_than_its_size = sum(work.bytes_from.values()) > 1.5 * value.dtype.itemsize
    return reads_more_than_its_size and (is_shared or (is_repeated and pays_for_a_launch))


def _is_decoded(value: Value, work: _Work) -> bool:
    """Whether it is a float that is computed from bytes."""
    return value.dtype.is_floating_point and any(each.dtype in (torch.int8, torch.uint8) for each in work.bytes_from)


def _is_a_frozen_table(graph: Graph, value: Value, readers: Sequence[Node], users: Users) -> bool:
    """Such as a batch norm's scale. It is repeated, and storing it costs nothing, since that is done once."""
    return is_frozen(graph, value) and any(_is_repeated_by(reader, value, users) for reader in readers)


def _is_repeated_by(node: Node, value: Value, users: Users) -> bool:
    if node.op == "reshape":
        return any(_is_repeated_by(user, node.output, users) for user in users.get(node.output, []))
    return _repeats(node, value)


def _times_multiplied(graph: Graph, examples: Examples, prices: Prices) -> dict[Value, list[int]]:
    """For each value that products take as an operand: how many tiles of the other operand each multiplies it with."""
    found: dict[Value, list[int]] = {}
    for node in (node for node in graph.nodes if node.op == "contract"):
        side = node.attrs.get("strip", prices.tile_side)
        for operand, others in zip(node.inputs, node.output.shape[::-1]):
            source = unmoved(operand)
            if _is_padded_for_windows(operand):
                continue
            repeats = max(likely(operand.numel, examples) // max(likely(source.numel, examples), 1), 1)
            found.setdefault(source, []).append(-(-likely(others, examples) * repeats // side))
    return found


def _vectors_of_sums(graph: Graph, prices: Prices) -> set[Value]:
    """The vectors of large products that have become plain sums. Each line of the matrix would compute them anew."""
    sums = (node for node in graph.nodes if node.op == "reduce" and node.origin.reason)
    terms = (each.node for node in sums for each in node.inputs if each.op == "mul")
    factors = (each for node in terms if node for each in node.inputs if _elements(each) > prices.launch_bytes)
    return {unmoved(each) for each in factors if _elements(unmoved(each)) < _elements(each)}


def _is_padded_for_windows(operand: Value) -> bool:
    """Whether it is windows over a padded buffer. A product reads those where they lie."""
    has_windows = False
    while (node := operand.node) and not operand.is_buffer:
        sources = [each for each in node.inputs if each.op != "full"]
        if len(sources) != 1 or node.op not in (*MOVEMENT, "concat"):
            return False
        operand, has_windows = sources[0], has_windows or node.op == "window"
    return has_windows


def _operand_worth_storing(value: Value, work: _Work, tiles: Sequence[int]) -> bool:
    """An operand that is not stored is computed in the product, once for each tile of the other operand.

    That pays if there is only one such tile. It also pays for a compressed weight, since it saves bytes in every tile.
    A buffer that is merely scaled costs a tile little more than loading it, so each of its products may have one.
    An operand that comes from an earlier product is stored, so that the earlier one's kernel computes it.
    """
    if _follows_a_product(value, work):
        return True
    read = sum(work.bytes_from.values())
    is_compressed = read < value.dtype.itemsize and work.instructions <= MOST_DECODING
    is_scaled = read <= value.dtype.itemsize and work.instructions <= MOST_SCALING
    return not is_compressed and (max(tiles) if is_scaled else sum(tiles)) > 1


def _is_windowed(value: Value, users: Users) -> bool:
    """Whether overlapping windows read it, as pooling's do, perhaps after padding."""
    return any(
        _repeats(user, value) if user.op == "window" else user.op == "concat" and _is_windowed(user.output, users)
        for user in users.get(value, [])
    )


def _follows_a_product(value: Value, work: _Work) -> bool:
    """Whether the product's kernel could store it, in place of its own result."""
    return any(buffer.numel == value.numel and _is_a_products_result(buffer) for buffer in work.bytes_from)


def _is_a_products_result(buffer: Value) -> bool:
    made_by = covered_nodes([buffer.node]) if buffer.node and buffer.op == "store" else []
    return any(node.op == "contract" for node in made_by)


def _costs_no_more_than_a_load(node: Node, work: _Work) -> bool:
    """Such as a constant, or a slice of a buffer."""
    is_trivial = not work.bytes_from or (node.op in MOVEMENT and work.instructions <= 1)
    return is_trivial and KIND_OF[node.op] < Kind.REDUCTION and not work.multiplies


def _readers(value: Value, work: _Work, users: Users) -> Sequence[Node]:
    """If a value's only user widens it, that cast's users count as its own: it is stored in half the bytes."""
    match users.get(value, []):
        case [Node(op="cast") as cast] if cast.output.dtype.itemsize > value.dtype.itemsize and not work.multiplies:
            return users.get(cast.output, [])
        case direct:
            return direct


def new_store(value: Value, node: Node) -> Node:
    """A store of `value`, which the caller must put in the graph. Reports blame `node` for it."""
    buffer = Value(value.dtype, ShapeOrData(value.shape), value.device, dense_strides(value))
    buffer.node = Node("store", (value,), {}, (buffer,), node.origin)
    return buffer.node


def read_before_writing(graph: Graph) -> None:
    """Store all that is computed from a buffer's old contents before anything overwrites one.

    A pure value is read only when it is stored, which for a result or an assignment's source would be too late.
    So each node gets a turn, which is never before its operands' turns, and the nodes are sorted by that.
    """
    stores = {node.inputs[0]: node.output for node in graph.nodes if node.op == "store"}
    turns: dict[Node, int] = {}
    latest = READING

    def turn_of(value: Value) -> int:
        return turns.get(value.node, READING) if value.node else READING

    for node in graph.nodes:
        turn = READING
        if node.op == "assign":
            target, source = node.inputs
            if source not in stores:
                store = new_store(source, node)
                turns[store], stores[source] = turn_of(source), store.output
            node.inputs, turn = (target, stores[source]), ASSIGNING
        elif node.op == "call":
            if node.attrs["barrier"] and any(result.base for result in node.outputs):
                turn = WRITING_IN_CALLS
            if node.attrs["ordered"]:
                turn = max(turn, latest)
        turns[node] = max([turn, *map(turn_of, node.inputs)])
        latest = max(latest, turns[node])
    graph.nodes = sorted(turns, key=turns.__getitem__)


def place_anchors(graph: Graph, prices: Prices, examples: Examples | None = None) -> None:
    """Afterwards every reduction, scan and scatter has one user, a store. A product may have its bias added first."""
    users, multiplied = users_of(graph), _times_multiplied(graph, examples or {}, prices)
    multiplied |= {vector: [2] for vector in _vectors_of_sums(graph, prices)}
    known: dict[Value, _Work] = {}
    buffer_of: dict[Value, Value] = {}
    placed: dict[Node, None] = {}
    for node in graph.nodes:
        if node in placed:  # a store that has moved up to its value
            continue
        node.inputs = tuple(buffer_of.get(value, value) for value in node.inputs)
        placed[node] = None
        if KIND_OF[node.op] is Kind.NON_FUSIBLE or node.output.is_buffer:
            continue
        value = node.output
        work = known[value] = _Work() if node.op == "scatter" else _work_of(node, known, prices)
        store = None
        if not _costs_no_more_than_a_load(node, work):  # Then all its users read a store that is there anyway.
            store = next((user for user in users.get(value, []) if user.op == "store"), None)
        is_costly_operand = (
            value in multiplied
            and not _costs_no_more_than_a_load(node, work)
            and _operand_worth_storing(value, work, multiplied[value])
        )
        readers = _readers(value, work, users)
        if store is None and (
            is_costly_operand
            or _worth_storing(node, work, readers, prices)
            or (node.op in ELEMENTWISE and work.bytes_from and _is_a_frozen_table(graph, value, readers, users))
            or (node.op in ELEMENTWISE and _is_windowed(value, users) and _follows_a_product(value, work))
        ):
            store = new_store(value, node)
        if store is not None:
            placed[store] = None
            buffer_of[value] = store.output
    graph.nodes = list(placed)
