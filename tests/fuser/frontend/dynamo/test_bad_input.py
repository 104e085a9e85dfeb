"""Mistakes and broken surroundings, as a user meets them."""

import re
import threading
import warnings
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import fuser


def double(x):
    return x * 2 + 1


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_unknown_option_is_refused_at_once_and_through_torch_compile():
    with pytest.raises(fuser.UsageError, match="unknown option 'traget'; did you mean 'target'"):
        fuser.compile(double, traget="cpu")
    with pytest.raises(Exception, match="unknown target 'tritn'; did you mean 'triton'"):
        torch.compile(double, backend="fuser", options={"target": "tritn"})(torch.randn(3))


def test_what_cannot_be_called_is_refused():
    with pytest.raises(fuser.UsageError, match="cannot compile a str; expected a module or a function"):
        fuser.compile("model.pt")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_target_with_no_gpu_says_what_to_use():
    with pytest.raises(fuser.UnsupportedError, match="'interpreter' with CPU tensors"):
        fuser.compile(double, target="triton")(torch.randn(3))


@pytest.mark.parametrize(
    "fn",
    [
        lambda table, i: functional.embedding(i, table) * 2,
        lambda table, i: table[i] * 2,
        lambda table, i: table.gather(0, i[:, None]) * 2,
    ],
    ids=["embedding", "index", "gather"],
)
def test_an_index_out_of_range_raises_as_in_eager_and_the_function_still_works(fn):
    fast, table = fuser.compile(fn), torch.randn(5, 4)
    for bad in (torch.tensor([0, 5]), torch.tensor([-6, 1]), torch.tensor([1, 1 << 40])):
        with pytest.raises((IndexError, RuntimeError)) as eagers:
            fn(table, bad)
        with pytest.raises(eagers.type):
            fast(table, bad)
    assert_close(fast(table, good := torch.tensor([4, 0])), fn(table, good))


def test_a_kernel_that_fails_to_compile_names_the_group_the_line_and_the_source(cache, monkeypatch):
    monkeypatch.setenv("CC", "cc -Dreturn=@")
    before = set(threading.enumerate())
    with pytest.raises(fuser.CompilerError) as caught:
        fuser.compile(double)(torch.randn(3))
    message = str(caught.value)
    assert re.search(r"fn_mul_add_\w+, from .*test_bad_input.py:\d+: return x \* 2 \+ 1", message)
    assert "fn_mul_add" in Path(re.search(r"source is in (\S+)", message)[1]).read_text()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("fuser")]


def test_with_no_c_compiler_the_error_names_the_interpreter_which_works(cache, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(cache))
    with pytest.raises(fuser.UnsupportedError, match=r'need a C compiler.*target="interpreter"'):
        fuser.compile(double)(x := torch.randn(3))
    pytest.importorskip("triton")
    assert_close(fuser.compile(double, target="interpreter")(x), double(x))


def test_a_damaged_cache_is_rebuilt(cache, monkeypatch, since):
    fuser.explain(double, (x := torch.randn(3),))
    for path in filter(Path.is_file, cache.rglob("*")):
        path.write_bytes(path.read_bytes()[:100])
    monkeypatch.setattr("fuser.runtime.toolchain.toolchain._kernels", {})
    assert_close(fuser.compile(double)(x), double(x))
    assert since("kernels_compiled") == 2


def test_a_cache_folder_that_cannot_be_written_gives_one_warning(cache):
    cache.write_text("a file, which stops root too")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for fn in (double, lambda x: x.sin() + 1):
            assert_close(fuser.compile(fn)(x := torch.randn(3)), fn(x))
    assert sum("cannot write to its cache folder" in str(each.message) for each in caught) == 1
