"""Do what follows a kernel's products, for a rectangle of results whose sums lie in scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from fuser.groups.buffer import Buffer
from fuser.kernel.body import Body
from fuser.kernel.extraction import Extraction
from fuser.kernel.ir import Derivation, KernelIR, Load, Ref
from fuser.kernel.products import outer_effects
from fuser.symbolic.index import Index, flatten
from fuser.targets.c.products.spans import BlockScope, Span, write_rectangle


def write_effects(task: BlockScope, outer: Span, inner: Span, sums: Mapping[Ref, Buffer], pitch: int) -> None:
    """Each buffer holds a product's sums for the rectangle, in lines that are `pitch` apart."""
    kernel = _after_products(task.kernel, sums, flatten(outer.axes) * pitch + flatten(inner.axes))
    origin = task.build.let("origin", outer.start * pitch + inner.start)
    write_rectangle(task, kernel, outer, inner, dict.fromkeys(sums.values(), origin))


def _after_products(kernel: KernelIR, sums: Mapping[Ref, Buffer], place: Index) -> KernelIR:
    """The pointwise kernel that is left if each product's result is read from a buffer."""

    def reader(buffer: Buffer) -> Callable[[Body], Ref]:
        return lambda body: body.add(Load(dtype=buffer.dtype, index=place, buffer=buffer))

    extraction = Extraction(kernel, {ref: reader(buffer) for ref, buffer in sums.items()})
    extraction.take(outer_effects(kernel))
    return extraction.finish(Derivation.NONE, (axis for axis in kernel.axes if axis not in kernel.contracted), (), ())
