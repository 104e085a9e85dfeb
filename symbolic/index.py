"""Index arithmetic over loop axes.

An index is a sum of atoms with size coefficients. `a % n` is kept as `a - n * (a // n)`, so the pieces of a reshape
cancel by plain addition when they are put back together.

Invariant: wherever an index is used, each of its quotients has a non-negative numerator and a positive divisor, so
targets may truncate. No rule here guesses at a size: it asks `Facts`, and does nothing if the answer is unknown.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import sympy

from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.sizes import Scalar, Shape, Size, exact_quotient, memoised, show

# Within these limits an index times a stride fits in 64 bits, even after a GPU's schedule has added a division.
DEEPEST_DIVISION, MOST_ATOMS, GREATEST_COEFFICIENT = 2, 24, 1 << 40


@dataclass(frozen=True)
class Axis:
    """A loop variable, in `range(extent)`."""

    number: int
    extent: Size

    def __str__(self) -> str:
        return f"i{self.number}"


@dataclass(frozen=True)
class Indirect:
    """A value that the kernel computes, already confined to `range(extent)`."""

    value: int
    extent: Size

    def __str__(self) -> str:
        return f"v{self.value}"


@dataclass(frozen=True)
class Quotient:
    numerator: Index
    divisor: Size

    def __str__(self) -> str:
        return f"(({self.numerator}) // ({show(self.divisor)}))"


Atom: TypeAlias = Axis | Indirect | Quotient
Terms: TypeAlias = "tuple[tuple[Atom, Size], ...]"


def _order(term: tuple[Atom, Size]) -> tuple[int, str]:
    atom = term[0]
    return (atom.number, "") if isinstance(atom, Axis) else (1 << 62, str(atom))


@dataclass(frozen=True)
class Index:
    terms: Terms = ()
    constant: Size = 0

    @cached_property
    def _hash(self) -> int:
        return hash((self.terms, self.constant))

    def __hash__(self) -> int:
        return self._hash

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index() if isinstance(atom, Axis) and atom.extent == 1 else Index(((atom, 1),))

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, sizes.add(self.constant, other))
        terms = dict(self.terms)
        for atom, coefficient in other.terms:
            terms[atom] = sizes.add(terms.get(atom, 0), coefficient)
        kept = sorted((term for term in terms.items() if term[1] != 0), key=_order)
        return Index(tuple(kept), sizes.add(self.constant, other.constant))

    def __mul__(self, factor: Size) -> Index:
        if factor == 0:
            return Index()
        terms = tuple((atom, sizes.mul(coefficient, factor)) for atom, coefficient in self.terms)
        return Index(terms, sizes.mul(self.constant, factor))

    def __sub__(self, other: Index | Size) -> Index:
        return self + (other * -1 if isinstance(other, Index) else sizes.mul(other, -1))

    def __str__(self) -> str:
        parts = [str(atom) if weight == 1 else f"{atom}*{_factor(weight)}" for atom, weight in self.terms]
        return " + ".join([*parts, show(self.constant)] if self.constant != 0 or not parts else parts)

    def coefficient(self, atom: Atom) -> Size:
        return next((weight for each, weight in self.terms if each == atom), 0)

    def nested(self) -> Iterator[Index]:
        """This index, and the numerators inside it."""
        yield self
        for atom, _ in self.terms:
            if isinstance(atom, Quotient):
                yield from atom.numerator.nested()

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for index in self.nested() for atom, _ in index.terms))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(atom for atom in self.atoms if isinstance(atom, Axis))

    @cached_property
    def depth(self) -> int:
        """How deeply its divisions are nested."""
        return max((atom.numerator.depth + 1 for atom, _ in self.terms if isinstance(atom, Quotient)), default=0)

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom, _ in self.terms)

    def replace(self, mapping: Mapping[Atom, Index], facts: Facts) -> Index:
        """Put indices in place of axes or indirect values, and simplify."""
        if not any(atom in mapping for atom in self.atoms):
            return self
        result = Index((), self.constant)
        for atom, weight in self.terms:
            if isinstance(atom, Quotient):
                result += divide(atom.numerator.replace(mapping, facts), atom.divisor, facts) * weight
            else:
                result += mapping.get(atom, Index.of(atom)) * weight
        return result

    def with_sizes(self, mapping: Mapping[sympy.Expr, Scalar]) -> Index:
        """An affine index with its sizes substituted."""
        result = Index((), sizes.substitute(self.constant, mapping))
        for axis, weight in self.terms:
            assert isinstance(axis, Axis)
            renamed = Axis(axis.number, sizes.substitute(axis.extent, mapping))
            result += Index.of(renamed) * sizes.substitute(weight, mapping)
        return result


def _factor(size: Size) -> str:
    return f"({show(size)})" if isinstance(size, sympy.Add) else show(size)


def dot(indices: Iterable[Index], weights: Iterable[Size]) -> Index:
    return sum((index * weight for index, weight in zip(indices, weights)), Index())


def extent_of(axes: Iterable[Axis]) -> Size:
    return sizes.product(axis.extent for axis in axes)


def flatten(axes: Sequence[Axis]) -> Index:
    """The position of a point among all those of `axes`, the last varying fastest."""
    return dot(map(Index.of, axes), sizes.contiguous_strides([axis.extent for axis in axes]))


def unflattened_axes(position: Index) -> list[Axis]:
    """The axes that `flatten` made `position` from, outermost first."""
    match position.terms:  # Planning asks this of every dimension that it meets, and most have one axis or none.
        case ():
            return []
        case ((Axis() as only, 1),):
            return [only]
    left = {axis: weight for axis, weight in position.terms if isinstance(axis, Axis)}
    found: list[Axis] = []
    stride: Size = 1
    while axis := next((axis for axis, weight in left.items() if weight == stride), None):
        found.insert(0, axis)
        stride = sizes.mul(left.pop(axis), axis.extent)
    assert not left, f"{position} is not a position among its axes"
    return found


@memoised
def is_simple(index: Index) -> bool:
    """Whether a kernel may compute it. Each further division can double its length and square its numbers."""
    if index.depth > DEEPEST_DIVISION or len(index.atoms) > MOST_ATOMS:
        return False
    numbers = (size for each in index.nested() for size in (each.constant, *(weight for _, weight in each.terms)))
    return all(sizes.greatest_coefficient(size) <= GREATEST_COEFFICIENT for size in numbers)


def magnitude(index: Index, facts: Facts) -> Size:
    """A bound on the absolute value of the index, and of every partial sum of its terms."""
    total = absolute(index.constant, facts)
    for atom, weight in index.terms:
        if isinstance(atom, Quotient):
            greatest = sizes.floordiv(magnitude(atom.numerator, facts), _at_least_one(atom.divisor, facts))
        else:
            greatest = sizes.sub(atom.extent, 1)
        total = sizes.add(total, sizes.mul(absolute(weight, facts), greatest))
    return total


def _at_least_one(divisor: Size, facts: Facts) -> Size:
    """A divisor may be 0 where its quotient is not used."""
    return divisor if facts.interval(divisor)[0] >= 1 else sizes.maximum(divisor, 1)


def absolute(size: Size, facts: Facts) -> Size:
    (low, high), negated = facts.interval(size), sizes.mul(size, -1)
    return size if low >= 0 else negated if high <= 0 else sizes.maximum(size, negated)


@memoised
def bounds(index: Index, facts: Facts) -> tuple[Size, Size] | None:
    """The least and the greatest value, or looser ones. None if a coefficient's sign is unknown."""
    low = high = index.constant
    for atom, weight in index.terms:
        if isinstance(atom, Quotient):
            if (inner := bounds(atom.numerator, facts)) is None:
                return None
            greatest = sizes.floordiv(inner[1], atom.divisor)
        else:
            greatest = sizes.sub(atom.extent, 1)
        if facts.at_most(0, weight):
            high = sizes.add(high, sizes.mul(greatest, weight))
        elif facts.at_most(weight, 0):
            low = sizes.add(low, sizes.mul(greatest, weight))
        else:
            return None
    return low, high


