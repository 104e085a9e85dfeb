"""Count zeros that the model puts around an image, as with `F.pad`, as the convolution's own padding.

The padded image is then never written to memory, and the kernel that makes the image does all the work before it.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.aten.convolutions.arguments import Convolution
from fuser.graph.ir import Graph, Value
from fuser.graph.views import contents_of
from fuser.symbolic import sizes


def with_all_padding(graph: Graph, convolution: Convolution) -> Convolution:
    image, dimensions = contents_of(graph, convolution.image), list(convolution.dimensions)
    if convolution.is_transposed or not image.node or image.op != "concat":
        return convolution
    pieces, axis = image.node.inputs, image.node.attrs["axis"] - image.rank
    kept = [position for position, piece in enumerate(pieces) if not _is_zeros(piece)]
    if len(kept) != 1 or axis < -len(dimensions):
        return convolution
    lengths, (position,), old = [piece.shape[axis] for piece in pieces], kept, dimensions[axis]
    before, after = sizes.total([old.before, *lengths[:position]]), sizes.total([old.after, *lengths[position + 1 :]])
    dimensions[axis] = old._replace(given=lengths[position], before=before, after=after)
    return with_all_padding(graph, replace(convolution, image=pieces[position], dimensions=tuple(dimensions)))


def _is_zeros(value: Value) -> bool:
    return value.node is not None and value.op == "full" and value.node.attrs["value"] == 0
