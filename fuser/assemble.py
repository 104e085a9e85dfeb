"""Turn a plan and its kernels into a program: name the values, and lower every size to integer code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch

from fuser.formulas import to_formula
from fuser.fusion.plan import Fused, Plan
from fuser.graph.ir import Graph, Node, Opaque, Operand, Value, leaves, map_leaves
from fuser.ops import dtypes
from runtime.errors import CompilerError
from runtime.formula import Formula
from runtime.program import (
    Call,
    Compute,
    Conform,
    Input,
    Instruction,
    Kernel,
    Launch,
    Program,
    Require,
    Result,
    Tensor,
    Use,
    View,
)
from symbolic import sizes
from symbolic.sizes import Scalar

Witness = tuple[Scalar, Formula, str]  # an expression, how to read its value at run time, and what the user calls it


def assemble(graph: Graph, plan: Plan, kernels: Mapping[Fused, Kernel], exact_inputs: bool) -> Program:
    """Without `exact_inputs`, an input that only unfused ops read may be other than it was traced."""
    return _Assembler(graph, plan).program(kernels, exact_inputs)


class _Assembler:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.instructions: list[Instruction] = []
        self.names: dict[Any, str] = {}  # of tensors, opaque values, symbols, and sizes already computed
        self.sources: dict[sympy.Symbol, str] = {}
        self.serial = itertools.count()
        self.used = {leaf for leaf in leaves(graph.outputs) if isinstance(leaf, Value)}
        self.relied_on: set[Value] = set()  # Something addresses these by their strides.
        for step in plan.steps:
            self.used.update(step.buffers if isinstance(step, Fused) else step.inputs)
            if isinstance(step, Fused) or any(each.base for each in step.outputs):
                self.relied_on.update(step.buffers if isinstance(step, Fused) else step.inputs)

    def name(self, value: Value | Opaque) -> str:
        if isinstance(value, Value) and value.node and value.op == "assign":
            return self.name(value.node.inputs[0])
        return self.names.get(value) or self.names.setdefault(value, f"t{next(self.serial)}")

    def formula(self, value: Scalar) -> Formula:
        if unbound := sizes.symbols_of(value) - self.names.keys():
            raise CompilerError(f"nothing supplies {', '.join(sorted(map(str, unbound)))}")
        return to_formula(value, self.names.__getitem__)

    def computed(self, value: Scalar) -> Formula:
        """Each expression is computed once."""
        if not sizes.is_symbolic(value):
            return value
        if value not in self.names:
            self.define(value, self.formula(value))
        return self.names[value]

    def define(self, value: Scalar, formula: Formula) -> None:
        self.names[value] = f"n{next(self.serial)}"
        self.instructions.append(Compute(self.names[value], formula))

    def tensor(self, value: Value) -> Tensor:
        strides = None if value.strides is None else tuple(map(self.computed, value.strides))
        return Tensor(self.name(value), value.dtype, tuple(map(self.computed, value.shape)), strides, value.device)

    def argument(self, item: Any) -> Any:
        if isinstance(item, Value | Opaque):
            return Use(self.name(item))
        return Use(self.computed(item)) if sizes.is_symbolic(item) else item

    # Symbols

    def witnesses(self, value: Value, label: str) -> Iterator[Witness]:
        for what, expressions in (("size", value.shape), ("stride", value.strides or ())):
            for dim, expression in enumerate(expressions):
                yield expression, (what, self.name(value), dim), f"{what} {dim} of {label}"

    def bind(self, witnesses: Iterable[Witness]) -> list[sympy.Symbol]:
        """Give each new symbol its value, from an expression that is linear in it."""
        pending, found = [each for each in witnesses if sizes.is_symbolic(each[0])], []
        for only_bare in (True, False, False):
            for expression, formula, source in pending:
                unknown = expression.free_symbols - self.names.keys()  # type: ignore[union-attr]
                if len(unknown) != 1 or (only_bare and not isinstance(expression, sympy.Symbol)):
                    continue
                (symbol,) = unknown
                rest = sizes.substitute(expression, {symbol: 0}) if expression != symbol else 0
                factor = sizes.exact_quotient(sizes.sub(expression, rest), symbol)
                if factor is not None and symbol not in sizes.symbols_of(factor):
                    formula = formula if rest == 0 else ("-", formula, self.formula(rest))
                    self.define(
                        symbol, formula if factor == 1 else ("floordiv", formula, ("or", self.formula(factor), 1))
                    )
                    self.sources[symbol] = source
                    found.append(symbol)
        return found

    def require(self, condition: Formula, message: str, shown: Iterable[Scalar], line: str = "") -> None:
        """The message goes on to say where each symbol in `shown` came from."""
        shown = list(shown)
        symbols = sorted(sizes.symbols_of(shown), key=lambda each: self.sources[each])
        where = ", ".join(self.sources[each].replace("{", "{{").replace("}", "}}") + " is {}" for each in symbols)
        formulas = tuple(map(self.formula, [*shown, *symbols]))
        self.instructions.append(Require(condition, f"{message} ({where})" if where else message, formulas, line))

    def require_ranges(self, symbols: Iterable[sympy.Symbol], line: str = "") -> None:
        for symbol in symbols:
            low, high = self.graph.facts.interval(symbol)
            if low > -math.inf:
                self.require(
                    (">=", self.names[symbol], low), f"{{}} is less than the least allowed, {low}", [symbol], line
                )
            if high < math.inf:
                self.require(
                    ("<=", self.names[symbol], high), f"{{}} is more than the most allowed, {high}", [symbol], line
                )

    # Instructions

    def call(self, node: Node) -> None:
        attrs, line = node.attrs, node.origin.line

        def argument(leaf: Any) -> Any:
            return self.argument(node.inputs[leaf.position] if isinstance(leaf, Operand) else leaf)

        args, kwargs = map_leaves(argument, (attrs["args"], attrs["kwargs"]))
        tensors = [pair for pair in zip(attrs["paths"], node.outputs) if pair[1] in self.used or attrs["binds"]]
        others = [
            (path, each, each if isinstance(each, Opaque) else Opaque(f"{id(node)}{path}"))
            for path, each in attrs["others"]
        ]
        results = [Result(path, self.name(value)) for path, value in tensors]
        results += [Result(path, self.name(holder)) for path, _, holder in others]
        self.instructions.append(Call(attrs["op"], args, kwargs, tuple(results), line))
        label = f"the result of {attrs['op']}"
        if attrs["binds"]:
            scalars: list[Witness] = [
                (each, self.name(holder), label) for _, each, holder in others if each is not holder
            ]
            new = self.bind([*scalars, *(each for _, value in tensors for each in self.witnesses(value, label))])
            self.require_ranges(new, line)
            # Tracing may have replaced a new symbol with what a later assertion says that it equals.
            for expression, formula, _ in scalars:
                if expression not in new and dtypes.of_scalar(expression) == torch.int64:
                    self.require(("==", formula, self.formula(expression)), f"{label} is not {{}}", [expression], line)
        for _, value in tensors:
            if value.strides is not None and (value in self.relied_on or attrs["binds"]):
                self.instructions.append(Conform(self.tensor(value), label))

    def step(self, step: Fused | Node, kernels: Mapping[Fused, Kernel]) -> None:
        if isinstance(step, Fused):
            arguments = *map(self.name, step.buffers), *map(self.computed, step.group.symbol_sources)
            self.instructions.append(
                Launch(kernels[step].name, arguments, tuple(map(self.tensor, step.results)), step.line)
            )
        elif step.op == "view":
            offset = self.computed(step.attrs["offset"])
            self.instructions.append(View(self.tensor(step.output), self.name(step.inputs[0]), offset))
        elif step.op == "require":
            self.require(
                self.formula(step.attrs["condition"]), step.attrs["message"], step.attrs["shown"], step.origin.line
            )
        else:
            self.call(step)

    def program(self, kernels: Mapping[Fused, Kernel], exact_inputs: bool) -> Program:
        holders = [
            each.value if isinstance(each.value, Value | Opaque) else Opaque(f"input {i}")
            for i, each in enumerate(self.graph.inputs)
        ]
        witnesses: list[Witness] = []
        for each, holder in zip(self.graph.inputs, holders):
            label = f"argument {each.label!r}"
            if isinstance(holder, Value):
                witnesses += [*self.witnesses(holder, label), (each.offset, ("offset", self.name(holder)), label)]
            else:
                witnesses.append((each.value, self.name(holder), label))
        symbols = self.bind(witnesses)
        checked = [
            isinstance(v, Value) and v.strides is not None and (exact_inputs or v in self.relied_on) for v in holders
        ]
        inputs = tuple(
            Input(self.name(holder), each.label, self.tensor(holder) if check else None)  # type: ignore[arg-type]
            for each, holder, check in zip(self.graph.inputs, holders, checked)
        )
        prologue, self.instructions = self.instructions, []
        self.require_ranges(symbols)
        ranges, self.instructions = self.instructions, []

        def is_early(step: Fused | Node) -> bool:
            """Conditions on the inputs' sizes are all checked before any launch."""
            return (
                isinstance(step, Node)
                and step.op == "require"
                and sizes.symbols_of(step.attrs["condition"]) <= {*symbols}
            )

        for step in sorted(self.plan.steps, key=lambda step: not is_early(step)):
            self.step(step, kernels)
        outputs = tuple(map_leaves(self.argument, self.graph.outputs))
        return Program(
            inputs=inputs,
            symbols=tuple(prologue),  # type: ignore[arg-type]
            ranges=tuple(ranges),  # type: ignore[arg-type]
            constants={self.names[key]: value for key, value in self.graph.constants.items() if key in self.names},
            kernels={kernel.name: kernel for kernel in kernels.values()},
            instructions=tuple(self.instructions),
            outputs=outputs,
        )
