"""Complex numbers as pairs of reals."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser

slow = pytest.mark.slow
SPECIALS = [0.0, -0.0, 1.0, -0.625, 3.0, math.inf, -math.inf, math.nan]


def randn(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def check(target, expressions, dynamic=False, unfused=(), **inputs):
    """Each part is compared apart, since a complex number with one NaN in it would equal any other such."""
    names, expressions = ", ".join(inputs), [each.strip() for each in expressions.split(";")]
    fn = eval(f"lambda {names}: ({', '.join(expressions)},)", {"torch": torch, "F": F})
    compiled, args = target.compile(fn, dynamic, products="generated"), target.place(list(inputs.values()))
    problems = []
    for text, got, want in zip(expressions, compiled.run(*args), fn(*args), strict=True):
        assert (got.dtype, got.stride(), got.is_conj()) == (want.dtype, want.stride(), want.is_conj()), text
        got, want = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in (got, want))
        tolerance = 1e-12 if want.dtype == torch.float64 else 1e-5
        if not (same := torch.isclose(got.double(), want.double(), tolerance, tolerance, equal_nan=True)).all():
            at = tuple((~same).nonzero()[0].tolist())[: want.dim() - 1 or 1]
            problems.append(f"{text}: {(~same).sum()} differ, at {at} {got[at].tolist()}, eager {want[at].tolist()}")
    assert not problems, "\n".join(problems)
    assert {node.attrs["op"] for node in compiled.report.unfused} == set(unfused)
    return compiled.report


def grid(values, dtype):
    """Give an even number of values. Eager has other formulas for the elements after the last whole vector."""
    parts = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype.to_real())] * 2)
    return torch.view_as_complex(parts)


@pytest.mark.parametrize("dtype", [torch.complex64, pytest.param(torch.complex128, marks=slow)])
def test_functions_at_special_values(target, dtype):
    info = torch.finfo(dtype)
    z = grid([*SPECIALS, 0.75, math.log(info.max) + 0.25, info.max * 0.9, info.tiny * 3], dtype)
    check(
        target,
        "z.abs(); z.angle(); z.log(); z.sqrt(); z.isnan(); z.sgn(); torch.complex(z.real, z.imag % 4).exp()",
        z=z,
    )
    check(target, "z.exp(); z.rsqrt(); z ** 2; z ** 3; z ** -2; z.reciprocal(); z.bool()", z=grid(SPECIALS, dtype))


@slow
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_trigonometry_and_powers_at_special_values(target, dtype):
    z = grid([*SPECIALS, -20.0, math.log(torch.finfo(dtype).max) + 0.75], dtype)
    check(target, "z.sin(); z.cos(); z.tan(); z.sinh(); z.cosh(); z.tanh()", z=z)
    z = grid(SPECIALS, dtype)
    check(target, "z.sigmoid(); z ** 2.5; z ** (1 - 2j); 3 ** z; 1 ** z; z[:, None] ** z", z=z)
    gradients = "torch.ops.aten.tanh_backward(z, w); torch.ops.aten.sigmoid_backward(z, w)"
    check(target, gradients, z=randn(8, dtype=dtype), w=randn(8, dtype=dtype))


@slow
def test_arithmetic_at_special_values(target):
    z = grid(SPECIALS, torch.complex64)
    x, y = (each.contiguous() for each in torch.broadcast_tensors(z, z[:, None]))
    binary = "x + y; x - y; x * y; x / y; x == y; x.add(y, alpha=2j); 1 - x; x * 2; x / 2; x * y.real; x.real + y"
    check(target, f"{binary}; torch.polar(x.real.abs(), y.real)", x=x, y=y)


MOVES = """
    z.mT.flip(0) * 2; z[:, 1::2].sum(0); z.mean(); z.cumsum(1); z[i] * w; torch.cat([z, w.real[None]]); z.conj()[1:];
    F.pad(z, (1, 2)); z.tril(); z.roll(1, 1).conj_physical(); torch.where(z.real > 0, z, w); z.norm(dim=1);
    z.index_put((i,), w, accumulate=True); z.to(torch.complex128) * w; z.masked_fill(z.imag < 0, 1j); z.unbind()[1] + 0;
    torch.ones_like(z) + z[0, 0]; torch.full_like(z, 0.1, dtype=torch.float64);
    z.real * 1j; z @ z.mH; F.linear(z, z, z[0, :3]); z @ w; w.vdot(z[0]); z[:0].sum(0)
"""


@slow
@pytest.mark.parametrize("dynamic", [False, None])
def test_movement_reductions_and_products(target, dynamic):
    check(target, MOVES, dynamic, z=randn(3, 5), w=randn(5), i=torch.tensor([2, 0, 2]))


def test_rotary_embeddings_are_one_kernel(target):
    rotated = "torch.view_as_real(torch.view_as_complex(x.float().reshape(3, -1, 2)) * turns).flatten(1).type_as(x)"
    report = check(target, rotated, x=torch.randn(3, 8), turns=randn(4).conj())
    assert len(report.groups) == 1


@slow
def test_the_work_between_ffts_is_fused(target):
    ffts = ("aten._fft_r2c.default", "aten._fft_c2r.default")
    report = check(target, "torch.fft.irfft(torch.fft.rfft(x) * w + 1)", unfused=ffts, x=torch.randn(2, 8), w=randn(5))
    assert len(report.groups) == 1


@slow
def test_views_and_writes_share_memory_as_in_eager(fresh_dynamo):
    def fn(z, w):
        product = z * w
        w.imag.mul_(2)
        z.add_(product)
        return product, product.real, torch.view_as_real(z)[0], z[1:].conj()

    def outcome(run):
        torch.manual_seed(0)
        results = run(*(args := [randn(4), randn(4)]))
        results[1].zero_()
        args[0].mul_(3)
        return args, results

    assert_close(outcome(fuser.compile(fn)), outcome(fn))


@slow
def test_gradients_take_a_lazily_conjugated_one(target):
    def fn(z, w):
        return (z @ w * 0.5j).exp() / z.abs().sum()

    def gradients(run):
        return torch.autograd.grad(run(*args), args, given.to(target.device).conj())

    args, given = [each.requires_grad_() for each in target.place([randn(2, 3), randn(3, 2)])], randn(2, 2)
    compiled = target.compile(fn, products="generated")
    assert_close(gradients(compiled.run), gradients(fn))
    assert not compiled.report.unfused


@slow
def test_gradgradcheck(fresh_dynamo):
    args = [randn(3, dtype=torch.complex128).requires_grad_(), torch.randn(3, dtype=torch.float64, requires_grad=True)]
    assert torch.autograd.gradgradcheck(
        fuser.compile(lambda z, x: (z * x * 0.5j).sqrt() * z.conj(), dynamic=False), args
    )
