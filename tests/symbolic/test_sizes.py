"""Every simplification and every yes or no, against plain integers."""

import itertools
import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuser.graph.formulas import to_formula
from fuser.runtime.program import formula
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.shape_or_data import ShapeOrData, ShapeOrDataList

quick = settings(derandomize=True, deadline=None, database=None, max_examples=250)
A, B = SYMBOLS = sizes.symbol("a0"), sizes.symbol("b0")
OPERATIONS = {
    sizes.add: operator.add, sizes.sub: operator.sub, sizes.mul: operator.mul, sizes.floordiv: operator.floordiv,
    sizes.mod: operator.mod, sizes.minimum: min, sizes.maximum: max, sizes.ceildiv: lambda a, b: (a + b - 1) // b,
}  # fmt: skip

trees = st.recursive(
    st.sampled_from(SYMBOLS) | st.integers(-6, 8),
    lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner),
    max_leaves=6,
)
ranges = st.tuples(st.integers(-5, 4), st.integers(0, 6), st.booleans(), st.sampled_from([1, 1, 2, 4]))


def symbolic(tree):
    return tree[0](*map(symbolic, tree[1:])) if isinstance(tree, tuple) else tree


def plain(tree, point):
    return (
        OPERATIONS[tree[0]](*(plain(t, point) for t in tree[1:])) if isinstance(tree, tuple) else point.get(tree, tree)
    )


def defined(points, *some_trees):
    """Each point at which nothing is divided by zero, with the trees' values there."""
    for point in points:
        try:
            yield point, *(plain(tree, point) for tree in some_trees)
        except ZeroDivisionError:
            continue


def facts_and_points(limits):
    facts, values = Facts(), []
    for symbol, (low, width, bounded, divisor) in zip(SYMBOLS, limits):
        facts = facts.with_range(symbol, low, low + width if bounded else math.inf).with_multiple(symbol, divisor)
        values.append([n for n in [*range(low, low + width + 1), *([] if bounded else [40, 41])] if n % divisor == 0])
    return facts, [dict(zip(SYMBOLS, point)) for point in itertools.product(*values)]


@quick
@given(trees)
def test_building_substituting_and_lowering_keep_the_value(tree):
    grid = [dict(zip(SYMBOLS, point)) for point in itertools.product((-7, -2, 0, 1, 3, 12), repeat=2)]
    for point, value in defined(grid, tree):
        size = symbolic(tree)
        assert sizes.substitute(size, point) == value
        assert formula.evaluate(to_formula(size), {str(symbol): n for symbol, n in point.items()}) == value


@quick
@given(trees, trees, st.tuples(ranges, ranges), st.sampled_from([None, (A, B), (A, 2 * B), (A * B, 4), (B, 3)]))
def test_no_answer_is_wrong(left, right, limits, equation):
    facts, points = facts_and_points(limits)
    if equation:
        facts = facts.with_equal(*equation)
        points = [point for point in points if len(set(sizes.substitute(equation, point))) == 1]
    for point, x, y in defined(points, left, right):
        a, b = symbolic(left), symbolic(right)
        low, high = facts.interval(a)
        assert low <= x <= high
        assert facts.at_most(a, b) in (None, x <= y)
        assert facts.less(a, b) in (None, x < y)
        assert facts.equal(a, b) in (None, x == y)
        assert facts.broadcastable(a, b) in (None, x == y or 1 in (x, y))
        assert y == 0 or facts.divisible(a, b) in (None, x % y == 0)
        assert sizes.substitute((facts.minimum(a, b), facts.maximum(a, b)), point) == (min(x, y), max(x, y))
        if (quotient := sizes.exact_quotient(a, b)) is not None:
            assert sizes.substitute(quotient, point) * y == x


def test_what_must_be_provable():
    facts = Facts().with_range(A, 2).with_range(B, 1, 64).with_multiple(B, 8)
    assert facts.at_most(sizes.floordiv(A, 2), A) is True
    assert facts.at_most(A, sizes.mul(A, B)) is True
    assert facts.less(64, B) is False
    assert facts.less(A, B) is None
    assert facts.divisible(sizes.mul(A, B), 4) is True
    assert facts.divisible(sizes.add(B, 1), 4) is False
    assert facts.divisible(A, 2) is None
    assert facts.broadcastable(A, 1) is True
    assert facts.broadcastable(A, sizes.add(A, 1)) is False
    assert facts.broadcastable(A, B) is None
    assert facts.with_broadcastable(A, B).broadcastable(B, A) is True
    assert facts.with_equal(A, B).equal(sizes.mul(A, A), sizes.mul(A, B)) is True


@pytest.mark.parametrize("point", [(0, 0), (0, 1), (1, 0), (1, 1), (1, 5), (5, 1), (5, 5)])
def test_broadcast_and_step(point):
    both, values = sizes.apply(sizes.Broadcast, A, B), dict(zip(SYMBOLS, point))
    expected = point[1] if point[0] == 1 else point[0]
    assert both == sizes.apply(sizes.Broadcast, B, A) == sizes.apply(sizes.Broadcast, both, A)
    assert sizes.substitute(both, values) == expected
    assert sizes.substitute(sizes.apply(sizes.BroadcastStep, A, both), values) == (point[0] != 1)
    low, high = Facts().with_range(A, point[0], 5).with_range(B, point[1], 5).interval(both)
    assert low <= expected <= high


def test_shape_or_data_substitutes_shapes_contents_and_lists():
    known = ShapeOrDataList((ShapeOrData((A, 3)), ShapeOrData((2,), (A, sizes.mul(A, B)))))
    assert str(known.substitute({A: 4})) == "[4, 3]; [2] = [4, 4*b0]"
