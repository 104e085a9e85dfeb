"""A change reaches only the thread that asked for it, and leaves nothing behind."""

import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher

from fuser.torch_private.per_thread import configured, own_kernels, wrapped


@pytest.fixture
def elsewhere():
    """Runs a function in one other thread, and returns its result."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture
def library():
    return types.SimpleNamespace(name=lambda: "theirs")


def suffixed(suffix):
    return lambda original, *args: original(*args) + suffix


def test_wrappers_nest_and_another_thread_sees_none(library, elsewhere):
    with wrapped(library, "name", suffixed(" a")):
        with wrapped(library, "name", suffixed(" b")):
            assert (library.name(), elsewhere(library.name)) == ("theirs a b", "theirs")
        assert library.name() == "theirs a"


def test_the_thread_that_came_first_can_leave_first(library, elsewhere):
    original, other = library.name, ExitStack()
    with wrapped(library, "name", suffixed(" a")):
        elsewhere(other.enter_context, wrapped(library, "name", suffixed(" b")))
        assert (library.name(), elsewhere(library.name)) == ("theirs a", "theirs b")
    assert (library.name(), elsewhere(library.name)) == ("theirs", "theirs b")
    elsewhere(other.close)
    assert library.name is original


def test_methods_keep_their_kind_and_an_error_restores_them():
    class Theirs:
        def method(self, text):
            return text

        @staticmethod
        def static(text):
            return text

    before = dict(vars(Theirs))
    with pytest.raises(KeyError), wrapped(Theirs, "method", suffixed("!")), wrapped(Theirs, "static", suffixed("?")):
        assert (Theirs().method("a"), Theirs().static("b"), Theirs.static("c")) == ("a!", "b?", "c?")
        raise KeyError
    assert vars(Theirs) == before


def test_a_patch_that_someone_else_puts_on_top_stays(library):
    with wrapped(library, "name", suffixed(" a")):
        library.name = lambda under=library.name: under() + " other"
    assert library.name() == "theirs other"


def test_a_setting_changes_in_one_thread(elsewhere):
    config = torch._dynamo.config

    def read():
        return config.capture_scalar_outputs

    with configured(config, capture_scalar_outputs=True):
        assert (read(), elsewhere(read)) == (True, False)
        with config.patch(capture_scalar_outputs=False):  # PyTorch's own changes still work.
            assert not read()
        assert (read(), elsewhere(read)) == (True, False)
    assert (read(), elsewhere(read)) == (False, False)


def test_an_ops_python_kernels_change_in_one_thread(elsewhere):
    op, x = torch.ops.aten.sign.default, torch.tensor(3.0)

    def call():
        with enable_python_dispatcher():
            return op(x).item()

    assert call() == 1  # This fills the op's cache.
    with own_kernels(op, {torch._C.DispatchKey.CPU: lambda x: x * 2}):
        assert [call(), elsewhere(call), call()] == [6, 1, 6]
    assert call() == 1
