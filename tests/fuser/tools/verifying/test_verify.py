import dataclasses
import gc
import os
import re
import runpy
import subprocess
import sys
import threading
import types

import pytest
import torch
from performance.checkout import import_paths
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.aten.rules import registry
from fuser.frontend.dynamo import to_aten
from fuser.frontend.dynamo.regions import Region
from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.targets.c import vectors
from fuser.tools.verifying import checking, primitives

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Layer(nn.Module):
    def __init__(self, is_odd):
        super().__init__()
        self.is_odd, self.norm, self.qkv, self.out = is_odd, nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        attended = F.scaled_dot_product_attention(*self.qkv(self.norm(x))[:, None].chunk(3, -1), is_causal=True)
        if self.is_odd:
            return x + self.out(attended[:, 0]).tanh()
        return x + self.out(F.gelu(attended[:, 0]))


def model_of(layers, odd=None):
    return nn.Sequential(*(Layer(number == odd) for number in range(layers)))


def plant(monkeypatch, primitive, code):
    monkeypatch.setitem(ELEMENTWISE, primitive, dataclasses.replace(ELEMENTWISE[primitive], c=code))
    monkeypatch.delitem(vectors._PRIMITIVES[torch.float32], primitive, raising=False)


def status_of(script):
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(script))
    assert len(script.read_text().splitlines()) < 30
    return end.value.code


def test_a_fault_in_one_kernel_of_twelve_layers_is_found_and_its_script_shows_it_until_it_is_fixed(monkeypatch):
    with monkeypatch.context() as planted, torch.no_grad():
        plant(planted, "tanh", "fz_tanh_f32({0}) * 1.001f")
        result = fuser.verify(model_of(12, odd=7), (torch.randn(2, 5, 16),))
        assert not result.ok
        assert re.match(r"Wrong: the kernel fn_\w*tanh_", str(result))
        assert "attended[:, 0]).tanh()" in str(result).splitlines()[1]
        assert "aten.tanh(" in result.script.read_text()
        assert status_of(result.script) == 1
    assert status_of(result.script) == 0


