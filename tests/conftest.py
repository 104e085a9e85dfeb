"""What every test shares: a cache of its own, checked graphs, plans and kernels, a fresh Dynamo, a script runner."""

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import index_checker
import pytest
import torch
from performance.checkout import import_paths, use_checkout

from fuser import pipeline
from fuser.graph.verify import verify
from fuser.runtime.plan.checker import check_plan
from fuser.runtime.plan.planner import plan_program

use_checkout()


# Cases that take several seconds each. Their neighbours, or the same case on the CPU, stay in the default suite.
SLOW_COMBINATIONS = re.compile(
    r"targets/test_(crossing|schedules)\.py::.*\[ptxsim-dynamic(?!-shape3)"
    r"|test_triton_kernels_match_eager_under_ptxsim\[(llama|bert|resnet)"
    r"|test_a_gpu_users_graph_fuses_and_builds_without_spills\[(gpt2|bert|resnet)"
    r"|test_triton_under_ptxsim\[dynamic/ragged_sizes_after_round_ones"
    r"|test_two_layers_match_eager_on_the_cpu_and_under_ptxsim"
    r"|test_one_graph_matches_eager_at_three_sizes_and_leaves_little_unfused\[bert"
    r"|test_(reductions_over_axes_that_are_not_neighbours|a_reduction_may_keep_some_of_the_rows_axes)\[ptxsim"
    r"|test_narrow_columns_take_more_shares_than_one_program_can_combine\[static-ptxsim"
    r"|test_slices_whose_lengths_are_differences_of_sizes\[ptxsim"
    r"|test_attention\.py::test_(spellings\[ptxsim-relative_bias|a_wholly_hidden_row_in_a_walk_.*\[ptxsim)"
    r"|test_attention\.py::test_a_maximum_that_is_subtracted_.*\[ptxsim"
    r"|test_against_eager\[ptxsim-(pooling gradients|copies-torch.float16|extrema-torch.bfloat16)"
    r"|test_a_long_product_passes_and_a_fault_in_its_operand_does_not\[aten-dtype1"
    r"|test_a_checkpoint_walks_once_more_and_stores_no_scores\[written_out"
    r"|test_a_right_model_in_half_precision_raises_no_alarm"
    r"|test_a_slice\[(atan2|amin)"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_COMBINATIONS.search(item.nodeid):
            item.add_marker(pytest.mark.slow)


def pytest_configure(config):
    """A run must neither fill the user's cache nor pass because of it. xdist's workers inherit the folder."""
    os.environ["COLUMNS"] = "160"  # Reports are cut to it.
    if "FUSER_CACHE_DIR" not in os.environ:
        folder = os.environ["FUSER_CACHE_DIR"] = tempfile.mkdtemp(prefix="fuser-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def every_plan_is_checked():
    def checked(*args):
        check_plan(plan := plan_program(*args))
        return plan

    with mock.patch("fuser.runtime.python.executor.plan_program", checked):
        yield


@pytest.fixture(autouse=True, scope="session")
def every_kernel_is_checked():
    with index_checker.watching():
        yield


@pytest.fixture(autouse=True, scope="session")
def every_graph_is_verified():
    after_stage = pipeline.after_stage

    def verified(stage, graph, dump):
        after_stage(stage, graph, dump)
        verify(graph, stage)

    with mock.patch.object(pipeline, "after_stage", verified):
        yield


@pytest.fixture
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def logged():
    """The messages of fuser's loggers."""
    messages, handler, logger = [], logging.Handler(), logging.getLogger("fuser")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


@pytest.fixture
def run_script(tmp_path):
    """Runs a script, which has no `__main__` guard, in a new process with an empty cache, and returns its output."""

    def run(script, **variables):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(script))
        ours = {"PYTHONPATH": os.pathsep.join(import_paths()), "FUSER_CACHE_DIR": str(tmp_path / "cache")}
        env = os.environ | ours | variables
        result = subprocess.run([sys.executable, path], env=env, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture
def checkout():
    return Path(__file__).resolve().parents[1]
