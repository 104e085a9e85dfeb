"""Walk a traced ATen graph, and choose how each node becomes part of ours.

An op goes through its rule if it has one that covers its arguments, and otherwise becomes a call.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.importer import control_flow, extensions, flex, mutations, sequences, standalone
from fuser.aten.importer.attention import LibraryAttention
from fuser.aten.importer.buffers import Traced, is_dense
from fuser.aten.importer.complex_numbers import ComplexNumbers
from fuser.aten.importer.fused import assertion, fused
from fuser.aten.importer.losses import ChunkedLosses
from fuser.aten.importer.sources import users_line
from fuser.aten.importer.state import ImportState
from fuser.aten.importer.traced_sizes import TracedEmitter
from fuser.aten.importer.unfused import allocation, mutation, unfused
from fuser.aten.rules import Unfusible, rule_for
from fuser.aten.rules.registry import LibraryIsFaster
from fuser.aten.tracing import assumptions, refusals
from fuser.aten.tracing.decompositions import REGISTERED
from fuser.graph.calls import append_call
from fuser.graph.emitter import on_host
from fuser.graph.ir import Graph, Opaque, Origin, Phase, leaves
from fuser.options import Options
from fuser.runtime.errors import UnsupportedError
from fuser.symbolic import sizes
from fuser.torch_private import fakes, operators
from fuser.torch_private.fakes import HigherOrderOperator, OpOverload

LIVE = "fuser_live"  # tags a node that is an input's own memory, to be saved with no copy and no check for changes
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_ONLY_FOR_TRACING = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
_CONDITIONS = {
    operator.eq: "==", operator.ne: "!=", operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=",
}  # fmt: skip
_ARITHMETIC = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.pow: "**",
    operator.abs: "abs", torch.sym_float: "float", torch.sym_min: "min", torch.sym_max: "max",
}  # fmt: skip


def import_graph(
    module: fx.GraphModule, devices: Sequence[str], labels: Sequence[str | None] = (), options: Options | None = None
) -> TracedEmitter:
    """Ops on `devices` are fused. `labels` name the inputs."""
    importer = Importer(module, devices, labels, options or Options())
    importer.run()
    return importer.b


class Importer(ImportState):
    def __init__(
        self, module: fx.GraphModule, devices: Sequence[str], labels: Sequence[str | None], options: Options
    ) -> None:
        super().__init__(module, devices, labels, options)
        self.losses = ChunkedLosses(self)
        self.complex_numbers = ComplexNumbers(self)
        self.attention, self.flex = LibraryAttention(self), flex.FlexAttention(self)

    def run(self, phase_of: Callable[[fx.Node], Phase] = lambda node: Phase.FORWARD) -> Graph:
        for node in self.module.graph.nodes:
            self.visit(node, phase_of(node))
        return self.graph

    def visit(self, node: fx.Node, phase: Phase = Phase.FORWARD) -> None:
        name = operators.names_of(node.target)[0] if isinstance(node.target, OpOverload) else ""
        if isinstance(node.target, HigherOrderOperator) and node.target.name() in flex.NAMES:
            name = node.target.name()
        floats = tuple(leaf for leaf in leaves((node.args, node.kwargs)) if isinstance(leaf, float))
        self.b.origin = Origin(name, users_line(node) or self.line, floats, phase)
        self.values[node] = getattr(self, node.op)(node)

    def keep_traced(self) -> None:
        """Record what each ATen node became, for reports. That keeps the ATen graph alive."""
        found = ((node, self.values.get(node)) for node in self.module.graph.nodes)
        self.graph.traced = {node: value.pure if isinstance(value, Traced) else value for node, value in found}

    # One method for each kind of FX node. `placeholder` is inherited.

    def get_attr(self, node: fx.Node) -> Any:
        constant = operator.attrgetter(str(node.target))(node.graph.owning_module)
        if isinstance(constant, torch.Tensor):
            self.graph.constants[value := self.buffers.like(constant)] = constant
            return Traced(constant, value, value)
        self.graph.constants[opaque := Opaque(node.name)] = constant
        return opaque

    def output(self, node: fx.Node) -> None:
        self.graph.outputs = list(self.buffers.in_memory(self.arguments(node)[0][0]))

    def call_function(self, node: fx.Node) -> Any:
        op, (args, kwargs) = node.target, self.arguments(node)
        if op is operator.getitem:
            return args[0][args[1]]
        if LIVE in node.meta:
            returned = unfused(self, node, op, (args[0], args[0].pure.shape), {}, "")
            returned.pure.base = None
            return returned
        if (number := self._number(node, args)) is not None:
            return number
        if isinstance(op, HigherOrderOperator):
            return self._higher_order(node, op, args, kwargs)
        if isinstance(op, OpOverload):
            return self._operator(node, op, args, kwargs)
        raise UnsupportedError(f"fuser cannot run {op}, at {self.b.origin.line or 'an unknown line'}")

    def _number(self, node: fx.Node, args: tuple[Any, ...]) -> Any:
        """The node's value, if it is a number that the host can compute. Otherwise None."""
        op, example = node.target, node.meta.get("val")
        if op in _CONDITIONS:  # Not from the example: tracing may have assumed the very thing that is being asserted.
            return on_host(_CONDITIONS[op], True, *args)
        if not isinstance(example, fakes.Symbolic | int | float):
            return None
        scalar, asks_about_layout = self.b.scalar(example), self.b.origin.op.startswith(("sym_", "is_"))
        reads_data = isinstance(op, OpOverload | HigherOrderOperator) and not asks_about_layout
        if not reads_data and sizes.symbols_of(scalar) <= self.bound:
            return scalar
        is_integer = not isinstance(example, torch.SymFloat | float)
        if op is operator.neg:
            return on_host("*", is_integer, *args, -1)
        return on_host(_ARITHMETIC[op], is_integer, *args) if op in _ARITHMETIC else None

    def _operator(self, node: fx.Node, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, example = self.b.origin.op, node.meta.get("val")
        if name in _ONLY_FOR_TRACING:
            return None
        if name == "_assert_scalar" and sizes.is_symbolic(args[0]) and (message := assumptions.explained(args[1])):
            return self.b.require_as_said(args[0], message)
        if self.b.standalone and op in standalone.STEPS:
            with contextlib.suppress(Unfusible):
                return standalone.STEPS[op](self, node, *args, **kwargs)
        if op is torch.ops.aten._local_scalar_dense.default:  # Dynamo passes a changing float as a CPU tensor.
            is_argument = args[0].pure.op == "input" and args[0].pure.device.type == "cpu"
            return unfused(self, node, op, args, kwargs, "" if is_argument else "it reads a number back")
        is_allocation = op.namespace == "aten" and name in _ALLOCATIONS and not kwargs.get("pin_memory")
        if is_allocation and example is not None and is_dense(example):
            return allocation(self, node)
        if rule_for(*operators.names_of(op)) and self.b.origin.phase is not Phase.BACKWARD:
            if refusals.is_refused(node):
                return unfused(self, node, op, args, kwargs, refusals.REASON)
            refusals.require_numbers_to_fit(self.b, node)
        is_decomposed = op in REGISTERED and op not in self.decomposing
        if not (self.options.eager_rounding or is_decomposed) and (results := self.losses.results_of(node)):
            return results
        if op is torch.ops.aten.copy_.default and mutations.has_nothing_to_copy(node):
            return args[1]
        try:
            if is_decomposed:
                return extensions.decomposed(self, node)
            if name == "_assert_async" and op.namespace == "aten":
                return assertion(self, *args, **kwargs)
            if op in sequences.RULES:
                return sequences.RULES[op](self, node, *args)
            if self.complex_numbers.takes(node):
                return self.complex_numbers.results_of(node, op, args, kwargs)
            return (
                self.attention.results_of(node) if self.attention.takes(node) else fused(self, node, op, args, kwargs)
            )
        except Unfusible as reason:
            results = unfused(self, node, op, args, kwargs, str(reason))
            call = self.graph.nodes[-1]
            call.attrs = {**call.attrs, "by_choice": isinstance(reason, LibraryIsFaster)}
            return results

    def _higher_order(self, node: fx.Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.name()
        has_token = name == "with_effects" and isinstance(args[1], HigherOrderOperator) and args[1].name() == "print"
        if has_token or name == "print":  # `with_effects(token, print, ...)` returns its token.
            shown, named = self.buffers.in_memory((args[2:] if has_token else args, kwargs))
            append_call(self.b, "print", shown, named, [])
            return args[:1] if has_token else None
        if name == mutations.WRAPPER and any(in_place := mutations.written_in_place(node)):
            return mutation(self, node, args, kwargs, in_place)
        try:
            if name in flex.NAMES and not kwargs:
                return self.flex.results_of(node, name, args)
            if name == mutations.TRITON_WRAPPER:
                return extensions.users_kernel(self, node, kwargs)
            if name not in control_flow.RULES or kwargs:
                raise Unfusible("it is a higher-order op")
            return control_flow.RULES[name](self, node, *args)
        except Unfusible as reason:
            return unfused(self, node, op, args, kwargs, str(reason))
