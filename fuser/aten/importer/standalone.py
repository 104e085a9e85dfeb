"""Ops that cost little as calls of PyTorch, imported by other means for a program that is to run without it.

They are no rules, since they have no result, or one that depends on their operand's strides.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.aten.rules import Unfusible
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size

aten = torch.ops.aten


def assert_scalar(state: ImportState, node: fx.Node, holds: Scalar, assert_msg: str) -> None:
    state.b.require_as_said(holds, assert_msg)


def as_strided(state: ImportState, node: fx.Node, x: Traced, *layout: Any, **named: Any) -> Traced:
    """Pooling uses it only to restate the strides of dimensions of size 1. That needs no memory."""
    b, buffers, example, whole = state.b, state.buffers, node.meta["val"], x.view_of or x
    given, wanted = buffers.like(x.example), buffers.like(example)
    if not (buffers.can_fuse(example) and sizes.symbols_of((wanted.shape, wanted.strides)) <= state.bound):
        raise Unfusible("kernels cannot read it")
    if (given.shape, _steps(given), buffers.offset(x.example)) == (
        wanted.shape,
        _steps(wanted),
        buffers.offset(example),
    ):
        return Traced(example, x.pure, None, whole, node in state.escaping, b.origin)

    is_placed = named.get("storage_offset", (*layout, None)[2]) is not None
    if is_placed and whole.pure.memory.op == "input":
        raise Unfusible("it counts from the start of an argument's storage, which the program does not see")
    offset = sizes.sub(buffers.offset(example), buffers.offset(whole.example))
    last = sizes.add(offset, _reach(wanted))
    if not (b.facts.at_most(0, offset) and b.facts.at_most(last, _reach(buffers.like(whole.example)))):
        raise Unfusible("it may reach outside its operand")
    base = buffers.in_memory(whole)
    wanted.base = base.memory
    return Traced(example, view := b.append("view", [base], [wanted], offset=offset).output, view)


def _steps(x: Value) -> list[Size]:
    """The strides that lead to an element."""
    return [stride for size, stride in zip(x.shape, x.strides or ()) if size != 1]


def _reach(x: Value) -> Size:
    """From its first element to its last."""
    return sizes.total(sizes.mul(sizes.sub(size, 1), stride) for size, stride in zip(x.shape, x.strides or ()))


STEPS: dict[Any, Callable[..., Any]] = {  # Each may raise `Unfusible`.
    aten._assert_scalar.default: assert_scalar,
    aten.as_strided.default: as_strided,
}
