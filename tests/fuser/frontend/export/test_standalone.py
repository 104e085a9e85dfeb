"""Ops that are generated only so that a file can run with no PyTorch, and the refusal where one cannot be."""

import ctypes.util
import itertools
import math
import re

import cudahost
import pytest
import torch
import torch.nn.functional as F
from gpu_library import GpuLibrary
from torch.export import Dim
from torch.testing import assert_close

import fuser


def with_ties(*shape, dtype=torch.float32):
    values = torch.tensor([-math.inf, -1.5, -0.0, 0.0, 2.0, math.inf, math.nan, math.nan])
    return values[torch.randint(len(values), shape)].to(dtype)


def points(*shape):
    """Inside the input, far outside it, and on its very edges."""
    grid = torch.randn(shape) * 1.5
    grid.view(-1)[:4] = torch.tensor([-1.0, 1.0, 1.0, -1.0])
    return grid


def samples(x, grid, modes):
    ways = itertools.product(modes, ("zeros", "border", "reflection"), (False, True))
    return [F.grid_sample(x, grid, *way) for way in ways]


def antialiased(x):
    ways = [{"size": (4, 30)}, {"size": (1, 5), "align_corners": True}, {"scale_factor": (0.3, 2.5)}, {"size": (13, 3)}]
    return [F.interpolate(x, mode=mode, antialias=True, **way) for mode in ("bilinear", "bicubic") for way in ways]


def searches(sequence, x):
    rows, order = x.sort(dim=-1, stable=True)
    return [
        torch.bucketize(x, sequence),
        torch.bucketize(x, sequence, right=True, out_int32=True),
        torch.searchsorted(sequence, 2),
        torch.searchsorted(rows, x.flip(0), side="right"),
        torch.searchsorted(x, x + 1, sorter=order),
    ]


# A function, and what makes its arguments for a batch.
CASES = {
    "topk": (
        lambda x, y: (x.topk(3), x.topk(1, 1, largest=False), y.topk(4)[0], y.topk(4, largest=False)[0]),
        lambda n: (torch.randn(n, 3000), with_ties(n, 6)),
    ),
    "sort": (
        lambda x, y: [
            torch.sort(each, dim=1, descending=down, stable=True) for each in (x, y) for down in (False, True)
        ],
        lambda n: (with_ties(n, 40, dtype=torch.bfloat16), torch.randint(-2, 2, (n, 3, 2))),
    ),
    "search": (
        lambda x: searches(torch.tensor([-1.5, 0.0, 0.0, 2.0, 7.0]), x),
        lambda n: (with_ties(n, 5),),
    ),
    "grid_sample": (
        lambda x, grid: samples(x, grid, ("bilinear", "nearest", "bicubic")),
        lambda n: (torch.randn(n, 2, 5, 4, dtype=torch.float64), points(n, 3, 6, 2).double()),
    ),
    "grid_sample_3d": (
        lambda x, grid: samples(x, grid, ("bilinear",))[::2],
        lambda n: (torch.randn(n, 2, 1, 5, 4), points(n, 2, 3, 2, 3)),
    ),
    "antialias": (antialiased, lambda n: (torch.randn(n, 2, 13, 11),)),
    "cdist": (
        lambda x, y: [torch.cdist(x, y, p) for p in (0, 1, 2, math.inf)],
        lambda n: (torch.randn(n, 3, 5), torch.randn(n, 4, 5)),
    ),
    "many_pieces": (
        lambda x: torch.cat([x[:, : 1 + i % 5] + i for i in range(18)], 1),
        lambda n: (torch.randn(n, 5),),
    ),
    "strides": (
        lambda x: (F.adaptive_avg_pool1d(x.mT, 1) + 1, (x * 2)[:, 1].as_strided((x.shape[0], 3, 2), (12, 1, 2)).sin()),
        lambda n: (torch.randn(n, 4, 3),),
    ),
    "integers": (
        lambda x, y: (x @ y.T, torch.isin(x, y)),
        lambda n: (torch.randint(-99, 99, (n, 70)), torch.randint(-99, 99, (n, 70))),
    ),
    "wide_heads": (
        lambda q: F.scaled_dot_product_attention(q / 9, q, q, is_causal=True),
        lambda n: (torch.randn(n, 2, 5, 600),),
    ),
}
QUICK = ("strides", "many_pieces")
HAS_A_DRIVER = bool(ctypes.util.find_library("cuda")) or cudahost.is_loaded()


