"""Reuse a kernel for dynamic sizes when the same group comes again with some of those sizes equal to 1.

Dynamo traces again whenever a dynamic size turns out to be 1. Without this, a batch of one would wait for new kernels
that are no better than those already built. A kernel is reused only if its group, with the 1s put in, lowers to the
same IR as the new group.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace

import sympy

from fuser.graph.formulas import to_formula
from fuser.graph.primitives.movement import MOVEMENT
from fuser.groups.group import OpLoweringGroup
from fuser.kernel import ir
from fuser.kernel.body import Body
from fuser.kernel.leaves import kernel_of, with_scalars
from fuser.runtime.program.records import Kernel
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index
from fuser.symbolic.sizes import Scalar
from fuser.targets.choice import CodeTarget, parameters_of

REMEMBERED = 8  # groups with the same ops and types
FEW_ELEMENTS = 1 << 14

Earlier = tuple[OpLoweringGroup, Kernel]
_lock = threading.Lock()
_earlier: dict[Hashable, deque[Earlier]] = {}


def _kind(group: OpLoweringGroup, target: CodeTarget) -> Hashable:
    """A key that a general group and its special cases have in common."""
    return target, group.label, tuple((each.buffer, len(each.strides)) for each in group.arguments)


def remember(group: OpLoweringGroup, target: CodeTarget, kernel: Kernel) -> None:
    if group.symbol_sources and not group.is_attention:
        with _lock:
            known = _earlier.setdefault(_kind(group, target), deque(maxlen=REMEMBERED))
            if all(earlier.text != group.text for earlier, _ in known):
                known.append((group, kernel))


def candidates(group: OpLoweringGroup, target: CodeTarget) -> list[Earlier]:
    with _lock:
        return list(_earlier.get(_kind(group, target), ()))


def _symbols(general: OpLoweringGroup, special: OpLoweringGroup) -> dict[sympy.Expr, Scalar] | None:
    """A guess at what each of the general group's symbols is in the special one."""
    found: dict[sympy.Expr, Scalar] = {}
    for ours, theirs in zip(general.arguments, special.arguments):
        for symbol, size in zip(general.shape(ours.value) + ours.strides, special.shape(theirs.value) + theirs.strides):
            if isinstance(symbol, sympy.Symbol):
                found.setdefault(symbol, size)
    for symbol, other in zip(
        *([each for each in group.symbol_sources if not each.is_integer] for group in (general, special))
    ):
        found[symbol] = other

    def allowed(symbol: sympy.Symbol, value: Scalar) -> bool:
        (low, high), (least, most) = general.facts.interval(symbol), special.facts.interval(value)
        is_general = value == 1 or sizes.is_symbolic(value)
        return is_general and low <= least and most <= high and general.facts.divisor_of(symbol) == 1

    complete = found.keys() == general.symbol_sources.keys() and 1 in found.values()
    return found if complete and all(allowed(*each) for each in found.items()) else None


def _stays_inside(group: OpLoweringGroup) -> bool:
    """Whether a group, with some sizes made 1, still reads only element 0 of those dimensions.

    Lowering takes that for granted. But tracing may have found two sizes equal, of which only one is now 1. The group
    would then lower as if that one were broadcast, while its own kernel would read past the end.
    """
    steps = [(op.op, group.shape(op.result), group.shape(op.inputs[0]), op.attrs) for op in group.ops if op.inputs]
    for route in (op.attrs.get("route", ()) for op in group.ops):
        steps += [(name, shape, source, dict(attrs)) for name, shape, source, attrs in route]
    for name, shape, source, attrs in steps:
        at = tuple(Index.of(Axis(number, size)) for number, size in enumerate(shape))
        if name == "reshape" and not group.facts.equal(sizes.product(shape), sizes.product(source)):
            return False
        if name == "sort" and not group.facts.at_most(sizes.product(shape), sizes.product(source)):
            return False  # Its kernel would take the top few of a row of one.
        if name == "gather":
            at = tuple(Index() if axis is None else at[axis] for axis in attrs["axes"])
        elif name in MOVEMENT:
            at = MOVEMENT[name](at, attrs, shape, source, group.facts)
        else:
            continue
        if any(size == 1 and index != Index() for index, size in zip(at, source)):
            return False
    return True


def _do_the_same(a: ir.KernelIR, b: ir.KernelIR) -> bool:
    """Whether two kernels have the same effects, whatever the order of their ops.

    A `Body` holds each op once. So when both are copied into one, equal effects get equal refs.
    """
    body, effects = Body(b.facts), []
    for kernel in (a, b):
        moved: dict[ir.Ref, ir.Ref] = {}
        for ref, op in enumerate(kernel.body):
            moved[ref] = body.copy(op, moved)
        effects.append([moved[ref] for ref in kernel.effects])
    return (a.axes, a.reduced, effects[0]) == (b.axes, b.reduced, effects[1])


def reused(group: OpLoweringGroup, earlier: Sequence[Earlier]) -> Kernel | None:
    for general, kernel in earlier:
        if (values := _symbols(general, group)) is None:
            continue
        # A kernel is vectorised along its innermost loop. If that loop now has one element, a new kernel is faster.
        loops = kernel_of(general).axes
        collapses = any(sizes.substitute(axis.extent, values) == 1 for axis in loops[-1:])
        if collapses and sizes.typical(sizes.product(group.loop_ranges)) > FEW_ELEMENTS:
            continue
        clone = general.clone(values, group.facts)
        if _stays_inside(clone) and _do_the_same(kernel_of(clone), kernel_of(group)):
            scalars = {sizes.show(symbol): to_formula(value) for symbol, value in values.items()}
            buckets = with_scalars(kernel.buckets, scalars)
            return replace(kernel, name=group.name, parameters=parameters_of(group), buckets=buckets)
    return None
