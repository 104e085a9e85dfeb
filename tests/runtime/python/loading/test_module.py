"""`program.module()`, in its model's place."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fuser
from fuser.runtime.loading import tensor_calls


@dataclasses.dataclass
class Denoised:
    sample: torch.Tensor
    extra: torch.Tensor | None = None


torch.export.register_dataclass(Denoised, serialized_type_name="Denoised")


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, condition=None, sign=-1):
        self.calls += 1
        return Denoised(x * sign + self.calls)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "model.fuser"
    fuser.export(Denoiser(), (torch.ones(3),), {"sign": -1}, targets="cpu").save(path)
    return fuser.load(path)


def test_results_have_the_models_attributes_and_defaults_may_be_given_or_left_out(program):
    module, x = program.instance().module(), torch.arange(3.0)
    assert isinstance(module, torch.nn.Module) and (module.device, module.dtype) == (x.device, x.dtype)
    result = module(x, condition=None)
    assert_close([result.sample, result["sample"], result[0]], [1 - x] * 3)
    assert result.extra is None and not hasattr(result, "other")
    assert_close(module(x, sign=-1, return_dict=False), (2 - x,))
    for keywords in ({"condition": x}, {"sign": 1}):
        with pytest.raises(fuser.UsageError, match=next(iter(keywords))):
            module(x, **keywords)


def test_it_shares_the_instances_state_and_a_copy_has_its_own(program):
    instance, x = program.instance(), torch.zeros(3)
    module = torch.nn.Sequential(torch.nn.Identity(), instance.module())
    instance(x, sign=-1)
    assert [each(x).sample[0] for each in (copy.deepcopy(module), module, module)] == [2, 2, 3]


@pytest.mark.filterwarnings("error:Dynamo")
def test_compiled_code_calls_it_without_tracing_it(program, fresh_dynamo):
    module, graphs = program.instance().module(), []
    compiled = torch.compile(lambda x: module(x * 2).sample + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    assert [compiled(torch.ones(3))[0] for _ in range(2)] == [0, 1]
    assert len(graphs) == 2


def test_a_move_that_the_program_cannot_follow_is_refused(program):
    module = program.instance().module().to("cpu").half()
    with pytest.raises(fuser.UsageError, match=r"moved to cpu and torch\.float16"):
        module(torch.ones(3))
    assert module.float()(torch.ones(3)).sample.tolist() == [0] * 3


@pytest.mark.slow
def test_it_stands_in_a_pipeline_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    checkpoint, texts = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ["A delight.", "Dull and too long."],
    )
    classify = transformers.pipeline("text-classification", checkpoint, device="cpu")
    want, tokens = classify(texts), dict(classify.tokenizer(texts[1], return_tensors="pt"))
    shapes = dict.fromkeys(tokens, {1: torch.export.Dim("length", min=2, max=512)})  # noqa: RUF024
    fuser.export(classify.model, (), tokens, shapes, "cpu").save(tmp_path / "model.fuser")
    classify.model = fuser.load(tmp_path / "model.fuser").module()
    assert classify(texts) == [{"label": each["label"], "score": pytest.approx(each["score"])} for each in want]


@pytest.mark.slow
def test_it_stands_in_a_pipeline_of_diffusers():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks).eval()
    module = fuser.export(unet, (torch.randn(1, 3, 8, 8), torch.tensor(1)), targets="cpu").module()

    def image(model):
        pipeline = diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).to("cpu")
        return pipeline(generator=torch.manual_seed(0), num_inference_steps=3, output_type="np").images

    assert_close(image(module), image(unet), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda function, x: make_fx(function)(x)], ids=["jit", "make_fx"])
def test_a_tracer_is_refused_and_does_not_take_the_result_for_a_constant(program, trace):
    module = program.instance().module()
    with pytest.raises(fuser.UnsupportedError, match="cannot be traced"):
        trace(lambda x: module(x).sample * 2, torch.ones(3))
    assert module(torch.ones(3)).sample.tolist() == [0] * 3


def test_a_call_that_runs_out_of_memory_warns_of_its_state(program):
    with mock.patch.object(tensor_calls, "in_c", side_effect=MemoryError), pytest.raises(MemoryError) as caught:
        program.module()(torch.ones(3))
    assert "this instance's state" in caught.value.__notes__[0]
