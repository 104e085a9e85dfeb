"""Triton kernels build with no GPU, and launch through whichever driver is active."""

import dataclasses
from functools import partial
from pathlib import Path

import pytest
import torch

from fuser.runtime.errors import UnsupportedError
from fuser.runtime.toolchain import BuildError, Toolchain, active_gpu, resources, run_parallel

triton = pytest.importorskip("triton")
ptxsim = pytest.importorskip("ptxsim")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def test_launches_on_a_grid_and_rounds_as_eager_does(toolchain, codes):
    x, out = torch.randn(6 * 128), torch.empty(6 * 128)
    launch = toolchain.load(codes.scale("sm_90"))
    with ptxsim.device(90) as gpu:
        launch(3, 2, x, out, 0.3)
        assert dataclasses.astuple(active_gpu())[:3] == ("sm_90", "cpu", 132)
        with pytest.raises(TypeError, match="takes 3 arguments after the grid, but got 2"):
            launch(3, 2, x, out)
    assert gpu.launches[-1].grid == (3, 2, 1)
    assert torch.equal(out, x * 0.3 + 1)


@pytest.mark.cuda
@pytest.mark.parametrize("interpreted", [False, True])
def test_runs_on_the_current_stream_of_a_real_gpu(toolchain, codes, interpreted):
    launch = toolchain.load(codes.scale("interpreter" if interpreted else active_gpu().target))
    with torch.cuda.stream(torch.cuda.Stream()):
        x, out = torch.randn(2, 256, device="cuda")
        launch(2, 1, x, out, 0.3)
        torch.testing.assert_close(out, x * 0.3 + 1, rtol=0, atol=0)


def test_only_aligned_pointers_get_wide_accesses(toolchain, codes):
    ptx = toolchain.build(codes.scale("sm_80", "*fp32! *fp32 fp32")).ptx
    assert "ld.global.v4" in ptx
    assert "st.global.v4" not in ptx


def test_subnormals_survive_libdevice_and_bools_pass_as_bytes(toolchain, codes):
    source = """
        def kernel(x, negative):
            floor = libdevice.floor(tl.load(x))
            tl.store(negative, floor < 0)
    """
    negative = torch.tensor([False])
    with ptxsim.device(90):
        toolchain.load(codes.triton("sm_90", "*fp32 *u8", source))(1, 1, torch.tensor([-1e-40]), negative)
    assert negative.item()


def test_asserts_fire_but_integers_still_wrap(toolchain, codes):
    source = """
        def kernel(out, n):
            tl.device_assert(n > 0, "index out of range")
            tl.store(out, n * n)
    """
    launch = toolchain.load(codes.triton("sm_90", "*i32 i32", source, asserts=True))
    out = torch.ones(1, dtype=torch.int32)
    with ptxsim.device(90):
        launch(1, 1, out, 2**16)
        assert out.item() == 0
        with pytest.raises(ptxsim.Fault, match="index out of range"):
            launch(1, 1, out, 0)


def test_the_simulator_gets_what_it_needs_to_poison_masked_lanes(toolchain, codes):
    source = """
        def kernel(x, out, n):
            i = tl.arange(0, 32)
            tl.store(out + i, tl.load(x + i, i < n))
    """
    out = torch.zeros(32)
    with ptxsim.device(90):
        toolchain.load(codes.triton("sm_90", "*fp32 *fp32 i32", source))(1, 1, torch.ones(5), out, 5)
    assert out.isnan().tolist() == [False] * 5 + [True] * 27


def test_binaries_depend_on_neither_folder_nor_workers(tmp_path, codes):
    source = """
        def kernel(x):
            tl.store(x, tl.sum(libdevice.tanh(tl.load(x + tl.arange(0, 256))), 0))
    """
    kernels = [codes.triton(target, "*fp32", source) for target in ("sm_80", "sm_90", "sm_100")]
    one, three = (
        run_parallel([partial(Toolchain(tmp_path / str(workers)).build, code) for code in kernels], workers, "test")
        for workers in (1, 3)
    )
    assert one == three
    for binary in one:
        assert f".target {binary.target}" in binary.ptx
        assert b"/" + binary.name.encode() not in binary.image
        for folder in (tmp_path, Path(triton.__file__).parent):
            assert str(folder) not in binary.ptx + binary.ttgir + binary.image.decode("latin-1")


def test_spills_are_told_from_libdevice_scratch(toolchain, codes):
    sine = toolchain.build(codes.triton("sm_90", "*fp64", "def kernel(x):\n    tl.store(x, libdevice.sin(tl.load(x)))"))
    assert ".local" in sine.ptx
    registers, spilled = resources(sine)
    assert 0 < registers < 64
    assert spilled == 0

    source = """
        def kernel(x):
            i = tl.arange(0, 131072)
            row = tl.load(x + i)
            tl.store(x + i, row - tl.sum(row, 0))
    """
    assert resources(toolchain.build(codes.triton("sm_90", "*fp32!", source, warps=32)))[1] > 0


def test_a_failure_gives_the_source_and_the_reason(toolchain, codes, counts):
    source = """
        def helper():
            return tl.arange(0, 3)

        def kernel(x):
            tl.store(x + helper(), 0.0)
    """
    code = codes.triton("sm_90", "*fp32", source)
    with pytest.raises(BuildError, match="power of 2") as failure:
        toolchain.build(code)
    assert str(failure.value.path) in str(failure.value)
    assert failure.value.path.read_text() == code.source
    assert counts() == (0, 0)


def test_another_gpu_is_refused_even_after_a_good_launch(toolchain, codes):
    launch = partial(toolchain.load(codes.scale("sm_90")), 1, 1, torch.zeros(128), torch.zeros(128), 1.0)
    with ptxsim.device(90):
        launch()
    with ptxsim.device(80), pytest.raises(UnsupportedError, match="built for sm_90, but the current GPU is sm_80"):
        launch()


@without_gpu
def test_with_no_gpu_only_the_launch_fails(toolchain, codes):
    assert active_gpu() is None
    launch = toolchain.load(codes.scale("sm_90"))
    with pytest.raises(UnsupportedError, match=r'no NVIDIA GPU.*target="interpreter"'):
        launch(1, 1, torch.zeros(128), torch.zeros(128), 1.0)


def test_triton_interpret_is_explained(toolchain, codes, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UnsupportedError, match="TRITON_INTERPRET"):
        toolchain.build(codes.scale("sm_90"))


@pytest.mark.parametrize("variable", ["TRITON_DISABLE_LINE_INFO", "DISABLE_LLVM_OPT"])
def test_knobs_that_change_the_binary_change_the_key(toolchain, codes, counts, monkeypatch, variable):
    toolchain.build(codes.scale("sm_90"))
    monkeypatch.setenv(variable, "1")
    toolchain.build(codes.scale("sm_90"))
    assert counts() == (2, 0)
