"""Which schedule a CPU kernel gets."""

import pytest
from kernel_text import labels, scheduled

from fuser.loops import ir


@pytest.mark.parametrize(
    ("shape", "op", "expected"),
    [
        ("512, 1024", "exp(x)", ["pointwise"]),
        ("512, 1024", "softmax(x)", ["rows"]),
        ("2, 1000000", "softmax(x)", ["split_rows"]),
        ("21, 4096", "softmax(x, axis=0)", ["columns"]),
        ("100000, 64", "sum(x, axes=[0])", ["split_columns"]),
        ("4096, 32, 10", "sum(x, axes=[0, 2])", ["split_columns", "rows"]),
    ],
)
def test_the_schedule(shape, op, expected):
    assert labels("cpu", f"x: f32[{shape}]", f"y = {op}", "return y") == expected


def test_a_split_softmax_reads_its_rows_twice_and_not_three_times():
    _, nests = scheduled("cpu", "x: f32[2, 1000000]", "y = softmax(x)", "return y")
    assert sum(buffer.name == "in0" for nest in nests for buffer in nest.reads) == 2


@pytest.mark.parametrize(
    ("op", "kind"), [("sum(x, axes=[1])", ir.LoopKind.VECTOR), ("cumsum(x, axis=1)", ir.LoopKind.SERIAL)]
)
def test_a_scan_takes_its_lanes_in_order(op, kind):
    _, (nest,) = scheduled("cpu", "x: f32[8, 640]", f"y = {op}", "return y")
    assert {each.kind for each in ir.walk(nest.body) if isinstance(each, ir.For) and each.counter.tile} == {kind}
