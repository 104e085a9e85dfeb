import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.associative_scan import associative_scan
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.aten.tracing import associative_scans

natively = pytest.mark.parametrize("target", ["native"], indirect=True)
slow = pytest.mark.slow


def affine(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def scan(combine, terms, dim, **how):
    return associative_scan(combine, terms, dim, combine_mode="generic", **how)


def selective(x, step, rates, write, read):
    terms = (step[..., None] * -rates.exp()).exp(), (step * x)[..., None] * write[:, :, None]
    return (scan(affine, terms, 1)[1] * read[:, :, None]).sum(-1) * F.silu(x)


def selective_inputs(length, width, state, **how):
    shapes = [(2, length, width)] * 2 + [(width, state)] + [(2, length, state)] * 2
    return [torch.rand(shape, **how) for shape in shapes]


def outcome(run, args):
    results = torch.utils._pytree.tree_leaves(run(*args))
    total = sum(each.sin().abs().sum() for each in results if each.requires_grad)
    varying = [each for each in args if each.requires_grad]
    return results, [each.stride() for each in results], torch.autograd.grad(total, varying, materialize_grads=True)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((5, 37), 1), ((70, 3, 5), 0), *(pytest.param(*each, marks=slow) for each in [((2, 20_000), 1), ((9, 8200), 0)])],
    ids=str,
)
def test_every_schedule_combines_in_order(target, shape, dim):
    factors, terms = (torch.randint(-2, 3, shape, dtype=torch.int32) * 2 + 1 for _ in range(2))
    report = target.check(lambda a, b: [each + 1 for each in scan(affine, (a - 2, b), dim)], factors, terms, exact=True)
    assert len(report.groups) == 1


@pytest.mark.parametrize(
    ("state", "dynamic"), [(4, False), pytest.param(32, False, marks=slow), pytest.param(3, None, marks=slow)]
)
def test_a_selective_scan_stores_no_state(target, state, dynamic):
    compiled = target.compile(selective, dynamic)
    compiled.check(*selective_inputs(9, 20, state))
    if dynamic is None:
        compiled.check(*selective_inputs(5, 6, 7))
    (compilation,) = compiled.report.compilations
    written = [each for step in compilation.plan.steps for each in getattr(step, "results", [])]
    assert all(each.rank < 4 or each.shape[-1] != state for each in written) and len(written) <= 3


@natively
def test_one_trace_serves_every_length_forward_and_backward(target):
    compiled = target.compile(selective, dynamic=None)
    for length in 7, 2, 30:
        args = selective_inputs(length, 5, 3, dtype=torch.float64, requires_grad=True)
        torch.testing.assert_close(outcome(compiled.run, args), outcome(selective, args))
    assert len(compiled.report.compilations) == 2 and not compiled.report.unfused


def running_softmax(x, _):
    def combine(earlier, later):
        top = torch.maximum(earlier["top"], later["top"])
        return {"top": top, "sum": sum(each["sum"] * (each["top"] - top).exp() for each in (earlier, later))}

    return scan(combine, {"top": x, "sum": torch.ones_like(x)}, -1, reverse=True)


def in_segments(x, y):
    return scan(lambda p, q: (torch.where(q[1], q[0], p[0] + q[0]), p[1] | q[1]), (x, y > 0.5), 0)


def with_a_captured_tensor(x, y):
    return scan(lambda p, q: p + q + p * q * y[0], x, 0)


def with_one_rate_for_a_row(x, y):
    return scan(affine, (y[:, :1].sigmoid(), x), 0)


def of_complex_numbers(x, y):
    return scan(affine, (torch.polar(x.sigmoid(), y), torch.complex(x, y)), 1)[1].imag


def keeping_the_first(x, y):
    return scan(lambda p, q: (p[0], q[1]), (x, y), 0)


def in_pointwise_mode(x, y):
    return associative_scan(affine, (x, y), 1, reverse=True)


CASES = [
    running_softmax,
    in_segments,
    with_a_captured_tensor,
    with_one_rate_for_a_row,
    of_complex_numbers,
    keeping_the_first,
]


@pytest.mark.parametrize("fn", [CASES[1], *(pytest.param(each, marks=slow) for each in CASES[:1] + CASES[2:])])
def test_combining_functions_and_their_gradients(target, fn):
    args = target.place([torch.randn(6, 5), torch.randn(6, 5)])
    args, compiled = [each.requires_grad_() for each in args], target.compile(fn)
    torch.testing.assert_close(outcome(compiled.run, args), outcome(fn, args), atol=1e-4, rtol=1e-4)
    assert not compiled.report.unfused


