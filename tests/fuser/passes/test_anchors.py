import pytest
import torch
from graph_text import after, graph_of, nodes, stored

from fuser.graph.blocks import write_over
from fuser.graph.emitter import Emitter
from fuser.passes.anchors import place_anchors, read_before_writing
from fuser.passes.prices import CPU_PRICES, GPU_PRICES, prices_for


def anchors(*text, prices=GPU_PRICES):
    return stored(after(graph_of(*text), place_anchors, prices))


def test_a_reduction_is_stored():
    assert anchors("x: f32[m, n]", "s = sum(x, axes=[1])", "y = neg(s)", "return y") == ["reduce", "neg"]


@pytest.mark.parametrize(
    ("op", "second_reads", "is_stored"), [("lgamma", "a", True), ("lgamma", "x", False), ("abs", "a", False)]
)
def test_a_value_is_stored_if_it_is_both_costly_and_read_twice(op, second_reads, is_stored):
    found = anchors("x: f32[n]", f"a = {op}(x)", "y = neg(a)", f"z = floor({second_reads})", "return y, z")
    assert (op in found) == is_stored


def test_the_cpu_recomputes_what_a_gpu_stores():
    text = "x: f32[n]", "a = exp(x)", "b = exp(a)", "c = sqrt(b)", "y = neg(c)", "z = floor(c)", "return y, z"
    assert "sqrt" in anchors(*text, prices=GPU_PRICES)
    assert "sqrt" not in anchors(*text, prices=CPU_PRICES)


def test_only_the_cpu_stores_a_conversion_from_int64():
    text = "i: i64[n]", "a = cast(i, f64)", "y = neg(a)", "z = floor(a)", "return y, z"
    assert ["cast" in anchors(*text, prices=prices) for prices in (CPU_PRICES, GPU_PRICES)] == [True, False]


def test_prices_follow_the_target_and_the_tensors_devices():
    graph = graph_of("x: f32[n]", "y = neg(x)", "return y")
    assert [prices_for(graph, target) for target in ("auto", "cpu", "sm_90")] == [CPU_PRICES, CPU_PRICES, GPU_PRICES]
    graph.outputs[0].device = torch.device("cuda")
    assert prices_for(graph, "auto") == GPU_PRICES


def test_old_contents_are_stored_before_their_buffer_is_overwritten():
    graph, b = graph_of("x: f32[n]", "y = neg(x)", "return y"), Emitter(torch.device("cpu"))
    x = graph.inputs[0].value
    write_over(b, x, b.abs(x))
    graph.nodes[:0] = b.graph.nodes
    after(graph, read_before_writing)
    assert graph.nodes[-1:] == nodes(graph, "assign")
    assert stored(graph) == ["abs", "neg"]
