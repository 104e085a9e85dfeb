"""Sizes and numbers that only running an op can tell."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

import fuser


def inputs():
    return torch.randn(5, 6), torch.randn(9, 6), -torch.rand(4, 6)


CAPTURED = {
    "nonzero": lambda x: (x > 0).nonzero() * 2 + 1,
    "mask": lambda x: x[x > 0].exp().sum(),
    "mask_of_rows": lambda x: x[x[:, 0] > 0].softmax(-1),
    "unique": lambda x: x.round().unique().sin() + 1,
    "item_as_size": lambda x: torch.arange((x > 0).sum().item()) * 2 + 1,
    "item_as_bound": lambda x: x[: (x[:, 0] > 0).sum().item()] * 2 + 1,
    "item_as_number": lambda x: (x * x.max().item()).tanh(),
    "item_in_arithmetic": lambda x: (x / (x.max().item() * 2 + 9)).tanh(),
    "item_as_truth": lambda x: (x < 1) * (x > 0).any().item() * (len(x) > 4),
    "repeat_interleave": lambda x: x.repeat_interleave((x[:, 0] > 0).long() + 1, dim=0).cos() * 2,
}


@pytest.mark.parametrize("fn", CAPTURED.values(), ids=CAPTURED)
def test_one_graph_holds_the_op_and_fuses_what_follows(fn, since):
    fast = fuser.compile(fn)
    for x in inputs():
        assert_close(fast(x), fn(x))
    assert since("graphs") == 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x)
    following = {"aten::mul", "aten::exp", "aten::_softmax", "aten::sin", "aten::tanh", "aten::cos"}
    assert not following & {event.name for event in profile.events()}


def branch_on_item(x):
    y = x.sin() * 2
    return y.exp() + 1 if y.sum().item() > 0 else y.cos() - 1


def branch_on_size(x):
    y = (x.sin() * 2)[x > 0]
    return y.cos() - 1 if len(y) else x.exp() + 1


def loop_on_item(x):
    y = x.sin() * 2
    for i in range(int((y[0, :2] > 0).sum())):
        y = y * 2 + i
    return y + 1


@pytest.mark.parametrize("fn", [branch_on_item, branch_on_size, loop_on_item])
def test_code_that_branches_on_data_compiles_on_both_sides_of_the_branch(fn, since):
    fast = fuser.compile(fn)
    for x in inputs():
        assert_close(fast(x), fn(x))
    assert since("graphs") >= 2


def agree(fast, fn, *args):
    """The results, and the arguments as the call leaves them."""
    mine, eagers = copy.deepcopy(args), copy.deepcopy(args)
    assert_close((fast(*mine), mine), (fn(*eagers), eagers), equal_nan=True)


@pytest.mark.parametrize(
    "use",
    [lambda x, v: x + 0 if v != v else x - v, lambda x, v: x + v * 0, lambda x, v: x * min(v, 1.0)],
    ids=["is_nan", "times_zero", "least"],
)
def test_a_float_from_data_need_not_be_finite(use):
    def fn(x, y):
        return use(x, y.sum().item())

    fast = fuser.compile(fn, dynamic=False)
    for value in (1.5, 2.5, math.nan, math.inf):
        agree(fast, fn, torch.ones(2), torch.tensor([value, 1.0]))


MAY_BE_ONE = {
    "squeeze": lambda x, hit: x[hit.nonzero().squeeze()].sum(0),
    "broadcast": lambda x, hit: x[hit] + x[~hit],
    "broadcast_to_an_argument": lambda x, hit: x[hit] + x,
}


@pytest.mark.parametrize("fn", MAY_BE_ONE.values(), ids=MAY_BE_ONE)
def test_a_size_from_data_may_be_one(fn):
    args = torch.randn(3, 2), torch.tensor([False, True, False])
    agree(fuser.compile(fn), fn, *args)
    torch.compiler.reset()
    with pytest.raises(fuser.UsageError, match=r"fullgraph=True|has shape"):
        fuser.compile(fn, fullgraph=True)(*args)


@pytest.mark.parametrize("shape", [(), (1,)], ids=["guarded", "not_guarded"])
@pytest.mark.slow
def test_a_write_goes_through_what_data_makes_a_view(shape):
    def fn(x, n):
        return x[:, : n.item()].reshape(-1).add_(1) * 2

    fast = fuser.compile(fn, dynamic=False)
    for n in (2, 1, 3):
        agree(fast, fn, torch.randn(4, 3), torch.full(shape, n))


def test_a_write_to_what_may_be_a_view_of_a_temporary_is_seen_there():
    def fn(x, hit):
        rows = x[hit]
        torch.nn.functional.leaky_relu(rows[:, :2].flatten(), 0.5, True)
        return rows * 2

    fast = fuser.compile(fn, dynamic=False)
    for hit in ([True, False, True], [False, True, False]):
        agree(fast, fn, -torch.rand(3, 4), torch.tensor(hit))


def test_a_number_is_read_again_after_a_write_through_data():
    def fn(x, count):
        before = count.item()
        count.data.add_(1)
        return x * count.item() + before

    agree(fuser.compile(fn), fn, torch.randn(3), torch.tensor([2]))


def test_in_one_graph_a_float_is_checked_to_be_finite_and_an_unsure_write_is_refused():
    fast = fuser.compile(lambda x: x * min(x.sum().item(), 1.0), fullgraph=True)
    assert_close(fast(torch.ones(2)), torch.ones(2))
    with pytest.raises(fuser.UsageError, match=r"NaN or infinite.*without fullgraph=True"):
        fast(torch.tensor([math.nan, 1.0]))
    with pytest.raises(fuser.UnsupportedError, match=r"a view or a copy.*without fullgraph=True"):
        fuser.compile(lambda x, n: x[:, : n.item()].flatten().zero_(), fullgraph=True)(
            torch.ones(4, 3), torch.tensor([1])
        )


HARMLESS = {
    "a_norm": lambda x, hit: x[hit] + torch.layer_norm(x, [4])[hit] * torch.linalg.norm(x[hit].T.contiguous()),
    "a_mask_used_again": lambda x, hit: x[hit.bool()] * (hit & hit).sum() + x[hit.bool()],
    "a_write_to_the_data": lambda x, hit: x[hit] + x.mul_(2)[hit],
    "a_write_to_a_temporary": lambda x, hit: x[hit][:, :2].flatten().relu_(),
}


@pytest.mark.parametrize("fn", HARMLESS.values(), ids=HARMLESS)
def test_one_graph_is_not_refused_where_no_write_can_matter(fn):
    fast = fuser.compile(fn, fullgraph=True, dynamic=False)
    for hit in ([True, False, True], [False, True, False]):
        agree(fast, fn, torch.randn(3, 4), torch.tensor(hit))


def test_other_users_of_torch_compile_keep_their_settings():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def theirs(x):
        return (x + 1).nonzero() * 2

    outside = torch.compiler.disable(theirs.__call__, recursive=False)
    fuser.compile(lambda x: outside(x[x > 0]))(torch.randn(5))
    assert graphs
    assert not any("nonzero" in graph.code for graph in graphs)
    assert not torch._dynamo.config.capture_scalar_outputs
    assert not torch._dynamo.config.capture_dynamic_output_shape_ops
