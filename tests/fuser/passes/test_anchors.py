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


def around_a_product(signature, *statements, prices=CPU_PRICES):
    return stored(after(graph_of(signature, *statements, "return p", products="generated"), place_anchors, prices))


@pytest.mark.parametrize(("columns", "is_stored"), [(256, False), (257, True)])
def test_an_operand_is_computed_in_its_product_only_if_one_tile_needs_it(columns, is_stored):
    found = around_a_product(f"x: f32[600, 64], w: f32[64, {columns}]", "e = exp(x)", "p = mm(e, w)")
    assert found == ["exp"] * is_stored + ["contract"]


def test_the_tiles_of_all_an_operands_products_count():
    statements = "e = exp(x)", "a = mm(e, w)", "b = mm(e, v)", "p = mul(a, b)"
    assert "exp" in around_a_product("x: f32[600, 64], w: f32[64, 32], v: f32[64, 32]", *statements)


@pytest.mark.parametrize(("columns", "is_stored"), [(32, False), (257, True)])
def test_each_narrow_product_scales_an_operand_itself(columns, is_stored):
    statements = "e = mul(x, 2.0)", "a = mm(e, w)", "b = mm(e, v)", "p = sub(a, b)"
    signature = f"x: f32[600, 64], w: f32[64, {columns}], v: f32[64, {columns}]"
    assert ("mul" in around_a_product(signature, *statements)) == is_stored


@pytest.mark.parametrize(
    ("codes", "op", "is_stored"), [("i8", "abs", False), ("i32", "abs", True), ("i8", "lgamma", True)]
)
def test_a_weight_is_decoded_in_every_tile_if_that_saves_bytes_and_is_cheap(codes, op, is_stored):
    statements = "wide = cast(codes, f32)", f"w = {op}(wide)", "p = linear(x, w)"
    assert (op in around_a_product(f"x: f32[600, 64], codes: {codes}[600, 64]", *statements)) == is_stored


def test_an_operand_that_only_rearranges_a_buffer_is_never_stored():
    statements = "part = slice(w, 1, 0, 64)", "turned = t(part)", "p = mm(x, turned)"
    assert around_a_product("x: f32[600, 64], w: f32[600, 128]", *statements) == ["contract"]


def test_an_operand_that_comes_from_a_product_is_stored_for_that_ones_kernel_to_compute():
    statements = "h = mm(x, w)", "a = exp(h)", "p = mm(a, w)"
    assert around_a_product("x: f32[8, 64], w: f32[64, 64]", *statements) == ["contract", "exp", "contract"]


def test_only_a_products_own_bias_is_added_before_it_is_stored():
    signature = "x: f32[8, 64], w: f32[64, 64], b: f32[64]"
    assert around_a_product(signature, "p = addmm(b, x, w)") == ["add"]
    assert around_a_product(signature, "h = mm(x, w)", "p = add(h, b)") == ["contract", "add"]
