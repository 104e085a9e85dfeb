"""Turn launches and unfused ops into a program: name the values, and lower every size to integer code."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from fuser.assembly.host_code import HostCode, Witness
from fuser.assembly.instructions import instruction_for
from fuser.assembly.launches import PlannedLaunch, flops_of
from fuser.graph import blocks, ir
from fuser.graph.calls import takes_memory
from fuser.graph.formulas import to_formula
from fuser.graph.ir import Graph, Node, Opaque, OperandRef, Value, leaves, map_leaves
from fuser.graph.primitives import dtypes
from fuser.runtime.program.formula import Formula, substitute
from fuser.runtime.program.records import (
    OR_LINE,
    Allocate,
    Block,
    Call,
    Conform,
    Feed,
    If,
    Input,
    Instruction,
    Kernel,
    Launch,
    Program,
    Result,
    Settings,
    Tensor,
    Use,
    View,
    While,
)
from fuser.runtime.python.support.conversions import to_plain
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData

Steps = Sequence[PlannedLaunch | Node]
Scope = blocks.Subgraph | None  # None is the program's top level
MadeFrom = dict[int, PlannedLaunch | Node]  # by the `id` of each instruction that is a launch or a call


def assemble(
    graphs: Mapping[Scope, Graph], steps: Mapping[Scope, Steps], exact_inputs: bool, settings: Settings
) -> tuple[Program, MadeFrom]:
    """The program, and the launch or node that each of its instructions came from.

    With `exact_inputs`, the program records the expected layout of every input. Without it, it does so only for the
    inputs that a kernel or a view addresses by their strides, since an unfused op accepts any layout.
    """
    assembler = _Assembler(graphs, steps, {}, {}, settings, None)
    return assembler.program(exact_inputs), assembler.made_from


class _Assembler:
    """Assembles one scope: the program's top level, or one block of a branch or a loop."""

    def __init__(
        self,
        graphs: Mapping[Scope, Graph],
        steps: Mapping[Scope, Steps],
        kernels: dict[str, Kernel],
        made_from: MadeFrom,
        settings: Settings,
        scope: Scope,
    ) -> None:
        self.inner = functools.partial(_Assembler, graphs, steps, kernels, made_from, settings)
        self.made_from = made_from
        self.graph, self.steps, self.kernels, self.settings = graphs[scope], steps[scope], kernels, settings
        self.code = HostCode(self.graph.facts)
        self.names: dict[Value | Opaque, str] = {}
        self.uses = Counter(leaf for leaf in leaves(self.graph.outputs) if isinstance(leaf, Value))
        self.relied_on: set[Value] = set()  # the values that a kernel or a view addresses by their strides
        for step in self.steps:
            if isinstance(step, Node) and _joins(step):
                self.uses[step.inputs[0]] += 1
            elif isinstance(step, Node):
                self.uses.update(step.inputs)
                bases = {each.memory for each in step.outputs if each.base}
                self.relied_on.update(each for each in step.inputs if each.memory in bases)
            else:
                operands = [each for fused in step.groups for each in fused.buffers if each not in fused.results]
                self.uses.update(operands)
                self.relied_on.update(operands)

    def name(self, value: Value | Opaque) -> str:
        if isinstance(value, Value) and value.node and (value.op == "assign" or _joins(value.node)):
            return self.name(value.node.inputs[0])
        if isinstance(value, Value) and value.op == "attention" and value.base:  # the target of a scatter
            return self.name(value.base)
        return self.names.setdefault(value, f"t{len(self.names)}")

    def tensor(self, value: Value, name: str = "") -> Tensor:
        shape = tuple(map(self.code.computed, value.shape))
        strides = None if value.strides is None else tuple(map(self.code.computed, value.strides))
        return Tensor(
            name or self.name(value), to_plain(value.dtype), shape, strides, to_plain(value.device), _weight(value)
        )

    def argument(self, item: Any) -> Any:
        if isinstance(item, Value | Opaque):
            return Use(self.name(item))
        return Use(self.code.computed(item)) if sizes.is_symbolic(item) else to_plain(item)

    def add(self, instruction: Instruction, step: PlannedLaunch | Node) -> None:
        self.code.add(instruction)
        self.made_from[id(instruction)] = step

    def call(self, node: Node) -> None:
        attrs, line, label = node.attrs, node.origin.line, f"the result of {node.attrs['op']}"
        if attrs["op"] == "aten.empty_strided.default" and node.output.device.type in ("cpu", "cuda"):
            self.add(Allocate(self.tensor(node.output)), node)
            return

        def argument(leaf: Any) -> Any:
            return self.argument(node.inputs[leaf.position] if isinstance(leaf, OperandRef) else leaf)

        args, kwargs = map_leaves(argument, (attrs["args"], attrs["kwargs"]))
        tensors = [pair for pair in zip(attrs["paths"], node.outputs) if pair[1] in self.uses or attrs["binds"]]
        results = [Result(path, self.name(value), _weight(value)) for path, value in tensors]
        scalars = []
        for path, other in attrs["others"]:
            results.append(Result(path, self.name(other if isinstance(other, Opaque) else Opaque(f"{id(node)}{path}"))))
            scalars.append(Witness(other, results[-1].name, label, line))
        if attrs["blocks"]:
            self.add(self.control_flow(node, args, tuple(results)), node)
        else:
            instruction = instruction_for(node, args, kwargs, tuple(results), self.name)
            if isinstance(instruction, Call) and takes_memory(node):  # An `out=` tensor has our strides already.
                out, op = self.tensor(node.output), instruction.op.replace(".default", ".out")
                self.add(replace(instruction, op=op, kwargs=kwargs | {"out": Use(out.name)}, results=(), out=out), node)
                return
            self.add(instruction, node)
        if attrs["binds"]:
            layouts = (each for _, value in tensors for each in _witnesses(value, self.name(value), label, line))
            new = self.code.bind([*scalars, *layouts])
            self.code.require_limits(new)
            # Tracing may have replaced a new symbol with what a later assertion says that it equals.
            self.code.require_agreement(each for each in scalars if _is_integer(each.value))
        for _, value in tensors:
            if attrs["op"] == "pop":
                self.code.add(Feed(self.tensor(value), f"what is popped at {line}"))
            elif value.strides is not None and (value in self.relied_on or (attrs["binds"] and value in self.uses)):
                self.code.add(Conform(self.tensor(value), label))

    def control_flow(self, node: Node, args: tuple[Any, ...], results: tuple[Result, ...]) -> If | While:
        (first, *captured), attrs = args, node.attrs
        one, other = (self.inner(block).block(given) for block, given in zip(attrs["blocks"], captured))
        common = results, node.origin.line, to_plain(attrs["device"]), attrs["synchronises"]
        if attrs["op"] == "if":
            return If(first.formula if isinstance(first, Use) else first, one, other, *common)
        initial = list(first)
        for position in attrs["owns"]:
            initial[position] = self.own_copy(node.inputs[attrs["args"][0][position].position], node.origin.line)
        return While(tuple(initial), one, other, *common, attrs["owns"], attrs["history"])

    def own_copy(self, value: Value, line: str) -> Use:
        """A tensor that a loop may change in place: `value` itself if nothing else uses it, or else a clone."""
        is_empty = value.node is not None and value.node.attrs.get("op") == "aten.empty_strided.default"
        if self.uses[value] == 1 and (value.op == "store" or is_empty):
            return self.argument(value)
        copy = Result((), self.name(Opaque(f"copy {len(self.names)}")), _weight(value))
        clone = Call("aten.clone.default", (self.argument(value),), {}, (copy,), line, to_plain(value.device))
        self.code.add(replace(clone, ordered=False, contained=True))
        return Use(copy.name)

    def launch(self, launch: PlannedLaunch) -> None:
        arguments: list[Formula] = []
        scalars: dict[str, Formula] = {}
        for fused in launch.groups:
            symbols, known = fused.group.symbol_sources, self.graph.floats
            scalars |= {sizes.show(it): known[it] if it in known else self.code.computed(it) for it in symbols}
            arguments += (*map(self.name, fused.buffers), *(scalars[sizes.show(each)] for each in symbols))
        results = tuple(self.tensor(value) for fused in launch.groups for value in fused.results)
        self.kernels |= {kernel.name: kernel for kernel in (*launch.members, launch.kernel)}
        nodes = [node for fused in launch.groups for node in fused.nodes]
        writes = tuple(dict.fromkeys(self.name(node.output) for node in nodes if node.op == "assign"))
        in_place = tuple((self.name(f.results[0]), self.name(each)) for f in launch.groups for each in f.overwritable)
        line, hints = launch.groups[0].line, launch.groups[0].hints
        if self.settings.check_values != "off":  # Any of the launch's ops may have made a bad value.
            line = OR_LINE.join(dict.fromkeys(node.origin.line for node in nodes if node.origin.line))
        flops = substitute(to_formula(sizes.total(map(flops_of, nodes))), scalars)
        self.add(Launch(launch.kernel.name, tuple(arguments), results, line, writes, in_place, hints, flops), launch)

    def step(self, step: PlannedLaunch | Node) -> None:
        if isinstance(step, PlannedLaunch):
            self.launch(step)
        elif _joins(step):
            pass
        elif step.op == "view":
            offset = self.code.computed(step.attrs["offset"])
            self.code.add(View(self.tensor(step.output), self.name(step.inputs[0]), offset))
        elif step.op == "require":
            condition = self.code.formula(step.attrs["condition"])
            self.code.require(condition, step.attrs["message"], step.attrs["shown"], step.origin.line)
        else:
            self.call(step)

    def check_sizes(self, known: Sequence[sympy.Symbol]) -> list[PlannedLaunch | Node]:
        """Emit the checks that need only the `known` symbols, so that they run before any launch.

        Returns the steps that are left.
        """
        rest = []
        for step in self.steps:
            if isinstance(step, Node) and step.op == "require" and sizes.symbols_of(step.attrs["shown"]) <= {*known}:
                self.step(step)
            else:
                rest.append(step)
        return rest

    def block(self, captured: tuple[Any, ...]) -> Block:
        given = [(self.input_name(position), each) for position, each in enumerate(self.graph.inputs)]
        numbers_first = sorted(given, key=lambda pair: isinstance(pair[1].value, Value))
        rest = self.check_sizes(self.code.bind(each for pair in numbers_first for each in _input_witnesses(*pair)))
        for each in self.graph.inputs:
            if isinstance(each.value, Value) and each.value in self.relied_on and each.value.strides is not None:
                self.code.add(Conform(self.tensor(each.value), each.label))
        for step in rest:
            self.step(step)
        outputs = tuple(map_leaves(self.argument, self.graph.outputs))
        return Block(tuple(name for name, _ in given), captured, self.code.take(), outputs)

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
            is_frozen = self.settings.freeze and isinstance(value, Value) and self.graph.frozen.get(value, False)
            inputs.append(Input(name, each.label, expected, number, isinstance(value, ir.Stack), is_frozen))
        prologue = self.code.take()
        self.code.require_limits(symbols)
        self.code.require_agreement(
            each
            for each in witnesses
            if exact_inputs and each.source.startswith("size") and sizes.is_symbolic(each.value)
        )
        ranges = self.code.take()

        for step in self.check_sizes(symbols):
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
            settings=self.settings,
        )

    def input_name(self, position: int) -> str:
        value = self.graph.inputs[position].value
        return self.name(value if isinstance(value, Value | Opaque) else Opaque(f"input {position}"))


