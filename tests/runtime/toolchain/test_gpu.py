"""Triton kernels build with no GPU, and launch through whichever driver is active."""

import dataclasses
import json
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

from runtime.errors import UnsupportedError
from runtime.toolchain import BuildError, Toolchain, active_gpu, c_compiler, resources, run_parallel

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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("interpreted", [False, True])
def test_runs_on_the_current_stream_of_a_real_gpu(toolchain, codes, interpreted):
    launch = toolchain.load(codes.scale("interpreter" if interpreted else active_gpu().target))
    with torch.cuda.stream(torch.cuda.Stream()):
        x, out = torch.randn(2, 256, device="cuda")
        launch(2, 1, x, out, 0.3)
        assert torch.equal(out, x * 0.3 + 1)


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


@without_gpu
def test_tritons_own_cuda_launcher_passes_the_right_bytes(toolchain, codes, python, tmp_path):
    """From the disk cache, in a new process, on two devices of a fake libcuda."""
    source = """
        def kernel(out, signed, unsigned, long, narrow, wide):
            tl.store(out, signed + unsigned + long + narrow + wide)
    """
    code = codes.triton("sm_90", "*fp64 i32 u32 i64 fp32 fp64", source, warps=2)
    toolchain.build(code)
    include = Path(triton.__file__).parent / "backends/nvidia/include"
    library, fake = tmp_path / "libcuda.so.1", Path(__file__).with_name("fake_libcuda.c")
    subprocess.run([*c_compiler(), "-shared", "-fPIC", f"-I{include}", fake, "-o", library], check=True)
    script = f"""
        import ctypes, json, os, sys, torch, triton
        from triton.backends.nvidia.driver import CudaDriver
        from runtime.toolchain import Toolchain, active_gpu, counters

        sys.setdlopenflags(os.RTLD_LAZY)  # the fake has only the functions that get called
        cuda, driver, device = ctypes.CDLL("libcuda.so.1"), CudaDriver(), 0
        driver.get_current_device = lambda: device
        driver.get_current_stream = lambda device: 100 + device
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        (ctypes.c_int * 8).in_dll(cuda, "argument_sizes")[:] = [8, 4, 4, 8, 4, 8, 8, 8]

        launch, out, configs = Toolchain().load({code!r}), torch.zeros(1), []
        for device in (0, 1, 0):
            launch(5, 7, out, -1, 2**32 - 2, 2**40, 0.1, 0.1)
            configs.append((ctypes.c_uint64 * 6).in_dll(cuda, "launch_config")[:])
        assert counters.kernels_compiled == 0
        assert (active_gpu().torch_device_type, active_gpu().multiprocessors) == ("cuda", 132)
        print(json.dumps([configs, (ctypes.c_uint64 * 8).in_dll(cuda, "launch_arguments")[:], out.data_ptr()]))
    """
    variables = dict.fromkeys(["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"], str(tmp_path))
    configs, arguments, address = json.loads(python(script, **variables))
    assert configs == [[5, 7, 1, 64, 100, 1], [5, 7, 1, 64, 101, 2], [5, 7, 1, 64, 100, 1]]
    narrow, wide = struct.unpack("<IQ", struct.pack("<fd", 0.1, 0.1))
    assert arguments == [address, 2**32 - 1, 2**32 - 2, 2**40, narrow, wide, 0, 0]
