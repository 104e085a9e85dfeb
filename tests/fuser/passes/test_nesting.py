import pytest
from graph_text import after, graph_of, is_unchanged_by, nodes

from fuser.passes.nesting import nest_sums


def beside_a_sum_over_tokens(reduction, tokens=64):
    return graph_of(f"x: f32[4, {tokens}, 8]", "p = sum(x, axes=[1])", f"q = {reduction}", "return p, q")


def test_a_sum_takes_its_neighbours_axes_first():
    graph = after(beside_a_sum_over_tokens("sum(x, axes=[0, 1])"), nest_sums)
    found = [(node.inputs[0].shape, node.attrs["axes"]) for node in nodes(graph, "reduce")]
    assert found == [((4, 64, 8), (1,)), ((4, 64, 8), (1,)), ((4, 8), (0,))]


@pytest.mark.parametrize(
    ("reduction", "tokens"), [("sum(x, axes=[0, 1])", 16), ("amax(x, axes=[0, 1])", 64), ("sum(x, axes=[1, 2])", 64)]
)
def test_not_with_few_tokens_or_for_a_maximum_or_over_the_last_axis(reduction, tokens):
    assert is_unchanged_by(beside_a_sum_over_tokens(reduction, tokens), nest_sums)
