"""The text of a nest, which the option `dump` writes."""

from expecttest import assert_expected_inline
from kernel_text import scheduled

from fuser.loops.text import text_of

ROW_SUM = "x: f32[6, 100]", "y = sum(x, axes=[1])", "return y"


def test_a_row_sum_on_a_gpu():
    _, (nest,) = scheduled("sm_90", *ROW_SUM)
    assert_expected_inline(
        text_of(nest),
        """\
nest rows32x4, with 32-bit indices:
    parallel for program in 0 .. 1:
        x: index[x] = lanes(x, 8)
        x_mask: bool[x] = x < 6
        lane: index[lane] = lanes(lane, 4)
        r: index[r] = lanes(r, 32)
        r_mask: bool[r] = r < 25
        v0: f32[x, r, lane] = in0[x * 100 + r * 4 + lane] where x_mask & r_mask
        sum_of: f32[x] = sum of select(r_mask, v0, 0) over r, lane
        out0[x] <- sum_of where x_mask""",
    )


def test_a_row_sum_on_a_cpu():
    _, (nest,) = scheduled("cpu", *ROW_SUM)
    assert_expected_inline(
        text_of(nest),
        """\
nest rows, with 64-bit indices:
    parallel for task in 0 .. 6 as (i0 < 6):
        var total: f64 = 0
        var acc: f32[i1]
        vector for lane of i1 in 0 .. 32, carrying acc:
            acc <- 0
        for step in 0 .. 1, carrying acc:
            for done in 0 .. 96 by 32, carrying acc:
                prefetch in0[i0 * 100 + done + 512]
                prefetch in0[i0 * 100 + done + 528]
                vector for lane of i1 in 0 .. 32, carrying acc:
                    v0: f32[i1] = in0[i0 * 100 + done + lanes(i1, 32)]
                    acc <- add(acc, v0)
            vector for lane of i1 in 0 .. 4, carrying acc:
                v0_2: f32[i1] = in0[i0 * 100 + 96 + lanes(i1, 32)]
                acc <- add(acc, v0_2)
        sum_of: f32 = sum of acc over i1
        total <- add(total, f64(sum_of))
        v1: f32 = f32(total)
        out0[i0] <- v1""",
    )


def test_a_product_on_a_gpu():
    text = "a: bf16[100, 200], b: bf16[200, 32]", "y = mm(a, b)", "return y"
    _, (nest,) = scheduled("sm_90", *text, products="generated")
    assert_expected_inline(
        text_of(nest),
        """\
nest product64x32, with 32-bit indices:
    parallel for program in 0 .. 2 as (tile < 2):
        first_row: index = tile * 64
        var sum: f32[row, column] = 0
        row: index[row] = first_row + lanes(row, 64)
        row_mask: bool[row] = row < 100
        column: index[column] = lanes(column, 32)
        for first in 0 .. 200 by 128, in 2 stages, carrying sum:
            term: index[term] = first + lanes(term, 128)
            term_mask: bool[term] = term < 200
            v0: bf16[row, term] = in0[row * 200 + term] where row_mask & term_mask else 0
            term_2: index[term] = first + lanes(term, 128)
            term_mask_2: bool[term] = term_2 < 200
            v1: bf16[term, column] = in1[column + term_2 * 32] where term_mask_2 else 0
            sum <- sum + dot(v0[row; term], v1[term; column])
        row_2: index[row] = first_row + lanes(row, 64)
        row_mask_2: bool[row] = row_2 < 100
        column_2: index[column] = lanes(column, 32)
        v3: bf16[row, column] = bf16(sum)
        out0[row_2 * 32 + column_2] <- v3 where row_mask_2""",
    )