@pytest.mark.slow
def test_the_script_shows_a_c_compilers_fault_in_another_process(tmp_path, monkeypatch):
    (header := tmp_path / "fault.h").write_text("#define __builtin_fabsf(x) (__builtin_fabsf(x) + 1e-2f)\n")
    monkeypatch.setenv("CC", f"cc -include {header}")
    script = fuser.verify(lambda x: x.abs() * 2, (torch.randn(3, 5),)).script
    env = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths())}
    assert [
        subprocess.run([sys.executable, script], env=env | {"CC": each}).returncode for each in (env["CC"], "cc")
    ] == [1, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_a_right_model_in_half_precision_raises_no_alarm(dtype):
    result = fuser.verify(model_of(12, odd=7).to(dtype), (torch.randn(2, 5, 16, dtype=dtype),), dynamic=False)
    assert result.ok, result
    assert "in backward" in str(result)
    assert "the gradients by" in str(result)


def test_a_fault_of_a_few_percent_shows_in_bfloat16(monkeypatch):
    plant(monkeypatch, "tanh", "fz_tanh_f32({0}) * 1.08f")
    assert not fuser.verify(torch.tanh, (torch.randn(40, 9, dtype=torch.bfloat16),)).ok


def test_a_fault_in_backward_is_found_though_the_graph_is_called_twice(monkeypatch):
    def half(x):
        torch._dynamo.graph_break()
        return x.sin()

    def fn(x):
        return half(half(x) * 3)

    x = torch.randn(4, 6, requires_grad=True)
    assert fuser.verify(fn, (x,)).ok
    plant(monkeypatch, "cos", "({0} > 1 ? 0 : fz_cos_f32({0}))")
    assert "in the backward pass" in str(fuser.verify(fn, (x,), dynamic=False))


def test_a_value_that_eager_never_has_is_checked_too_and_its_kernel_is_launched_by_the_script(monkeypatch):
    plant(monkeypatch, "philox", "{0} + {1}")
    result = fuser.verify(lambda x: F.dropout(x * 2), (torch.randn(30, 7),))
    assert "This launches it" in result.script.read_text()
    assert status_of(result.script) == 1


def test_a_wrong_rule_is_found(monkeypatch):
    monkeypatch.setitem(registry.RULES, "sigmoid", registry.RULES["tanh"])
    assert "fn_sigmoid" in str(fuser.verify(lambda x: x.sigmoid(), (torch.randn(5, 3),)))


def test_a_fault_outside_the_kernels_is_no_ok(monkeypatch):
    def wrongly(node):
        return Region([node], [node], lambda x: [x.cos()], node.args) if node.target == "sin" else None

    monkeypatch.setattr(to_aten, "CORRECTIONS", [wrongly])
    result = fuser.verify(lambda x: x.sin(), (torch.randn(5, 3),))
    assert str(result).startswith("Wrong: the results are not eager's")
    assert not result


def noisy(x, table, index):
    spread = x - x.mean(1, keepdim=True)
    return (
        spread.sum(1),  # nothing but rounding
        (x * x + x > 0.5).float() * (x * 7 + 1).floor(),
        x.masked_fill(x > 1, torch.finfo(x.dtype).min).softmax(1),
        F.dropout(F.pad(x, (1, 2)).unfold(1, 3, 2).amax(2).flip(0).cumsum(1)),
        torch.cat([table[index], table.index_add(0, index, x[: len(index), :4]).T @ table]),
        x.argmax(0) // 3,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cancellation_and_jumps_are_rounding_by_either_reference(dtype, monkeypatch):
    args = torch.randn(300, 200).to(dtype), torch.randn(5, 4).to(dtype), torch.tensor([1, 3, 1])
    assert (result := fuser.verify(noisy, args, dynamic=False)).ok, result
    monkeypatch.setattr(checking, "ops_behind", lambda *_: None)
    assert (result := fuser.verify(noisy, args, dynamic=False)).ok, result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reference", ["aten", "primitives"])
def test_a_long_product_passes_and_a_fault_in_its_operand_does_not(dtype, reference, monkeypatch):
    def fn(x, w):
        return x.abs() @ w

    args, options = (torch.randn(6, 50_000).to(dtype), torch.randn(50_000, 7).to(dtype)), {"dynamic": False}
    if reference == "primitives":
        monkeypatch.setattr(checking, "ops_behind", lambda *_: None)
    assert (result := fuser.verify(fn, args, **options)).ok, result
    # In float32, about one term in two thousand is spoilt, by one percent.
    limit, factor = (3.5, 1.01) if dtype == torch.float32 else (2, 1.3)
    plant(monkeypatch, "abs", f"(__builtin_fabsf({{0}}) * (__builtin_fabsf({{0}}) > {limit} ? {factor}f : 1))")
    assert str(result := fuser.verify(fn, args, **options)).startswith("Wrong: the kernel fn_abs_mm_")
    assert status_of(result.script) == 1


def test_a_product_of_integers_is_checked_exactly(monkeypatch):
    monkeypatch.setattr(checking, "ops_behind", lambda *_: None)
    x, w = (torch.randint(100, 128, shape, dtype=torch.int8) for shape in ((24, 4096), (4096, 8)))
    assert (result := fuser.verify(torch._int_mm, (x, w), dynamic=False)).ok, result


def test_every_primitive_has_a_reference():
    assert all(callable(primitives.elementwise(name)) for name in ELEMENTWISE)


def test_tensors_gradients_containers_and_the_random_state_are_left_as_they_were():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(3), torch.zeros(())

        def forward(self, x, seen):
            self.calls = self.calls + 1
            seen.append(x.mul_(2))
            return F.dropout(self.norm(x)) * len(seen)

    model, x, seen = Stateful(), torch.randn(4, 3), []
    model.norm.bias.grad = torch.ones(3)

    def state():
        return [x, model.calls, torch.get_rng_state(), model.norm.bias.grad, *model.state_dict().values()]

    before = [each.clone() for each in state()]
    assert (result := fuser.verify(model, (x, seen), eager_random=True)).ok, result
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (seen, model.norm.weight.grad) == ([], None)


def test_a_whole_training_step_is_undone():
    layer = nn.Linear(3, 2)
    optimizer, before = torch.optim.SGD(layer.parameters(), lr=1), layer.weight.clone()

    def step(x):
        (loss := layer(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    assert (result := fuser.verify(step, (torch.randn(4, 3),))).ok, result
    assert torch.equal(layer.weight, before)
    assert layer.weight.grad is None


def test_kernels_in_a_branch_are_checked(monkeypatch):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x.tanh(), lambda x: x.exp(), (x,)) * 2

    assert fuser.verify(fn, (x := torch.rand(3, 4),)).ok
    plant(monkeypatch, "tanh", "{0}")
    assert "fn_tanh" in str(fuser.verify(fn, (x,), dynamic=False))


def test_triton_kernels_are_checked_under_the_simulator():
    pytest.importorskip("triton")
    import ptxsim

    with ptxsim.device(arch=90) as gpu:
        result = fuser.verify(
            nn.LayerNorm(16), (torch.randn(6, 16, requires_grad=True),), target="triton", dynamic=False
        )
    assert result.ok, result
    assert gpu.launches


def test_a_fault_in_a_few_elements_is_not_excused_by_close_comparisons_elsewhere(monkeypatch):
    def fn(x, y):
        return torch.where(x * y + y > 0.5, x.tanh(), -x)

    x, y = torch.randn(2, 256, 256).bfloat16()
    x[-1, -1] = y[-1, -1] = 7
    assert (result := fuser.verify(fn, (x, y), dynamic=False)).ok, result
    plant(monkeypatch, "tanh", "({0} == 7 ? -1.f : fz_tanh_f32({0}))")
    assert "1 of 65,536 elements" in str(fuser.verify(fn, (x, y), dynamic=False))


def test_results_that_are_nothing_but_rounding_raise_no_alarm():
    def fn(xs):
        return [(F.layer_norm(x, (16,)).mean(), (x.softmax(1).sum(1) - 1).abs().max()) for x in xs]

    result = fuser.verify(fn, ([torch.randn(4, 16, requires_grad=True) for _ in range(6)],), dynamic=False)
    assert result.ok, result


def test_the_line_and_the_script_are_those_of_the_one_op_that_is_wrong(monkeypatch):
    def fn(x):
        y = (x + 1).exp()
        z = y.tanh()
        return (z + x).cos()

    plant(monkeypatch, "tanh", "{0}")
    result = fuser.verify(fn, (torch.randn(3, 4),), dynamic=False)
    assert str(result).splitlines()[1].endswith("z = y.tanh()")
    assert "    return aten.tanh(x0)\n" in result.script.read_text()


def test_objects_layouts_histories_and_generators_are_left_as_they_were():
    holder = types.SimpleNamespace(last=torch.zeros(4), lock=threading.Lock(), generator=torch.Generator())
    w, x = torch.randn(4, 4, requires_grad=True), torch.randn(3, 4)
    inner, pending, last, drawn = w * 2, (w[:3] * x).sum(), holder.last, holder.generator.get_state()

    def fn(x, inner):
        holder.last = holder.last + torch.rand(4, generator=holder.generator)
        return x.unsqueeze_(0) @ w.T @ inner.relu_() + holder.last

    result = fuser.verify(fn, (x, inner))
    assert max(map(float, re.findall(r"by (\S+)[,.]", str(result)))) < 1e-5, result
    assert (holder.last is last, x.shape, inner.grad_fn.name()) == (True, (3, 4), "MulBackward0")
    assert torch.equal(holder.generator.get_state(), drawn)
    pending.backward()


def test_a_module_whose_forward_is_compiled_is_checked_and_an_object_it_returns_gets_a_backward(monkeypatch):
    class Model(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return types.SimpleNamespace(y=checkpoint(torch.sin, x, use_reentrant=True))

    model = Model()
    compiled = model.forward = fuser.compile(model.forward)
    plant(monkeypatch, "cos", "0")
    assert "backward pass" in str(fuser.verify(model, (torch.randn(3, 4, requires_grad=True),), dynamic=False))
    assert model.forward is compiled


def test_no_activation_outlives_it():
    def count():
        gc.collect()
        return sum(type(each) is torch.Tensor and each.shape == (37, 3) for each in gc.get_objects())

    assert fuser.verify(
        lambda x: x.exp().kthvalue(2).values + x.topk(2).values.sum(1), (torch.randn(37, 3),), dynamic=False
    ).ok
    assert count() == 0
