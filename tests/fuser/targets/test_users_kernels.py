"""A user's own Triton kernel is an instruction between ours."""

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.runtime.program.records import Launch
from fuser.runtime.python.support.users_kernel import UsersLaunch

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.parametrize("target", ["ptxsim", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)


@triton.jit
def add_scaled(source, total, count, scale, BLOCK: tl.constexpr, ADDS: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(source + at, at < count) * scale
    if ADDS:
        value += tl.load(total + at, at < count)
    tl.store(total + at, value, at < count)


CONFIGS = [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 8})]
tuned = triton.autotune(CONFIGS, key=[], do_bench=lambda run, quantiles: [next(FALLING)] * 3)(add_scaled)
FALLING = iter(range(100, 0, -1))


@pytest.fixture(autouse=True)
def dynamo_looks_for_kernels(monkeypatch):
    """It does only where there is a GPU."""
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)


def launch(source, total, adds):
    add_scaled[(triton.cdiv(total.numel(), 32),)](source, total, total.numel(), 0.5, BLOCK=32, ADDS=adds)
    return total


def with_tuning(x, y):
    total = torch.empty_like(x)
    tuned[lambda chosen: (triton.cdiv(x.numel(), chosen["BLOCK"]),)](x, total, x.numel(), 0.5, ADDS=False)
    return total + y


CASES = {  # with how many kernels of ours each takes
    "into new memory": (lambda x, y: launch(x.sin(), torch.empty_like(x), False) + y, 2),
    "into an input": (lambda x, y: launch(x, y, True) * 2, 1),
    "into an input that is read before": (lambda x, y: (y * 3, launch(x, y, True) * 2), None),
    "twice into like zeros": (
        lambda x, y: launch(x, torch.zeros_like(x), True) - launch(y, torch.zeros_like(x), True),
        None,
    ),
    "into a row": (lambda x, y: (launch(x[0], y[1], True), y.sum(0))[1], None),
    "autotuned": (with_tuning, 1),
}


@pytest.mark.parametrize("case", CASES)
def test_it_runs_as_in_eager_with_no_needless_copy(target, case):
    fn, launches = CASES[case]
    compiled = target.compile(fn, dynamic=None)
    for shape in ((3, 50), (4, 21)):
        (compilation,) = compiled.check(torch.randn(shape), torch.randn(shape), unfused=None).compilations
    kinds = [type(each) for each in compilation.program.instructions]
    assert UsersLaunch in kinds
    assert launches in (None, kinds.count(Launch))


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return launch(x, torch.empty_like(x), False)

    @staticmethod
    def backward(ctx, gradient):
        return launch(gradient.contiguous(), torch.ones_like(gradient), True)


def test_it_may_be_a_functions_forward_and_backward(target):
    def fn(x):
        return Halve.apply(x.sin()).square()

    x = torch.randn(3, 50, device=target.device, requires_grad=True)
    ours, theirs = target.compile(fn).run(x), fn(x)
    assert_close((ours, torch.autograd.grad(ours.sum(), x)), (theirs, torch.autograd.grad(theirs.sum(), x)))


@torch.library.triton_op("fuser_tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    total, grid = torch.empty_like(x), (triton.cdiv(x.numel(), 32),)
    torch.library.wrap_triton(add_scaled)[grid](x, total, x.numel(), 0.5, BLOCK=32, ADDS=False)
    return total


def test_as_an_op_it_runs_too_but_cannot_be_exported(target):
    target.check(lambda x: halved(x.sin()), x := torch.randn(3, 50), unfused=["triton.add_scaled"])
    with pytest.raises(fuser.UnsupportedError, match=r"add_scaled.*custom_op"):
        fuser.export(lambda x: halved(x.sin()), target.place((x,)), targets=["sm_90"])


@triton.jit
def reads_second(first, second, N: tl.constexpr):
    tl.store(first + tl.arange(0, N), tl.load(second + tl.arange(0, N)) + 1)


@triton.jit
def writes_second(first, second, N: tl.constexpr):
    tl.store(second + tl.arange(0, N), tl.load(first + tl.arange(0, N)) + 1)


def test_its_source_and_constants_are_part_of_the_caches_key(target, monkeypatch, tmp_path):
    def run(kernel, count):
        def fn(x):
            first, second = x.sin(), x.cos()
            kernel[(1,)](first, second, count)
            return launch(first, second, True) - first

        torch.compiler.reset()
        x = torch.randn(8, device=target.device)
        assert_close(fuser.compile(fn, target="triton")(x), fn(x))

    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    before = fuser.stats().graphs_cached
    for found in (0, 3):
        for each in ((reads_second, 8), (reads_second, 4), (writes_second, 8)):
            run(*each)
        assert fuser.stats().graphs_cached - before == found
