"""Do what follows a kernel's products, for a rectangle of results whose sums lie in scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from fuser.groups.buffer import Buffer
from fuser.kernel.body import Body
from fuser.kernel.extraction import Extraction
from fuser.kernel.ir import Derivation, KernelIR, Load, Ref, Store
from fuser.kernel.products import outer_effects
from fuser.kernel.tiling import runs_along
from fuser.loops.expressions import Address, Extent, Operand
from fuser.loops.ir import Stage
from fuser.symbolic import sizes
from fuser.symbolic.index import Index, flatten
from fuser.symbolic.sizes import Size
from fuser.targets.c.products.schedule import VECTOR
from fuser.targets.c.products.spans import BlockScope, Span, at_position, write_rectangle


def write_effects(
    task: BlockScope, outer: Span, inner: Span, sums: Mapping[Ref, Buffer], pitch: int, skipped: Operand = 0
) -> None:
    """Each buffer holds a product's sums for the rectangle, in lines that are `pitch` apart, after `skipped` others."""
    kernel = _after_products(task.kernel, sums, flatten(outer.axes) * pitch + flatten(inner.axes))
    origin = task.build.let("origin", (outer.start - skipped) * pitch + inner.start)
    write_rectangle(task, kernel, outer, inner, dict.fromkeys(sums.values(), origin))


def turned_pitch(most_rows: int) -> int:
    return -(-most_rows // VECTOR) * VECTOR + VECTOR


def write_turned_effects(
    task: BlockScope, rows: Span, columns: Span, sums: Mapping[Ref, Buffer], pitch: int, turned: Mapping[Ref, Buffer]
) -> None:
    """With vectors along the rows. Each of `turned` has room for `VECTOR` lines of `turned_pitch`."""
    build, across = task.build, turned_pitch(rows.most)
    with build.loop("done", 0, columns.length, VECTOR) as done:
        for ref, tile in turned.items():
            build.stage(Stage(tile, across, sums[ref], done, Extent(pitch), Extent(VECTOR), rows.length))
        write_effects(task, columns.part(build, done, VECTOR), rows, turned, across)


def lines_of_effects(task: BlockScope, rows: Span, columns: Span) -> list[tuple[Address, Size]]:
    """Where the rectangle starts in the results and in any residual, and the bytes from one row to the next.

    It guesses that the columns are adjacent and the rows evenly spaced, and so is only good for prefetching.
    """
    kernel, build = task.kernel, task.build
    ops = [kernel.body[ref] for ref in kernel.needed_for(outer_effects(kernel), kernel.contracts.__contains__)]
    whole = [
        op
        for op in reversed(ops)
        if isinstance(op, Load | Store) and op.index.is_affine and runs_along(op, columns.axes[-1])
        if rows.axes and rows.axes[-1] in op.index.axes
    ]
    corner = at_position(at_position(task, columns.axes, columns.start), rows.axes, rows.start)
    return [
        (
            build.address(op.buffer, build.let("corner", corner.index(op.index)), is_written=isinstance(op, Store)),
            sizes.mul(op.index.coefficient(rows.axes[-1]), op.dtype.itemsize),
        )
        for op in whole
    ]


def _after_products(kernel: KernelIR, sums: Mapping[Ref, Buffer], place: Index) -> KernelIR:
    """The pointwise kernel that is left if each product's result is read from a buffer."""

    def reader(buffer: Buffer) -> Callable[[Body], Ref]:
        return lambda body: body.add(Load(dtype=buffer.dtype, index=place, buffer=buffer))

    extraction = Extraction(kernel, {ref: reader(buffer) for ref, buffer in sums.items()})
    extraction.take(outer_effects(kernel))
    return extraction.finish(Derivation.NONE, (axis for axis in kernel.axes if axis not in kernel.contracted), (), ())
