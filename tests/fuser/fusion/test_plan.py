"""The planner on tiny graphs: each case that fuses, beside the nearest one that must not."""

import random

import pytest
import torch

import fuser
from fuser.assembly.dumps import Dump
from fuser.frontend.builder.statements.elaborate import to_primitives
from fuser.fusion.dag import Dag
from fuser.fusion.plan import Fused, plan_fusion
from fuser.graph.primitives.kinds import Kind
from fuser.kernel.axes import tidy_loops
from fuser.kernel.ir import Below, Load
from fuser.kernel.lower import lower
from fuser.options import Options
from fuser.pipeline import run_passes
from fuser.runtime.errors import CompilerError
from fuser.symbolic import sizes


def plan(signature, *statements):
    graph = to_primitives(fuser.parse("\n".join([f"graph({signature}):", *statements])), torch.device("cpu"))
    run_passes(graph, Options(), {}, Dump(""))
    return plan_fusion(graph)


def groups(*text):
    return [step.group for step in plan(*text).steps if isinstance(step, Fused)]


def kernel(*text):
    (group,) = groups(*text)
    return tidy_loops(lower(group.canonical()))


def test_a_norm_and_a_softmax_are_one_kernel_that_reads_once():
    body = kernel("x: f32[m, n]", "h = layer_norm(x)", "y = softmax(h)", "return y").body
    assert sum(isinstance(op, Load) for op in body) == 1


def test_sibling_sums_fuse_along_rows_and_across_them_but_in_no_third_way():
    rows, first, second = "p = sum(x, axes=[2])", "q = sum(x, axes=[0])", "r = sum(x, axes=[1])"
    assert len(groups("x: f32[m, n, k]", rows, "q = amax(x, axes=[2])", "return p, q")) == 1
    assert len(groups("x: f32[m, n, k]", rows, first, "return p, q")) == 1
    apart = plan("x: f32[m, n, k]", rows, first, second, "return p, q, r")
    assert {each.reason for each in apart.refusals} == {"they reduce over different axes"}


def test_rows_of_unrelated_length_stay_apart():
    text = "p = sum(x, axes=[1])", "q = sum(y, axes=[1])", "r = add(p, q)", "return r"
    assert len(groups("x: f32[n, a], y: f32[n, a]", *text)) == 1
    assert len(groups("x: f32[n, a], y: f32[n, b]", *text)) == 2


def test_sizes_that_must_be_equal_fuse_as_one():
    text = "z = mm(x, y)", "p = sum(x, axes=[1], keepdim=true)", "u = t(y)", "q = div(u, p)", "return z, q"
    (group,) = groups("x: f32[n, a], y: f32[b, n]", *text)
    assert len(group.symbol_sources) == 2


def test_a_reduction_fuses_with_a_reader_of_its_own_row_only():
    first = "x: f32[8, 8, 64]", "s = sum(x, axes=[2], keepdim=true)"
    assert len(groups(*first, "y = div(x, s)", "return y")) == 1
    assert len(groups(*first, "y = div(x, s)", "z = transpose(y, 0, 1)", "return z")) == 1
    crossed = plan(*first, "u = flip(s, [0])", "y = div(x, u)", "return y")
    assert "reads elements other than" in crossed.refusals[0].reason


def test_no_merge_goes_round_a_library_call():
    apart = plan("x: f32[n, n]", "h = softmax(x)", "y = mm(h, h)", "z = add(y, h)", "return z")
    assert [type(step).__name__ for step in apart.steps] == ["Fused", "Node", "Fused"]
    assert apart.refusals[0].reason == "another op must run between them"


def test_a_view_that_feeds_a_library_costs_no_kernel():
    assert not groups("x: f32[m, k], w: f32[n, k]", "u = t(w)", "y = mm(x, u)", "return y")


def test_a_residual_stream_is_stored_and_not_recomputed():
    layers = [
        line
        for i in range(4)
        for line in (f"n{i} = rms_norm(h{i})", f"a{i} = mm(n{i}, w)", f"h{i + 1} = add(h{i}, a{i})")
    ]
    first, *middle, _ = groups("h0: f32[m, 64], w: f32[64, 64]", *layers, "return h4")
    assert len({group.canonical().name for group in middle}) == 1
    assert first.name != middle[0].name


