"""What a compilation takes from the process's settings, and what it leaves behind."""

import _thread
import contextlib
import importlib
import signal
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuser
from fuser.frontend.dynamo.aot import stages
from fuser.runtime.interrupts import interrupted_safely


@pytest.mark.parametrize("how", [fuser.compile, lambda fn: torch.compile(fn, backend="fuser")], ids=["ours", "torch"])
def test_flushing_subnormals_spoils_neither_the_program_nor_the_cache(how, monkeypatch, tmp_path):
    def fn(x):
        return (x + 1e-40).log(), (x + torch.full_like(x, 1e-42)).log()

    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    x, fast = torch.zeros(4), how(fn)
    torch.set_flush_denormal(True)
    try:
        assert_close(fast(x), fn(x))
    finally:
        torch.set_flush_denormal(False)
    assert_close(fast(x), fn(x))
    torch.compiler.reset()
    assert_close(how(fn)(x), fn(x))


def test_deterministic_mode_fills_new_memory_as_in_eager():
    def fn(x):
        return torch.empty_like(x) + x

    fast, x = fuser.compile(fn), torch.ones(4)
    fast(x)
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(fast(x), fn(x), equal_nan=True)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("freeze", [False, True])
def test_parameters_can_be_swapped_after_a_call(freeze):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.randn(3, 4)
    fast = fuser.compile(model, freeze=freeze)
    fast(x)
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.randn(4, 4)))
    assert_close(fast(x), model(x))


def test_ctrl_c_waits_for_an_import_and_leaves_the_next_compilation_whole(tmp_path, monkeypatch, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    (tmp_path / "interrupted_import.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\ndone = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    handler, x, corrected = signal.getsignal(signal.SIGINT), torch.randn(3), stages.corrected

    def fn(x):
        with torch.enable_grad(), torch.autocast("cpu"):
            return x.sin() * 5.25

    fast = fuser.compile(fn)
    with torch.compiler.config.patch(force_disable_caches=True):
        for interrupt in lambda: importlib.import_module("interrupted_import"), _thread.interrupt_main:
            monkeypatch.setattr(stages, "corrected", lambda *args, first=interrupt: (first(), corrected(*args))[1])
            with pytest.raises(KeyboardInterrupt):
                fast(x)
            torch.compiler.reset()
    monkeypatch.undo()
    assert sys.modules.pop("interrupted_import").done
    assert signal.getsignal(signal.SIGINT) is handler
    assert_close(fast(x), fn(x))


def test_a_forked_child_runs_what_eager_can(run_script):
    run_script(
        """
        import multiprocessing, torch, fuser

        torch.set_num_threads(2)
        fast, x = fuser.compile(lambda x: x * 2 + 1), torch.ones(20000)

        def work():
            assert fast(x).sum() == 60000 and torch.ones(100000).exp().min() > 2

        fast(x)
        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        child.start()
        child.join(120)
        assert child.exitcode == 0
        work()
        """
    )


def test_ctrl_c_that_is_swallowed_during_a_compilation_is_raised_after_it(request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with pytest.raises(KeyboardInterrupt), interrupted_safely(), contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
