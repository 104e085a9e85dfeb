"""What joins a product's kernel: each case that fuses, beside the nearest one that must not."""

import pytest
from graph_text import graph_of

from fuser.assembly.dumps import Dump
from fuser.fusion.plan import Fused, plan_fusion
from fuser.kernel.axes import MOST_PRODUCTS
from fuser.options import Options
from fuser.pipeline import run_passes

SIGNATURE = "x: f32[m, 32], y: f32[m, 32], v: f32[32, 32], w: f32[32, 32], narrow: f32[32, 24], i: i64[m]"


def planned(*statements):
    """How many products each kernel has, and the reasons why kernels stay apart."""
    graph = graph_of(SIGNATURE, *statements, products="generated")
    run_passes(graph, Options(), {}, Dump(""))
    plan = plan_fusion(graph)
    counts = [sum(op.op == "contract" for op in step.group.ops) for step in plan.steps if isinstance(step, Fused)]
    return counts, {each.reason for each in plan.refusals}


@pytest.mark.parametrize("reader", ["add(p, y)", "gelu(p)", "t(p)", "cast(p, bf16)"])
def test_what_reads_one_element_of_the_result_joins(reader):
    assert planned("p = mm(x, w)", f"q = {reader}", "return q") == ([1], set())


def test_a_reduction_joins_if_nothing_else_reads_the_result():
    assert planned("p = mm(x, w)", "q = sum(p, axes=[1])", "return q") == ([1], set())


@pytest.mark.parametrize(
    ("statements", "reason"),
    [
        (["s = sum(p, axes=[1], keepdim=true)", "q = div(p, s)"], "one reduces, and the other is a product"),
        (["f = flip(p, [1])", "q = add(p, f)"], "one reads elements other than those that the other writes"),
        (["q = index_add(y, 0, i, p)"], "one scatters and the other reduces"),
    ],
)
def test_what_needs_several_elements_of_the_result_stays_apart(statements, reason):
    counts, reasons = planned("p = mm(x, w)", *statements, "return q")
    assert sum(counts) == 1 < len(counts)
    assert any(each.startswith(reason) for each in reasons)


def test_two_products_that_feed_one_result_are_one_kernel_unless_one_is_the_others_operand():
    assert planned("p = mm(x, v)", "q = mm(y, w)", "r = mul(p, q)", "return r") == ([2], set())
    counts, reasons = planned("p = mm(x, v)", "r = addmm(p, p, w)", "return r")
    assert (counts, reasons) == ([1, 1], {"one writes an operand of the other's product"})


def test_products_that_share_an_operand_join_if_their_results_have_one_shape():
    assert planned("p = mm(x, v)", "q = mm(x, w)", "return p, q") == ([2], set())
    assert planned("p = mm(x, v)", "q = mm(y, w)", "return p, q") == ([1, 1], set())
    counts, reasons = planned("p = mm(x, v)", "q = mm(x, narrow)", "return p, q")
    assert (counts, len(reasons)) == ([1, 1], 1)


def test_a_product_does_not_join_one_whose_rows_and_columns_mix_its_own():
    again = "halves = reshape(y, [-1, 16])", "corner = slice(w, 0, 0, 16)", "square = slice(corner, 1, 0, 16)"
    sums = "p = mm(x, v)", "q = mm(halves, square)", "same = reshape(q, [m, 32])", "r = add(p, same)"
    counts, reasons = planned(*again, *sums, "return r")
    assert (counts, reasons) == ([1, 1], {"their products have different rows or columns"})


@pytest.mark.parametrize("count", [MOST_PRODUCTS, MOST_PRODUCTS + 1])
def test_a_kernel_has_room_for_few_products(count):
    statements = [each for n in range(count) for each in (f"w{n} = add(w, {n + 1})", f"p{n} = mm(x, w{n})")]
    counts, reasons = planned(*statements, "return " + ", ".join(f"p{n}" for n in range(count)))
    assert sorted(filter(None, counts), reverse=True) == [MOST_PRODUCTS, *[1] * (count - MOST_PRODUCTS)]
    assert ("the kernel would have too many products" in reasons) == (count > MOST_PRODUCTS)
