"""Products with few rows, and weights that are computed in registers."""

import pytest
import torch
import torch.nn.functional as F
from kernel_text import labels
from weight_formats import FORMATS

pytestmark = pytest.mark.parametrize("target", ["native"], indirect=True)


def generated(target, fn, dynamic=False):
    return target.compile(fn, dynamic, products="generated")


def label_of(x, w, *statements):
    return labels("cpu", f"x: {x}, w: {w}", *statements, "return y", products="generated")


def test_the_schedule(target):
    linear = "t = permute(w, dims=[1, 0])", "y = matmul(x, t)"
    assert label_of("f32[16, 512]", "f32[256, 512]", *linear) == ["product_along_depth"]
    assert label_of("f32[512, 256]", "f32[256, 3]", "y = matmul(x, w)") == ["product_along_depth"]
    assert label_of("bf16[1, 256]", "bf16[256, 512]", "y = matmul(x, w)") == ["product_along_columns"]
    assert label_of("f32[17, 512]", "f32[256, 512]", *linear) == ["product_swapped"]
    assert label_of("f32[3, 100000]", "f32[8, 100000]", *linear)[0] == "split_product_along_depth"
    assert label_of("f64[1, 512]", "f64[256, 512]", *linear) == ["rows"]


QUICK = {"int8_groups": 1, "int4_halves": 8, "int4_interleaved": 3, "int4_words_by_columns": 2, "table4": 40}


def cases_of(name):
    quick = [(QUICK[name], torch.float32)] if name in QUICK else []
    others = (1, torch.float32), (13, torch.float32), (2, torch.bfloat16), (40, torch.float16)
    slow = (pytest.param(name, *case, marks=pytest.mark.slow) for case in others if case not in quick)
    return [*((name, *case) for case in quick), *slow]


@pytest.mark.parametrize(("name", "rows", "dtype"), [case for name in FORMATS for case in cases_of(name)], ids=str)
def test_a_format_of_weights(target, name, rows, dtype):
    """Rows of the identity pick out single weights, which must have the user's own rounding."""
    decode, *tensors = FORMATS[name](75, 160, dtype)
    linear = generated(target, lambda x, *tensors: F.linear(x, decode(*tensors)))
    x = torch.eye(160, dtype=dtype)[torch.randperm(160)[:rows]]
    if dtype == torch.float32:
        assert len(linear.check(torch.randn(rows, 160), *tensors).groups) == 1
    exactly = {} if name == "no_vector_form" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(linear(x, *tensors), F.linear(x, decode(*tensors)), **exactly)


@pytest.mark.parametrize("by_columns", [False, True])
def test_one_variant_serves_each_count_of_rows(target, by_columns):
    """Infinities lie where a stream or a row that only pads would reach them."""
    w = torch.randn(83, 53).T / 8 if by_columns else torch.randn(53, 83) / 8
    w[-1, -1], w[0, 3], w[20, 40] = torch.inf, -torch.inf, torch.nan
    linear = generated(target, lambda x, w, bias: F.linear(x, w, bias).relu(), dynamic=None)
    for rows in range(2, 17):
        x = torch.randn(rows, 83)
        x[-1, 5] = torch.inf
        report = linear.check(x, w, torch.randn(53))
    assert len(report.compilations) == 1


def test_several_products_in_batches(target):
    def gated(x, gate, up, low, high):
        return F.silu(x @ gate.mT) * (x @ up.mT) + low @ high

    shapes = (3, 5, 48), (3, 70, 48), (3, 70, 48), (3, 5, 7), (3, 7, 70)
    assert len(generated(target, gated).check(*(torch.randn(shape) / 4 for shape in shapes)).groups) == 1


def test_a_tables_index_is_checked(target):
    decode, codes, table = FORMATS["checked_table"](40, 70, torch.float32)
    linear, x = generated(target, lambda x, *tensors: F.linear(x, decode(*tensors))), torch.randn(2, 70)
    linear.check(x, codes, table)
    for place in ((39, 69), (17, 20)):  # in what vectors leave over, and in a vector
        wrong = codes.clone()
        wrong[place] = 100
        with pytest.raises(IndexError):
            linear(x, wrong, table)


@pytest.mark.parametrize("by_columns", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_long_sum_is_accurate_and_repeats_with_any_threads(target, by_columns):
    depth, columns = 1_000_003, 16 if by_columns else 6
    x, w = torch.rand(3, depth), torch.rand(depth, columns) if by_columns else torch.rand(columns, depth).T
    product, results, threads = generated(target, lambda x, w: x @ w + 1), [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(product(x, w))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
    torch.testing.assert_close(results[0].double(), x.double() @ w.double() + 1, rtol=3e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_one_row_that_no_stream_suits(target, dtype):
    x, w = torch.randn(1, 70, dtype=dtype), torch.randn(40, 140, dtype=dtype)[:, ::2]
    generated(target, lambda x, w: F.linear(x, w).relu()).check(x, w)
