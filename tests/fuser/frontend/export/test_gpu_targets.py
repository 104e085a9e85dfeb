"""Files for GPUs, built with none. Their PTX runs under ptxsim, and their launcher against a mock of the driver."""

import ctypes
import os
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.runtime.archive import container
from fuser.runtime.program.code import Code, Parameter
from fuser.runtime.program.records import Program
from fuser.runtime.program.traversal import parts_of
from fuser.runtime.program.values import Device
from fuser.runtime.python import saving
from fuser.runtime.python.loading import placement
from fuser.runtime.toolchain import Binary
from fuser.runtime.toolchain.triton import cuda_launcher

pytest.importorskip("triton")

import ptxsim

SOFTMAX = "dim n: min={}, max={}\ndim m: max=1000\ngraph(x: f32[m, n]):\n  y = softmax(x, -1)\n  return y"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu") / "softmax.fuser"
    fuser.export(SOFTMAX.format(100, 128), targets=["SM90", "8.0", "cpu"]).save(path)
    return path


@pytest.mark.parametrize(("arch", "target"), [(90, "sm_90"), (80, "sm_80"), (89, "sm_80")])
def test_the_nearest_target_runs_with_no_compiling(path, arch, target):
    before = fuser.stats().kernels_compiled
    with ptxsim.device(arch=arch) as gpu:
        program = fuser.load(path)
        for x in (torch.randn(3, 100), torch.randn(1, 127), torch.randn(2 * 128 + 1)[1:].view(2, 128)):
            assert_close(program(x), x.softmax(-1))
        assert fuser.load(path, target="cpu").target == "cpu"
    assert (program.target, len(gpu.launches), fuser.stats().kernels_compiled) == (target, 3, before)


def test_a_later_gpu_compiles_sm_80s_ptx_and_an_earlier_one_runs_none(path, monkeypatch):
    archive, device = container.read(path), torch.device("cuda", 0)
    monkeypatch.setattr(placement, "_gpu", lambda wanted: placement.Placement("sm_120", device))
    assert placement.place(archive, None, None) == placement.Placement("sm_80", device, from_ptx=True)
    with pytest.raises(fuser.UnsupportedError, match="its target sm_90 does not run"):
        placement.place(archive, "sm_90", None)
    monkeypatch.setattr(placement, "_gpu", lambda wanted: placement.Placement("sm_75", device))
    assert placement.place(archive, None, None).target == "cpu"
    with pytest.raises(fuser.UnsupportedError, match=r"an sm_75 GPU\); it has cpu \(.*\), sm_80, sm_90"):
        placement.place(archive, None, "cuda")


def test_a_file_holds_the_variants_that_its_ranges_allow_and_no_others(path):
    def variants(kernels):
        return {name.split("_")[-2] for name in kernels}

    narrow = container.read(path).manifest.targets["sm_90"].kernels
    wide = fuser.export(SOFTMAX.format(100, 256), targets="sm_90")._archive.manifest.targets["sm_90"].kernels
    assert variants(narrow) < variants(wide)


def test_no_member_names_a_folder_of_this_machine(path, checkout):
    folders = [str(checkout), os.environ["FUSER_CACHE_DIR"], os.path.dirname(torch.__path__[0])]
    members = container.read(path).members
    assert not [name for name, content in members.items() if any(each.encode() in content for each in folders)]


def test_every_device_of_a_program_becomes_the_one_that_it_runs_on():
    def model(x):
        return torch.linalg.inv(x + torch.eye(3) + torch.tensor([1.0, 2, 3]) + torch.randperm(3))

    member = fuser.export(model, (torch.randn(3, 3),), targets="sm_90")._archive.members["programs/sm_90/forward.json"]
    program = saving.from_json(member, Program, torch.device("meta"))
    assert {each for each in parts_of(program) if isinstance(each, Device)} == {Device("meta")}
    (draw,) = (each for each in program.instructions if "randperm" in getattr(each, "op", ""))
    assert draw.kwargs["device"] == Device("meta")


