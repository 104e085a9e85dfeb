"""Turn a kernel into a sequence of kernels, one or two for each sweep, with the rows' totals in workspaces between.

It serves rows whose memory is interleaved. In a channels-last group norm, a row is 10 neighbouring channels at every
pixel. Walking one row reads 20 bytes here and there, while walking all 320 channels as columns reads whole lines:

    for each channel: reduce over the pixels          the row's outer axes
    for each group:   reduce over its channels        the row's inner axis, which is little work
    for each channel and pixel: normalise
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from fuser.kernel import sweeps
from fuser.kernel.axes import merge_axes, order_axes
from fuser.kernel.body import Body
from fuser.kernel.extraction import Extraction, Workspace
from fuser.kernel.ir import Derivation, KernelIR, Part, Reduce, Ref
from fuser.kernel.online import PARTS, fold_dependent_reductions
from fuser.symbolic.index import Axis
from fuser.symbolic.sizes import product, typical

SHORT_RUN = 128  # bytes: a cache line on a GPU, and two on a CPU
TALL = 256  # rows, beside which a partial result for each column is little to write


def interleaved_axes(kernel: KernelIR) -> list[Axis]:
    """The row's innermost axis, if it is short and the next row's elements follow it in memory."""
    if len(kernel.reduced) < 2 or len(kernel.axes) < 3:
        return []
    *_, outer, inner = kernel.axes
    if inner not in kernel.reduced or outer in kernel.reduced or not isinstance(inner.extent, int):
        return []
    large = kernel.largest_accesses
    is_interleaved = all(
        (op.index.coefficient(inner), op.index.coefficient(outer)) == (1, inner.extent)
        and inner.extent * op.dtype.itemsize < 2 * SHORT_RUN
        for op in large
    )
    return [inner] if large and is_interleaved else []


def batch_axes(kernel: KernelIR) -> list[Axis]:
    """The outermost reduced axis of tall columns, if some operand changes along it and along no other reduced axis.

    A weight's gradient sums over samples and pixels, and reads each sample's statistics. If samples are summed last,
    those reads leave the loop over the pixels.
    """
    reduced = [axis for axis in kernel.axes if axis in kernel.reduced]
    if len(reduced) < 2 or typical(product(axis.extent for axis in reduced[1:])) < TALL:
        return []
    per_sample = (op for op in kernel.accesses if kernel.along(op.index) & kernel.reduced == {reduced[0]})
    return reduced[:1] if any(kernel.along(op.index) - kernel.reduced for op in per_sample) else []


def can_regroup(kernel: KernelIR) -> bool:
    """The closing effects will run before the last sweep does, so they must not change what it reads.

    A kernel is regrouped only once. With sizes that are not known, the variants of all its parts multiply.
    """
    if kernel.derivation is Derivation.REGROUPED or kernel.scans or kernel.crossed:
        return False
    return any(isinstance(op, Reduce) for op in kernel.body) and not sweeps.closing_clobbers(kernel)


def sweep_by_sweep(kernel: KernelIR, later: Collection[Axis] = ()) -> list[KernelIR]:
    """`later` are the row's axes that are reduced last, by a small kernel of their own."""
    # A softmax's results are not a state that can be merged further, so only moments are folded.
    kernel = fold_dependent_reductions(kernel, ["moments"] if later else PARTS)
    outer = kernel.reduced.difference(later)
    rows = [axis for axis in kernel.axes if axis not in kernel.reduced]
    columns = [axis for axis in kernel.axes if axis not in outer]
    every_sweep, kernels = sweeps.sweeps_of(kernel), list[KernelIR]()
    last_reducing = [sweep for sweep in every_sweep if sweep.reductions][-1]
    given: dict[Ref, Callable[[Body], Ref]] = {}  # loads of the totals so far
    workspaces: list[Workspace] = []

    def spill(body: Body, results: Sequence[Ref], name: str, axes: Sequence[Axis]) -> list[Workspace]:
        stem = kernel.derivation.value + name  # Both parts of a crossing kernel may be regrouped.
        made = [Workspace(f"{stem}{position}", body.dtype(ref), axes) for position, ref in enumerate(results)]
        for workspace, result in zip(made, results):
            workspace.store(body, result)
        workspaces.extend(made)
        return made

    for sweep in every_sweep:
        part, axes, reduced = Extraction(kernel, dict(given)), list(kernel.axes), outer
        part.take(sweeps.element_roots(kernel, sweep))
        operands = {ref: [part.moved[kernel.body[ref].args[0]]] for ref in sweep.reductions}
        if later and sweep.reductions:
            states = {
                ref: spill(part.body, _reduce(kernel, ref, part.body, args, outer), f"state{ref}", columns)
                for ref, args in operands.items()
            }
            kernels.append(part.finish(Derivation.REGROUPED, axes, reduced, workspaces))
            part, axes, reduced = Extraction(kernel, dict(given)), columns, frozenset(later)
            operands = {ref: [workspace.load(part.body) for workspace in state] for ref, state in states.items()}
        for ref, args in operands.items():
            results = _reduce(kernel, ref, part.body, args, reduced)
            part.moved |= {user: results[position] for user, position in _results_of(kernel, ref).items()}
            if sweep is not every_sweep[-1]:
                totals = spill(part.body, results, f"total{ref}", rows)
                given |= {user: totals[position].load for user, position in _results_of(kernel, ref).items()}
        if sweep is last_reducing:
            part.take(sweeps.closing_effects(kernel))
        kernels.append(part.finish(Derivation.REGROUPED, axes, reduced, workspaces))
    return [order_axes(merge_axes(each)) for each in kernels]


def _reduce(kernel: KernelIR, ref: Ref, body: Body, args: Sequence[Ref], axes: frozenset[Axis]) -> list[Ref]:
    """Add a reduction like the one at `ref`, and return its results."""
    op = kernel.body[ref]
    assert isinstance(op, Reduce)
    whole = body.add(replace(op, args=tuple(args), axes=axes))
    if op.kind not in PARTS:
        return [whole]
    return [body.add(Part(dtype=op.dtype, args=(whole,), position=position)) for position in range(PARTS[op.kind])]


def _results_of(kernel: KernelIR, ref: Ref) -> dict[Ref, int]:
    """The ops that stand for a reduction's results, each with its result's position."""
    parts = {user: op.position for user, op in enumerate(kernel.body) if isinstance(op, Part) and op.args == (ref,)}
    return parts or {ref: 0}
