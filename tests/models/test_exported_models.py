"""Real models, built for a GPU and the CPU into one file."""

import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import fuser

pytest.importorskip("transformers")
pytest.importorskip("triton")

import ptxsim
from models.zoo import MODELS


def exported(name, model, batch, length, targets):
    """Images have one size, `length`. The least batch and length of text are 1."""
    dims = {0: Dim("batch", min=1, max=batch)} | ({} if name == "resnet" else {1: Dim("length", min=1, max=length)})
    example = MODELS[name].inputs(model.config, 2, length if name == "resnet" else 8)
    shapes = {key: dims if torch.is_tensor(value) else None for key, value in example.items()}
    sizes = [(1, 1), (batch, length), (3, 13)]
    inputs = [MODELS[name].inputs(model.config, n, length if name == "resnet" else size) for n, size in sizes]
    return fuser.export(model, (), example, shapes, targets), inputs


@pytest.mark.parametrize(
    "name", [name if name == "gpt2" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_two_layers_match_eager_on_the_cpu_and_under_ptxsim(name, tmp_path):
    model = MODELS[name].random()
    program, every = exported(name, model, 4, 16, ["sm_90", "cpu"])
    program.save(path := tmp_path / "model.fuser")
    for inputs in every:
        want = model(**inputs).logits
        torch.testing.assert_close(fuser.load(path, "cpu")(**inputs), {"logits": want})
        with ptxsim.device(arch=90) as gpu:
            torch.testing.assert_close(fuser.load(path, "sm_90")(**inputs), {"logits": want})
        assert gpu.launches


LOAD_AND_COMPARE = """
import os, sys, time, torch

start = time.perf_counter()
import fuser

program = fuser.load(os.environ["MODEL"] + ".fuser", target="cpu")
print(f"loaded in {time.perf_counter() - start:.2f} s")
for inputs, want in torch.load(os.environ["MODEL"] + ".pt"):
    got = program(**inputs)["logits"]
    error = ((got - want).norm() / want.norm()).item()
    print(f"{list(want.shape)}: differs from eager by {error:.1e} of its norm, {(got - want).abs().max():.1e} at most")
    assert error < 2e-5
assert not {"sympy", "torch._dynamo", "transformers", "triton"} & sys.modules.keys()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "batch", "length"), [("gpt2", 3, 1024), ("bert", 4, 512), ("resnet", 16, 224)])
def test_published_weights_match_eager_in_a_process_with_no_compiler(name, batch, length, tmp_path, run_script):
    model = MODELS[name].pretrained()
    program, every = exported(name, model, batch, length, ["sm_90", "cpu"])
    program.save(path := tmp_path / "model.fuser")
    torch.save([(inputs, model(**inputs).logits) for inputs in every], tmp_path / "model.pt")
    kernels = {target: len(each.kernels) for target, each in program._archive.manifest.targets.items()}
    print(f"\n{name}: {path.stat().st_size:,} bytes; kernels: {kernels}")
    print(run_script(LOAD_AND_COMPARE, MODEL=str(tmp_path / "model"), PATH="", CC=""))


@pytest.mark.slow
def test_the_example_generates_eagers_text_from_the_file_alone(checkout, tmp_path):
    command = [sys.executable, checkout / "examples" / "export_llm.py", "--output", tmp_path / "llm.fuser"]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "same text as eager: True" in result.stdout
