"""Give a kernel's products their accumulators, and the loops over the depth that fill those.

Products that are only added to each other share an accumulator. For LoRA's `x @ w + 2 * (h @ up)` that is:

    sum = 0
    for each block of h's depth: sum += h @ up
    sum *= 2
    for each block of x's depth: sum += x @ w

Pairs of operands share a loop only if they share a load, as the two products of a gated MLP do. Otherwise a loop of
its own for each leaves more shared memory for its stages.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fuser.kernel.ir import Apply, Constant, KernelIR, Load, Ref
from fuser.kernel.products import Product, Products
from fuser.symbolic.index import Axis


class Sum(NamedTuple):
    """An accumulator. The kernel takes it as the result of the first of `products`, and the others' results as zero."""

    products: tuple[Ref, ...]
    scaled: Ref | None = None  # one more product, which is multiplied by `factor` before the others are added to it
    factor: Ref | None = None  # a constant, which the host may supply
    term: Ref | None = None  # the op that does that multiplication, whose result is also taken as zero

    @property
    def members(self) -> tuple[Ref, ...]:
        return self.products if self.scaled is None else (*self.products, self.scaled)


class Pair(NamedTuple):
    sum: Sum
    product: Ref
    left: Ref
    right: Ref


class DepthLoop(NamedTuple):
    axes: tuple[Axis, ...]
    pairs: tuple[Pair, ...]
    checks: tuple[tuple[Ref, ...], tuple[Ref, ...]] = ((), ())  # to make with the left operands, and with the right
    scales: Sum | None = None  # the accumulator to multiply by its factor afterwards

    @property
    def is_scaled(self) -> bool:
        return any(pair.product == pair.sum.scaled for pair in self.pairs)

    def operands(self, side: int) -> list[Ref]:
        """Side 0 is the left, and side 1 the right."""
        return list(dict.fromkeys((pair.left, pair.right)[side] for pair in self.pairs))


def sums_of(kernel: KernelIR) -> list[Sum]:
    uses = Counter(ref for op in kernel.body for ref in op.uses)

    def terms(ref: Ref) -> Iterator[Ref]:
        """Of a tree of additions, those that nothing else uses."""
        op = kernel.body[ref]
        if not (isinstance(op, Apply) and op.name == "add"):
            yield ref
            return
        for arg in op.args:
            if uses[arg] == 1:
                yield from terms(arg)

    def as_scaled(term: Ref) -> Iterator[tuple[Ref, Ref, Ref]]:
        op = kernel.body[term]
        for product, factor in (op.args, op.args[::-1]) if isinstance(op, Apply) and op.name == "mul" else ():
            if product in kernel.contracts and uses[product] == 1 and isinstance(kernel.body[factor], Constant):
                yield product, factor, term

    found, left = list[Sum](), set(kernel.contracts)
    for root in reversed(range(len(kernel.body))):  # So a whole tree is met before any part of it.
        added = list(terms(root))
        if plain := tuple(ref for ref in added if ref in left):
            found.append(Sum(plain, *next((each for term in added for each in as_scaled(term)), ())))
            left -= set(found[-1].members)
    return sorted(found, key=lambda each: each.products)


def loops_of(products: Products, sums: Sequence[Sum]) -> list[DepthLoop]:
    kernel, by_ref = products.kernel, {product.ref: product for product in products.products}
    loops: list[DepthLoop] = []
    for each in sums:
        if each.scaled is not None:
            loops += _sharing_loads(kernel, [(each, by_ref[each.scaled])])
            loops[-1] = loops[-1]._replace(scales=each)
    loops += _sharing_loads(kernel, [(each, by_ref[ref]) for each in sums for ref in each.products])
    for depth in products.by_depth:
        first = next(number for number, loop in enumerate(loops) if loop.axes == depth)
        checks = tuple(products.checks(depth, of_left=True)), tuple(products.checks(depth, of_left=False))
        loops[first] = loops[first]._replace(checks=checks)
    return loops


def loads_of(kernel: KernelIR, roots: Sequence[Ref]) -> list[Ref]:
    """The loads that `roots` need afresh at each step along the depth."""
    needed = (ref for ref in kernel.needed_for(roots) if isinstance(kernel.body[ref], Load))
    return [ref for ref in needed if not kernel.varies[ref].isdisjoint(kernel.contracted)]


def _sharing_loads(kernel: KernelIR, products: Sequence[tuple[Sum, Product]]) -> list[DepthLoop]:
    def loads(pairs: Sequence[Pair]) -> set[Ref]:
        return set(loads_of(kernel, [ref for pair in pairs for ref in (pair.left, pair.right)]))

    loops: list[DepthLoop] = []
    for total, product in products:
        for pair in (Pair(total, product.ref, *operands) for operands in product.pairs):
            sharing = [loop for loop in loops if loop.axes == product.axes and loads(loop.pairs) & loads([pair])]
            joined = DepthLoop(product.axes, (*(each for loop in sharing for each in loop.pairs), pair))
            loops = [*(loop for loop in loops if loop not in sharing), joined]
    return loops