def _joins(node: Node) -> bool:
    """Whether it is a view that stands for a buffer once all its pieces are written. It needs no instruction."""
    return node.op == "view" and len(node.inputs) > 1


def _weight(value: Value) -> int:
    return max(sizes.typical(value.numel), 0) * value.dtype.itemsize


def _is_integer(value: Any) -> bool:
    return not isinstance(value, Value | Opaque) and dtypes.of_scalar(value) == torch.int64


def _as_declared(given: ir.GraphInput) -> ir.GraphInput:
    """The input with the shape that its author declared, before equal sizes were merged."""
    if given.declared is None or not isinstance(given.value, Value):
        return given
    strides = sizes.contiguous_strides(given.declared)
    return replace(given, value=replace(given.value, sizes=ShapeOrData(given.declared), strides=strides))


def _witnesses(value: Value, name: str, label: str, line: str) -> Iterator[Witness]:
    for what, expressions in (("size", value.shape), ("stride", value.strides or ())):
        for dim, expression in enumerate(expressions):
            yield Witness(expression, (what, name, dim), f"{what} {dim} of {label}", line)


def _input_witnesses(name: str, given: ir.GraphInput) -> Iterator[Witness]:
    label = f"argument {given.label!r}"
    if isinstance(given.value, Value):
        yield from _witnesses(given.value, name, label, given.line)
        yield Witness(given.offset, ("offset", name), f"the offset of {label}", given.line)
    else:
        yield Witness(given.value, name, label, given.line)
