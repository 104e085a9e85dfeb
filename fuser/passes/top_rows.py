"""Let the work on the top of a sorted row share the sort's kernel, as when a router makes its top shares sum to 1.

The sort's loops walk whole rows. So each such reader is given loops of that length too, with the rest masked off.
"""

from __future__ import annotations

from fuser.fusion.fusion_op import is_a_top
from fuser.graph.ir import Graph, Node, Value
from fuser.groups.group import covered_nodes
from fuser.passes.following import followed
from fuser.passes.rewriting import Examples, likely
from fuser.symbolic.sizes import Size

LONGEST_ROW = 1024  # A reader that then fails to fuse would spend too long on a longer row's masks.


def pad_readers_of_tops(graph: Graph, examples: Examples) -> None:
    """`place_anchors` must have run."""
    tops: dict[Value, tuple[int, Size]] = {}  # the axis that is cut short, and the length of its loop
    for anchor in (node for node in graph.nodes if node.op == "store"):
        source = anchor.inputs[0].node
        if source and source.op == "sort":
            (axis,) = source.attrs["axes"]
            padding = axis, source.inputs[0].shape[axis]
            if is_a_top(anchor) and anchor.output.shape[axis] != 1 and likely(padding[1], examples) <= LONGEST_ROW:
                tops[anchor.output] = padding
        elif tops and source and (found := _padding_of(anchor, source, tops)):
            anchor.attrs = {**anchor.attrs, "padded": (found,)}
            tops |= {anchor.output: found} if is_a_top(anchor) else {}


def _padding_of(anchor: Node, source: Node, tops: dict[Value, tuple[int, Size]]) -> tuple[int, Size] | None:
    reduces = source.op == "reduce"
    nodes = covered_nodes([anchor])[: -1 - reduces]
    read = {value: tops[value] for node in (*nodes, source) for value in node.inputs if value in tops}
    lengths = {length for _, length in read.values()}
    places = followed(nodes, {value: axis for value, (axis, _) in read.items()}) or {}
    axis = places.get(source.inputs[0] if reduces else anchor.inputs[0])
    if axis is None or len(lengths) != 1 or any(node.op in ("contract", "checked") for node in nodes):
        return None
    return (axis, lengths.pop()) if not reduces or source.attrs["axes"] == (axis,) else None
