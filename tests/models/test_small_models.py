"""Two-layer versions of real models, with random weights, against eager."""

import re
from contextlib import nullcontext

import pytest
import torch

import fuser

pytest.importorskip("transformers")

from models.counting import memory_bound_calls
from models.fake_cuda import on_fake_cuda
from models.zoo import MODELS, gradients, without_dropout

each_model = pytest.mark.parametrize("zoo", MODELS.values(), ids=MODELS)
quick_models = pytest.mark.parametrize(
    "zoo", [pytest.param(zoo, id=name, marks=[pytest.mark.slow] * (name == "resnet")) for name, zoo in MODELS.items()]
)


def assert_matches_eager(fast, model, inputs):
    torch.testing.assert_close(fast(**inputs).logits, model(**inputs).logits)


@quick_models
def test_one_graph_matches_eager_at_three_sizes_and_leaves_little_unfused(zoo):
    model, before = zoo.random(), fuser.stats()
    fast = fuser.compile(model)
    for size in zoo.sizes:
        assert_matches_eager(fast, model, inputs := zoo.inputs(model.config, *size))
    eager, left = memory_bound_calls(model, inputs), memory_bound_calls(fast, inputs)
    assert left.total() <= 0.1 * eager.total(), left
    assert fuser.stats().graphs == before.graphs + 1


@each_model
def test_triton_kernels_match_eager_under_ptxsim(zoo):
    pytest.importorskip("triton")
    import ptxsim

    model = zoo.random()
    with ptxsim.device(arch=90) as gpu:
        assert_matches_eager(fuser.compile(model, target="triton"), model, zoo.inputs(model.config, *zoo.sizes[0]))
    assert gpu.launches


@each_model
@pytest.mark.parametrize("target", ["cpu", pytest.param("triton", marks=pytest.mark.slow)])
def test_gradients_match_eagers(zoo, target):
    model = without_dropout(zoo.random())
    inputs, fast = zoo.inputs(model.config, *zoo.sizes[0]), fuser.compile(model, dynamic=False, target=target)
    with torch.enable_grad(), pytest.importorskip("ptxsim").device(arch=90) if target == "triton" else nullcontext():
        torch.testing.assert_close(*(gradients(each, model, inputs) for each in (fast, model)), rtol=1e-4, atol=1e-5)


@pytest.mark.cuda
@each_model
def test_matches_eager_on_a_gpu(zoo):
    model = zoo.random().cuda()
    fast = fuser.compile(model)
    for size in zoo.sizes:
        inputs = zoo.inputs(model.config, *size)
        with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
            assert_matches_eager(fast, model, {k: v.cuda() if torch.is_tensor(v) else v for k, v in inputs.items()})


@pytest.mark.parametrize(
    "target", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90", pytest.param("sm_100", marks=pytest.mark.slow)]
)
@each_model
def test_a_gpu_users_graph_fuses_and_builds_without_spills(zoo, target, monkeypatch):
    pytest.importorskip("triton")
    from fuser.runtime.toolchain import Toolchain, resources

    built, build = [], Toolchain.build
    monkeypatch.setattr(Toolchain, "build", lambda self, code: built.append(build(self, code)))
    model = zoo.random(wide=True)
    with on_fake_cuda(model, zoo.inputs(model.config, 8, 224)) as inputs:
        eager = memory_bound_calls(model, inputs)
        report = fuser.explain(model, (), inputs, target=target)
    left = [node.attrs["op"] for node in report.unfused if not re.search("library|too small", node.attrs["reason"])]
    assert len(left) <= 0.1 * eager.total(), left
    assert len(report.compilations) == 1
    assert len({name for name, _ in report.groups}) < len(report.groups), "the layers share no kernel"
    assert {binary.target for binary in built} == {target}
    assert {binary.name: spilled for binary in built if (spilled := resources(binary)[1])} == {}


@pytest.mark.slow
def test_more_layers_need_no_more_kernels():
    def kernels(layers):
        model = MODELS["gpt2"].random(layers)
        report = fuser.explain(model, (), MODELS["gpt2"].inputs(model.config, 2, 13))
        return {name for name, _ in report.groups}

    assert kernels(4) <= kernels(3)
