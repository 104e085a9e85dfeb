import pytest
import torch
from graph_text import after, graph_of, is_unchanged_by, nodes

from fuser.passes.prices import GPU_PRICES
from fuser.passes.scatter_sums import add_into_scatters, widen_touched_rows


def rows_added(dtype, rows, added):
    signature = f"x: {dtype}[{rows}, 64], i: i64[{added}], v: {dtype}[{added}, 64]"
    return graph_of(signature, "y = index_add(x, 0, i, v)", "return y")


def wide_shapes(graph):
    return {value.shape for node in graph.nodes for value in node.outputs if value.dtype == torch.float32}


def test_only_the_rows_that_are_added_to_are_widened():
    graph = after(rows_added("bf16", 4096, 8), widen_touched_rows, GPU_PRICES, {})
    assert wide_shapes(graph) == {(8, 64)}
    assert [node.output.shape for node in nodes(graph, "aten.empty_strided.default")] == [(4096, 1)]


@pytest.mark.parametrize(("dtype", "rows", "added"), [("f32", 4096, 8), ("bf16", 4096, 4096), ("bf16", 64, 8)])
def test_not_in_a_wide_table_or_with_as_many_indices_as_rows_or_where_launches_cost_more(dtype, rows, added):
    assert is_unchanged_by(rows_added(dtype, rows, added), widen_touched_rows, GPU_PRICES, {})


@pytest.mark.parametrize(("rows", "added", "is_rewritten"), [(4096, 8, True), (8, 4096, False)])
def test_with_dynamic_sizes_the_example_chooses(rows, added, is_rewritten):
    graph = rows_added("bf16", "n", "k")
    examples = dict(zip((each.value.shape[0] for each in graph.inputs), (rows, added)))
    assert is_unchanged_by(graph, widen_touched_rows, GPU_PRICES, examples) != is_rewritten


def tied(dtype, results):
    return graph_of(
        f"g: {dtype}[3, 8], i: i64[3], w: {dtype}[9, 3]",
        "p = mm(w, g)",
        "e = embedding_dense_backward(g, i, 9, -1, false)",
        "y = add(e, p)",
        f"return {results}",
    )


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_an_embeddings_gradient_is_added_into_a_product_with_no_table_of_zeros(dtype):
    graph = after(tied(dtype, "y"), add_into_scatters)
    assert not nodes(graph, "full") and not nodes(graph, "add")


def test_not_if_that_gradient_is_also_needed_alone():
    assert is_unchanged_by(tied("f32", "y, e"), add_into_scatters)