@slow
@pytest.mark.skipif(torch.__version__ < "2.14", reason="eager has the pointwise mode only on a GPU")
def test_the_pointwise_mode():
    args = [torch.randn(6, 5, requires_grad=True) for _ in range(2)]
    want = outcome(lambda x, y: scan(affine, (x, y), 1, reverse=True), args)
    got = outcome(torch.compile(in_pointwise_mode, backend="fuser", fullgraph=True), args)
    torch.testing.assert_close(got[::2], want[::2])
    assert not fuser.explain(in_pointwise_mode, args).unfused


@natively
@pytest.mark.parametrize("shape", [(100_000,), (100_000, 2)], ids=str)
def test_a_long_sum_is_as_accurate_as_eager_s_tree(target, shape):
    x = torch.full(shape, 0.1)
    got = target.compile(lambda x: scan(torch.add, x, 0))(x)
    torch.testing.assert_close(got, x.double().cumsum(0).float(), atol=0, rtol=1e-6)


@slow
def test_half_precision_is_combined_in_float32(target):
    x = torch.ones(600, 3, dtype=torch.bfloat16)
    assert target.compile(lambda x: scan(torch.add, x, 0))(x)[-1].tolist() == [600] * 3


@slow
def test_derivatives_of_any_order_and_in_any_mode():
    args = [torch.randn(4, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    compiled = fuser.compile(lambda a, b: scan(affine, (a, b), 0)[1], dynamic=False)
    assert torch.autograd.gradcheck(compiled, args, check_batched_grad=True, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(compiled, args, check_fwd_over_rev=False, fast_mode=True)


@slow
@natively
def test_a_product_of_matrices_is_a_loop_that_serves_every_length(target, monkeypatch):
    def fn(x):
        return scan(torch.matmul, x.tanh(), 0)

    monkeypatch.setattr(associative_scans, "LEAST_ROW", 6)
    compiled = target.compile(fn, dynamic=None)
    for length in 17, 20:
        args = [torch.randn(length, 2, 3, 3, dtype=torch.float64, requires_grad=True)]
        torch.testing.assert_close(outcome(compiled.run, args), outcome(fn, args))
    assert len(compiled.report.compilations) == 2


@slow
@natively
def test_a_combining_function_that_changes_the_type_keeps_the_tree(target):
    target.check(lambda x: scan(lambda earlier, later: earlier.double() + later, x, 0), torch.randn(16, 2048))


@slow
def test_an_exported_scan_needs_no_pytorch_at_any_length():
    length = {1: Dim("length", min=1)}
    shapes = [length, length, {}, length, length]
    program = fuser.export(selective, tuple(selective_inputs(9, 5, 4)), dynamic_shapes=shapes, standalone=True)
    for args in selective_inputs(1, 5, 4), selective_inputs(77, 5, 4):
        torch.testing.assert_close(program(*args), selective(*args))


@slow
def test_a_checkpointed_scan(fresh_dynamo):
    def fn(*args):
        return checkpoint(selective, *args, use_reentrant=False)

    args = selective_inputs(6, 5, 3, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(outcome(fuser.compile(fn, fullgraph=True), args), outcome(selective, args))


@slow
def test_an_export_of_a_scan_in_a_branch():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: scan(torch.add, x, 0), lambda x: x * 2, (x,))

    x = torch.rand(5, 3)
    torch.testing.assert_close(fuser.export(fn, (x,))(x), x.cumsum(0))


@slow
def test_verify_follows_a_scan():
    assert fuser.verify(selective, selective_inputs(5, 3, 2), dynamic=False).ok


def test_terms_and_results_may_be_written_after_a_scan():
    def fn(x):
        b = x.cos()
        y = associative_scan(torch.add, b, 0, combine_mode="generic")
        y += b
        b.zero_()
        return y

    def gradient(fn):
        x = torch.linspace(-1, 1, 15).view(5, 3).requires_grad_()
        return torch.autograd.grad(fn(x).mul_(2).sum(), x)

    torch.testing.assert_close(gradient(fuser.compile(fn)), gradient(fn))


def test_an_export_of_a_scan_that_captures_a_tensor_serves_every_length():
    def fn(x, w):
        return associative_scan(lambda p, q: p + q + w * p * q, x, 0, combine_mode="generic")

    w = torch.rand(3) / 100
    exported = fuser.export(fn, (torch.rand(6, 3), w), dynamic_shapes=({0: Dim("length", max=1000)}, None))
    for x in torch.rand(2, 3), torch.rand(301, 3):
        torch.testing.assert_close(exported(x, w), fn(x, w), rtol=1e-4, atol=1e-4)


def test_an_exported_scan_of_one_row_keeps_its_layout():
    def fn(x):
        return associative_scan(torch.add, x + 1, 1, combine_mode="generic")

    x = torch.rand(4, 1, 3).permute(2, 1, 0)
    torch.testing.assert_close(fuser.export(fn, (x,))(x)[:, 0], fn(x)[:, 0], check_stride=True)
