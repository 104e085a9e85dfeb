"""Watch a graph's programs run, and check each value that a kernel writes against a reference.

The reference starts from the kernel's own operands. So rounding does not add up from one kernel to the next, and the
first wrong value shows which kernel is at fault.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fuser.assembly.launches import PlannedLaunch
from fuser.aten.tracing.decompositions import REGISTERED
from fuser.fusion.plan import Fused
from fuser.graph.ir import Node, Value
from fuser.pipeline import Compilation
from fuser.runtime.plan.accesses import access_of, written
from fuser.runtime.plan.tasks import Task
from fuser.runtime.program.formula import evaluate
from fuser.runtime.program.records import Launch, Program, Use
from fuser.runtime.python.autograd.gradients import Runner
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.observing.watching import Values
from fuser.symbolic.sizes import show
from fuser.tools.verifying.aten_ops import AtenOps, ops_behind
from fuser.tools.verifying.judging import Mismatch, Reference, mismatch
from fuser.tools.verifying.primitives import Primitives
from fuser.torch_private.context import without_modes

Known = dict[fx.Node, Any]  # the values that the programs of one call have computed for ATen nodes


@dataclass
class Fault(Exception):
    kernel: str
    lines: Sequence[str]  # the user's source lines, beginning with that of the op whose result is wrong
    is_backward: bool
    mismatch: Mismatch
    as_aten: Sequence[tuple[AtenOps, Sequence[Any]]]  # ATen ops that may reproduce it, with their operands
    as_program: Program  # the launch by itself, returning the wrong tensor


def _copy(value: Any) -> Any:
    """A copy with the same strides, unless its elements overlap."""
    if not isinstance(value, Tensor):
        return value
    with without_modes():
        if value.layout != torch.strided or 0 in value.stride():
            return value.clone()
        return value.new_empty_strided(value.shape, value.stride()).copy_(value)


class Checker:
    """Checks all the graphs of one call of the user's function."""

    def __init__(self) -> None:
        self.known = Known()
        self.groups = self.backward = 0  # how many groups have passed: in all, and in backward
        self.kernels: set[str] = set()
        self.draws = False  # Some kernel makes random numbers, which are not eager's.

    def runner(self, compilation: Compilation, is_backward: bool) -> Runner:
        return _Half(self, compilation, is_backward).run

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Ties each call's `known` values to its backward, since a graph may be called many times before that runs."""

        def call(*inputs: Any) -> Any:
            known = self.known = {}
            results = compiled(*inputs)
            for step in {each.grad_fn for each in results if isinstance(each, Tensor) and each.grad_fn}:
                step.register_prehook(lambda _: setattr(self, "known", known))
            return results

        return call


