"""Which schedule a CPU kernel gets."""

import pytest
import torch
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


@pytest.mark.parametrize("target", ["native"], indirect=True)
@pytest.mark.parametrize("columns", [32, 33])
def test_a_microkernel_writes_a_result_whose_rows_are_whole_vectors(target, columns):
    """With several blocks of the depth, and into the middle of an input."""
    text = f"x: f32[40, 24], w: f32[24, {columns}]", "y = matmul(x, w)", "return y"
    ((schedule,), _) = scheduled("cpu", *text, products="generated")
    assert (schedule.plain_store is not None) == (columns == 32)

    def into(x, w, out):
        out[:, 1:, 3:-2] = x @ w
        return x[0] @ w[1]

    x, w = torch.randn(2, 40, 500) / 8, torch.randn(2, 500, columns) / 8
    target.compile(into, products="generated").check(x, w, torch.randn(2, 41, columns + 5))
