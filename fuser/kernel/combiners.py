"""The function of a scan that the user has written: its making, and what schedules ask about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.groups.buffer import Buffer
from fuser.kernel.body import Body
from fuser.kernel.ir import Apply, Cast, Combiner, Constant, KernelIR, Load, Part, Ref, Store, UserScan

CHEAP = 4  # instructions. Such an op costs little more in float64.


def combiner_of(kernel: KernelIR, given: Sequence[Buffer | None], returned: Sequence[Buffer]) -> Combiner:
    """`kernel` loads the one element of each buffer in `given`, and stores that of each in `returned`."""
    loads = {op.buffer: ref for ref, op in enumerate(kernel.body) if isinstance(op, Load)}
    stored = {op.buffer: op.args[0] for op in kernel.body if isinstance(op, Store)}
    parameters = tuple(loads.get(buffer) if buffer else None for buffer in given)
    return _named(kernel, parameters, tuple(stored[buffer] for buffer in returned))


def _named(kernel: KernelIR, parameters: tuple[Ref | None, ...], results: tuple[Ref, ...]) -> Combiner:
    given, returned = (", ".join("_" if ref is None else f"v{ref}" for ref in refs) for refs in (parameters, results))
    steps = [kernel.line(ref) for ref in kernel.needed_for(results, parameters.__contains__)]
    text = f"{{{given} -> {'; '.join([*steps, returned])}}}"
    return Combiner(kernel, tuple(kernel.body[ref].dtype for ref in results), parameters, results, text)


def carried_terms(kernel: KernelIR, scan: Ref) -> list[int]:
    """The terms whose running values its used results need. In `h = a * h + b`, the product of the `a`s is not one."""
    combiner = kernel.user_scans[scan].combiner
    earlier = combiner.parameters[: len(combiner.results)]
    found, more = set[int](), {op.position for op in kernel.body if isinstance(op, Part) and op.args == (scan,)}
    while more:
        found |= more
        needed = combiner.kernel.needed_for(combiner.results[position] for position in found)
        more = {position for position, ref in enumerate(earlier) if ref in needed} - found
    return sorted(found)


def in_float64(kernel: KernelIR) -> KernelIR:
    """With its scans' float32 states in float64, or else `kernel` itself if it has none.

    Eager combines as a tree, so its error hardly grows with the length. That of a walk in float32 would.
    """
    narrow = {ref: op for ref, op in kernel.user_scans.items() if torch.float32 in op.combiner.types}
    wide = {combiner: _widened(combiner) for combiner in {op.combiner for op in narrow.values()}}
    body = (
        replace(op, combiner=wide[op.combiner]) if isinstance(op, UserScan) and ref in narrow else op
        for ref, op in enumerate(kernel.body)
    )
    return replace(kernel, body=tuple(body)) if narrow else kernel


def _widened(combiner: Combiner) -> Combiner:
    """Functions such as `exp` stay in float32. It is the additions to a large total that lose the digits."""
    body, moved = Body(combiner.kernel.facts), dict[Ref, Ref]()

    def wide(ref: Ref) -> Ref:
        return body.cast(ref, torch.float64) if body.dtype(ref) == torch.float32 else ref

    for ref, op in enumerate(combiner.kernel.body):
        args = [moved[arg] for arg in op.args]
        match op:
            case Load() | Constant() if op.dtype == torch.float32:
                moved[ref] = body.add(replace(op, dtype=torch.float64))
            case Cast():
                moved[ref] = wide(body.cast(args[0], op.dtype))
            case Apply(name="select"):
                moved[ref] = body.select(*args)
            case Apply() if ELEMENTWISE[op.name].cost <= CHEAP:
                moved[ref] = body.compute(op.name, *args)
            case _:
                narrowed = {arg: body.cast(moved[arg], combiner.kernel.body[arg].dtype) for arg in op.args}
                moved[ref] = args[0] if isinstance(op, Store) else wide(body.copy(op, narrowed))
    parameters = tuple(None if ref is None else moved[ref] for ref in combiner.parameters)
    kernel = replace(combiner.kernel, body=tuple(body.ops))
    return _named(kernel, parameters, tuple(moved[ref] for ref in combiner.results))
