import pytest
from graph_text import after, graph_of, nodes

from fuser.passes.anchors import place_anchors
from fuser.passes.in_place import write_scatters_in_place
from fuser.passes.prices import GPU_PRICES


def assignment(*statements):
    """`p` is a product, in memory that only the graph has."""
    graph = graph_of("x: f32[6, 6], i: i64[2], v: f32[2, 6]", "p = mm(x, x)", *statements)
    after(after(graph, place_anchors, GPU_PRICES), write_scatters_in_place)
    (found,) = nodes(graph, "assign")
    return found


def test_a_scatter_overwrites_a_table_that_is_not_needed_again():
    assert assignment("y = index_add(p, 0, i, v)", "return y").inputs[0].op == "call"


@pytest.mark.parametrize(
    "statements",
    [
        ["y = index_add(p, 0, i, v)", "return y, p"],
        ["y = index_add(p, 0, i, v)", "z = add(y, p)", "return z"],
        ["y = index_add(x, 0, i, v)", "return y"],
    ],
    ids=["returned", "read later", "an input"],
)
def test_any_other_table_is_copied_first(statements):
    assert assignment(*statements).inputs[0].op == "store"


@pytest.mark.parametrize(("read", "source"), [("p", "store"), ("x", "slice")])
def test_a_source_that_reads_the_table_is_stored_before_any_write(read, source):
    assert assignment(f"s = slice({read}, 0, 0, 2)", "y = index_add(p, 0, i, s)", "return y").inputs[-1].op == source
