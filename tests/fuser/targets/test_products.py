"""Generated matrix products, against eager.

Most operands are small whole numbers. Their sums are exact in any order, so one wrong or missing term shows.
"""

import pytest
import torch
import torch.nn.functional as F

slow = pytest.mark.slow
bf16 = torch.bfloat16


def whole(*shape, dtype=bf16, most=2):
    return torch.randint(-most, most + 1, shape).to(dtype)


def compiled(target, fn, dynamic=False):
    return target.compile(fn, dynamic, products="generated")


def check(target, fn, *args, dynamic=False, **how):
    return compiled(target, fn, dynamic).check(*args, **how)


def last_kernel(target):
    """The name of the latest launch, which has its schedule's label. None unless the target is ptxsim."""
    return target.gpu and target.gpu.launches[-1].name


def int4_linear(x, codes, scales):
    nibbles = torch.cat((codes & 15, codes >> 4), -1)
    return F.linear(x, ((nibbles.to(x.dtype) - 8) * scales).flatten(1))


def int4_inputs(rows, columns, groups, group=32):
    codes = torch.randint(256, (columns, groups, group // 2), dtype=torch.uint8)
    return whole(rows, groups * group), codes, whole(columns, groups, 1)


def rotary(x, w, cos, sin):
    q = F.linear(x, w).unflatten(-1, (-1, 16)).transpose(1, 2)
    return q * cos + torch.cat((-q[..., 8:], q[..., :8]), -1) * sin


def few_ones(*shape, dtype=bf16):
    """Products of these are so small that rounding them to bfloat16 changes nothing."""
    return (whole(*shape, most=1) * (torch.rand(shape) < 0.3)).to(dtype)


FORMS = {
    "bias_and_relu": lambda: (lambda x, w, b: F.linear(x, w, b).relu(), whole(70, 72), whole(88, 72), whole(88)),
    "odd_sizes_transposed": lambda: (lambda a, b: a.t() @ b, whole(37, 67), whole(37, 19)),
    "batches": lambda: (torch.matmul, whole(2, 3, 20, 24), whole(2, 3, 24, 9)),
    "gated": lambda: (lambda x, g, u: F.linear(x, g).relu() * F.linear(x, u), *(few_ones(n, 48) for n in (33, 40, 40))),
    "lora": lambda: (
        lambda x, w, b, h, up: F.linear(x, w, b) + 2.0 * F.linear(h, up),
        *(few_ones(*shape) for shape in ((33, 80), (40, 80), (40,), (33, 8), (40, 8))),
    ),
    "rotary": lambda: (rotary, few_ones(2, 11, 32), few_ones(48, 32), whole(11, 16), whole(11, 16)),
    "int8_weight": lambda: (
        lambda x, codes, scales: F.linear(x, codes.to(x.dtype)) * scales,
        *(few_ones(5, 144), few_ones(70, 144, dtype=torch.int8), whole(70)),
    ),
    "int4_weight": lambda: (int4_linear, *int4_inputs(5, 70, 11)),
    "lookup_table": lambda: (
        lambda x, table, codes: F.linear(x, table[codes.long()]),
        *(whole(5, 40), whole(16), torch.randint(16, (20, 40), dtype=torch.uint8)),
    ),
    "several_depth_axes": lambda: (lambda a, b: a.permute(1, 0, 2).flatten(1) @ b, whole(5, 20, 7), whole(35, 18)),
    "in_place": lambda: (lambda c, a, b: c.add_(a @ b), whole(20, 24), few_ones(20, 16), few_ones(16, 24)),
}
SLOW_FORMS = {
    "concatenated_depth": lambda: (
        lambda a, b, w: torch.cat((a, b), 1) @ w,
        whole(20, 24),
        whole(20, 24),
        whole(48, 9),
    ),
    "unequal_pieces": lambda: (lambda a, b, w: torch.cat((a, b), 1) @ w, whole(20, 24), whole(20, 7), whole(31, 9)),
    "interleaved_nibbles": lambda: (
        lambda x, codes: F.linear(x, torch.stack((codes & 15, codes >> 4), -1).flatten(1).to(x.dtype)),
        *(whole(5, 96), torch.randint(256, (20, 48), dtype=torch.uint8)),
    ),
    "long_groups": lambda: (int4_linear, *int4_inputs(40, 24, 3, 128)),
    "odd_groups": lambda: (int4_linear, *int4_inputs(5, 24, 5, 6)),
    "padded_rows": lambda: (lambda a, b: F.pad(a, (0, 0, 2, 3)) @ b, whole(20, 24), whole(24, 9)),
    "gathered_rows": lambda: (lambda a, i, b: a[i] @ b, whole(9, 24), torch.randint(9, (20,)), whole(24, 10)),
    "gathered_depth": lambda: (lambda a, i, b: a[:, i] @ b, whole(9, 24), torch.randint(24, (20,)), whole(20, 10)),
    "broadcast_rows": lambda: (lambda a, b: a.expand(20, 24) @ b, whole(1, 24), whole(24, 9)),
    "broadcast_depth": lambda: (lambda a, b: a.expand(20, 21) @ b.expand(21, 9), whole(20, 1), whole(1, 9)),
    "broadcast_both": lambda: (lambda a, b: a.expand(20, 24) @ b.expand(24, 9), whole(1, 24), whole(24, 1)),
    "broadcast_batch": lambda: (lambda a, b: torch.bmm(a.expand(3, 20, 24), b), whole(1, 20, 24), whole(3, 24, 9)),
    "constant_operand": lambda: (lambda b: b.new_ones(20, 21) @ b, whole(21, 9)),
    "overlapping": lambda: (lambda a, b: a.unfold(0, 24, 2) @ b, whole(80), whole(24, 9)),
    "with_itself": lambda: (lambda a: a @ a.t(), whole(20, 24)),
    "strided": lambda: (lambda a, b: a[::2, ::3] @ b[1:, ::2], whole(40, 72), whole(25, 18)),
    "three_added": lambda: (
        lambda a, b, c, d, e, f: a @ b + c @ d + e @ f,
        *(few_ones(*shape) for depth in (40, 16, 16) for shape in ((20, depth), (depth, 24))),
    ),
    "added_and_kept": lambda: (
        lambda a, b, c, d: (p := a @ b, p + 0.5 * (c @ d)),
        *(few_ones(*shape) for depth in (40, 16) for shape in ((20, depth), (depth, 24))),
    ),
    "four_of_two_types": lambda: (
        lambda a, b, c, d: (a @ b).float() * (a @ (b + 1)) + (c @ d) * (c @ d.relu()),
        *(few_ones(20, 40), few_ones(40, 24), few_ones(20, 9, dtype=torch.float32), whole(9, 24, dtype=torch.float32)),
    ),
    "many_tiles": lambda: (torch.mm, whole(650, 16), whole(16, 1100)),
}


@pytest.mark.parametrize("form", [*FORMS, *(pytest.param(name, marks=slow) for name in SLOW_FORMS)])
def test_forms(target, form):
    check(target, *(FORMS | SLOW_FORMS)[form]())


@slow
@pytest.mark.parametrize("form", [*FORMS, *SLOW_FORMS])
def test_forms_with_dynamic_sizes(target, form):
    check(target, *(FORMS | SLOW_FORMS)[form](), dynamic=None)


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
@pytest.mark.parametrize("form", ["lora", "int4_weight", "lookup_table"])
def test_the_interpreter(target, form):
    check(target, *FORMS[form]())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, pytest.param(torch.float16, marks=slow)])
def test_no_bits_of_an_operand_are_lost(target, dtype):
    a = (1 + whole(20, 24, dtype=dtype) * torch.finfo(dtype).eps) * torch.eye(20, 24, dtype=dtype)
    check(target, torch.mm, a, 2 ** whole(24, 9, dtype=dtype), exact=True)


def test_bytes(target):
    check(
        target, torch._int_mm, whole(24, 72, dtype=torch.int8, most=127), whole(40, 72, dtype=torch.int8, most=127).t()
    )


def test_a_long_sum_is_split(target):
    check(target, lambda a, b, c: F.linear(a, b) + c, few_ones(5, 2100), few_ones(70, 2100), whole(5, 70))
    assert not target.gpu or "split" in last_kernel(target)
