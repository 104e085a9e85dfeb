"""PyTorch's real CUDA host code and ours, on the mock."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import cudahost

pytestmark = pytest.mark.skipif(not cudahost.can_load(), reason="needs Linux and a PyTorch for CUDA 13")


def run_faults(*arguments):
    pytest.importorskip("triton")
    cache = f"FUSER_CACHE_DIR={os.environ['FUSER_CACHE_DIR']}"  # this run's, and not the one that the mock keeps
    command = [*cudahost.RUN, "env", cache, sys.executable, Path(__file__).with_name("faults.py"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_check_holds():
    run_faults("--here")


@pytest.mark.slow
def test_every_check_holds_in_a_process_of_its_own():
    run_faults()
