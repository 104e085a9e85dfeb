import pytest
from graph_text import after, graph_of, is_unchanged_by, nodes

from fuser.passes.anchors import place_anchors
from fuser.passes.concatenations import write_into_concatenations
from fuser.passes.prices import GPU_PRICES


def joined(first, second, results="c"):
    statements = f"a = {first}", f"b = {second}", "c = concat([a, b], 1)", f"return {results}"
    return after(graph_of("x: f32[4, 4], y: f32[4, 4]", *statements), place_anchors, GPU_PRICES)


def test_products_write_into_their_columns():
    graph = after(joined("mm(x, y)", "mm(y, x)"), write_into_concatenations)
    assert [node.inputs[-1].strides for node in nodes(graph, "aten.mm.out")] == [(8, 1), (8, 1)]
    assert not nodes(graph, "concat")


@pytest.mark.parametrize("pieces", [("neg(x)", "neg(y)"), ("mm(x, y)", "mm(y, x)", "a, b, c")])
def test_pointwise_pieces_and_products_that_are_also_returned_are_copied_by_one_kernel(pieces):
    assert is_unchanged_by(joined(*pieces), write_into_concatenations)
