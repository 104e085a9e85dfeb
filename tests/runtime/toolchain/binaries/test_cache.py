"""A kernel is compiled once, again when anything that shapes it changes, and whatever state the cache is in."""

import ctypes
import dataclasses
import errno
import os
import shlex
import shutil
import subprocess
import threading
from functools import partial
from pathlib import Path

import pytest

from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.toolchain import Toolchain, c_compiler, run_parallel
from fuser.runtime.toolchain.binaries.cache import DiskCache


def test_counts_builds_but_not_the_load_that_follows(toolchain, codes, counts, restart, tmp_path):
    binary = toolchain.build(codes.c())
    toolchain.load(codes.c())
    assert counts() == (1, 0)
    assert Toolchain(tmp_path / "cache").build(codes.c()) is binary
    assert counts() == (1, 1)
    restart()
    assert toolchain.load(codes.c())(1) == 2
    assert counts() == (1, 2)


def test_threads_that_want_one_kernel_compile_it_once(toolchain, codes, counts):
    run_parallel([partial(toolchain.build, codes.c())] * 8, 8, "test")
    assert counts() == (1, 7)


def test_every_field_of_the_code_is_in_the_key(toolchain, codes, counts):
    code = codes.scale("interpreter")
    changes = [{}, {"source": code.source + "\n"}, {"warps": 2}, {"asserts": True}, {"target": "sm_80"}]
    changes += [
        {"parameters": codes.scale("", types).parameters} for types in ("*fp32 *fp32! fp32", "*fp32! *fp32! fp64")
    ]
    for change in changes:
        toolchain.build(dataclasses.replace(code, **change))
    assert counts() == (len(changes), 0)


def test_the_compiler_and_the_processor_are_in_the_key(toolchain, codes, counts, monkeypatch, tmp_path):
    code, real, wrapper = codes.c("return ANSWER;"), shlex.join(c_compiler()), tmp_path / "wrapped-cc"
    monkeypatch.setenv("CC", str(wrapper))
    for answer in (1, 22):
        wrapper.write_text(f'#!/bin/sh\nexec {real} -DANSWER={answer} "$@"\n')
        wrapper.chmod(0o755)
        assert toolchain.load(code)(1) == answer
    monkeypatch.setattr("fuser.runtime.toolchain.c.native._processor", lambda: ["another"])
    toolchain.build(code)
    assert counts() == (3, 0)


def test_a_second_process_runs_no_compiler(toolchain, codes, python):
    kernels = [codes.c(), codes.scale("sm_90"), codes.scale("interpreter")]
    for code in kernels:
        toolchain.build(code)
    script = f"""
        import sys, torch
        from fuser.runtime.toolchain import Toolchain, counters

        seen = []
        sys.addaudithook(lambda event, args: event in ("open", "subprocess.Popen") and seen.append((event, args[0])))
        for code in {kernels!r}:
            Toolchain().load(code)
        print(counters.kernels_compiled, counters.cache_hits)
        print([what for event, what in seen if event != "open" or "libtriton" in str(what)])
        print([name for name in ("sympy", "torch._dynamo", "torch._inductor") if name in sys.modules])
    """
    assert python(script).splitlines() == ["0 3", "[]", "[]"]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_rebuilt(toolchain, codes, counts, restart, tmp_path, damage):
    toolchain.build(codes.c())
    for path in (tmp_path / "cache").glob("*/*"):
        path.write_bytes(damage(path.read_bytes()))
    for expected in ((2, 0), (2, 1)):
        restart()
        assert toolchain.load(codes.c())(1) == 2
        assert counts() == expected


def test_a_damaged_library_is_never_loaded(toolchain, codes, tmp_path):
    path = DiskCache(tmp_path / "cache").file("kernel", ".so", toolchain.build(codes.c()).image)
    path.write_bytes(b"damaged")
    assert toolchain.load(codes.c())(1) == 2


def test_a_reader_never_sees_half_an_entry(toolchain, codes, tmp_path):
    """Caches share nothing but their folder, so threads stand in for processes."""
    binary = dataclasses.replace(toolchain.build(codes.c()), image=bytes(2**20))
    folder, start = tmp_path / "contended", threading.Barrier(4)

    def write_and_read():
        start.wait()
        for _ in range(20):
            DiskCache(folder).put("key", binary)
            assert DiskCache(folder).get("key") == binary

    run_parallel([write_and_read] * 4, 4, "test")
    assert [path.name for path in folder.glob("*/*")] == ["key"]


def test_a_folder_that_cannot_be_written_gives_one_warning(codes, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "file").touch()  # permissions would not stop root
    folder = tmp_path / "file" / "cache"
    with pytest.warns(RuntimeWarning, match="cannot write to its cache folder.*FUSER_CACHE_DIR") as warnings:
        assert [Toolchain(folder).load(codes.c(f"return {answer};"))(1) for answer in (1, 2)] == [1, 2]
    assert len(warnings) == 1


def test_the_folder_is_the_variable_or_else_the_users(codes, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "chosen"))
    assert Toolchain().source_path(codes.c()).is_relative_to(tmp_path / "chosen")
    monkeypatch.delenv("FUSER_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(tmp_path / name))
    assert Toolchain().source_path(codes.c()).is_relative_to(tmp_path / "fuser")


def test_an_unknown_target_is_refused(toolchain, codes):
    with pytest.raises(UsageError, match="'sm90'"):
        toolchain.build(dataclasses.replace(codes.c(), target="sm90"))


def test_the_folder_may_be_deleted_at_any_step_of_a_build(toolchain, codes, tmp_path, monkeypatch, recwarn):
    def after_deleting(step):
        def run(*args, **kwargs):
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            return step(*args, **kwargs)

        return run

    steps = [(Path, "write_bytes"), (Path, "replace"), (subprocess, "run"), (ctypes, "CDLL")]
    for answer, (owner, name) in enumerate(steps):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, after_deleting(getattr(owner, name)))
            assert toolchain.load(codes.c(f"return {answer};"))(1) == answer
    assert not recwarn


def test_a_full_disk_under_the_cache_costs_a_warning(toolchain, codes, tmp_path, monkeypatch):
    def write(path, content, write_bytes=Path.write_bytes):
        if path.is_relative_to(tmp_path / "cache"):
            write_bytes(path, content[:5])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert toolchain.load(codes.c())(1) == 2
    assert not list((tmp_path / "cache").glob("*/*"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_the_compiler_is_a_plain_error(toolchain, codes, tmp_path, monkeypatch):
    wrapper = tmp_path / "cramped-cc"
    wrapper.write_text(f"#!/bin/sh\nexec {shlex.join(c_compiler())} -S -x c - > /dev/full -o -\n")
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", str(wrapper))
    monkeypatch.setattr("fuser.runtime.toolchain.c.native._is_clang", lambda compiler: False)
    with pytest.raises(UnsupportedError, match=r"no room for temporary files.*TMPDIR"):
        toolchain.build(codes.c())
