"""How `make gpu` judges a stage, and goes on with it. The stages here are small pytest runs that need no GPU."""

import importlib
import time
from argparse import Namespace
from pathlib import Path

import pytest

TESTS = """
import os
from pathlib import Path

def test_passes():
    with Path(__file__).with_name("runs").open("a") as file:
        file.write("x")

def test_crashes():
    if not Path(__file__).with_name("mended").exists():
        os._exit(1)

def test_after_the_crash():
    pass
"""


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("gpu")


@pytest.mark.slow
def test_a_second_call_repeats_only_what_failed_and_a_cut_stage_is_not_ok(gpu, tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_three.py").write_text(TESTS)
    run, out = gpu.Run(Namespace(workers=1, tests=[tmp_path], sample=1), tmp_path), tmp_path / "gpu.json"

    def call(seconds, source="first"):
        report = gpu.resumed(out, {"source": source}, keep=False)
        run.deadline = time.monotonic() + seconds
        gpu.run_tests("not slow", 1, run, "tests", stage := report["stages"]["tests"])
        gpu.save(out, report)
        return stage["status"], len(stage["passed"]), list(stage["failed"])

    assert call(0.01) == ("unfinished", 0, [])
    assert call(300) == ("FAILED", 2, ["test_three.py::test_crashes"])
    assert call(0.01) == ("unfinished", 2, [])
    (tmp_path / "mended").touch()
    assert call(300) == ("ok", 3, [])
    assert (tmp_path / "runs").read_text() == "x"
    assert call(0.01, source="changed") == ("unfinished", 0, [])


def test_the_riskiest_tests_come_first_and_then_the_files_take_turns(gpu):
    kernels = [f"tests/fuser/targets/{each}" for each in ("a.py::1", "a.py::2", "b.py::1")]
    risky = ["tests/runtime/toolchain/c.py::1", "tests/runtime/d.py::1", "tests/models/e.py::1"]
    assert gpu.gpu_tests.riskiest_first([*kernels, *reversed(risky)]) == [*risky, kernels[0], kernels[2], kernels[1]]


def test_products_are_timed_forward_first_and_beside_inductors_best(gpu):
    command, rows = gpu.benchmark("products", Namespace(backends="eager,inductor,fuser", k="", forward=False, sample=1))
    assert command[-1] == "eager,max-autotune,fuser,generated"
    assert (rows[0], "int4_linear fwd" in rows) == ("dense_product fwd", True)
    assert rows == sorted(rows, key=lambda label: label.endswith("bwd"))
