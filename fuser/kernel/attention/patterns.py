"""Common forms of a walk's arithmetic, for which a schedule can save instructions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from fuser.kernel.attention.walk import Walk
from fuser.kernel.ir import Apply, Assert, Below, Contract, KernelIR, Load, Position, Reduce, Ref, Scatter
from fuser.symbolic.index import Axis, Indirect


def exponential_of(walk: Walk) -> Ref | None:
    """The op that is `exp(scores - max(top, least))`, where `top` is the maximum of those very scores."""
    body = walk.kernel.body
    for ref, op in enumerate(body if walk.top is not None else ()):
        match body[op.args[0]] if isinstance(op, Apply) and op.name == "exp_nonpositive" else None:
            case Apply(name="sub", args=(scores, shift)) if isinstance(bounded := body[shift], Apply):
                if bounded.name == "maximum" and bounded.args[0] == walk.top and body[walk.top].args == (scores,):
                    return ref
    return None


class ScoreScaling(NamedTuple):
    """The scores are `scaled`, which is `unscaled` multiplied or divided by a number that is the same for them all."""

    exponential: Ref
    scaled: Ref
    name: str  # "mul" or "div"
    unscaled: Ref
    scale: Ref


def scaling_of(walk: Walk, masks: Mapping[Ref, bool]) -> ScoreScaling | None:
    """Where the `masks` have the given values."""
    kernel, exponential = walk.kernel, exponential_of(walk)
    if exponential is None or walk.top is None:
        return None

    def truth(ref: Ref) -> bool | None:
        match kernel.body[ref]:
            case Apply(name="not", args=(operand,)) if (known := truth(operand)) is not None:
                return not known
            case Apply(name="and" | "or", args=(a, b)) if truth(a) == truth(b):
                return truth(a)
        return masks.get(ref)

    (ref,) = kernel.body[walk.top].args
    while isinstance(op := kernel.body[ref], Apply) and op.name == "select" and truth(op.args[0]) is not None:
        ref = op.args[1 if truth(op.args[0]) else 2]
    if isinstance(op, Apply) and op.name in ("mul", "div"):
        for unscaled, scale in (op.args, op.args[::-1])[: 2 if op.name == "mul" else 1]:
            if kernel.varies[scale] <= set(walk.batch) and _is_plain(kernel, scale):
                return ScoreScaling(exponential, ref, op.name, unscaled, scale)
    return None


def _is_plain(kernel: KernelIR, ref: Ref) -> bool:
    return not any(isinstance(kernel.body[each], Contract | Reduce) for each in kernel.needed_for([ref]))


class RelativeLookup(NamedTuple):
    """A table that is indexed by a function of `position - row`, as a relative bias is.

    Such a function is usually constant on either side of a band around the diagonal.
    """

    row: Axis
    refs: tuple[Ref, ...]  # the table's indices, and their checks


def relative_lookup_of(walk: Walk) -> RelativeLookup | None:
    """The position is that along the innermost walked axis."""
    kernel, along = walk.kernel, walk.walked[-1]
    places = {atom.value for op in kernel.body for atom in op.index.atoms if isinstance(atom, Indirect)}
    checks = {op.args[isinstance(op, Scatter)] for op in kernel.body if isinstance(op, Assert | Scatter)}

    def is_relative(ref: Ref, row: Axis) -> bool:
        if not {row, along} <= kernel.varies[ref] <= {row, along, *walk.batch} or not _is_plain(kernel, ref):
            return False
        needed = (each for each in kernel.needed_for([ref]) if kernel.varies[each] & {row, along})
        return all(
            not isinstance(op, Load)
            and op.index.is_affine
            and op.index.coefficient(row) == -op.index.coefficient(along)
            for op in map(kernel.body.__getitem__, needed)
            if isinstance(op, Load | Position | Below)
        )

    for row in walk.rows:
        if any(is_relative(ref, row) for ref in places):
            return RelativeLookup(row, tuple(ref for ref in sorted(places | checks) if is_relative(ref, row)))
    return None
