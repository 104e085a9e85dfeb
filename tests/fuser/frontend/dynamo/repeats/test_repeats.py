"""A repeated block is traced once, and what comes of it is what tracing the whole graph gives."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fuser
from fuser.frontend.dynamo.repeats import stamping


class Layer(nn.Module):
    def __init__(self, extra=lambda self, h: h):
        super().__init__()
        self.norm, self.up, self.down, self.extra = nn.BatchNorm1d(4), nn.Linear(4, 8), nn.Linear(8, 4), extra
        self.register_buffer("cache", torch.zeros(3, 4))

    def forward(self, x):
        h = self.down(F.gelu(self.up(self.norm(x))).view(len(x), 2, 4).softmax(-1).flatten(1))
        return (x + self.extra(self, h * 0.5).tanh()).relu_()


class Stack(nn.Module):
    def __init__(self, extra=lambda self, h: h, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.call = nn.ModuleList(Layer(extra) for _ in range(4)), call

    def forward(self, x):
        x = x.sin()
        for layer in self.layers:
            x = self.call(layer, x)
        return x * 2


def stamps(model, training=True, dynamic=False, tolerance=1e-4):
    """How many blocks were stamped out, once results, gradients and buffers are seen to be eager's."""
    twin, counts, expand = copy.deepcopy(model), [], stamping.expand

    def counting(aten):
        counts.append(sum("fuser.stamp" in str(node.target) and not node.args[1] for node in aten.graph.nodes))
        expand(aten)

    def outcome(run, module, x):
        with torch.set_grad_enabled(training):
            result = run(x := x.clone().requires_grad_(training))
            wanted = [each for each in (x, *module.parameters()) if each.requires_grad and training]
            return result, wanted and torch.autograd.grad(result.sum(), wanted, allow_unused=True), module.state_dict()

    fast = fuser.compile(model, dynamic=dynamic, fullgraph=True)
    with mock.patch.object(stamping, "expand", counting), torch.compiler.config.patch(force_disable_caches=True):
        for x in [torch.randn(6, 4), *[torch.randn(9, 4)] * (dynamic is None)]:
            assert_close(outcome(fast, model, x), outcome(twin, twin, x), rtol=tolerance, atol=tolerance)
    (count,) = counts
    return count


@pytest.mark.parametrize(("training", "dynamic"), [(True, False), (True, None), (False, False)])
def test_layers_are_stamped_with_their_statistics(training, dynamic):
    assert stamps(Stack().train(training), training, dynamic) >= 3


def test_the_same_kernels_come_out_as_from_the_whole_graph():
    def kernels():
        with torch.enable_grad():
            return sorted(name for name, _ in fuser.explain(Stack(), (torch.randn(6, 4),), dynamic=False).groups)

    with mock.patch.object(stamping, "find_instances", lambda module: []):
        whole = kernels()
    assert kernels() == whole


def test_a_cache_in_each_layer_is_written():
    def update(self, h):
        self.cache[1:2] = h[:1]
        return h + self.cache.index_add_(0, torch.tensor([2]), h[1:2]).sum(0)

    assert stamps(Stack(update).eval(), training=False) >= 3


def test_checkpoints_tied_and_frozen_weights():
    model = Stack(call=lambda layer, x: checkpoint(layer, x, use_reentrant=False)).eval()
    model.layers[2].up.weight = model.layers[1].up.weight
    model.layers[0].down.requires_grad_(False)
    assert stamps(model) == 3


def test_each_stamp_saves_what_its_checkpoints_policy_says():
    def saved(ops):
        contexts, sizes = functools.partial(create_selective_checkpoint_contexts, ops), []
        model = Stack(call=lambda layer, x: checkpoint(layer, x, use_reentrant=False, context_fn=contexts)).eval()
        torch.compiler.reset()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            return stamps(model), sum(sizes)

    found = [saved(ops) for ops in ([], [torch.ops.aten.addmm.default])]
    with mock.patch.object(stamping, "find_instances", lambda module: []):
        whole = [saved(ops)[1] for ops in ([], [torch.ops.aten.addmm.default])]
    assert found == [(4, each) for each in whole]
    assert whole[0] < whole[1]


def test_a_mode_that_the_graph_sets_reaches_its_blocks():
    class Mixed(Stack):
        def forward(self, x):
            with torch.no_grad():
                frozen = super().forward(x)
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float() + frozen

    assert stamps(Mixed().eval(), tolerance=0.1) >= 6


