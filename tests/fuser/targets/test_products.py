"""Generated matrix products, against eager.

Most operands are small whole numbers. Their sums are exact in any order, so one wrong or missing term shows.
"""

import dataclasses
import functools
import math

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.runtime.python.gpu import tuning
from fuser.targets.triton.chips import CHIPS
from fuser.targets.triton.schedules import tileable

slow = pytest.mark.slow
bf16 = torch.bfloat16
simulated = pytest.mark.parametrize("target", ["ptxsim"], indirect=True)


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
    "one_row_of_int4": lambda: (int4_linear, *int4_inputs(1, 40, 3)),
    "side_by_side": lambda: (lambda a, b, c: (a @ b, a.t() @ c), whole(20, 24), whole(24, 9), whole(20, 40)),
    "several_depth_axes": lambda: (lambda a, b: a.permute(1, 0, 2).flatten(1) @ b, whole(5, 20, 7), whole(35, 18)),
    "stacked_depth": lambda: (lambda x, *rows: x @ torch.stack(rows), whole(8, 5), *(whole(40) for _ in range(5))),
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
    "batches_of_one_row": lambda: (torch.bmm, whole(3, 1, 24), whole(3, 24, 40)),
    "batches_of_one_column": lambda: (torch.bmm, whole(3, 40, 24), whole(3, 24, 1)),
    "float8_weight": lambda: (
        lambda x, w: F.linear(x, w.to(x.dtype)),
        *(whole(5, 72), whole(40, 72, dtype=torch.float8_e4m3fn)),
    ),
    "scale_of_each_term": lambda: (lambda x, s, w: F.linear(x * s, w), whole(5, 72), whole(72), whole(40, 72)),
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
@pytest.mark.parametrize("form", ["lora", "int4_weight", "lookup_table", "float8_weight", "side_by_side"])
def test_the_interpreter(target, form):
    check(target, *(FORMS | SLOW_FORMS)[form]())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, pytest.param(torch.float16, marks=slow)])
def test_no_bits_of_an_operand_are_lost(target, dtype):
    a = (1 + whole(20, 24, dtype=dtype) * torch.finfo(dtype).eps) * torch.eye(20, 24, dtype=dtype)
    check(target, torch.mm, a, 2 ** whole(24, 9, dtype=dtype), exact=True)


def test_bytes(target):
    check(
        target, torch._int_mm, whole(24, 72, dtype=torch.int8, most=127), whole(40, 72, dtype=torch.int8, most=127).t()
    )


@pytest.mark.parametrize("target", ["native", "ptxsim", "interpreter"], indirect=True)
@pytest.mark.parametrize(
    ("right_type", "by_line"),
    [(torch.float8_e4m3fn, True), pytest.param(torch.float8_e5m2, False, marks=slow)],
    ids=["by_line", "mixed_types"],
)
def test_scaled_floats_of_8_bits(target, right_type, by_line):
    """Not every version of eager has scales by line on the CPU, so the reference is written out."""
    a, b, bias = whole(72, 48, dtype=torch.float8_e4m3fn), whole(32, 48, dtype=right_type).t(), whole(32)
    a[3, 5] = math.nan
    scales = [2.0 ** whole(*shape if by_line else (1, 1), dtype=torch.float32) for shape in ((72, 1), (1, 32))]
    run = compiled(target, lambda *operands: torch._scaled_mm(*operands, out_dtype=bf16))
    want = (a.float() @ b.float() * scales[0] * scales[1] + bias).to(bf16)
    torch.testing.assert_close(run(a, b, *scales, bias), want, rtol=0, atol=0, equal_nan=True)
    assert not run.report.unfused
    assert not target.gpu or ("e4m3.e4m3" in target.gpu.launches[-1].ptx) == (right_type == a.dtype)


