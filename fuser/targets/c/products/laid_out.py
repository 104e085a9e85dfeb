"""What the schedules for weights that were laid out beforehand share."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fuser.kernel.ir import Load
from fuser.kernel.products import Products
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index
from fuser.symbolic.sizes import Size


def by_stride(axes: Iterable[Axis], index: Index) -> tuple[Axis, ...]:
    """The outermost first."""
    return tuple(sorted(axes, key=lambda axis: -sizes.typical(index.coefficient(axis))))


def is_a_multiple(index: Index, divisor: Size) -> bool:
    numbers = index.constant, *(weight for _, weight in index.terms)
    return all(sizes.exact_quotient(number, divisor) is not None for number in numbers)


def with_weights_on_the_right(products: Products) -> Products | None:
    """With columns and depths in the weights' order. None unless each weight is a plain load."""
    kernel = products.kernel
    refs = [kernel.contracts[each.ref].args[1] for each in products.products]
    way = products if products.products[0].pairs[0][1] == refs[0] else products.transposed()
    weights = [kernel.body[ref] for ref in refs]
    if not way.columns or [each.pairs[0][1] for each in way.products] != refs:
        return None
    if not all(isinstance(each, Load) and not each.args for each in weights):
        return None
    ordered = (each._replace(axes=by_stride(each.axes, load.index)) for each, load in zip(way.products, weights))
    way = replace(way, columns=by_stride(way.columns, weights[0].index), products=tuple(ordered))
    return None if any(way.checks(depth, of_left=False) for depth in way.by_depth) else way
