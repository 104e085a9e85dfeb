"""What forward saves. In these joint graphs the last input is the first result's gradient."""

import pytest
from graph_text import graph_of, nodes

from fuser.graph.verify import verify
from fuser.passes.partition.halves import partition
from fuser.passes.partition.joint import Joint
from fuser.passes.prices import CPU_PRICES, GPU_PRICES


def halves_of(*text, prices=GPU_PRICES, changing=False, **options):
    graph = graph_of(*text, **options)
    joint = Joint(graph, len(graph.inputs) - 1, 1, {graph.inputs[0].value} if changing else set())
    halves = partition(joint, prices)
    verify(halves.forward)
    verify(halves.backward)
    return halves


def saved(halves):
    return sorted(value.node.inputs[0].op if value.op == "store" else value.op for value in halves.tensors)


SINE = "x: f32[64], g: f32[64]", "y = sin(x)", "c = cos(x)", "d = mul(g, c)", "return y, d"


@pytest.mark.parametrize("prices", [CPU_PRICES, GPU_PRICES])
def test_a_pointwise_op_is_recomputed_from_the_input(prices):
    halves = halves_of(*SINE, prices=prices)
    assert halves.tensors == [halves.forward.inputs[0].value]
    assert nodes(halves.backward, "cos") and not nodes(halves.forward, "cos")


def test_an_input_that_may_change_is_never_saved_itself():
    assert [value.op for value in halves_of(*SINE, changing=True).tensors] == ["store"]


def test_a_mask_is_saved_in_place_of_the_floats_that_it_comes_from():
    halves = halves_of("x: f32[64], g: f32[64]", "y = neg(x)", "m = gt(x, 0)", "d = where(m, g, 0)", "return y, d")
    assert saved(halves) == ["gt"]


@pytest.mark.parametrize(
    ("statement", "products", "op"),
    [("mm(x, x)", "library", "call"), ("mm(x, x)", "generated", "contract"), ("sum(x, axes=[0])", "auto", "reduce")],
)
def test_products_and_reductions_are_never_recomputed(statement, products, op):
    text = "x: f32[8, 8], g: f32[8, 8]", "y = neg(x)", f"p = {statement}", "d = mul(g, p)", "return y, d"
    halves = halves_of(*text, products=products)
    assert nodes(halves.forward, op) and not nodes(halves.backward, op)


@pytest.mark.parametrize("products", ["library", "generated"])
def test_backward_does_not_add_up_a_residual_stream_again(products):
    layers = "a = mm(x, w)", "b = mm(a, w)", "h = add(a, b)", "y = mm(h, w)"
    gradients = "d = mul(g, h)", "e = mul(d, a)", "f = mul(e, b)"
    text = "x: f32[256, 256], w: f32[256, 256], g: f32[256, 256]", *layers, *gradients, "return y, f"
    assert not nodes(halves_of(*text, products=products).backward, "add")
