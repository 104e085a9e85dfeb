"""Import what a user has added to PyTorch: an op with a registered decomposition, or a Triton kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fuser.aten.importer import mutations
from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.aten.importer.unfused import results_of
from fuser.aten.rules import Unfusible
from fuser.aten.tracing.decompositions import REGISTERED
from fuser.aten.tracing.table import trace_steps
from fuser.graph.calls import append_call
from fuser.graph.ir import Value, leaves, map_leaves
from fuser.runtime.errors import UsageError
from fuser.runtime.python.support.users_kernel import UsersKernel
from fuser.torch_private import dynamo


def _steps(node: fx.Node, operands: list[fx.Node], what: str) -> fx.GraphModule:
    def run(*values: Any) -> list[Any]:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(operands, values)).__getitem__)
        if (results := REGISTERED[node.target](*args, **kwargs)) is NotImplemented:
            raise Unfusible("its decomposition does not cover these arguments")
        return list(leaves(results))

    try:
        steps = trace_steps(run, [each.meta["val"] for each in operands])
    except Unfusible:
        raise
    except Exception as error:
        raise UsageError(f"{what} cannot be traced: {error!r}") from error
    if steps.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        raise UsageError(f"{what} writes to an argument, which the op does not")
    return steps


def decomposed(state: ImportState, node: fx.Node) -> Any:
    """Import the op's registered decomposition. Tracing leaves the op whole, so that `fuser.verify` can run it."""
    b, origin, operands = state.b, state.b.origin, node.all_input_nodes
    what = f"the decomposition of {node.target}, at {origin.line or 'an unknown line'},"
    made = state.inline_steps(node, _steps(node, operands, what), [state.values[each] for each in operands])

    def form(value: Any) -> object:
        return (
            f"{value.dtype}{list(map(b.example, b.shape(value.shape)))} on {value.device}"
            if torch.is_tensor(value)
            else None
        )

    found = [form(each.example) if isinstance(each, Traced) else each for each in made]
    if found != (expected := list(map(form, leaves(node.meta["val"])))):
        raise UsageError(f"{what} gives {found}; expected {expected}")
    results, escapes = iter(made), any(each in state.escaping for each in (node, *node.users))

    def result(example: Any) -> Traced | None:
        if (each := next(results)) is None:
            return None
        if not state.buffers.can_fuse(example):
            return each
        return Traced(example, state.as_traced(each.pure, example), escapes=escapes, origin=origin)

    return map_leaves(result, node.meta["val"])


def users_kernel(state: ImportState, node: fx.Node, kwargs: dict[str, Any]) -> Any:
    """Tracing has made the kernel write to copies of its operands. Each copy is a store, and so can fuse."""
    buffers, given, written = state.buffers, dict(kwargs["kwargs"]), kwargs["tensors_to_clone"]
    if kwargs["tma_descriptor_metadata"] or not all(buffers.can_fuse(given[name].example) for name in written):
        raise Unfusible("it is a Triton kernel that PyTorch must launch")
    for name, is_in_place in zip(written, mutations.written_in_place(node)):
        if not is_in_place:
            given[name] = state.b.store(given[name].pure, buffers.like(given[name].example).strides)
    given = buffers.in_memory(given)
    returned, results, _ = results_of(state, node)
    for (name,), value in results:
        value.base = given[name].memory
    operands = [each for each in leaves(given) if isinstance(each, Value)]
    kernel = UsersKernel(*dynamo.launched_by(node)[:2])
    writes = tuple(operands.index(given[name]) for name in written)
    traits = {"kernel": kernel, "barrier": True, "writes": writes, "reason": "it is your own Triton kernel"}
    append_call(state.b, kernel.name, (kwargs["grid"], given), {}, results, **traits)
    return returned
