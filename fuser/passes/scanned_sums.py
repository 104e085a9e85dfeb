"""Compute a scan in the reduction that reads it, so that its states are never stored.

A selective scan has a state of 16 or so numbers for each channel, and each step's result is a sum over those. A kernel
cannot both scan one axis and reduce another. But with the sum written out, it has 16 scans side by side and no
reduction. A larger or dynamic state is summed 16 numbers at a time, and only those sums are stored.
"""

from __future__ import annotations

from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.groups.group import covered_nodes
from fuser.passes.following import followed
from fuser.passes.rewriting import Examples, Rewriter, likely
from fuser.passes.sinking import buffers_read, can_wait, steps_and_readers
from fuser.symbolic import sizes

MOST_SCANS = 16
MOST_OPS = 1500  # of all the scans that are written out, since compile time grows with that


def sink_scans(graph: Graph, examples: Examples) -> None:
    """`place_anchors` and `write_scatters_in_place` must have run."""
    if not any(node.op == "user_scan" for node in graph.nodes):
        return
    covered, readers = steps_and_readers(graph)
    steps = list(covered)
    scans = {node.output: node for node in covered if node.op == "store" and node.inputs[0].op == "user_scan"}
    for reader, nodes in covered.items():
        stores = [scans[value] for value in buffers_read(nodes) if value in scans]
        if not stores or reader.op != "store" or reader.inputs[0].op != "reduce":
            continue
        waits = (can_wait(covered[each], steps[steps.index(each) + 1 : steps.index(reader)]) for each in stores)
        if all(readers[each.output] == 1 for each in stores) and all(waits):
            _try_to_sink(graph, stores, nodes, examples)


def _try_to_sink(graph: Graph, stores: list[Node], nodes: list[Node], examples: Examples) -> None:
    *before, reduction, _ = nodes
    axes = {store.output: covered_nodes([store])[-2].attrs["axes"][0] for store in stores}
    walked = (followed(before, axes) or {}).get(reduction.inputs[0])
    if walked is None or walked in reduction.attrs["axes"]:
        return
    scanned = {store.output: store.inputs[0] for store in stores}
    for node in nodes:
        node.inputs = tuple(scanned.get(value, value) for value in node.inputs)
    (terms,), kind, axes_reduced = reduction.inputs, reduction.attrs["kind"], reduction.attrs["axes"]
    count = sizes.product(terms.shape[axis] for axis in axes_reduced)
    width = max(min(likely(count, examples), MOST_SCANS, MOST_OPS // _ops_in(nodes)), 2)

    b = Rewriter(graph)
    b.origin, kept = reduction.origin, [axis for axis in range(terms.rank) if axis not in axes_reduced]
    rows = b.reshape(b.permute(terms, [*kept, *axes_reduced]), (*reduction.output.shape, count))
    pieces = rows if count == width else _in_pieces(b, rows, width, kind)
    along = kept.index(walked) + (count != width)
    total = b.pure("reduce_scans", [pieces], pieces.shape[:-1], kind=kind, axes=(along,))
    if count != width:
        total = b.pure("reduce", [b.store(total)], reduction.output.shape, kind=kind, axes=(0,))
    b.redefine(reduction.output, total)
    place = graph.nodes.index(reduction)
    graph.nodes[place : place + 1] = b.graph.nodes
    graph.nodes = [node for node in graph.nodes if node not in stores]


def _ops_in(nodes: list[Node]) -> int:
    return sum(KIND_OF[node.op] is Kind.ELEMENTWISE for node in covered_nodes(nodes[-1:]))


def _in_pieces(b: Rewriter, rows: Value, width: int, kind: str) -> Value:
    """[..., count] as [pieces, ..., width]. The last piece is filled up with the reduction's identity."""
    *others, count = rows.shape
    shape = (pieces := sizes.ceildiv(count, width), *others, width)
    places = b.reshape(b.iota(sizes.mul(pieces, width), rows.device), (pieces, *[1] * len(others), width))
    if sizes.exact_quotient(count, width) is not None:
        return b.permute(b.reshape(rows, (*others, pieces, width)), [len(others), *range(len(others)), rows.rank])
    taken = b.gather(rows, [*range(1, rows.rank), b.minimum(places, sizes.sub(count, 1))], shape, None)
    return b.where(b.lt(places, count), taken, REDUCTIONS[kind].identity(rows.dtype))
