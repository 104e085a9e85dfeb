"""Turn launches and unfused ops into a program: name the values, and lower every size to integer code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fuser.graph import ir
from fuser.graph.ir import Graph, Node, Opaque, Operand, Value, leaves, map_leaves
from fuser.host_code import HostCode, Witness
from fuser.launches import PlannedLaunch
from fuser.ops import dtypes
from runtime.formula import Formula
from runtime.program import Call, Conform, Input, Kernel, Launch, Program, Result, Tensor, Use, View
from symbolic import sizes
from symbolic.shape_or_data import ShapeOrData


def assemble(graph: Graph, steps: Sequence[PlannedLaunch | Node], exact_inputs: bool) -> Program:
    """Without `exact_inputs`, an input that only unfused ops read may be other than it was traced."""
    return _Assembler(graph, steps).program(exact_inputs)


class _Assembler:
    def __init__(self, graph: Graph, steps: Sequence[PlannedLaunch | Node]) -> None:
        self.graph, self.steps = graph, steps
        self.kernels: dict[str, Kernel] = {}
        self.code = HostCode(graph.facts)
        self.names: dict[Value | Opaque, str] = {}
        self.used = {leaf for leaf in leaves(graph.outputs) if isinstance(leaf, Value)}
        self.relied_on: set[Value] = set()  # Something addresses these by their strides.
        for step in steps:
            operands = step.inputs if isinstance(step, Node) else [v for each in step.groups for v in each.buffers]
            self.used.update(operands)
            if isinstance(step, PlannedLaunch) or any(each.base for each in step.outputs):
                self.relied_on.update(operands)

    def name(self, value: Value | Opaque) -> str:
        if isinstance(value, Value) and value.node and value.op == "assign":
            return self.name(value.node.inputs[0])
        return self.names.setdefault(value, f"t{len(self.names)}")

    def tensor(self, value: Value, name: str = "") -> Tensor:
        shape = tuple(map(self.code.computed, value.shape))
        strides = None if value.strides is None else tuple(map(self.code.computed, value.strides))
        return Tensor(name or self.name(value), value.dtype, shape, strides, value.device)

    def argument(self, item: Any) -> Any:
        if isinstance(item, Value | Opaque):
            return Use(self.name(item))
        return Use(self.code.computed(item)) if sizes.is_symbolic(item) else item

    def call(self, node: Node) -> None:
        attrs, line, label = node.attrs, node.origin.line, f"the result of {node.attrs['op']}"

        def argument(leaf: Any) -> Any:
            return self.argument(node.inputs[leaf.position] if isinstance(leaf, Operand) else leaf)

        args, kwargs = map_leaves(argument, (attrs["args"], attrs["kwargs"]))
        tensors = [pair for pair in zip(attrs["paths"], node.outputs) if pair[1] in self.used or attrs["binds"]]
        results = [Result(path, self.name(value)) for path, value in tensors]
        scalars = []
        for path, other in attrs["others"]:
            results.append(Result(path, self.name(other if isinstance(other, Opaque) else Opaque(f"{id(node)}{path}"))))
            scalars.append(Witness(other, results[-1].name, label, line))
        self.code.add(Call(attrs["op"], args, kwargs, tuple(results), line))
        if attrs["binds"]:
            layouts = (each for _, value in tensors for each in _witnesses(value, self.name(value), label, line))
            new = self.code.bind([*scalars, *layouts])
            self.code.require_limits(new)
            # Tracing may have replaced a new symbol with what a later assertion says that it equals.
            self.code.require_agreement(each for each in scalars if _is_integer(each.value))
        for _, value in tensors:
            if value.strides is not None and (value in self.relied_on or attrs["binds"]):
                self.code.add(Conform(self.tensor(value), label))

    def launch(self, launch: PlannedLaunch) -> None:
        arguments: list[Formula] = []
        for fused in launch.groups:
            arguments += map(self.name, fused.buffers)
            arguments += (
                self.graph.floats.get(each) or self.code.computed(each) for each in fused.group.symbol_sources
            )
        results = tuple(self.tensor(value) for fused in launch.groups for value in fused.results)
        self.kernels |= {kernel.name: kernel for kernel in (*launch.members, launch.kernel)}
        self.code.add(Launch(launch.kernel.name, tuple(arguments), results, launch.groups[0].line))

    def step(self, step: PlannedLaunch | Node) -> None:
        if isinstance(step, PlannedLaunch):
            self.launch(step)
        elif step.op == "view":
            offset = self.code.computed(step.attrs["offset"])
            self.code.add(View(self.tensor(step.output), self.name(step.inputs[0]), offset))
        elif step.op == "require":
            condition = self.code.formula(step.attrs["condition"])
            self.code.require(condition, step.attrs["message"], step.attrs["shown"], step.origin.line)
        else:
            self.call(step)

    def program(self, exact_inputs: bool) -> Program:
        given = [(self.input_name(position), _as_declared(each)) for position, each in enumerate(self.graph.inputs)]
        witnesses = [found for name, each in given for found in _input_witnesses(name, each)]
        symbols = self.code.bind(witnesses)
        inputs = []
        for (name, each), original in zip(given, self.graph.inputs):
            value = each.value
            exact = isinstance(value, Value) and (exact_inputs or original.value in self.relied_on)
            expected = (
                self.tensor(value, name) if isinstance(value, Value) and exact and value.strides is not None else None
            )
            number = ("int" if _is_integer(value) else "float") if sizes.is_symbolic(value) and exact_inputs else ""
            inputs.append(Input(name, each.label, expected, number))
        prologue = self.code.take()
        self.code.require_limits(symbols)
        self.code.require_agreement(
            each
            for each in witnesses
            if exact_inputs and each.source.startswith("size") and sizes.is_symbolic(each.value)
        )
        ranges = self.code.take()

        def is_early(step: PlannedLaunch | Node) -> bool:
            """Conditions on the inputs' sizes are all checked before any launch."""
            if not isinstance(step, Node) or step.op != "require":
                return False
            return sizes.symbols_of(step.attrs["shown"]) <= {*symbols}

        for step in sorted(self.steps, key=lambda step: not is_early(step)):
            self.step(step)
        outputs = tuple(map_leaves(self.argument, self.graph.outputs))
        return Program(
            inputs=tuple(inputs),
            symbols=prologue,
            ranges=ranges,
            constants={self.names[key]: value for key, value in self.graph.constants.items() if key in self.names},
            kernels=self.kernels,
            instructions=self.code.take(),
            outputs=outputs,
        )

    def input_name(self, position: int) -> str:
        value = self.graph.inputs[position].value
        return self.name(value if isinstance(value, Value | Opaque) else Opaque(f"input {position}"))


def _is_integer(value: Any) -> bool:
    return not isinstance(value, Value | Opaque) and dtypes.of_scalar(value) == torch.int64


def _as_declared(given: ir.Input) -> ir.Input:
    if given.declared is None or not isinstance(given.value, Value):
        return given
    strides = sizes.contiguous_strides(given.declared)
    return replace(given, value=replace(given.value, sizes=ShapeOrData(given.declared), strides=strides))


def _witnesses(value: Value, name: str, label: str, line: str) -> Iterator[Witness]:
    for what, expressions in (("size", value.shape), ("stride", value.strides or ())):
        for dim, expression in enumerate(expressions):
            yield Witness(expression, (what, name, dim), f"{what} {dim} of {label}", line)


def _input_witnesses(name: str, given: ir.Input) -> Iterator[Witness]:
    label = f"argument {given.label!r}"
    if isinstance(given.value, Value):
        yield from _witnesses(given.value, name, label, given.line)
        yield Witness(given.offset, ("offset", name), f"the offset of {label}", given.line)
    else:
        yield Witness(given.value, name, label, given.line)
