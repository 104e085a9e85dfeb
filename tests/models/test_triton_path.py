"""Published weights and real sentences on the Triton path, compiled and exported. Run with `-s` to see the figures.

ptxsim gives the values, and cudahost the launches.
"""

import copy
import os
import subprocess
import sys

import cudahost
import pytest
import torch

import fuser

pytest.importorskip("transformers")
pytest.importorskip("triton")

import ptxsim
import transformers
from performance.published import PUBLISHED, error_against

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", PUBLISHED)]

BATCHES = (
    ("The river froze early that year.", "Nobody came."),
    ("Open the door.", "It is raining again.", "Why?"),
    ("A compiler turns one language into another, and should change nothing else.",),
)
MOST_BATCH, MOST_LENGTH = 4, 32


def tokenised(published):
    tokenizer = transformers.AutoTokenizer.from_pretrained(published.checkpoint)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches = (tokenizer(list(each), padding=True, return_tensors="pt") for each in BATCHES)
    return [{key: each[key] for key in ("input_ids", "attention_mask")} for each in batches]


def runner(published, model, way, device, folder):
    if way == "compiled":
        # A copy, as on a GPU. distilgpt2's weights are mapped from their file at odd addresses, which PTX cannot read.
        return fuser.compile(copy.deepcopy(model).to(device), target="triton")
    return published.exported(model.cpu(), MOST_BATCH, MOST_LENGTH, "sm_90", f"{folder}/model.fuser")


@pytest.mark.parametrize("way", ["compiled", "exported"])
def test_values_are_eagers_at_three_shapes(name, way, tmp_path):
    published = PUBLISHED[name]
    model, batches = published.pretrained(), tokenised(published)
    exact = copy.deepcopy(model).double()
    assert len({each["input_ids"].shape for each in batches}) == 3
    with ptxsim.device(arch=90) as gpu:
        fast = runner(published, model, way, "cpu", tmp_path)
        for tokens in batches:
            before = len(gpu.launches)
            got, want, truth = (published.call(each, tokens) for each in (fast, model, exact))
            ours, eagers, launches = error_against(truth, got), error_against(truth, want), len(gpu.launches) - before
            print(
                f"\n{name} {way} {list(tokens['input_ids'].shape)}: {launches} launches; largest difference from eager "
                f"{(got - want).abs().max():.1e} in values up to {want.abs().max():.0f}; "
                f"RMS error against float64 {ours:.1e}, eager's {eagers:.1e}",
                end="",
            )
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            assert ours <= 2 * eagers
            assert launches >= model.config.num_hidden_layers


@pytest.mark.skipif(not cudahost.can_load(), reason="needs Linux and a PyTorch for CUDA 13")
def test_launches_reach_cuda_at_three_shapes(name, tmp_path):
    cache = f"FUSER_CACHE_DIR={os.environ['FUSER_CACHE_DIR']}"
    command = [*cudahost.RUN, "env", cache, sys.executable, "-m", "models.test_triton_path", name, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    print(result.stdout)
    assert result.returncode == 0, result.stderr


@torch.no_grad()
def check_launches(name, folder):
    """On the mock. Once warm, a call launches our kernels on its caller's stream, and never waits for the device."""
    cudahost.avoid_cudnn()
    published, stream = PUBLISHED[name], torch.cuda.Stream()
    model = published.pretrained()
    batches = [{key: each.cuda() for key, each in tokens.items()} for tokens in tokenised(published)]
    for way in ("exported", "compiled"):
        fast = runner(published, model, way, "cuda", folder)
        for tokens in batches:
            want = published.call(model.cuda(), tokens)
            with torch.cuda.stream(stream):
                published.call(fast, tokens)
                with cudahost.counting() as seen:
                    got = published.call(fast, tokens)
            print(f"{name} {way} {list(tokens['input_ids'].shape)}: {seen.driver_launches} launches")
            assert (got.shape, got.dtype, got.device) == (want.shape, want.dtype, want.device)
            assert seen.driver_launches >= model.config.num_hidden_layers
            assert cudahost.mock("last_stream").value == stream.cuda_stream
            assert not seen.synchronisations


if __name__ == "__main__":
    check_launches(*sys.argv[1:])
