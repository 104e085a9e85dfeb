"""Whole architectures, built for AArch64 and under the sanitizers. Python cannot load those, so piped.c calls them."""

import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from models.popular import POPULAR
from torch.testing import assert_close

import fuser
from fuser.runtime.toolchain.c import processors
from fuser.tools.cli.main import execute

pytestmark = pytest.mark.slow

BUILDS = {  # each with its compiler, and the words before the program's name
    "aarch64": ("aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
    "address": ("gcc -g -fsanitize=address,undefined", []),
    "thread": ("gcc -g -fsanitize=thread", ["setarch", "-R"]),  # It needs its own layout of memory.
}


@pytest.mark.parametrize("name", ["bert", "segformer"])  # The second has dense, strided and depthwise convolutions.
@pytest.mark.parametrize("build", BUILDS)
def test_it_matches_eager_at_every_size(build, name, tmp_path, monkeypatch):
    compiler, before = BUILDS[build]
    if missing := [each for each in (compiler.split()[0], *before[:1]) if not shutil.which(each)]:
        pytest.skip(f"needs {missing[0]}")
    if build != "aarch64":  # Only the widest would run.
        flags = processors.instruction_sets()[processors.supported()[-1]]
        monkeypatch.setattr(processors, "instruction_sets", lambda *machine: {"baseline": flags})
    monkeypatch.setenv("CC", compiler)
    architecture = POPULAR[name]
    model, calls = architecture.model(), architecture.calls()
    fuser.export(model, *architecture.example(), targets="cpu", standalone=True).save(tmp_path / "model.fuser")
    assert execute(["library", str(tmp_path / "model.fuser"), "-o", str(tmp_path)]) == 0
    linking = "-I.", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN", "-o", "piped"
    subprocess.run([*shlex.split(compiler), Path(__file__).with_name("piped.c"), *linking], cwd=tmp_path, check=True)

    operands = (each.numpy() for inputs in calls for each in inputs.values())
    given = b"".join(np.array(each.shape, np.int64).tobytes() + each.tobytes() for each in operands)
    result = subprocess.run([*before, "./piped"], input=given, cwd=tmp_path, capture_output=True, timeout=600)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    with torch.no_grad():
        want = torch.cat([each.flatten() for inputs in calls for each in model(**inputs).values()])
    assert_close(torch.frombuffer(bytearray(result.stdout), dtype=want.dtype), want)
