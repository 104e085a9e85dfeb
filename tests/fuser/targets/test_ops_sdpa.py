"""`scaled_dot_product_attention`: that its kernels keep the library's results, and when the library keeps the op."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from attending import assert_agree, checked, scores_in_memory, walks
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fuser

aten, attend = torch.ops.aten, F.scaled_dot_product_attention
QUERIES, KEYS = 37, 41
natively = pytest.mark.parametrize("target", ["native"], indirect=True)


def operands(heads=4, shared=4, queries=QUERIES, keys=KEYS, width=16, dtype=torch.float32, grad=True):
    """Laid out as a model's are, with heads inside positions."""
    shapes = (2, queries, heads, width), (2, keys, shared, width), (2, keys, shared, width)
    return [torch.randn(shape, dtype=dtype).transpose(1, 2).requires_grad_(grad) for shape in shapes]


def mask_with_a_hidden_row():
    mask = torch.rand(2, 1, QUERIES, KEYS) > 0.4
    mask[:, :, 5] = False
    return mask


def generated(target, fn, *args, **how):
    report = checked(target, fn, *args, products="generated", **how)
    assert not report.unfused
    assert set(scores_in_memory(report, QUERIES, KEYS)) <= {each.shape for each in args}  # Backward needs the mask.
    return report


def test_forward_is_one_kernel_and_backward_is_three(target):
    report = generated(target, functools.partial(attend, is_causal=True), *operands())
    assert [len(each.kernels) for each in report.compilations] == [1, 3]


@natively
@pytest.mark.parametrize("fill", [None, -math.inf, torch.finfo(torch.float32).min], ids=["boolean", "inf", "least"])
def test_a_mask_that_hides_a_whole_row(target, fill):
    mask = mask_with_a_hidden_row()
    generated(target, attend, *operands(), mask if fill is None else torch.where(mask, 0.5, fill))


@natively
@pytest.mark.parametrize(("shared", "dynamic"), [(2, False), (1, False), pytest.param(2, True, marks=pytest.mark.slow)])
def test_grouped_heads(target, shared, dynamic):
    fn = functools.partial(attend, is_causal=True, scale=0.3, enable_gqa=True)
    assert walks(generated(target, fn, *operands(shared=shared), dynamic=dynamic)) == [1, 2]


@natively
@pytest.mark.parametrize(("axis", "queries"), [(2, QUERIES), (1, QUERIES), (2, 1)])
def test_heads_that_a_model_repeats_are_not_copied(target, axis, queries):
    def fn(q, k, v, mask):
        copies = (2, 3, 2, KEYS, 16) if axis == 1 else (2, 2, 3, KEYS, 16)
        return attend(q, *(x.unsqueeze(axis).expand(copies).flatten(1, 2) for x in (k, v)), mask)

    report = checked(target, fn, *operands(6, 2, queries, grad=False), torch.randn(2, 6, 1, KEYS), products="generated")
    assert len(report.groups) == 1
    assert not report.unfused


def test_half_precision(target):
    generated(target, attend, *operands(dtype=torch.bfloat16), mask_with_a_hidden_row())


@natively
def test_the_log_sum_exp_is_the_librarys(target):
    def fn(q, k, v, mask):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)

    generated(target, fn, *operands(grad=False), torch.where(mask_with_a_hidden_row(), 0.0, -math.inf))


@natively
def test_a_mask_that_is_learned(target):
    report = checked(target, attend, *operands(), torch.randn(4, 1, KEYS, requires_grad=True), products="generated")
    assert walks(report) == [1, 2]


# CUDA's ops can be traced on the CPU, though only kernels can run them there.


def efficient(q, k, v, bias, p=0.0):
    bias = bias.expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, p)[0]


def cudnn(q, k, v, bias, p=0.0):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, p)[0]


def flash(q, k, v, bias=None, p=0.0):
    return aten._scaled_dot_product_flash_attention(q, k, v, p, bias is not None)[0]


def laid_out_as_queries(q, *others):
    return attend(q, *others).transpose(1, 2).contiguous().transpose(1, 2)


@natively
@pytest.mark.parametrize("op", [efficient, cudnn, flash])
def test_cudas_ops(target, op):
    bias = torch.randn(2, 1, 1, KEYS, requires_grad=op is efficient)
    if op is flash:  # Its causal mask ends at the last key.
        bias = torch.full((QUERIES, KEYS), -math.inf).triu(1 + KEYS - QUERIES)
    assert walks(generated(target, op, *operands(), bias, like=laid_out_as_queries)) == [1, 2]


