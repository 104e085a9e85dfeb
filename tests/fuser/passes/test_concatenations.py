import pytest
from graph_text import after, graph_of, is_unchanged_by, nodes

from fuser.passes.anchors import place_anchors
from fuser.passes.concatenations import write_into_concatenations
from fuser.passes.prices import GPU_PRICES


def joined(first, second, results="c", **options):
    statements = f"a = {first}", f"b = {second}", "c = concat([a, b], 1)", f"return {results}"
    return after(graph_of("x: f32[8, 8], y: f32[8, 8]", *statements, **options), place_anchors, GPU_PRICES)


def test_products_write_into_their_columns():
    graph = after(joined("mm(x, y)", "mm(y, x)"), write_into_concatenations)
    assert [node.inputs[-1].strides for node in nodes(graph, "aten.mm.out")] == [(16, 1), (16, 1)]
    assert not nodes(graph, "concat")


def test_generated_products_write_into_their_columns():
    graph = after(joined("mm(x, y)", "addmm(x, y, x)", products="generated"), write_into_concatenations)
    assert [node.inputs[0].strides for node in nodes(graph, "assign")] == [(16, 1), (16, 1)]
    assert not nodes(graph, "concat")


def test_two_pieces_from_one_generated_product_are_copied_by_one_kernel():
    assert is_unchanged_by(joined("mm(x, y)", "neg(a)", products="generated"), write_into_concatenations)


@pytest.mark.parametrize("pieces", [("neg(x)", "neg(y)"), ("mm(x, y)", "mm(y, x)", "a, b, c")])
def test_pointwise_pieces_and_products_that_are_also_returned_are_copied_by_one_kernel(pieces):
    assert is_unchanged_by(joined(*pieces), write_into_concatenations)