class _Half:
    """Runs and checks one program: a graph's forward, or its backward."""

    def __init__(self, checker: Checker, compilation: Compilation, is_backward: bool) -> None:
        self.checker, self.compilation, self.is_backward = checker, compilation, is_backward
        self.traced, self.program = compilation.graph.traced, compilation.program
        self.node_of: dict[Value, fx.Node] = {}
        for node, value in self.traced.items():
            if isinstance(value, Value) and value.op != "assign":
                self.node_of.setdefault(value, node)
        self.executor = Executor(self.program, trust_inputs=not is_backward, watchers=[self.watch])
        self.written = written(access_of(each, self.program.kernels) for each in self.program.instructions)

    def run(self, args: list[Any]) -> list[Any]:
        graph = self.compilation.graph
        given: dict[Any, Any] = dict(graph.constants)
        for each, named, arg in zip(graph.inputs, self.program.inputs, args):
            given[each.value] = _copy(arg) if named.name in self.written else arg
        for node, value in self.traced.items():
            if node.op in ("placeholder", "get_attr") and (value in given or isinstance(value, int | float)):
                self.checker.known.setdefault(node, given.get(value, value))
        return self.executor.consume(args)

    @contextmanager
    def watch(self, task: Task, values: Values) -> Iterator[None]:
        instruction: Any = task.instruction
        step = self.compilation.made_from.get(id(instruction))
        if isinstance(step, PlannedLaunch):
            changed = {values[name].untyped_storage() for name in (*instruction.writes, *task.takes)}
            before = {
                name: _copy(each) if isinstance(each, Tensor) and each.untyped_storage() in changed else each
                for name, each in values.items()
            }
            yield
            with without_modes():
                self.check_launch(step, instruction, before, values)
            return
        yield
        if step is not None:
            names = {each.path: each.name for each in getattr(instruction, "results", ())}
            names |= (((), each.name) for each in task.access.allocates)
            for path, value in zip(step.attrs["paths"], step.outputs):
                # A decomposition that ends in a call is checked with the kernel that reads its result.
                if path in names and (node := self.node_of.get(value)) and node.target not in REGISTERED:
                    self.checker.known[node] = _copy(values[names[path]])

    def aten_node(self, anchor: Node) -> fx.Node | None:
        """The ATen node whose value this store writes."""
        value = anchor.output
        while value not in self.node_of and value.node and value.op in ("store", "assign") and not value.node.attrs:
            value = value.node.inputs[-1]
        return self.node_of.get(value)

    def check_launch(self, launch: PlannedLaunch, instruction: Launch, before: Values, after: Values) -> None:
        arguments, tally, known = iter(instruction.arguments), self.checker, self.checker.known
        alone = functools.partial(self.alone, instruction, dict(before))
        for fused, kernel in zip(launch.groups, launch.members):
            group = fused.group.canonical()
            names = {value: str(next(arguments)) for value in fused.buffers}
            scalars = {show(symbol): evaluate(next(arguments), before) for symbol in group.symbol_sources}
            operands = [before[name] for value, name in names.items() if value not in fused.results]
            anchors = {
                names[node.inputs[0] if node.op == "assign" else node.output]: (op.result, node)
                for node, op in zip(fused.nodes, group.ops)
                if node.op == "assign" or node.output in fused.results
            }
            nodes = {name: node for name, (_, anchor) in anchors.items() if (node := self.aten_node(anchor))}
            for name, (result, anchor) in anchors.items():
                ops = self.aten_ops(fused, [nodes[name]]) if name in nodes else None
                references: list[Any] = [*filter(None, [ops]), (Primitives(group, scalars, result), operands)]
                if found := _first_verdict(after[name], references):
                    lines = dict.fromkeys(filter(None, (each.origin.line for each in (anchor, *fused.nodes))))
                    as_aten = filter(None, [ops, ops and self.aten_ops(fused, list(nodes.values()))])
                    raise Fault(kernel.name, list(lines), self.is_backward, found, list(as_aten), alone(name))
            before |= {name: after[name] for name in anchors}  # for a group that follows in the same launch
            known |= {node: _copy(after[name]) for name, node in nodes.items() if node not in known}
            tally.groups, tally.backward = tally.groups + 1, tally.backward + self.is_backward
            tally.kernels.add(kernel.name)
            tally.draws |= any(op.op == "philox" for op in group.ops)

    def aten_ops(self, fused: Fused, results: Sequence[fx.Node]) -> tuple[AtenOps, list[Any]] | None:
        known, computed = self.checker.known, {node.output for node in fused.nodes}

        def is_given(node: fx.Node) -> bool:
            return node in known and not (isinstance(value := self.traced.get(node), Value) and value in computed)

        ops = ops_behind(results, is_given)
        return (ops, [known[each] for each in ops.given]) if ops else None

    def alone(self, launch: Launch, before: Values, result: str) -> Program:
        """A program that runs only this launch, on the operands that it had."""
        made = {each.name for each in launch.results}
        operands = {name: each for name, each in before.items() if name not in made}
        return Program((), (), (), operands, self.program.kernels, (launch,), (Use(result),))


def _first_verdict(got: Tensor, references: Sequence[tuple[Reference, Sequence[Any]]]) -> Mismatch | None:
    """Judge by the first reference that runs. ATen ops may refuse an operand's layout."""
    (reference, operands), *others = references
    try:
        eager = reference(operands, None)
    except RuntimeError:
        if not others:
            raise
        return _first_verdict(got, others)
    return mismatch(got, eager, reference, operands)
