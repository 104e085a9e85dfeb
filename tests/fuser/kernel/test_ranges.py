"""What the ranges of integers simplify, beside the nearest kernel that they must leave alone."""

import pytest
import torch
from kernel_text import kernel

from fuser.kernel.ir import Assert, Cast
from fuser.kernel.ranges import with_ranges_used


@pytest.mark.parametrize(
    ("dtype", "code", "is_checked"),
    [
        ("u8", "bitwise_and(c, 15)", False),
        ("u8", "bitwise_and(c, 31)", True),
        ("u8", "bitwise_right_shift(c, 4)", False),
        ("u8", "bitwise_right_shift(c, 3)", True),
        ("i8", "bitwise_and(c, 15)", False),
        ("i8", "bitwise_right_shift(c, 2)", True),
    ],
)
def test_an_index_is_checked_only_if_it_can_be_wrong(dtype, code, is_checked):
    text = f"code = {code}", "i = cast(code, i64)", "y = index(t, [i])", "return y"
    body = with_ranges_used(kernel(f"c: {dtype}[64], t: f32[16]", *text)).body
    assert any(isinstance(op, Assert) for op in body) == is_checked


@pytest.mark.parametrize(("dtype", "rounds"), [("i8", False), ("i16", True)])
def test_a_small_integer_is_not_rounded(dtype, rounds):
    text = "h = cast(c, bf16)", "y = mul(h, s)", "return y"
    body = with_ranges_used(kernel(f"c: {dtype}[64], s: f32[64]", *text)).body
    assert any(isinstance(op, Cast) and op.dtype == torch.bfloat16 for op in body) == rounds
