"""Check that a kernel is well formed. The tests run this on every kernel that is lowered or scheduled."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fuser.graph.primitives import dtypes
from fuser.graph.primitives.elementwise import ELEMENTWISE, Typing
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.kernel import ir
from fuser.kernel.online import PARTS
from fuser.runtime.errors import CompilerError
from fuser.symbolic.index import Indirect


def verify_kernel(kernel: ir.KernelIR) -> None:
    """Raises a `CompilerError` that shows the first op with a fault."""
    if len({axis.number for axis in kernel.axes}) < len(kernel.axes) or not kernel.reduced <= set(kernel.axes):
        raise CompilerError(f"the kernel's axes repeat, or it reduces one that it lacks\n{kernel}")
    for ref in range(len(kernel.body)):
        if fault := next(_faults(kernel, ref), None):
            raise CompilerError(f"in `{kernel.line(ref)}`, {fault}\n{kernel}")


def _faults(kernel: ir.KernelIR, ref: ir.Ref) -> Iterator[str]:
    op = kernel.body[ref]
    if not all(0 <= used < ref and not isinstance(kernel.body[used], ir.Store | ir.Assert) for used in op.uses):
        yield "an operand is not an earlier value"
    if not op.index.axes <= set(kernel.axes):
        yield "its index has an axis that the kernel lacks"
    if any(isinstance(atom, Indirect) and kernel.body[atom.value].dtype != torch.int64 for atom in op.index.atoms):
        yield "its index goes through a value that is not int64"
    types = [kernel.body[arg].dtype for arg in op.args]
    match op:
        case ir.Apply(name="select"):
            if types != [torch.bool, op.dtype, op.dtype]:
                yield "select needs a truth value, and two values of its own type"
        case ir.Apply():
            row = ELEMENTWISE[op.name]
            if len(types) != row.arity or len(set(types)) != 1 or types[0] in dtypes.HALVES:
                yield f"{op.name} needs {row.arity} operands of one type, which is not half precision"
            if op.dtype != (torch.bool if row.typing is Typing.COMPARE else types[0]):
                yield "its type does not follow from its operands'"
        case ir.Load() if op.dtype != op.buffer.dtype or types not in ([], [torch.bool]):
            yield "a load has its buffer's type, and takes at most a mask"
        case ir.Store() if types[:1] != [op.buffer.dtype]:
            yield "a store needs a value of its buffer's type"
        case ir.Store() if kernel.varies[ref] & (kernel.contracted - kernel.walked):
            yield "it varies along an axis that a product sums over"
        case ir.Assert() if types != [torch.bool]:
            yield "it needs a truth value"
        case ir.Reduce():
            if op.kind not in (*REDUCTIONS, *PARTS) or types not in ([op.dtype], [op.dtype] * PARTS.get(op.kind, 1)):
                yield "it is not a known reduction of operands of its own type"
            if not op.axes or not op.axes <= set(kernel.axes):
                yield "it must reduce some of the kernel's axes"
            if op.axes not in (kernel.reduced, kernel.crossed):
                yield "it reduces in a third way, neither along the rows nor as the others do across them"
        case ir.Contract():
            if not types or len(types) % 2 or len(set(types)) != 1 or op.dtype != dtypes.working(types[0]):
                yield "a product needs pairs of operands of one type, and sums them in at least 32 bits"
            if not op.axes or not op.axes <= set(kernel.axes) - kernel.reduced:
                yield "it must sum over some of the kernel's axes, which no reduction does"
        case ir.Scan() if op.index.axes != kernel.reduced or (set(types) != {op.dtype} and op.kind != "user"):
            yield "a scan runs over a whole row, on operands of its own type"
        case ir.Part() if op.position >= _count_of_parts(kernel.body[op.args[0]]):
            yield "its operand has no such part"


def _count_of_parts(op: ir.Op) -> int:
    if isinstance(op, ir.UserScan):
        return len(op.args)
    return 2 if isinstance(op, ir.Sort) else PARTS.get(op.kind, 0) if isinstance(op, ir.Reduce) else 0
