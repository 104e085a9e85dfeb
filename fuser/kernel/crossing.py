"""Kernels that reduce two ways: along rows, and across them, as a norm's input and weight gradients do.

A reduction across rows is finished only when every row is, so nothing but late effects may use it. Each function here
turns such a kernel into two ordinary ones, with workspaces between them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from fuser.groups.buffer import Buffer
from fuser.kernel import sweeps
from fuser.kernel.axes import tidy_loops
from fuser.kernel.body import Body
from fuser.kernel.ir import KernelIR, Load, Op, Partial, Reduce, Ref, Store
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, flatten
from fuser.symbolic.sizes import Size


def _reductions(kernel: KernelIR, crossing: bool) -> dict[Ref, Reduce]:
    ops = ((ref, op) for ref, op in enumerate(kernel.body) if isinstance(op, Reduce))
    return {ref: op for ref, op in ops if (op.axes != kernel.reduced) == crossing}


def _late_effects(kernel: KernelIR) -> list[Ref]:
    crossing = _reductions(kernel, crossing=True)
    return [ref for ref in kernel.effects if not crossing.keys().isdisjoint(kernel.needed_for([ref]))]


def _part(
    kernel: KernelIR,
    effects: Iterable[Ref],
    added: Sequence[Op] = (),
    given: dict[Ref, Callable[[Body], Ref]] | None = None,
) -> KernelIR:
    """With only these of its effects, and the `added` ones. The `given` values are got in another way."""
    body, moved, given = Body(kernel.facts), dict[Ref, Ref](), given or {}
    roots = [*effects, *(ref for op in added for ref in op.args)]
    for ref in kernel.needed_for(roots, given.__contains__):
        moved |= {used: given[used](body) for used in kernel.body[ref].uses if used in given}
        moved[ref] = body.copy(kernel.body[ref], moved)
    for op in added:
        body.copy(op, moved)
    return body.finish(kernel)


def _with_workspaces(kernel: KernelIR, buffers: Iterable[Buffer], axes: Sequence[Axis]) -> KernelIR:
    count = sizes.product(axis.extent for axis in axes)
    return replace(kernel, elements={**kernel.elements, **dict.fromkeys(buffers, count)}, reach=kernel.reach | {count})


def _workspaces(reductions: dict[Ref, Reduce]) -> dict[Ref, Buffer]:
    return {ref: Buffer(f"passed{ref}", op.dtype, fresh=True, workspace=True) for ref, op in reductions.items()}


def summed_rows(kernel: KernelIR) -> list[Axis]:
    return [axis for axis in kernel.axes if axis in kernel.crossed and axis not in kernel.reduced]


def takes_whole_rows(kernel: KernelIR) -> bool:
    """As a loss does, after it has normalised them."""
    return kernel.crossed >= kernel.reduced


def in_one_pass(kernel: KernelIR, strips: Size | None) -> tuple[KernelIR, KernelIR]:
    """The first does the rows and leaves partial results, and the second combines those.

    There is one partial result for each of `strips`, which is then the first kernel's first axis, or else for each row.
    If `takes_whole_rows`, those are ordinary reductions, and any schedule serves.
    """
    crossing, late = _reductions(kernel, crossing=True), _late_effects(kernel)
    strip = [] if strips is None else [Axis(max(axis.number for axis in kernel.axes) + 1, strips)]
    summed = [axis for axis in strip or summed_rows(kernel) if axis.extent != 1]
    kept = sorted((axis for axis in kernel.axes if axis not in kernel.crossed), key=kernel.reduced.__contains__)
    buffers, place = _workspaces(crossing), flatten([*summed, *kept])
    kernel = _with_workspaces(kernel, buffers.values(), [*summed, *kept])

    def partial(ref: Ref) -> Op:
        op = crossing[ref]
        return Partial(dtype=op.dtype, args=op.args, index=place, buffer=buffers[ref], kind=op.kind)

    def combined(ref: Ref) -> Callable[[Body], Ref]:
        def get(body: Body) -> Ref:
            loaded = body.add(Load(dtype=crossing[ref].dtype, index=place, buffer=buffers[ref]))
            return body.add(replace(crossing[ref], args=(loaded,), axes=frozenset(summed))) if summed else loaded

        return get

    early = [ref for ref in kernel.effects if ref not in late]
    if takes_whole_rows(kernel):
        body = (
            replace(crossing[ref], axes=kernel.reduced) if ref in crossing else op for ref, op in enumerate(kernel.body)
        )
        stores = [Store(dtype=each.dtype, args=(ref,), index=place, buffer=each) for ref, each in buffers.items()]
        first = _part(replace(kernel, body=tuple(body)), early, stores)
    else:
        first = _part(kernel, early, list(map(partial, crossing)))
    second = _part(kernel, late, given={ref: combined(ref) for ref in crossing})
    second = replace(second, axes=(*summed, *kept), reduced=frozenset(summed))
    return replace(first, axes=(*strip, *kernel.axes)), tidy_loops(second)


def in_two_passes(kernel: KernelIR) -> tuple[KernelIR, KernelIR]:
    """The first only reduces the rows. The second does the rest, and reduces across them."""
    along, late = _reductions(kernel, crossing=False), _late_effects(kernel)
    rows = [axis for axis in kernel.axes if axis not in kernel.reduced]
    buffers, place = _workspaces(along), flatten(rows)
    kernel = _with_workspaces(kernel, buffers.values(), rows)

    def loaded(ref: Ref) -> Callable[[Body], Ref]:
        return lambda body: body.add(Load(dtype=along[ref].dtype, index=place, buffer=buffers[ref]))

    for_rows = [ref for ref in sweeps.closing_effects(kernel) if ref not in late]
    second = _part(kernel, (ref for ref in kernel.effects if ref not in for_rows), given={r: loaded(r) for r in along})
    wanted = {op.buffer for op in second.accesses}
    stores = [
        Store(dtype=each.dtype, args=(ref,), index=place, buffer=each)
        for ref, each in buffers.items()
        if each in wanted
    ]
    return tidy_loops(_part(kernel, for_rows, stores)), tidy_loops(replace(second, reduced=kernel.crossed))