@natively
@pytest.mark.parametrize("op", [flash, pytest.param(attend, marks=pytest.mark.slow)])
def test_backward_drops_the_weights_that_forward_did(target, op):
    """With an identity matrix for the values, the result is the weights."""
    q, k, _ = operands(keys=16)
    v, seed = torch.eye(16).repeat(2, 4, 1, 1).requires_grad_(), torch.randn(2, 4, QUERIES, 16)
    compiled = target.compile(lambda q, k, v: op(q, k, v, None, 0.25), products="generated")
    with torch.enable_grad():
        got = compiled.run(q, k, v)
        want = (q @ k.mT / 4).softmax(-1) * (got != 0) / 0.75 @ v
    assert 0.2 < (got == 0).float().mean() < 0.3
    assert_close(*([each, *torch.autograd.grad(each, (q, k, v), seed)] for each in (got, want)))
    assert walks(compiled.report) == [1, 2]


# The choice


def reasons(fn, *args, **options):
    report = fuser.explain(fn, args, dynamic=False, **options)
    return [node.attrs["reason"] for node in report.unfused if "attention" in node.attrs["op"]]


def under_a_choice(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return attend(q, k, v)


@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (attend, {"products": "library"}, "the options ask"),
        (attend, {"eager_rounding": True}, "eager_rounding"),
        (under_a_choice, {"products": "generated"}, "sdpa_kernel"),
        (lambda q, k, v: attend(q[:, :, :2], k, v), {}, "too small"),
    ],
)
def test_the_library_keeps_both_halves(fn, options, reason):
    with torch.enable_grad():
        forward, _ = reasons(lambda q, k, v: fn(q, k, v) + 1, *operands(), **options)
    assert reason in forward


def test_a_choice_of_kernel_around_the_call_keeps_the_library():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert "sdpa_kernel" in reasons(attend, *operands(grad=False))[0]


def test_the_cpu_generates_it_unless_the_library_has_matrix_units(monkeypatch):
    args = operands(dtype=torch.bfloat16, grad=False)
    for has_units in (False, True):
        found = torch.cpu.get_capabilities() | {"amx_bf16": has_units}
        monkeypatch.setattr(torch.cpu, "get_capabilities", found.copy)
        text = " ".join(str(fuser.explain(attend, args, dynamic=False)).split())
        assert ("matrix units" if has_units else "faster than the library's attention") in text


@pytest.mark.parametrize(
    ("op", "dtype", "reason"),
    [
        (flash, torch.bfloat16, "FlashAttention serves it"),
        (cudnn, torch.bfloat16, "cuDNN serves it"),
        (efficient, torch.float32, "no tensor cores"),
        (efficient, torch.bfloat16, None),
    ],
)
def test_a_gpu_generates_only_what_must_win(op, dtype, reason):
    pytest.importorskip("triton")
    with torch._subclasses.FakeTensorMode():
        args = [torch.empty(2, 4, 64, 64, dtype=dtype, device="cuda:0") for _ in range(4)]
        found = reasons(op, *args, target="sm_90")
    assert reason in found[0] if reason else not found


def test_a_backward_that_pytorch_has_split_off_is_the_librarys_and_takes_our_log_sum_exp():
    def fn(q, k, v):
        return attend(q, k, v, is_causal=True) * 2

    def under_compiled_autograd(*args):
        with torch._dynamo.compiled_autograd._enable(functools.partial(torch.compile, backend="eager")):
            return fuser.compile(fn, dynamic=False)(*args)

    assert_agree(under_compiled_autograd, fn, operands())


# Ahead of time


@pytest.mark.slow
def test_an_export_takes_every_length_and_a_mask_that_may_broadcast():
    def fn(q, k, v, mask):
        return attend(q, k, v, mask, enable_gqa=True)

    queries, keys, rows = Dim("queries", min=1), Dim("keys", min=1), Dim("rows", min=1)
    shapes = {2: queries}, {2: keys}, {2: keys}, {2: rows, 3: keys}
    example = *(each.contiguous() for each in operands(shared=2, grad=False)), mask_with_a_hidden_row()
    program = fuser.export(fn, example, dynamic_shapes=shapes, targets=["cpu"])
    with fuser.profile() as profile:
        program(*example)
    assert "aten." not in str(profile)
    for lengths in (QUERIES, KEYS, QUERIES), (70, 3, 70), (1, 90, 1), (9, 1, 9), (9, 20, 1):
        args = [each.contiguous() for each in operands(4, 2, *lengths[:2], grad=False)]
        mask = torch.rand(2, 1, lengths[2], lengths[1]) > 0.3
        assert_close(program(*args, mask), fn(*args, mask))
