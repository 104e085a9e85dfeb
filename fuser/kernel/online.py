"""Fold a reduction that depends on another into the same sweep, for rows that are too long to keep at hand.

Both rules read the kernel IR, so a user's own spelling gets them too.

    softmax(x)   (m, s) with m = max(x) and s = sum(exp(x - m))
    moments(x)   (n, mean, m2) with m2 = sum((x - mean)**2), by Welford's method

From the moments follow both sum((x - c)**2) and sum(x - c), for any c.
"""

from __future__ import annotations

from collections.abc import Collection

import torch

from fuser.kernel.body import Body
from fuser.kernel.ir import Apply, KernelIR, Op, Part, Reduce, Ref

PARTS = {"softmax": 2, "moments": 3}  # how many results each kind has


def _difference(kernel: KernelIR, op: Op, *wrappers: str) -> tuple[Ref, Ref] | None:
    """`(x, c)` if `op` is a float32 sum of `wrapper(x - c)`, with one `c` for the whole row."""
    if not (isinstance(op, Reduce) and op.kind == "sum" and op.dtype == torch.float32):
        return None
    term = kernel.body[op.args[0]]
    if not (isinstance(term, Apply) and term.name in wrappers and len(set(term.args)) == 1):
        return None
    match kernel.body[term.args[0]]:
        case Apply(name="sub", args=(x, centre)) if not kernel.varies[centre] & kernel.reduced:
            return x, centre
    return None


def _sums_distances(kernel: KernelIR, op: Op, operands: Collection[tuple[Ref, Ref]]) -> tuple[Ref, Ref] | None:
    """`(x, c)` if `op` is a sum of `x - c`, and that pair is among `operands`."""
    if isinstance(op, Reduce) and op.kind == "sum":
        match kernel.body[op.args[0]]:
            case Apply(name="sub", args=(x, centre)) if (x, centre) in operands:
                return x, centre
    return None


def _reduces(op: Op, kind: str, x: Ref) -> bool:
    return isinstance(op, Reduce) and op.kind == kind and op.args == (x,)


def fold_dependent_reductions(kernel: KernelIR, kinds: Collection[str] = PARTS) -> KernelIR:
    softmax_parts: dict[Ref, tuple[Ref, int]] = {}
    variances: dict[Ref, tuple[Ref, Ref]] = {}
    for ref, op in enumerate(kernel.body):
        if (found := _difference(kernel, op, "exp", "exp_nonpositive")) and _reduces(
            kernel.body[found[1]], "max", found[0]
        ):
            softmax_parts |= {found[1]: (found[0], 0), ref: (found[0], 1)}
        # Welford's method turns an infinite x into NaN. So does the original, when its centre comes from sum(x).
        elif (found := _difference(kernel, op, "mul")) and any(
            _reduces(kernel.body[each], "sum", found[0]) for each in kernel.needed_for([found[1]])
        ):
            variances[ref] = found

    softmax_parts = softmax_parts if "softmax" in kinds else {}
    variances = variances if "moments" in kinds else {}
    if not softmax_parts and not variances:
        return kernel

    body = Body(kernel.facts)
    moved: dict[Ref, Ref] = {}

    def part(kind: str, x: Ref, position: int) -> Ref:
        whole = body.add(Reduce(dtype=torch.float32, args=(moved[x],), kind=kind, axes=kernel.reduced))
        return body.add(Part(dtype=torch.float32, args=(whole,), position=position))

    for ref, op in enumerate(kernel.body):
        if ref in softmax_parts:
            moved[ref] = part("softmax", *softmax_parts[ref])
        elif found := variances.get(ref) or _sums_distances(kernel, op, variances.values()):
            x, centre = found
            count, mean, m2 = (part("moments", x, position) for position in range(3))
            shift = body.compute("sub", mean, moved[centre])
            total = body.compute("mul", shift, count)
            moved[ref] = body.compute("fma", total, shift, m2) if ref in variances else total
        else:
            moved[ref] = body.copy(op, moved)
    return body.finish(kernel)