def is_below(index: Index, limit: Size, facts: Facts) -> bool | None:
    if (span := bounds(index, facts)) is None:
        return None
    return True if facts.less(span[1], limit) else False if facts.at_most(limit, span[0]) else None


def _take_multiples(index: Index, divisor: Size, facts: Facts) -> tuple[Index, Index] | None:
    """`(whole, rest)` with `index == whole * divisor + rest` and `rest` never negative."""
    quotients = [(atom, weight, exact_quotient(weight, divisor)) for atom, weight in index.terms]
    whole = Index(tuple((atom, quotient) for atom, _, quotient in quotients if quotient is not None))
    rest = Index(tuple((atom, weight) for atom, weight, quotient in quotients if quotient is None), index.constant)
    if (span := bounds(rest, facts)) is None:
        return None
    low = span[0]
    carry = low // divisor if isinstance(low, int) and isinstance(divisor, int) else exact_quotient(low, divisor)
    if carry is None:
        return (whole, rest) if facts.at_most(0, low) else None
    return whole + carry, rest - sizes.mul(carry, divisor)


@memoised
def divide(index: Index, divisor: Size, facts: Facts) -> Index:
    """`index // divisor`, for a positive divisor."""
    if divisor == 1:
        return index
    if (parts := _take_multiples(index, divisor, facts)) is None:
        return Index.of(Quotient(index, divisor))
    whole, rest = parts
    if not rest.terms:
        return whole + sizes.floordiv(rest.constant, sizes.maximum(divisor, 1))
    if is_below(rest, divisor, facts):
        return whole
    for _, weight in rest.terms:  # (a * w + b) // (w * n) is a // n when b < w
        remaining = exact_quotient(divisor, weight) if weight != 1 and facts.at_most(0, weight) else None
        inner = _take_multiples(rest, weight, facts) if remaining is not None else None
        if inner is not None and is_below(inner[1], weight, facts):
            return whole + divide(inner[0], remaining, facts)
    match rest:
        case Index(((Quotient(numerator, inner_divisor), 1),), 0):
            return whole + divide(numerator, sizes.mul(inner_divisor, divisor), facts)
    return whole + Index.of(Quotient(rest, divisor))


