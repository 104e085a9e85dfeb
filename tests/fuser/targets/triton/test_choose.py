"""Which schedule a GPU kernel gets, at sizes too large to run."""

import math

import pytest
import torch
from kernel_text import kernel, labels, scheduled

from fuser.loops import ir
from fuser.loops.buckets import decision_tree
from fuser.runtime.program.records import Variant
from fuser.targets.choice import CodeTarget, generator_for
from fuser.targets.triton.chips import CHIPS


@pytest.mark.parametrize(
    ("shape", "op", "expected"),
    [
        ("4096, 1024", "exp(x)", ["pointwise8"]),
        ("4096, 1024", "softmax(x)", ["rows128x8"]),
        ("4096, 1025", "softmax(x)", ["ragged128x8"]),
        ("4096, 101", "softmax(x)", ["rows128x1"]),
        ("4096, 5120", "layer_norm(x)", ["rows5x128x8"]),
        ("4096, 50257", "softmax(x)", ["ragged_rows8"]),
        ("8, 1000000", "softmax(x)", ["split_long_rows8"]),
        ("16, 21, 4096", "softmax(x, axis=1)", ["short_columns3x8x8"]),
        ("16, 100, 4096", "softmax(x, axis=1)", ["columns8"]),
        ("1000000, 256", "softmax(x, axis=0)", ["split_columns8"]),
        ("1000000, 64", "softmax(x, axis=0)", ["split_columns8", "split_columns8"]),
        ("4096, 32, 10", "sum(x, axes=[0, 2])", ["split_columns8", "rows8x2"]),
    ],
)
def test_the_schedule(shape, op, expected):
    assert labels("sm_90", f"x: bf16[{shape}]", f"y = {op}", "return y") == expected


@pytest.mark.parametrize("columns", [8, 64, 128, 1024])
def test_tall_columns_fill_the_chip_however_few_they_are(columns):
    _, (walk, _) = scheduled("sm_90", f"x: bf16[1000000, {columns}]", "y = sum(x, axes=[0])", "return y")
    assert math.prod(walk.grid) >= 2 * CHIPS["sm_90"].multiprocessors


def test_a_row_in_registers_has_no_loop_and_a_longer_one_has_one_for_each_sweep():
    def loops(length):
        _, (nest,) = scheduled("sm_90", f"x: bf16[4096, {length}]", "y = softmax(x)", "return y")
        return sum(isinstance(each, ir.For) and each.kind is ir.LoopKind.SERIAL for each in ir.walk(nest.body))

    assert (loops(4096), loops(65536)) == (0, 2)


@pytest.mark.parametrize(("op", "kernels"), [("sum", 2), ("var", 1)])
def test_at_unknown_sizes_regrouping_makes_few_kernels_since_their_variants_multiply(op, kernels):
    operands = "x: f32[m, n, 300, 8], s: f32[m, 1, 1, 8], t: f32[1, n, 1, 8]"
    lowered = kernel(operands, "p = mul(x, s)", "q = mul(p, t)", f"y = {op}(q, axes=[0, 1, 2])", "return y")
    generator, counts = generator_for(CodeTarget("sm_90", torch.device("cpu")), lowered, ""), []

    def count(ask):
        counts.append(len(generator.choose(ask)))
        return Variant(())

    decision_tree(lowered.facts, count)
    assert max(counts) == kernels