@simulated
def test_float32_follows_pytorchs_tf32_setting_from_one_call_to_the_next(target, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    run, a = fuser.compile(torch.mm, target="triton", products="generated"), whole(24, 24, dtype=torch.float32)
    for precision in ("ieee", "tf32", "ieee"):
        matmul.fp32_precision = precision
        assert torch.equal(run(a, a), a @ a)
        assert (".tf32" in target.gpu.launches[-1].ptx) == (precision == "tf32")


def test_a_product_reads_an_operand_before_it_is_overwritten(target):
    def fn(x, w, rows, values):
        q = x @ w
        x[rows] = values
        return q * x + torch.cat((-q[:, 8:], q[:, :8]), -1)

    check(target, fn, few_ones(20, 16), few_ones(16, 16), torch.tensor([1, 5]), whole(2, 16))


# Sizes


def test_a_long_sum_is_split(target):
    check(target, lambda a, b, c: F.linear(a, b) + c, few_ones(5, 2100), few_ones(70, 2100), whole(5, 70))
    assert not target.gpu or "split" in last_kernel(target)


@slow
def test_split_sums_of_several_depths_with_dynamic_sizes(target):
    def fn(x, w, h, up, codes, scales):
        return (F.linear(x, w) + 0.5 * F.linear(h, up)) * int4_linear(x, codes, scales)

    run = compiled(target, fn, dynamic=None)
    for rows, groups in (5, 130), (3, 65), (20, 9):
        x, (_, codes, scales) = few_ones(rows, 32 * groups) * few_ones(rows, 32 * groups), int4_inputs(1, 40, groups)
        run.check(x, few_ones(40, 32 * groups), few_ones(rows, 8), few_ones(40, 8), codes, scales)


@slow
@pytest.mark.needs_values
def test_a_sum_of_a_million_terms_is_as_accurate_as_the_librarys_and_repeats(target):
    a, b = torch.rand(8, 1 << 20), torch.rand(8, 1 << 20)
    run, exact = compiled(target, F.linear), F.linear(a.double(), b.double())
    ours, theirs = run(a, b).cpu(), F.linear(*target.place((a, b))).cpu()
    assert (ours - exact).abs().max() <= 2 * max((theirs - exact).abs().max(), 2**-22 * exact.max())
    assert torch.equal(run(a, b).cpu(), ours)


def test_one_compilation_serves_many_sizes(target):
    run = compiled(target, lambda a, b: (a @ b).relu(), dynamic=None)
    for rows, depth, columns in (20, 24, 40), (3, 24, 40), (70, 17, 9):
        report = run.check(whole(rows, depth), whole(depth, columns))
    assert len(report.compilations) == 1


@pytest.mark.parametrize("shape", [(0, 8, 9), (7, 0, 9), (7, 8, 0), (1, 8, 40), (7, 1, 9), (40, 8, 1)], ids=str)
def test_empty_and_single_dimensions(target, shape):
    rows, depth, columns = shape
    check(target, torch.addmm, whole(columns), whole(rows, depth), whole(depth, columns), unfused=None)


def test_a_depth_that_comes_from_data_may_be_zero(target):
    def fn(a, b, count):
        depth = count.item()
        torch._check(depth >= 0)
        torch._check(depth <= 24)
        return (a[:, :depth] @ b[:depth]) + 1

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        run = compiled(target, fn)
        for depth in (19, 0, 1):
            report = run.check(whole(20, 24), whole(24, 9), torch.tensor(depth), unfused=None)
    assert not [node for node in report.unfused if "mm" in node.attrs["op"]]


def test_operands_that_start_anywhere(target):
    run = compiled(target, F.linear)
    for start in (0, 1):
        run.check(whole(700)[start : start + 640].view(20, 32), whole(700)[start : start + 512].view(16, 32))


@simulated
@pytest.mark.parametrize("form", ["int4_weight", *(pytest.param(name, marks=slow) for name in ("rotary", "batches"))])
def test_indices_of_64_bits(target, form, monkeypatch):
    monkeypatch.setattr(tileable, "NARROW", 100)
    report = check(target, *FORMS[form]())
    assert all(
        "tl.int64" in each.code.source for c in report.compilations for k in c.launches for each in k.usual.steps
    )


@simulated
@pytest.mark.parametrize(("rows", "columns"), [(248, 248), pytest.param(1144, 2168, marks=slow)])
def test_large_tiles_are_finished_in_pieces(target, rows, columns, monkeypatch):
    """With one multiprocessor, a small product gets the tiles of a large one. The larger case has a low last band."""
    monkeypatch.setitem(CHIPS, "sm_90", dataclasses.replace(CHIPS["sm_90"], multiprocessors=1))
    run = target.compile(lambda a, b, c: F.linear(a, b) * c, products="generated", target="sm_90")
    run.check(few_ones(rows, 32), few_ones(columns, 32), whole(rows, columns))
    assert "128x128" in last_kernel(target)


# Bad input


@pytest.mark.parametrize(
    ("a", "b"), [(whole(20, 24), whole(23, 9)), (whole(20, 24), whole(24, 9).float())], ids=["sizes", "types"]
)
def test_operands_that_do_not_match_raise(target, a, b):
    with pytest.raises(RuntimeError):
        torch.mm(a, b)
    with pytest.raises(RuntimeError):
        compiled(target, torch.mm)(a, b)


@pytest.mark.parametrize("dtype", [bf16, pytest.param(torch.float32, marks=slow)])
def test_infinity_and_nan_reach_only_their_own_results(target, dtype):
    a, b = whole(20, 21, dtype=dtype).abs() + 1, whole(21, 9, dtype=dtype).abs() + 1
    a[3, 20], a[5, 0], b[20, 2], b[7, 8] = math.inf, math.nan, -math.inf, math.inf
    check(target, torch.mm, a, b)


def test_padding_makes_no_nan_of_a_computed_operand(target):
    """Past the end of the depth, the reciprocal of a masked load is infinite, and so is the broadcast operand."""
    a, b = 2 ** whole(8, 21), torch.tensor([[1.0, math.inf, 2.0, -math.inf, 3.0]], dtype=bf16)
    check(target, lambda a, b: a.reciprocal() @ b.expand(21, 5), a, b)


def test_an_infinite_factor_scales_the_whole_of_a_split_sum(target):
    x, w, h, up = few_ones(5, 2100), few_ones(24, 2100), whole(5, 40).abs() + 1, whole(24, 40).abs() + 1
    check(target, lambda x, w, h, up: F.linear(x, w) + math.inf * F.linear(h, up), x, w, h, up)
    assert not target.gpu or "split" in last_kernel(target)


@pytest.mark.parametrize("target", ["native", "ptxsim"], indirect=True)
def test_a_bad_index_in_an_operand_is_reported(target):
    codes = torch.randint(16, (20, 40))
    run = compiled(target, lambda x, table, codes: F.linear(x, table[codes]))
    run.check(whole(5, 40), whole(16), codes)
    codes[19, 39] = 16
    with pytest.raises(Exception, match=r"out of (range|bounds)"):
        run(whole(5, 40), whole(16), codes)


# Tuning


@simulated
@slow
@pytest.mark.parametrize(("rows", "depth"), [(5, 2100), (130, 72)])
def test_every_rival_is_right(target, monkeypatch, rows, depth):
    run = target.compile(F.linear, products="generated", autotune=True)
    for rival in range(5):
        monkeypatch.setattr(tuning.Tuned, "choose", lambda self, _, n=rival: self.candidates[n % len(self.candidates)])
        run.check(few_ones(rows, depth), few_ones(136, depth))
    assert len({each.name for each in target.gpu.launches}) > 2
