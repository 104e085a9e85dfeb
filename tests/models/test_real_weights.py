"""Published models, downloaded from Hugging Face, against eager. Run with `-s` to see the figures."""

import copy
import subprocess
import sys
import time

import pytest

import fuser

pytest.importorskip("transformers")

from models.counting import memory_bound_calls
from models.zoo import MODELS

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


def test_the_example_generates_eagers_text(checkout):
    result = subprocess.run([sys.executable, checkout / "examples" / "generate.py"], capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "same text as eager: True" in result.stdout
