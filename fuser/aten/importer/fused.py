"""Import an op by its rule in `fuser.aten.rules`, as primitives that can fuse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.importer import rounding
from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.aten.importer.unfused import FOR_A_LIBRARY, LIBRARY_OPS, NO_RULE
from fuser.aten.rules import Unfusible, rule_for
from fuser.aten.rules.registry import Rule
from fuser.aten.tracing.writes import is_a_write
from fuser.graph.calls import add_assertion, returns_a_view
from fuser.graph.ir import Value, leaves, map_leaves
from fuser.graph.primitives import dtypes
from fuser.symbolic import sizes
from fuser.torch_private import operators
from fuser.torch_private.fakes import OpOverload

# These use the rule of the same name. Other `prims` ops differ from their ATen namesakes in meaning or in arguments.
_PRIMS = ("prims.convert_element_type.default", "prims.iota.default", "prims.rev.default", "prims.fma.default")
_COPIES = ("_to_copy", "convert_element_type", "clone", "copy", "copy_", "embedding", "index", "index_select", "gather")
_WRITE_BACK = torch.ops.aten.copy_.default
_NO_MESSAGE = "Expected Tensor with single nonzero value, but got zero"  # eager's


def fused(state: ImportState, node: fx.Node, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raises `Unfusible` if the op has no rule, or its rule does not cover these arguments."""
    b, rule = state.b, _rule_of(op)
    examples = [leaf for leaf in leaves(node.meta["val"]) if isinstance(leaf, torch.Tensor)]
    base = (args[0].view_of or args[0]) if returns_a_view(op) else None
    _check_types(state, op, examples, args, kwargs)
    check_layouts(state, node, examples, base)

    state.work_on(examples[0].device if examples else b.device)
    b.writes_input = node in state.written_back
    operands = map_leaves(lambda leaf: leaf.pure if isinstance(leaf, Traced) else leaf, (args, kwargs))
    pure_args, pure_kwargs = rounding.operands_for(b, operands, examples)
    first = len(state.graph.nodes)
    results = rule(b, *pure_args, **pure_kwargs)
    state.check_early(node, first)
    if op is _WRITE_BACK:
        return state.buffers.assign(args[0], results)

    def traced(pure: Value, example: torch.Tensor, is_statistic: bool = False) -> Traced:
        if (is_a_write(node) or node in state.tested) and not base:
            pure = rounding.as_in_memory(b, pure)
        if is_statistic:  # Whether eager rounds a norm's statistics to its input's type depends on the device.
            pure = b.narrow(pure, example.dtype)
        return Traced(example, state.as_traced(pure, example), None, base, node in state.escaping, b.origin)

    if isinstance(results, Value):
        return traced(results, node.meta["val"])
    is_norm = "norm" in operators.names_of(op)[0]
    return [
        None if pure is None or example is None else traced(pure, example, is_statistic=is_norm and position > 0)
        for position, (pure, example) in enumerate(zip(results, node.meta["val"], strict=True))
    ]


def assertion(state: ImportState, holds: Traced, assert_msg: str = _NO_MESSAGE) -> None:
    """`torch._assert_async`, which `one_hot` also uses. It has no rule, since it has no result."""
    if holds.pure.numel != 1 or not state.buffers.can_fuse(holds.example):
        raise Unfusible("it is not of one plain number")
    if not state.b.standalone and any(_may_have_effects(node.attrs) for node in state.graph.nodes if node.op == "call"):
        raise Unfusible("an earlier op has effects, and a kernel might fail before those")
    state.work_on(holds.example.device)
    add_assertion(state.b, holds.pure, assert_msg or "Assertion is failed")


def _may_have_effects(call: Mapping[str, Any]) -> bool:
    """Such as printing. Other checks do not count, and nor does drawing random numbers."""
    return call["op"] != "barrier" and (call["barrier"] or (call["ordered"] and not call["op"].startswith("aten.")))


def _rule_of(op: OpOverload) -> Rule:
    name, overload = operators.names_of(op)
    rule = None
    if op is _WRITE_BACK:
        rule = rule_for("copy", overload)
    elif (op.namespace == "aten" or str(op) in _PRIMS) and not operators.schema_of(op).is_mutable:
        rule = rule_for(name, overload)
    if rule is None:
        raise Unfusible(FOR_A_LIBRARY if LIBRARY_OPS.search(name) or op.namespace == "_c10d_functional" else NO_RULE)
    return rule


def _takes_float8(op: OpOverload) -> bool:
    """Kernels only copy and convert 8-bit floats, and multiply matrices of them."""
    return returns_a_view(op) or operators.names_of(op)[0] in (*_COPIES, "_scaled_mm")


def _check_types(
    state: ImportState, op: OpOverload, results: Sequence[torch.Tensor], args: Any, kwargs: dict[str, Any]
) -> None:
    given = list(leaves((args, kwargs)))
    for tensor in (*results, *(operand.example for operand in given if isinstance(operand, Traced))):
        if not state.buffers.can_fuse(tensor) or (tensor.dtype in dtypes.QUARTERS and not _takes_float8(op)):
            kind = "lazily negated" if tensor.is_neg() else tensor.layout
            raise Unfusible(f"kernels do not handle {kind} tensors of {tensor.dtype} on {tensor.device.type}")
    if kwargs.get("pin_memory") or any(isinstance(operand, complex) for operand in given):
        raise Unfusible("it pins memory or takes a complex number")


def check_layouts(state: ImportState, node: fx.Node, results: Sequence[torch.Tensor], base: Traced | None) -> None:
    """`base` is the tensor that the results are views of, if they are."""
    if base and node in state.escaping and base.pure.memory.node is None and 0 in (base.pure.memory.strides or ()):
        raise Unfusible("autograd must replay this very view, since the input's elements overlap")
    start = state.buffers.offset(base.example) if base else 0
    for result in results:
        like, offset = state.buffers.like(result), sizes.sub(state.buffers.offset(result), start)
        if not sizes.symbols_of((like.shape, like.strides, offset)) <= state.bound:
            raise Unfusible("only running it tells its result's size or place")
