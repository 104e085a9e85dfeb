"""Published models, downloaded from Hugging Face, against eager. Run with `-s` to see the figures."""

import copy
import subprocess
import sys
import time

import pytest
import torch

import fuser

pytest.importorskip("transformers")

from models.counting import memory_bound_calls
from models.zoo import MODELS, gradients, without_dropout

pytestmark = pytest.mark.slow

TEXT_SIZES = (2, 24), (3, 64), (5, 9)
IMAGE_SIZES = (2, 224), (3, 224), (4, 160)
KERNEL_LIMIT = 40  # ResNet-50 has 16 blocks of 49 launches, and the language models have 12 to 30 layers.


@pytest.mark.parametrize("name", MODELS)
def test_matches_eager_at_three_sizes(name):
    zoo, before = MODELS[name], fuser.stats()
    model = zoo.pretrained()
    fast, exact = fuser.compile(model), copy.deepcopy(model).double()
    for size in IMAGE_SIZES if name == "resnet" else TEXT_SIZES:
        inputs = zoo.inputs(model.config, *size)
        start = time.perf_counter()
        got = fast(**inputs).logits
        seconds = time.perf_counter() - start
        want = model(**inputs).logits
        truth = exact(**{k: v.double() if k == "pixel_values" else v for k, v in inputs.items()}).logits
        ours, eagers = ((each - truth).square().mean().sqrt().item() for each in (got, want))
        print(
            f"\n{name} {size}: {seconds:.1f} s; largest difference from eager {(got - want).abs().max():.1e} in logits "
            f"up to {want.abs().max():.0f}; RMS error against float64 {ours:.1e}, eager's {eagers:.1e}",
            end="",
        )
        # Rounding errors grow through the layers, in eager too, so eager's own error is the measure.
        assert ours <= 2 * eagers

    eager, left, after = memory_bound_calls(model, inputs), memory_bound_calls(fast, inputs), fuser.stats()
    kernels = after.kernels_compiled + after.cache_hits - before.kernels_compiled - before.cache_hits
    launches = after.groups - before.groups
    print(f"\n{name}: {left.total()} of {eager.total()} calls unfused; {launches} launches of {kernels} kernels")
    assert left.total() <= 0.1 * eager.total(), left
    assert after.graphs == before.graphs + 1
    assert kernels <= KERNEL_LIMIT


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_as_accurate_as_eagers(name):
    zoo = MODELS[name]
    model = without_dropout(zoo.pretrained())
    inputs, exact = (
        zoo.inputs(model.config, *(IMAGE_SIZES if name == "resnet" else TEXT_SIZES)[0]),
        copy.deepcopy(model),
    )
    wide = {k: v.double() if k == "pixel_values" else v for k, v in inputs.items()}
    with torch.enable_grad():
        truth = gradients(exact.double(), exact, wide)
        ours, eagers = (gradients(each, model, inputs) for each in (fuser.compile(model, dynamic=False), model))
    errors = [torch.stack([(each[key] - truth[key]).norm() for key in truth]) for each in (ours, eagers)]
    norms = torch.stack([each.norm() for each in truth.values()])
    print(f"\n{name}: error against float64 {errors[0].norm() / norms.norm():.1e}", end="")
    print(f", eager's {errors[1].norm() / norms.norm():.1e}")
    assert errors[0].norm() <= 3 * errors[1].norm()
    assert (errors[0] <= 10 * errors[1] + 1e-4 * norms).all()


def run_example(checkout, name):
    result = subprocess.run([sys.executable, checkout / "examples" / name], capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_example_generates_eagers_text(checkout):
    assert "same text as eager: True" in run_example(checkout, "generate.py")


def test_the_small_gpt_follows_eagers_loss(checkout):
    assert float(run_example(checkout, "train_gpt.py").split()[-1]) < 1e-2


def test_fine_tuning_compiles_twice_and_saves_the_usual_keys(checkout):
    pytest.importorskip("peft")
    assert "usual keys: True\ncompilations: 2\n" in run_example(checkout, "finetune_lora.py")
