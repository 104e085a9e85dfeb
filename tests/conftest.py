"""What every test shares: a cache of its own, checked graphs, plans and kernels, a fresh Dynamo, a script runner."""

import gc
import logging
import os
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


# Costly cases of parametrized tests, whose cheaper neighbours stay in the default suite.
SLOW_CASES = set(Path(__file__).with_name("slow_cases.txt").read_text().splitlines())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid in SLOW_CASES:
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


@pytest.fixture(autouse=True, scope="module")
def earlier_objects_are_left_alone():
    """The tracers' caches grow to millions of objects, and each full collection would take seconds to walk them."""
    gc.collect()
    gc.freeze()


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
