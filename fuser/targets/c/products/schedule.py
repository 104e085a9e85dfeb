"""Choose how a CPU walks a kernel that has products.

    parallel for each point of the batch axes, each panel of columns, and each run of rows:
        for each block of the depth:
            pack the right operand's block into a panel
            for each few rows of the left operand, read from where they lie: add them times the panel to the sums
        do the effects, on the sums

An operand that is computed is first staged: a block of it is written to scratch memory. Nothing outlives a call, so no
copy can go stale. The sides are swapped where that saves packing the larger operand, and the sums are then transposed
for the effects. How a sum is divided depends on its depth alone, so results repeat with any number of threads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from fuser.kernel.ir import KernelIR, Load, Store
from fuser.kernel.products import Products, outer_effects
from fuser.kernel.tiling import runs_along
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of, flatten
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.c.products.depths import largest_source

VECTOR = 16  # The microkernels take columns in multiples of this.
ROWS_OF_A_TASK = 12  # a multiple of every microkernel's height
# On a Zen 5, widths from 128 to 384 and depths from 192 to 384 were within 5% of each other. More rows helped most,
# since a panel is packed once for each run of them.
WIDEST_PANEL = 192  # unless one of `FASTEST_WIDTHS` divides the number of columns
FASTEST_WIDTHS = 192, 256, 128  # multiples of the widest microkernel's
DEEPEST_BLOCK = 384  # as deep as the microkernels go at once. A float32 panel then takes at most 384 KB of L2.
MOST_SUMS = 144 << 10  # elements of all of a tile's accumulators, which share L2 with the panel
MOST_ROWS = 768
LEAST_DEPTH_SWAPPED = 128  # With fewer terms, transposing a result costs more than it saves.


@dataclass(frozen=True)
class PanelSchedule:
    products: Products  # The right operands are packed.
    is_swapped: bool  # The results are contiguous along the rows of `products`.

    @property
    def label(self) -> str:
        return "product_swapped" if self.is_swapped else "product"

    @property
    def kernel(self) -> KernelIR:
        return self.products.kernel

    @property
    def width(self) -> Size:
        """Of a panel. All are about equally wide, so that threads get equal work."""
        columns = extent_of(self.products.columns)
        if not isinstance(columns, int):
            return _rounded_up(
                sizes.maximum(ceildiv(columns, sizes.maximum(ceildiv(columns, WIDEST_PANEL), 1)), 1), VECTOR
            )
        even = _rounded_up(ceildiv(columns, ceildiv(columns, WIDEST_PANEL)), VECTOR)
        return next((width for width in FASTEST_WIDTHS if columns % width == 0), even)

    @property
    def widest(self) -> int:
        return self.width if isinstance(self.width, int) else WIDEST_PANEL

    @property
    def rows_of_a_task(self) -> int:
        """Whole vectors, if a left operand is computed with vectors along the rows, as for a weight's gradient."""
        kernel, lefts = self.kernel, (pair[0] for product in self.products.products for pair in product.pairs)
        sources = (largest_source(kernel, ref) for ref in lefts if not isinstance(kernel.body[ref], Load))
        is_across = any(op and runs_along(op, axis) for op in sources for axis in self.products.rows[-1:])
        return VECTOR if is_across else ROWS_OF_A_TASK

    @property
    def most_rows(self) -> int:
        """Of a run."""
        rows, fit = extent_of(self.products.rows), MOST_SUMS // (self.widest * len(self.products.products))
        most = min(fit, MOST_ROWS) // self.rows_of_a_task * self.rows_of_a_task
        return min(most, _rounded_up(rows, self.rows_of_a_task)) if isinstance(rows, int) else most

    @property
    def plain_store(self) -> Store | None:
        """The only effect, if it just stores the sums in rows that a microkernel can write as it finishes them.

        That saves a pass, in which nothing would overlap with the waits for memory.
        """
        products, (first, *others) = self.products, (self.kernel.body[ref] for ref in outer_effects(self.kernel))
        if others or type(first) is not Store or first.args != tuple(self.kernel.contracts) or not products.rows:
            return None
        pitch, lines = first.index.coefficient(products.rows[-1]), (*products.rows, *products.columns)
        start = first.index - flatten(products.rows) * pitch - flatten(products.columns)
        fills_vectors = sizes.exact_quotient(extent_of(products.columns), VECTOR) is not None
        is_plain = self.kernel.along(start).isdisjoint(lines) and first.buffer not in self.kernel.overwritten
        return first if fills_vectors and is_plain and start.is_affine else None


def work_of(products: Products) -> Size:
    """In the time of one pointwise element, a core does about 16 multiplications, or reads 4 terms."""
    batch, rows, columns = map(extent_of, (products.batch, products.rows, products.columns))
    depth = sizes.total(extent_of(product.axes) for product in products.products)
    for_each_term = sizes.add(sizes.mul(rows, columns), sizes.mul(sizes.add(rows, columns), 4))
    return sizes.floordiv(sizes.product([batch, depth, for_each_term]), 16)


def _rounded_up(size: Size, multiple: int) -> Size:
    return sizes.mul(ceildiv(size, multiple), multiple)


def block_of(depth: tuple[Axis, ...]) -> int:
    """How many terms are summed at a time. It holds whole runs of the innermost axis, if that is short."""
    total, innermost = extent_of(depth), depth[-1].extent
    unit = math.lcm(VECTOR, innermost) if len(depth) > 1 and isinstance(innermost, int) else VECTOR
    unit = unit if 0 < unit <= DEEPEST_BLOCK else VECTOR
    if not isinstance(total, int):
        return DEEPEST_BLOCK // unit * unit
    return _rounded_up(-(-total // -(-total // (DEEPEST_BLOCK // unit * unit))), unit)


def choose_panels(products: Products, ask: Questions) -> PanelSchedule:
    return (
        PanelSchedule(products.transposed(), True) if _swapping_pays(products, ask) else PanelSchedule(products, False)
    )


def _swapping_pays(products: Products, ask: Questions) -> bool:
    """Reading a large weight in place overlaps with multiplying, and packing it does not.

    So with few rows it is cheaper to pack those, and to transpose the result.
    """
    rows, columns = extent_of(products.rows), extent_of(products.columns)
    if sizes.typical(extent_of(products.products[0].axes)) < LEAST_DEPTH_SWAPPED:
        return False
    most = min(columns - 1, WIDEST_PANEL) if isinstance(columns, int) else 4 * VECTOR
    return ask.at_most(rows, most)
