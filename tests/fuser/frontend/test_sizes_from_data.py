"""Sizes and numbers that only running an op can tell."""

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
