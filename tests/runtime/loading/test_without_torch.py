"""A process that has only NumPy."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

SCRIPT = """
import copy, pydoc, sys
import fuser

assert "numpy" not in sys.modules
import numpy as np

assert "load(path" in pydoc.plain(pydoc.render_doc(fuser))
program = fuser.load(sys.argv[1], weights={"table": np.full((6, 4), 3, np.float32)})
batch, x = {"ids": np.array([5, 0]), "scale": np.array([1, 2], np.float32)}, np.ones(4, np.float32)
print(program.target, program.device, program.lookup(batch, twice=True)["rows"][:, 0])
print(program.add(x)[0], copy.deepcopy(program).add(x)[0], program.instance().add(x)[0])
draws = [np.random.seed(seed) or program.noise(x).tolist() for seed in (0, 0, 1)]
print(draws[0] == draws[1] != draws[2])
for refused in (program.module, lambda: fuser.load(sys.argv[2]), lambda: fuser.export):
    try:
        refused()
    except fuser.UnsupportedError as error:
        print(error)
"""


def test_a_standalone_file_runs_and_all_else_says_that_it_needs_pytorch(numpy_alone, service, saved):
    status, shown = numpy_alone("-c", SCRIPT, service, saved)
    assert status == 0, shown
    *results, module, other_file, export = shown.splitlines()
    assert results == ["cpu cpu [ 6. 12.]", "2.0 3.0 2.0", "True"]
    assert module == "program.module() needs PyTorch, which is not installed"
    assert other_file.startswith(f"{saved}: it needs PyTorch, which is not installed: it is not standalone, because of")
    assert export.startswith("fuser.export needs") and "without --no-deps" in export


def test_pytorch_is_not_imported_where_it_is_installed(run_script, service):
    script = f"""
        import sys, numpy, fuser

        fuser.load({str(service)!r}).add(numpy.ones(4, "float32"))
        print({{"torch", "triton", "sympy", "safetensors", "platformdirs"}} & sys.modules.keys())
    """
    assert run_script(script) == "set()\n"


def test_fuserc_runs_times_and_inspects(numpy_alone, service, saved, tmp_path):
    x = torch.tensor([1.5, -2, 0, 3]).bfloat16()
    save_file({"x": x, "n": torch.tensor(4)}, tmp_path / "in.safetensors")
    words = "run", service, "--entry", "negate", "-i", "in.safetensors", "-o", "out.safetensors"
    assert numpy_alone("-m", "fuser", *words) == (0, "output.0: bfloat16[4]\noutput.1: int64[]\n")
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), {"output.0": -x, "output.1": torch.tensor(5)})
    status, shown = numpy_alone("-m", "fuser", "bench", service, "--repeats", "2")
    assert (status, "with no PyTorch" in shown, shown.count("median")) == (0, True, 6), shown
    assert json.loads(numpy_alone("-m", "fuser", "inspect", service, "--json")[1])["standalone"] is True
    shown = numpy_alone("-m", "fuser", "inspect", saved)[1]
    assert "not standalone" in shown and "  op      aten.addmm" in shown


@pytest.mark.parametrize("line", ["bench {saved}", "library {saved} -o out", "compile graph.txt"])
def test_what_fuserc_cannot_do_is_one_line_and_status_3(numpy_alone, saved, line):
    status, shown = numpy_alone("-m", "fuser", *line.format(saved=saved).split())
    assert (status, shown.count("\n")) == (3, 1), shown


def test_the_doctor_does_not_blame_the_cache_for_a_missing_package(numpy_alone):
    status, shown = numpy_alone("-m", "fuser", "doctor", FUSER_CACHE_DIR="")
    assert (status, "none    cache       it needs platformdirs" in shown) == (3, True), shown