@pytest.mark.parametrize("extra", [lambda self, h: (self.n - h) / (self.n + 0.5), lambda self, h: h**self.n])
def test_layers_that_differ_in_a_number_are_not_taken_for_each_other(extra):
    model = Stack(extra).eval()
    for number, layer in enumerate(model.layers):
        layer.n = number
    assert stamps(model) >= 3


class Steps(nn.Module):
    """A loop over the columns of its input, with one weight for all steps."""

    def __init__(self, columns, read=lambda column: column):
        super().__init__()
        self.linear, self.columns, self.read = nn.Linear(2, 2), columns, read

    def forward(self, x):
        x = torch.stack([x, x.cos(), x.sin()], 2).flatten(1).unflatten(1, (6, 2))
        h, results = x[:, 0] * 2, torch.zeros_like(x)
        for t, column in enumerate(self.columns(x)):
            h = (self.linear(h).sigmoid() * h + self.linear(self.read(column)).sin()).tanh()
            results[:, t] = h
        return results


def by_index(x):
    return (x[:, t] for t in range(6))


@pytest.mark.parametrize(
    ("columns", "read", "dynamic"),
    [
        (by_index, lambda column: column, None),
        (lambda x: x.unbind(1), lambda column: torch.linalg.cross(column[:3].T, column[3:6].T).T.sum(0), False),
    ],
)
def test_steps_that_differ_in_an_index_are_stamped(columns, read, dynamic):
    assert stamps(Steps(columns, read), dynamic=dynamic) >= 4


def test_a_view_of_a_step_s_own_column_reaches_a_library_at_its_place():
    assert stamps(Steps(by_index, lambda column: column * torch.linalg.det(column[3:5])), training=False) >= 4


def test_a_block_that_counts_from_the_start_of_memory_is_not_moved():
    assert stamps(Steps(by_index, lambda column: column + column.as_strided((2,), (1,), 3)), training=False) <= 1


def test_an_index_is_not_read_before_the_block_that_writes_there():
    def fn(x):
        x, total = x.clone(), 0
        for t in range(6):
            x.mul_(x.sin().cos().exp().neg().abs().sqrt()).add_(1)
            total = (total + x.roll(t)).tanh()
        return total

    x = torch.randn(8)
    assert_close(fuser.compile(fn, dynamic=False)(x), fn(x))


def test_a_result_that_gets_no_gradient_has_the_graph_traced_whole():
    class Tapped(Stack):
        def forward(self, x):
            taps = []
            for layer in self.layers:
                taps.append(layer.down(layer.up(x).sqrt()))
                x = layer(x)
            return x + torch.stack(taps).isnan().sum()

    assert stamps(Tapped().eval()) == 0


def test_each_stamp_draws_its_own_random_numbers():
    def fn(x):
        masks = []
        for _ in range(4):
            masks.append(F.dropout(x.abs().add(1).sqrt().neg().exp().mul(3).sub(9).sign().square(), 0.5))
        return masks

    masks = fuser.compile(fn)(torch.randn(200))
    assert len({tuple(each.tolist()) for each in masks}) == 4


def teacher_first(x, weights):
    losses = []
    for number, w in enumerate(weights):
        with torch.no_grad():
            x = x if number else x / x.norm()
            target = (x @ w).sin().cos() * 2
        losses.append(((x @ w).tanh() - target).square().mean())
    with torch.no_grad():
        scale = x.abs().max()
    return torch.stack(losses) * scale


def ends_in_no_grad(x, weights):
    norms = []
    for w in weights:
        x = x + (x @ w).tanh().sin().cos().exp() * 0.1
        with torch.no_grad():
            norms.append(x.norm())
    return x + torch.stack(norms).sum()


def misfits_inside_no_grad(x, weights):
    first, shared = x @ weights[0], x * 1
    with torch.no_grad():
        h = x * 2
        for w in weights * 2:
            h = ((h @ w).tanh() * 2 + shared).sin().cos()
    shared += first
    return shared + h + (x @ weights[0]).sin()


@pytest.mark.parametrize("fn", [teacher_first, ends_in_no_grad, misfits_inside_no_grad])
def test_blocks_that_cut_across_a_change_of_grad_mode_keep_their_gradients(fn):
    x, weights = torch.randn(3, 4), [(torch.randn(4, 4) / 4).requires_grad_() for _ in range(6)]
    with torch.enable_grad():
        results = fuser.compile(fn, dynamic=False, fullgraph=True)(x, weights), fn(x, weights)
        assert_close(*((each, torch.autograd.grad(each.sum(), weights, allow_unused=True)) for each in results))