def test_group_norm_splits_the_channels_and_does_not_divide():
    found = kernel("x: f32[n, 64, h, w], g: f32[64]", "y = group_norm(x, 8, g)", "z = silu(y)", "return z")
    assert all(op.index.is_affine for op in found.body)
    assert [str(axis.extent) for axis in found.axes] == ["s0", "8", "8", "s1*s2"]


def test_equal_pieces_are_unrolled_and_unequal_ones_are_masked():
    def rotated(cut):
        pieces = f"a, b = split(x, [{cut}, {128 - cut}], 1)", "c = concat([b, a], 1)", "y = add(x, c)", "return y"
        return kernel("x: f32[m, 128]", *pieces).body

    assert sum(isinstance(op, Load) for op in rotated(64)) == 2
    assert not any(isinstance(op, Below) for op in rotated(64))
    assert any(isinstance(op, Below) for op in rotated(50))


def test_a_long_chain_is_cut_into_kernels_without_recursing():
    chain = [f"v{i + 1} = sin(v{i})" for i in range(1500)]
    assert 1 < len(groups("v0: f32[n]", *chain, "return v1500")) < 10


def test_a_group_describes_itself():
    (group,) = groups("x: f32[m, n], y: f32[m, n]", "h = mul(x, y)", "s = sum(h, axes=[1])", "return s")
    m, n = sizes.symbol("m"), sizes.symbol("n")
    assert (group.kind, group.loop_ranges, group.reduce_axes) == (Kind.REDUCTION, (m, n), (1,))
    assert group.symbol_sources == {m: ("in0", 0), n: ("in0", 1)}
    assert group.name.startswith("fn_mul_sum_")

    clone = group.clone({n: 7})
    assert (clone.loop_ranges, group.loop_ranges) == ((m, 7), (m, n))
    assert clone.name != group.name
    with pytest.raises(TypeError):
        group.shapes[0] = None
    with pytest.raises(CompilerError, match=r"fn_mul_sum.* v99"):
        group.shape(99)


def test_a_name_ignores_the_authors_names_but_not_the_work():
    def name(signature, scale):
        return groups(signature, f"y = mul(x, {scale})", "return y")[0].canonical().name

    assert name("x: f32[m, n]", 2) == name("x: f32[zz, aa]", 2)
    others = name("x: f32[m, n]", 0.0), name("x: f32[m, n]", -0.0), name("x: f32[m, m]", 0.0), name("x: f16[m, n]", 0.0)
    assert len(set(others)) == 4


@pytest.mark.parametrize("seed", range(20))
def test_merging_keeps_a_valid_order_and_refuses_only_cycles(seed):
    rng, dag, edges = random.Random(seed), Dag(), set()
    for count in range(30):
        before = rng.sample(range(count), min(count, rng.randint(0, 2)))
        vertex = dag.add(before)
        edges |= {(each, vertex) for each in before}
        first, second = dag.find(rng.randint(0, vertex)), vertex
        if first == second:
            continue
        merged = {(dag.find(a), dag.find(b)) for a, b in edges if dag.find(a) != dag.find(b)}
        beyond = {b for a, b in merged if a == first and b != second}
        for _ in range(count):
            beyond |= {b for a, b in merged if a in beyond}
        assert dag.can_merge(first, second) == (second not in beyond)
        if second not in beyond:
            dag.merge(first, second)
        assert all(dag.rank[dag.find(a)] <= dag.rank[dag.find(b)] for a, b in edges)
        assert len(set(dag.rank.values())) == len(dag.rank)


def test_a_canonical_group_of_many_symbols_lists_them_in_the_order_of_its_arguments():
    names = "abcdefghijkl"
    signature = ", ".join(["x: f32[4]", *(f"{name}: int" for name in names)])
    (group,) = groups(signature, f"y = mul(x, {' + '.join(names)})", "return y")
    assert list(map(sizes.show, group.canonical().symbol_sources)) == [f"s{number}" for number in range(12)]