def cases(quick=QUICK):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in CASES]


def exported(name, target):
    function, make = CASES[name]
    shapes = [{0: Dim("batch", min=2, max=6)} for _ in make(2)]
    return fuser.export(function, make(2), None, shapes, target, standalone=True), function, make


@pytest.mark.parametrize("name", cases())
def test_an_op_of_last_resort_matches_eager(name):
    program, function, make = exported(name, "cpu")
    for args in map(make, (2, 5)):
        assert_close(program(*args), function(*args), equal_nan=True)


@pytest.mark.parametrize("name", cases(quick=()))
def test_an_op_of_last_resort_matches_eager_on_a_gpu(name, tmp_path):
    ptxsim = pytest.importorskip("ptxsim")
    program, function, make = exported(name, "sm_90")
    program.save(tmp_path / "model.fuser")
    with ptxsim.device():
        assert_close(fuser.load(tmp_path / "model.fuser")(*(args := make(3))), function(*args), equal_nan=True)


def test_compile_leaves_such_an_op_to_the_library():
    assert "a library does it best" in str(
        fuser.explain(lambda x: F.interpolate(x, 2, mode="bilinear", antialias=True), (torch.randn(1, 1, 9, 9),))
    )


def test_a_refusal_names_each_op_with_its_line_before_anything_is_built():
    def model(x):
        y = torch.linalg.inv(x @ x)
        return y.logcumsumexp(0)

    before = fuser.stats().kernels_compiled
    for target in ("cpu", "sm_90"):
        with pytest.raises(fuser.UnsupportedError, match=f"cannot be made standalone for {target}") as caught:
            fuser.export(model, (torch.eye(3),), targets=target, standalone=True)
        assert re.search(r"aten.linalg_inv_ex.default, at test_standalone.py:\d+: y = torch.linalg", str(caught.value))
        assert "aten.logcumsumexp" in str(caught.value) and "aten.mm" not in str(caught.value)
    with pytest.raises(fuser.UnsupportedError, match=r'(?s)aten\.mm.*With products="library"'):
        fuser.export(lambda x: x @ x, (torch.eye(3),), targets="cpu", standalone=True, products="library")
    assert fuser.stats().kernels_compiled == before


def test_a_gpu_keeps_its_libraries_unless_told_and_needs_no_c_compiler(monkeypatch):
    def needs(model):
        target = fuser.export(model, (torch.eye(64),), targets="sm_90")._archive.manifest.targets["sm_90"]
        return [each.op for each in target.obstacles]

    pytest.importorskip("triton")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert needs(lambda x: x @ x) == ["aten.mm.out"]
    assert needs(torch.neg) == ["a program that was exported with no C compiler"]


@pytest.mark.skipif(HAS_A_DRIVER, reason="needs a machine with no driver")
def test_a_gpus_library_reports_a_missing_driver():
    pytest.importorskip("triton")
    with pytest.raises(fuser.UnsupportedError, match=r"for an sm_90 GPU, and NVIDIA's driver cannot be .*libcuda.so.1"):
        GpuLibrary(fuser.export(torch.neg, (torch.eye(64),), targets="sm_90"), "sm_90")


def test_assertions_need_no_pytorch():
    def checked(x):
        torch._assert_async(x.min() >= 0, 'a "negative" {number}')
        torch._check((total := x.sum().item()) < 9)
        return F.one_hot(x, 4) * total

    program = fuser.export(checked, (good := torch.tensor([1, 3, 0]),), targets="cpu", standalone=True)
    for bad, message in (
        ([1, -1, 0], 'a "negative" {number}'),
        ([3, 3, 3], "at most 8"),
        ([4, 0, 0], "smaller"),
    ):
        with pytest.raises(RuntimeError, match=message):
            program(torch.tensor(bad))
    assert_close(program(good), checked(good))


@pytest.mark.parametrize(
    "model",
    [lambda x: x + x[1:].storage_offset(), lambda x: x.as_strided((3, 2), (1, 1), 1) * 2],
    ids=["asks", "gives"],
)
def test_a_model_that_can_tell_a_storage_offset_takes_only_0(model):
    whole = torch.arange(20.0)
    program = fuser.export(model, (whole[4:12],), targets="cpu")
    assert torch.equal(program(whole[:8]), model(whole[:8]))
    with pytest.raises(fuser.UsageError, match="depends on the storage offset of 'x'"):
        program(whole[4:12])
