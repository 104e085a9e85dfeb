"""Import an op as a call, which PyTorch runs on buffers that have eager's strides."""

from __future__ import annotations

import itertools
import re
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.graph.calls import Path, Results, add_call
from fuser.graph.ir import Opaque, Value, map_leaves
from fuser.symbolic import sizes
from fuser.torch_private import fakes, operators

LIBRARY_OPS = re.compile("mm$|^addmv$|^mv$|dot$|convolution|attention")
FOR_A_LIBRARY, NO_RULE = "a library does it best", "fuser has no rule for it"  # reasons, which reports show


def unfused(
    state: ImportState, node: fx.Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str
) -> Any:
    """A call of `op` that gives the results of `node`."""
    tags, name = getattr(op, "tags", ()), state.b.origin.op
    args, kwargs = state.buffers.in_memory((args, kwargs), contiguous=torch.Tag.needs_contiguous_strides in tags)
    if op.namespace == "aten" and name.startswith("_") and LIBRARY_OPS.search(name):
        args = state.buffers.with_plain_rows(args)
    returned, results, from_data = results_of(state, node)
    add_call(state.b, op, args, kwargs, results, reason, from_data or torch.Tag.dynamic_output_shape in tags)
    return returned


def results_of(state: ImportState, node: fx.Node) -> tuple[Any, Results, bool]:
    """New values for what a call returns.

    They come nested as the op returns them, and then as a flat list. Last comes whether only running the op tells
    some size among them.
    """
    b, results = state.b, list[tuple[Path, Any]]()
    paths = iter(operators.with_paths(node.meta.get("val")))

    def result(example: Any) -> Any:
        path = next(paths)[0]
        if isinstance(example, torch.Tensor):
            results.append((path, value := state.buffers.like(example)))
            return Traced(example, value, value)
        if isinstance(example, torch.SymBool) and (new := sizes.symbols_of(b.scalar(example)) - state.bound):
            results.append((path, new.pop()))  # Tracing spells an unknown truth `u == 1`, and the call gives `u`.
            return b.scalar(example)
        if isinstance(example, fakes.Symbolic | int | float):
            results.append((path, b.scalar(example)))
        elif example is not None:
            results.append((path, Opaque(f"{node.name}{path}")))
        return None if example is None else results[-1][1]

    returned = map_leaves(result, node.meta.get("val"))
    mentioned = sizes.symbols_of(
        [(value.shape, value.strides) if isinstance(value, Value) else value for _, value in results]
    )
    from_data = not mentioned <= state.bound
    state.bound |= mentioned
    return returned, results, from_data


def allocation(state: ImportState, node: fx.Node) -> Any:
    """`empty` and its kin, which take nothing from their operands but a layout."""
    example = node.meta["val"]
    like, placement = state.buffers.like(example), {"dtype": example.dtype, "device": example.device}
    op = torch.ops.aten.empty_strided.default
    if torch.are_deterministic_algorithms_enabled():  # PyTorch then fills new memory; the executor's shortcut does not.
        op, placement = torch.ops.prims.empty_strided.default, placement | {"requires_grad": False}
    return unfused(state, node, op, (like.shape, like.strides), placement, "")


def mutation(state: ImportState, node: fx.Node, args: Any, kwargs: dict[str, Any], in_place: list[bool]) -> Any:
    """A custom op that writes its operands. `in_place` says which of them need no copy: see `mutations`."""
    copied = tuple(position for position, is_in_place in enumerate(in_place) if not is_in_place)
    returned = unfused(state, node, node.target, args, kwargs | {"_only_clone_these_bases": copied}, NO_RULE)
    call, written = state.graph.nodes[-1], []
    for result, base in itertools.compress(zip(returned[-len(in_place) :], kwargs["_all_bases"]), in_place):
        result.pure.base = base.buffer.memory
        written.append(call.inputs.index(base.buffer))
    call.attrs = {**call.attrs, "barrier": True, "writes": tuple(written)}
    return returned