def unflatten(position: Index, shape: Sequence[Size], facts: Facts) -> list[Index]:
    """The inverse of `flatten`, for a position inside `shape`."""
    quotients = [divide(position, stride, facts) for stride in sizes.contiguous_strides(shape)]
    return [inner - outer * size for outer, inner, size in zip([Index(), *quotients], quotients, shape)]


@memoised
def reshape(index: tuple[Index, ...], shape: Shape, source: Shape, facts: Facts) -> tuple[Index, ...]:
    """Where element `index` of a tensor of `shape` lay before it was reshaped from `source`.

    Runs of dimensions with equal products are treated apart, so that dimensions left alone stay simple.
    """
    new = [dim for dim, size in enumerate(shape) if size != 1]
    old = [dim for dim, size in enumerate(source) if size != 1]
    result = [Index()] * len(source)
    while new and old:
        runs = ((n, o) for n in range(1, len(new)) for o in range(1, len(old)))
        n, o = next(
            (
                (n, o)
                for n, o in runs
                if sizes.product(shape[d] for d in new[:n]) == sizes.product(source[d] for d in old[:o])
            ),
            (len(new), len(old)),
        )
        position = dot((index[d] for d in new[:n]), sizes.contiguous_strides([shape[d] for d in new[:n]]))
        for dim, part in zip(old, unflatten(position, [source[d] for d in old[:o]], facts)):
            result[dim] = part
        new, old = new[n:], old[o:]
    return tuple(result)


def axis_to_split(index: Index, facts: Facts) -> tuple[Axis, Size] | None:
    """An axis, and the inner extent at which splitting it would take a division out of `index`."""
    for quotient in (atom for atom in index.atoms if isinstance(atom, Quotient)):
        for axis, weight in quotient.numerator.terms:
            inner = _steps_in(quotient.divisor, weight, facts)
            if (
                isinstance(axis, Axis)
                and inner not in (None, 1)
                and exact_quotient(axis.extent, inner) not in (None, 1)
            ):
                return axis, inner
    return None


def _steps_in(divisor: Size, step: Size, facts: Facts) -> Size | None:
    """`divisor / abs(step)`, if that is whole and its sign can be proved. A divisor is never negative."""
    if (count := exact_quotient(divisor, step)) is None:
        return None
    if facts.less(0, step) or facts.at_most(0, count):
        return count
    return sizes.mul(count, -1) if facts.less(step, 0) or facts.at_most(count, 0) else None
