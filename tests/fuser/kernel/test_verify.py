"""Each of the kernel verifier's rules can fail, and shows the op that breaks it."""

from dataclasses import replace

import pytest
import torch
from kernel_text import kernel

from fuser.kernel import ir
from fuser.kernel.verify import verify_kernel
from fuser.runtime.errors import CompilerError
from fuser.symbolic.index import Axis, Index

STRANGER = Axis(9, 5)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (ir.Apply, {"args": (7,)}, "not an earlier value"),
        (ir.Apply, {"args": (0, 0)}, r"in `v1: f32 = exp\(v0, v0\)`, exp needs 1 operands"),
        (ir.Apply, {"dtype": torch.float64}, "does not follow from its operands"),
        (ir.Load, {"index": Index.of(STRANGER)}, "an axis that the kernel lacks"),
        (ir.Load, {"dtype": torch.int32}, "its buffer's type"),
        (ir.Reduce, {"axes": frozenset([STRANGER])}, "some of the kernel's axes"),
        (ir.Reduce, {"kind": "mean"}, "not a known reduction"),
        (ir.Store, {"args": ()}, "a store needs a value"),
    ],
)
def test_a_fault_is_named(kind, change, message):
    verify_kernel(good := kernel("x: f32[6, 100]", "e = exp(x)", "y = sum(e, axes=[1])", "return y"))
    body = tuple(replace(op, **change) if isinstance(op, kind) else op for op in good.body)
    with pytest.raises(CompilerError, match=message):
        verify_kernel(replace(good, body=body))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (ir.Contract, {"args": (0,)}, "needs pairs of operands"),
        (ir.Contract, {"dtype": torch.bfloat16}, "in at least 32 bits"),
        (ir.Contract, {"axes": frozenset([STRANGER])}, "must sum over some of the kernel's axes"),
        (ir.Store, {"args": (0,)}, "varies along an axis that a product sums over"),
    ],
)
def test_a_fault_in_a_product_is_named(kind, change, message):
    verify_kernel(good := kernel("x: f32[6, 8], w: f32[8, 7]", "y = mm(x, w)", "return y", products="generated"))
    body = tuple(replace(op, **change) if isinstance(op, kind) else op for op in good.body)
    with pytest.raises(CompilerError, match=message):
        verify_kernel(replace(good, body=body))
