"""How `as_products` sorts a kernel's axes."""

import pytest
from kernel_text import kernel

from fuser.kernel.ir import Assert
from fuser.kernel.products import as_products, outer_effects


def products_of(signature, *statements):
    return as_products(kernel(signature, *statements, "return p", products="generated"))


def extents(found):
    """Of the batch, the rows, the columns, and the axes that the first product sums over."""
    return [[axis.extent for axis in axes] for axes in (found.batch, found.rows, found.columns, found.products[0].axes)]


@pytest.mark.parametrize(
    ("signature", "statements", "expected"),
    [
        ("x: f32[7, 9], w: f32[9, 11]", ["p = mm(x, w)"], [[], [7], [11], [9]]),
        ("x: f32[7, 9], w: f32[9, 11]", ["q = mm(x, w)", "p = t(q)"], [[], [11], [7], [9]]),
        ("x: f32[1, 9], w: f32[9, 21]", ["p = mm(x, w)"], [[], [], [21], [9]]),
        ("x: f32[3, 7, 9], w: f32[3, 9, 11]", ["p = bmm(x, w)"], [[3], [7], [11], [9]]),
        ("x: f32[3, 7, 9], w: f32[1, 9, 11]", ["p = matmul(x, w)"], [[], [21], [11], [9]]),
        ("x: f32[7, 3, 9], w: f32[9, 11]", ['p = einsum("mbk,kn->bmn", [x, w])'], [[], [3, 7], [11], [9]]),
    ],
    ids=["plain", "stored transposed", "one row", "batched", "a shared weight", "rows that are two axes"],
)
def test_the_columns_are_contiguous_in_the_result_and_a_batch_is_what_both_operands_follow(
    signature, statements, expected
):
    found = products_of(signature, *statements)
    assert [sorted(each) for each in extents(found)] == expected
    for left, right in found.products[0].pairs:
        assert found.kernel.varies[left].isdisjoint(found.columns)
        assert found.kernel.varies[right].isdisjoint(found.rows)
    assert found.transposed().transposed() == found


@pytest.mark.parametrize(("second", "loops"), [("x: f32[7, 9], u: f32[9, 11]", 1), ("x: f32[7, 5], u: f32[5, 11]", 2)])
def test_products_with_sums_of_one_length_share_a_loop(second, loops):
    statements = "a = mm(y, w)", "b = mm(x, u)", "p = mul(a, b)"
    assert len(products_of(f"y: f32[7, 9], w: f32[9, 11], {second}", *statements).by_depth) == loops


def test_the_check_of_a_lookup_tables_index_belongs_to_its_operand():
    lookup = "line = reshape(codes, [99])", "wide = cast(line, i64)", "found = index_select(table, 0, wide)"
    signature = "x: f32[7, 9], codes: u8[9, 11], table: f32[16]"
    found = products_of(signature, *lookup, "w = reshape(found, [9, 11])", "p = mm(x, w)")
    (check,) = found.checks(found.products[0].axes, of_left=False)
    assert isinstance(found.kernel.body[check], Assert)
    assert not found.checks(found.products[0].axes, of_left=True)
    assert check not in outer_effects(found.kernel)
