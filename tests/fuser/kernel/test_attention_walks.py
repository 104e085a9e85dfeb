"""What `fuser.kernel.attention` tells a schedule. Bounds and ranges are compared with plain integers."""

import itertools
import math
import operator

import pytest
import torch
from attention_text import CAUSAL, WINDOW, attention
from kernel_text import kernel

from fuser.kernel.attention.patterns import exponential_of, relative_lookup_of, scaling_of
from fuser.kernel.attention.skipping import skipping_of
from fuser.kernel.attention.walk import as_walk
from fuser.kernel.ir import Apply, Assert, Constant, Load, Position
from fuser.kernel.ranges import Range, range_of

ARITHMETIC = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "minimum": min, "maximum": max,
    "quotient": lambda a, b: math.trunc(a / b), "fmod": math.fmod, "neg": operator.neg, "abs": abs,
}  # fmt: skip
TABLE = "table: bf16[64]"


def walk_of(*text, **how):
    return as_walk(kernel(*attention(*text, **how), products="generated"))


def value_of(walk, ref, row, loaded=None):
    op = walk.kernel.body[ref]
    if isinstance(op, Position):
        return op.index.constant + row * op.index.coefficient(walk.rows[-1])
    if isinstance(op, Constant | Load):
        return op.value if isinstance(op, Constant) else loaded
    return ARITHMETIC[op.name](*(value_of(walk, arg, row, loaded) for arg in op.args))


def shown(skipping, row, loaded=None):
    first, end = (
        default if ref is None else value_of(skipping.walk, ref, row, loaded)
        for ref, default in ((skipping.first, 0), (skipping.end, skipping.walk.walked[-1].extent))
    )
    return list(range(first, end))


def test_the_axes_of_forward():
    walk = walk_of(100, 300, heads=7, width=24)
    groups = walk.batch, walk.rows, walk.walked, walk.inner[0].axes, walk.outer[0].columns
    assert [[axis.extent for axis in axes] for axes in groups] == [[7], [100], [300], [24], [24]]
    assert walk.rescaled == {*walk.sums, walk.outer[0].ref}


@pytest.mark.parametrize(
    ("masking", "is_hidden"),
    [
        ([CAUSAL], lambda behind: behind < 0),
        (WINDOW, lambda behind: behind < 0 or behind >= 128),
        (["hidden = gt(behind, -20)"], lambda behind: behind > -20),
    ],
)
def test_a_formula_of_positions_gives_exact_bounds(masking, is_hidden):
    skipping = skipping_of(walk_of(300, 200, *masking))
    assert (skipping.hidden, skipping.regular) == (None, None)
    for row in (0, 1, 127, 128, 180, 199, 200, 299):
        assert shown(skipping, row) == [key for key in range(200) if not is_hidden(row - key)]


def test_a_length_in_memory_gives_an_end_whatever_it_holds():
    skipping = skipping_of(walk_of(4, 200, "hidden = ge(key, length)", more="length: i64[1]"))
    for length in (-(2**63), -1, 0, 70, 200, 2**63 - 1):
        assert shown(skipping, 0, length) == [key for key in range(200) if key < length]


def test_a_mask_in_memory_gives_a_test_and_no_bounds():
    skipping = skipping_of(walk_of(100, 200, "hidden = logical_not(mask)", more="mask: bool[100, 200]"))
    assert (skipping.first, skipping.end, skipping.regular) == (None, None, None)
    assert skipping.hidden is not None


def test_a_low_fill_hides_only_in_a_regular_row_and_a_mild_one_hides_nothing():
    low, mild = (skipping_of(walk_of(100, 200, CAUSAL, fill=fill)) for fill in ("-1e9", "-50.0"))
    assert low.end is not None
    assert low.walk.top in low.walk.kernel.needed_for([low.regular])
    assert (mild.end, mild.hidden) == (None, None)


@pytest.mark.parametrize(("most", "is_checked"), [(31, False), (32, True)])
def test_a_clamped_index_needs_no_check_and_so_allows_skipping(most, is_checked):
    biasing = f"near = clamp(behind, -32, {most})", "place = add(near, 32)", "bias = take(table, place)"
    walk = walk_of(100, 200, CAUSAL, more=TABLE, biasing=biasing)
    assert any(isinstance(op, Assert) for op in walk.kernel.body) == is_checked
    assert (skipping_of(walk).end is None) == is_checked


@pytest.mark.parametrize(("source", "is_relative"), [("behind", True), ("both", False), ("places", False)])
def test_a_relative_lookup_depends_only_on_the_distance(source, is_relative):
    biasing = "both = add(query, key)", f"place = clamp({source}, 0, 63)", "bias = take(table, place)"
    walk = walk_of(100, 200, more=f"{TABLE}, places: i64[100, 200]", biasing=biasing)
    assert (relative_lookup_of(walk) is not None) == is_relative


def test_the_scale_is_found_behind_masks_whose_values_are_known_but_not_behind_a_bias():
    skipping = skipping_of(walk_of(100, 200, *WINDOW))
    scaling = scaling_of(skipping.walk, skipping.inside)
    assert (scaling.unscaled, scaling.exponential) == (skipping.walk.inner[0].ref, exponential_of(skipping.walk))
    assert scaling_of(skipping.walk, {}) is None
    assert scaling_of(walk_of(100, 200, more="given: bf16[200]", biasing=["bias = neg(given)"]), {}) is None


@pytest.mark.parametrize("name", ARITHMETIC)
def test_ranges_hold_every_result(name):
    arity, spans = 1 if name in ("neg", "abs") else 2, [(-5, -2), (-3, 4), (1, 1), (1, 3), (3, 7)]
    for operands in itertools.product(spans, repeat=arity):
        found = range_of(Apply(dtype=torch.int64, args=tuple(range(arity)), name=name), [Range(*x) for x in operands])
        points = itertools.product(*(range(low, high + 1) for low, high in operands))
        assert all(found.low <= ARITHMETIC[name](*point) <= found.high for point in points if point[-1])
