"""Index simplification, against plain integers at every point of the loops."""

import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Axis, Index, Quotient, axis_to_split, bounds, divide, dot, is_below, reshape

quick = settings(derandomize=True, deadline=None, database=None, max_examples=300)
N = sizes.symbol("n")
FACTS = Facts().with_range(N, 1)
some_sizes = st.sampled_from([1, 2, 3, 4, 6, N, 2 * N, N + 1])


def value(index, point, n):
    """Quotients truncate, as they do in kernels."""
    total = sizes.substitute(index.constant, {N: n})
    for atom, weight in index.terms:
        if isinstance(atom, Quotient):
            part = int(value(atom.numerator, point, n) / sizes.substitute(atom.divisor, {N: n}))
        else:
            part = point[atom.number]
        total += part * sizes.substitute(weight, {N: n})
    return total


def points(shape):
    return ((point, n) for n in (1, 2, 3) for point in itertools.product(*map(range, sizes.substitute(shape, {N: n}))))


def loops(shape):
    return tuple(Index.of(Axis(number, size)) for number, size in enumerate(shape))


@quick
@given(
    st.lists(st.tuples(some_sizes, some_sizes, st.booleans()), min_size=1, max_size=3),
    st.integers(0, 7),
    some_sizes,
    some_sizes,
)
def test_division_with_flipped_axes(terms, constant, first, second):
    shape = tuple(extent for extent, _, _ in terms)
    index = Index((), constant)
    for axis, (extent, weight, flipped) in zip(loops(shape), terms):
        index += (axis * -1 + sizes.sub(extent, 1) if flipped else axis) * weight
    quotient = divide(index, first, FACTS)
    rest = index - quotient * first
    derived = quotient, divide(quotient, second, FACTS), divide(rest, second, FACTS)
    for point, n in points(shape):
        x, (a, b) = value(index, point, n), sizes.substitute((first, second), {N: n})
        for each, expected in zip(derived, (x // a, x // a // b, x % a // b)):
            assert value(each, point, n) == expected
            assert is_below(each, second, FACTS) in (None, expected < b)
            if span := bounds(each, FACTS):
                low, high = sizes.substitute(span, {N: n})
                assert low <= expected <= high


@st.composite
def regroupings(draw):
    factors = draw(st.lists(some_sizes, min_size=1, max_size=4))

    def shape():
        order, cuts = draw(st.permutations(factors)), sorted(draw(st.lists(st.integers(0, len(factors)), max_size=2)))
        return tuple(sizes.product(order[start:end]) for start, end in itertools.pairwise([0, *cuts, len(factors)]))

    return shape(), shape()


@settings(quick, max_examples=150)
@given(regroupings())
def test_reshape_finds_the_same_element(shapes):
    shape, source = shapes
    found = reshape(loops(shape), shape, source, FACTS)
    for point, n in itertools.islice(points(shape), 0, None, 3):
        new, old = sizes.substitute((shape, source), {N: n})
        position = sum(i * math.prod(new[dim + 1 :]) for dim, i in enumerate(point))
        expected = [position // math.prod(old[dim + 1 :]) % size for dim, size in enumerate(old)]
        assert [value(index, point, n) for index in found] == expected


def test_a_reshape_of_contiguous_memory_needs_no_division():
    source = (N, N + 1, 6)
    at = reshape(loops((sizes.product(source),)), (sizes.product(source),), source, FACTS)
    assert dot(at, sizes.contiguous_strides(source)) == loops((sizes.product(source),))[0]


def test_an_axis_splits_only_where_the_divisor_divides_it():
    even, odd = Axis(0, 4 * N), Axis(0, 4 * N + 1)
    assert axis_to_split(divide(Index.of(even), 4, FACTS), FACTS) == (even, 4)
    assert axis_to_split(divide(Index.of(odd), 4, FACTS), FACTS) is None
