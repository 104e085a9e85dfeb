"""Branches and loops from PyTorch: values and gradients as eager's, with the blocks fused."""

import pytest
import torch
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.testing import assert_close

from fuser.runtime.program.records import Call, If, Launch, While, walk

native_only = pytest.mark.parametrize("target", ["native"], indirect=True)
READS_BACK = "aten._local_scalar_dense.default"


def instructions(report, kind):
    return [each for made in report.compilations for each in walk(made.program.instructions) if isinstance(each, kind)]


def launches_in(block):
    return sum(isinstance(each, Launch) for each in block.instructions)


def check_gradients(target, fn, oracle, *batches, dynamic=False):
    """`oracle` is the same function in plain Python."""
    compiled = target.compile(fn, dynamic)
    for batch in batches:
        ours, theirs = ([each.requires_grad_() for each in target.place(batch)] for _ in range(2))
        got, want = compiled.run(*ours), oracle(*theirs)
        assert_close(got, want)
        weights = [torch.randn_like(each) for each in want]
        assert_close(torch.autograd.grad(got, ours, weights), torch.autograd.grad(want, theirs, weights))
    return compiled.report


def test_a_branch_inside_a_loop_matches_eager_in_values_and_gradients(target):
    def shrink(h, w):
        return (h * w).tanh() - 1

    def grow(h, w):
        return (h + w).softmax(-1) * 3

    def fn(x, w):
        def body(i, h):
            return i + 1, torch.cond(h.sum() > 0, shrink, grow, (h, w))

        return torch.while_loop(lambda i, h: i < 4, body, (x.new_zeros((), dtype=torch.int64), x))[1:]

    def oracle(h, w):
        for _ in range(4):
            h = shrink(h, w) if h.sum() > 0 else grow(h, w)
        return (h,)

    x, w = torch.rand(5, 8), torch.randn(8)
    report = check_gradients(target, fn, oracle, (x, w), (-x, w))
    assert {node.attrs["op"] for node in report.unfused} <= {READS_BACK}
    assert (len(instructions(report, While)), len(branches := instructions(report, If))) == (2, 2)
    assert [launches_in(block) for block in branches[0].blocks] == [1, 1]


@native_only
def test_a_condition_on_sizes_reads_nothing_back_and_one_graph_serves_both_ways(target):
    compiled = target.compile(lambda x: torch.cond(x.shape[0] > 4, lambda: x.sin() + 1, lambda: x.cos() * 2), None)
    for rows in (3, 9):
        report = compiled.check(torch.randn(rows, 6))
    (branch,) = instructions(report, If)
    assert not branch.synchronises
    assert not instructions(report, Call)


@native_only
def test_branches_may_give_different_sizes_and_hold_constants(target):
    def fn(x):
        y = torch.cond(x.sum() > 0, lambda: x[:2] * torch.tensor([1.0, 2.0, 3.0]), lambda: torch.cat([x, x]).exp())
        return y.relu().sum(1)

    compiled = target.compile(fn)
    for sign in (1, -1):
        compiled.check(sign * torch.rand(4, 3))


@native_only
def test_a_loop_carries_numbers_and_may_never_run(target):
    def fn(x, limit):
        i, h = torch.while_loop(lambda i, h: h.sum() < limit, lambda i, h: (i + 1, h * 2 + i), (0, x))
        return h + i, h

    compiled, x = target.compile(fn), torch.ones(3)
    assert_close(compiled(x, torch.tensor(20.0)), (torch.full((3,), 15.0), torch.full((3,), 12.0)))
    total, unchanged = compiled.run(x, torch.tensor(0.0))
    assert_close((total, unchanged), (x, x))
    assert unchanged.data_ptr() != x.data_ptr()
    assert not compiled.report.unfused


def test_scan_has_gradients_and_writes_each_row_in_place(target):
    def cell(h, row, w):
        h = (h @ w + row).tanh()
        return h, h * 2

    def fn(xs, h, w):
        return scan(lambda h, row: cell(h, row, w), h, xs)

    def oracle(xs, h, w):
        rows = []
        for row in xs:
            h, y = cell(h, row, w)
            rows.append(y)
        return h, torch.stack(rows)

    report = check_gradients(target, fn, oracle, (torch.randn(5, 2, 4), torch.randn(2, 4), torch.randn(4, 4)))
    assert {node.attrs["op"] for node in report.unfused} == {"aten.mm.default"}
    assert instructions(report, While)[0].owns
    assert "aten.clone.default" not in {each.op for each in instructions(report, Call)}


