"""Cut functions out of the graph that `tracing` makes: the backward pass, and what recomputes a recalled tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import sympy
import torch
from torch import fx

from fuser.frontend.dynamo.derivatives.names import keeps_elements
from fuser.frontend.dynamo.derivatives.subject import refusal
from fuser.frontend.dynamo.derivatives.tracing import MARK, OF_INPUT, RECALLED, TracedPass
from fuser.torch_private import fakes

aten = torch.ops.aten
_ASK_LAYOUT = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)
_VIEW_OF: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}

_ONLY_SHAPED_BY_INPUT = """
    nll_loss nll_loss2d max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d adaptive_max_pool2d
    adaptive_max_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
"""
_ALLOCATIONS = "zeros_like ones_like new_zeros new_empty_strided"
# The operands that a backward op is given but does not read, so that no forward pass has to recompute them.
_UNREAD: dict[Any, Callable[..., Sequence[int]]] = {
    aten.native_batch_norm_backward.default: lambda *args: (3, 4) if args[7] else (),
    aten.cudnn_batch_norm_backward.default: lambda *args: (3, 4),
    aten.convolution_backward.default: lambda *args: [i for i, mask in ((1, 1), (2, 0)) if not args[10][mask]],
    aten.native_layer_norm_backward.default: lambda *args: (6,),
    **{getattr(aten, f"{name}_backward").default: lambda *args: (1,) for name in _ONLY_SHAPED_BY_INPUT.split()},
    **{getattr(aten, name).default: lambda *args: (0,) for name in _ALLOCATIONS.split()},
}


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return torch.empty_like(target).copy_(source)


def _total(*terms: Any) -> Any:
    return sum(terms[0] if isinstance(terms[0], list | tuple) else terms)


# A function's operands need not have the traced strides, `aten.copy` has no derivative, and Dynamo cannot
# trace `sym_sum` of plain ints.
_RESPELLED: dict[Any, Any] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten.copy.default: _copy,
    torch.sym_sum: _total,
}


@dataclass(frozen=True)
class Formula:
    """`module` takes a tensor for each of `operands`, and then an int for each of `sizes`."""

    module: fx.GraphModule
    operands: Sequence[Any]
    sizes: Sequence[sympy.Expr]
    dynamic: Sequence[Sequence[int]]  # for each operand, the dimensions whose sizes are symbolic


class BackwardPass:
    """A recalled tensor has the number of its mark, or a negative one if autograd did not save it."""

    def __init__(self, traced: TracedPass) -> None:
        self.module, nodes = traced.module, list(traced.module.graph.nodes)
        self.differentiable, self.outputs = traced.differentiable, traced.outputs
        marks = [node for node in nodes if node.target is MARK]
        last = max(mark for mark in marks if mark.args[1] != OF_INPUT)  # A lazy conjugate is copied before its mark.
        self.forward = [node for node in nodes[: nodes.index(last)] if node.target is not MARK]
        self.recalled: dict[int, fx.Node] = {~i: node for i, node in enumerate(self.forward) if _is_tensor(node)}
        self.stops: dict[fx.Node, Hashable] = {node: (RECALLED, number) for number, node in self.recalled.items()}
        self.found: dict[int, fx.Node] = {}  # by the position of an input
        for mark in marks:
            operand, role, number = cast(tuple[fx.Node, str, int], mark.args)
            if role == OF_INPUT:
                self.found[number] = operand
                continue
            self.stops[mark] = role, number
            if role == RECALLED:  # Autograd detaches what it unpacks, and then attaches it again unseen.
                self.recalled[number] = operand
                self.stops |= {user: (role, number) for user in mark.users if user.target is aten.detach.default}

    def formula(self) -> Formula:
        """It returns the gradients in `found`. Each operand is a pair of a role and a number."""
        return cut(self.module, list(self.found.values()), self.stops)

    def sources(self, numbers: Sequence[int]) -> dict[int, frozenset[int]]:
        """For each of these recalled tensors, the positions of the inputs that it is computed from."""
        found: dict[fx.Node, frozenset[int]] = {}
        for position, node in enumerate(self.forward):
            own = [position] if node.op == "placeholder" else []
            found[node] = frozenset(own).union(*(found[each] for each in node.all_input_nodes if not _is_a_size(each)))
        return {number: found[self.recalled[number]] for number in numbers}

    def needed(self) -> dict[int, bool]:
        """The recalled tensors that passes of any order need, each with whether they read more than its shape.

        A recalled result of an op may get a gradient that it had none of in this pass, as an SVD's vectors do. The
        op's formula then needs more of what that op saved.
        """
        found = {number: self._reads(number) for role, number in self.formula().operands if role == RECALLED}
        results = (self.recalled[number] for number in found if number in self.differentiable)
        ops = {whole for each in results if (whole := _whole_of(each))}
        siblings = (number for number, node in self.recalled.items() if number >= 0 and _whole_of(node) in ops)
        return found | dict.fromkeys(siblings, True)

    def _reads(self, number: int) -> bool:
        nodes = [node for node, stop in self.stops.items() if stop == (RECALLED, number)]
        return any(_reads(user, node) for node in nodes for user in node.users if user not in self.stops)


def _reads(user: fx.Node, operand: fx.Node) -> bool:
    if user.target in _ASK_LAYOUT:
        return False
    unread = _UNREAD[user.target](*user.args) if user.target in _UNREAD else None
    return unread is None or any(each is operand and i not in unread for i, each in enumerate(user.args))


def _whole_of(node: fx.Node) -> fx.Node | None:
    """The op, if `node` is one of its several results."""
    while keeps_elements(node):
        node = node.all_input_nodes[0]
    return node.all_input_nodes[0] if node.target is operator.getitem else None


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_a_size(node: fx.Node) -> bool:
    return node.target in _ASK_LAYOUT or (node.op == "placeholder" and not _is_tensor(node))


def ancestors(outputs: Sequence[fx.Node], stops: Mapping[fx.Node, Any]) -> list[fx.Node]:
    """In order, the nodes that `outputs` are computed from, back to `stops` and sizes."""
    found, pending = set(), list(outputs)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in stops or _is_a_size(node) else node.all_input_nodes
    return sorted(found)


def cut(module: fx.GraphModule, outputs: Sequence[fx.Node], stops: Mapping[fx.Node, Any]) -> Formula:
    """The function that computes `outputs`. It has an operand for each value in `stops` that it needs."""
    nodes, graph = ancestors(outputs, stops), fx.Graph()
    examples = {stops[node]: node.meta["val"] for node in nodes if node in stops}
    operands = {stop: graph.placeholder(f"tensor{i}") for i, stop in enumerate(examples)}
    dimensions = {
        expression_of(size): (operands[stop], dim)
        for stop, each in examples.items()
        for dim, size in enumerate(each.shape)
    }
    asked = {node: expression_of(node.meta["val"]) for node in nodes if _is_a_size(node)}
    apart = [size for size in dict.fromkeys(asked.values()) if not (size.is_Integer or size in dimensions)]
    sizes: dict[sympy.Expr, Any] = {size: graph.placeholder(f"size{i}") for i, size in enumerate(apart)}
    copies: dict[fx.Node, Any] = {}
    for node in nodes:
        if node in stops:
            copies[node] = operands[stops[node]]
        elif (size := asked.get(node)) is not None:
            if size not in sizes:
                sizes[size] = int(size) if size.is_Integer else graph.call_method("size", dimensions[size])
            copies[node] = sizes[size]
        elif isinstance(node.target, fakes.HigherOrderOperator):
            raise refusal(f"it goes through the op {node.target.name()}")
        elif node.target is aten._conj.default and isinstance(number := node.args[0], complex):
            copies[node] = graph.call_function(torch.tensor, (number.conjugate(),), {"dtype": node.meta["val"].dtype})
        elif node.target in _VIEW_OF and node.meta["val"].is_complex():  # Autograd refuses these ops for such numbers.
            (base, source, *where), named = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.call_method("clone", (base,))
            graph.call_method(
                "copy_", (graph.call_function(_VIEW_OF[node.target], (copies[node], *where), named), source)
            )
        else:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.target, copy.meta = _RESPELLED.get(node.target, node.target), {}
    graph.output(tuple(copies[node] for node in outputs))
    dynamic = [
        [d for d, size in enumerate(each.shape) if not expression_of(size).is_Integer] for each in examples.values()
    ]
    return Formula(fx.GraphModule(module, graph), list(operands), apart, dynamic)


def expression_of(size: int | torch.SymInt) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else fakes.expression_of(size)[0]
