import pytest
from graph_text import after, graph_of, is_unchanged_by, stored

from fuser.passes.anchors import place_anchors
from fuser.passes.prices import CPU_PRICES
from fuser.passes.sinking import sink_products

HALVES = "a, b = chunk(p, 2, 1)", "c = neg(b)", "turned = concat([c, a], 1)"


def reading_a_product(*statements, results="y"):
    text = "x: f32[m, 32], w: f32[32, 16]", "p = mm(x, w)", *statements, f"return {results}"
    return after(graph_of(*text, products="generated"), place_anchors, CPU_PRICES)


def test_a_product_is_computed_where_a_rotary_embedding_reads_it():
    graph = reading_a_product(*HALVES, "y = add(p, turned)")
    assert stored(graph) == ["contract", "add"]
    assert stored(after(graph, sink_products)) == ["add"]


@pytest.mark.parametrize(
    ("statements", "results"),
    [
        ((*HALVES, "y = add(p, turned)"), "y, p"),
        ((*HALVES, "y = add(p, turned)", "z = exp(p)"), "y, z"),
        ((*HALVES, "q = add(p, turned)", "y = sum(q, axes=[1])"), "y"),
        (("a, b = split(p, [5, 11], 1)", "turned = concat([b, a], 1)", "y = add(p, turned)"), "y"),
    ],
    ids=["also returned", "another reader", "its reader reduces", "each sum would be taken twice"],
)
def test_a_product_is_never_computed_twice(statements, results):
    assert is_unchanged_by(reading_a_product(*statements, results=results), sink_products)