@native_only
def test_scan_along_another_axis_in_reverse_serves_any_length(target):
    def fn(xs):
        return scan(lambda total, row: (total + row, total * row), torch.ones_like(xs[:, 0]), xs, dim=1, reverse=True)

    compiled = target.compile(fn, None)
    for length in (4, 9):
        report = compiled.check(torch.randn(3, length))
    assert len(report.compilations) == 1


@native_only
def test_a_loop_whose_sizes_agree_only_as_numbers_is_traced_with_those(target):
    def fn(x, w):
        return torch.while_loop(lambda h: h.norm() > 0.1, lambda h: (h @ w,), (x,))

    compiled = target.compile(fn, dynamic=None)
    for rows in (3, 5):
        compiled.check(torch.randn(rows, 4), torch.eye(4) / 2, unfused=["aten.mm.default"])


@native_only
def test_maps_nest_and_have_gradients(target):
    def fn(xs, w):
        return (map_rows(lambda rows: map_rows(lambda row: (row * w).softmax(0), rows).sin(), xs),)

    report = check_gradients(
        target, fn, lambda xs, w: ((xs * w).softmax(-1).sin(),), (torch.randn(2, 3, 4), torch.randn(4))
    )
    assert not report.unfused


@native_only
def test_a_greedy_decoding_loop_is_one_program_that_writes_its_cache_in_place(target):
    table, mix, end = torch.randn(17, 8), torch.randn(8, 8), 3

    def step(i, tokens, cache):
        x = table[tokens.index_select(0, i.view(1))]
        cache = cache.index_copy(0, i.view(1), x @ mix)
        scores = (cache * x).sum(1).masked_fill(torch.arange(len(cache)) > i, -torch.inf)
        token = torch.nn.functional.linear(scores.softmax(0)[None] @ cache, table).argmax(1)
        return i + 1, tokens.index_copy(0, i.view(1) + 1, token), cache

    def goes_on(i, tokens, cache):
        return (i < len(tokens) - 1) & (tokens.index_select(0, i.view(1))[0] != end)

    compiled = target.compile(lambda *state: torch.while_loop(goes_on, step, state))
    for first in (0, 5, end):
        given = state = torch.tensor(0), torch.full((12,), first), torch.zeros(12, 8)
        while goes_on(*state):
            state = step(*state)
        assert_close(compiled.run(*given), state)
        assert not given[2].any()
    (loop,) = instructions(compiled.report, While)
    assert len(compiled.report.compilations) == 1
    made = [each.shape for launch in loop.body.instructions if isinstance(launch, Launch) for each in launch.results]
    assert loop.owns == (1, 2)
    assert (12, 8) not in made


@native_only
def test_prints_and_assertions_keep_their_order(target, capsys):
    def fn(x):
        torch.ops.higher_order.print("first {}", x.sum())
        torch._assert_async((x > 0).all(), "not positive")
        torch.ops.higher_order.print("second {most}", most=x.max())
        return x * 2

    compiled = target.compile(fn)
    compiled(torch.tensor([1.0, 2.0]))
    assert capsys.readouterr().out == "first 3.0\nsecond 2.0\n"
    with pytest.raises(RuntimeError, match="not positive"):
        compiled(torch.tensor([1.0, -2.0]))
    assert capsys.readouterr().out == "first -1.0\n"


@pytest.mark.slow
@native_only
def test_one_hot_checks_its_classes_in_a_kernel(target):
    compiled = target.compile(lambda classes: torch.nn.functional.one_hot(classes, 4) * 2)
    compiled.check(torch.tensor([3, 0, 1]))
    for bad, message in (([4, 0, 1], "smaller than num_classes"), ([0, -1, 1], "non-negative")):
        with pytest.raises(RuntimeError, match=message):
            compiled(torch.tensor(bad))
