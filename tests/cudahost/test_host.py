"""PyTorch's real CUDA host code and ours, on the mock."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import cudahost

FAULTS = Path(__file__).with_name("faults.py")

pytestmark = pytest.mark.skipif(not cudahost.can_load(), reason="needs Linux and a PyTorch for CUDA 13")


def run_python(*arguments):
    pytest.importorskip("triton")
    cache = f"FUSER_CACHE_DIR={os.environ['FUSER_CACHE_DIR']}"  # this run's, and not the one that the mock keeps
    command = [*cudahost.RUN, "env", cache, sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_check_holds():
    run_python(FAULTS, "--here")


@pytest.mark.slow
def test_every_check_holds_in_a_process_of_its_own():
    run_python(FAULTS)


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_an_exported_library_runs(marks, checkout):
    run_python("-m", "pytest", "-p", "no:cacheprovider", "-m", marks, checkout / "tests/runtime/native/test_gpu.py")