def test_an_op_that_only_the_cpu_has_is_refused_for_a_gpu():
    if not torch.version.cuda:
        pytest.skip("this PyTorch does not know which ops CUDA has")
    with pytest.raises(fuser.UnsupportedError, match=r"aten\.histogram.* only for the CPU"):
        fuser.export(lambda x: torch.histogram(x, 4)[0], (torch.randn(8),), targets="sm_90")


@pytest.mark.parametrize("from_ptx", [False, True])
def test_the_drivers_launcher_packs_arguments_and_appends_the_scratch_pointers(monkeypatch, from_ptx):
    real = pytest.importorskip("cuda.bindings.driver")
    kinds = [ctypes.c_void_p, ctypes.c_int32, ctypes.c_int64, ctypes.c_float, ctypes.c_double, *[ctypes.c_void_p] * 2]
    launches, outcome = [], (success := real.CUresult.CUDA_SUCCESS)

    def launch_kernel(function, *rest):
        *configuration, table, _ = rest
        addresses = (ctypes.c_void_p * len(kinds)).from_address(table)
        launches.append((function, configuration, [kind.from_address(at).value for kind, at in zip(kinds, addresses)]))
        return (outcome,)

    answers = {"cuCtxGetCurrent": 0, "cuDeviceGet": 0, "cuDevicePrimaryCtxRetain": 5, "cuCtxSetCurrent": None}
    answers |= {"cuModuleLoadData": 6, "cuModuleGetFunction": 7, "cuFuncSetAttribute": None}
    for name, answer in answers.items():
        monkeypatch.setattr(real, name, mock.Mock(return_value=(success, answer)))
    monkeypatch.setattr(real, "cuLaunchKernel", launch_kernel)
    monkeypatch.setattr(cuda_launcher, "current_raw_stream", lambda device: 99)
    code = Code("k", "sm_80", "", tuple(Parameter("p", each) for each in ("*fp32", "i32", "i64", "fp32", "fp64")))
    metadata = {"num_warps": 2, "shared": 1 << 16, "global_scratch_size": 8, "profile_scratch_size": 0}
    launch = cuda_launcher.load(
        code, Binary("k", "sm_80", b"cubin", "ptx", metadata=metadata), torch.device("cpu", 0), from_ptx
    )
    x = mock.Mock(get_device=lambda: 0, data_ptr=lambda: 4096)
    launch(0, 1, x, 0, 0, 0.0, 0.0)
    launch(5, 3, x, -1, 2**40, 0.5, 0.1)

    ((function, configuration, (*arguments, scratch, profile)),) = launches
    assert (function, configuration) == (7, [5, 3, 1, 64, 1, 1, 1 << 16, 99])
    assert (arguments, bool(scratch), profile) == ([x.data_ptr(), -1, 2**40, 0.5, 0.1], True, None)
    real.cuModuleLoadData.assert_called_once_with(b"ptx\0" if from_ptx else b"cubin")
    real.cuCtxSetCurrent.assert_called_with(5)
    real.cuFuncSetAttribute.assert_called_once_with(7, mock.ANY, 1 << 16)
    with pytest.raises(fuser.UsageError, match=r"kernel k runs on .*, but was given a tensor on cpu"):
        launch(5, 3, torch.ones(1), -1, 2**40, 0.5, 0.1)
    outcome = real.CUresult.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(fuser.UnsupportedError, match=r"kernel k on .*: CUDA_ERROR_INVALID_VALUE"):
        launch(5, 3, x, -1, 2**40, 0.5, 0.1)


@pytest.mark.cuda
def test_a_file_runs_on_a_gpu(path):
    x = torch.randn(300, 127, device="cuda")
    assert_close(fuser.load(path, device="cuda")(x), x.softmax(-1))
