"""What is known while one traced graph is imported. Every way of importing an op reads it and adds to it."""

from __future__ import annotations

import abc
import operator
from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
from torch import fx

from fuser.aten.importer import rounding
from fuser.aten.importer.buffers import Buffers, Traced
from fuser.aten.importer.early_checks import EarlyChecks
from fuser.aten.importer.traced_sizes import TracedEmitter
from fuser.graph.calls import returns_a_view
from fuser.graph.ir import GraphInput, Opaque, Origin, Phase, Value, leaves, map_leaves
from fuser.options import Options
from fuser.runtime.errors import CompilerError
from fuser.symbolic import sizes
from fuser.torch_private import fakes
from fuser.torch_private.fakes import OpOverload


def is_view(node: fx.Node) -> bool:
    """The conjugate of a Python number is none, whatever its op's schema says."""
    is_a_views_op = isinstance(node.target, OpOverload) and returns_a_view(node.target)
    return node.target is operator.getitem or (is_a_views_op and bool(node.all_input_nodes))


def _slice_writes_behind(results: Sequence[Any]) -> set[fx.Node]:
    """The `slice_scatter` and `select_scatter` nodes from which these results are built."""
    aten, found, pending = torch.ops.aten, set(), list(results)
    while pending:
        node = pending.pop()
        is_slice_write = getattr(node, "target", None) in (aten.slice_scatter.default, aten.select_scatter.default)
        if is_slice_write and node not in found:
            found.add(node)
            pending += node.args[:2]
    return found


def _escaping(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory the caller will hold: the results, and whatever those are views of."""
    found = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in found and is_view(node):
            found.update(node.all_input_nodes[:1])
    return found


class ImportState(abc.ABC):
    """Ops on `devices` are fused. `labels` name the inputs."""

    def __init__(
        self, module: fx.GraphModule, devices: Sequence[str], labels: Sequence[str | None], options: Options
    ) -> None:
        self.module, self.labels, self.options = module, labels, options
        self.b = TracedEmitter()
        self.b.follow(options)
        self.graph = self.b.graph
        self.buffers = Buffers(self.b, devices)
        self.values: dict[fx.Node, Any] = {}  # what each node has become
        self.bound: set[Any] = set()  # the symbols whose values the program knows by now
        self.frozen: Collection[int] = ()  # the positions of the inputs that are the same at each call
        self.tested = rounding.tested_for_overflow(module.graph)
        self.escaping = _escaping(module.graph)
        copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        self.written_back = _slice_writes_behind([node.args[1] for node in copies])  # over an input
        self.depth = 0  # how many branches and loops this graph is inside
        self.line = ""  # the user's line for the nodes that have none
        self.decomposing: tuple[Any, ...] = ()  # the ops whose decompositions are open, since one may call its own op
        self._early_checks: dict[fx.Graph, EarlyChecks] = {}  # for the module's graph, and those that are inlined

    @abc.abstractmethod
    def visit(self, node: fx.Node, phase: Phase = Phase.FORWARD) -> None:
        """Import one node, and put what it becomes in `values`."""

    def arguments(self, node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def lookup(leaf: Any) -> Any:
            return self.values[leaf] if isinstance(leaf, fx.Node) else self.b.scalar(leaf)

        return map_leaves(lookup, node.args), map_leaves(lookup, node.kwargs)

    def uses_triton(self, device: torch.device) -> bool:
        return not self.options.becomes_c(device.type)

    def work_on(self, device: torch.device) -> None:
        """Tell the rules that follow where their op runs."""
        self.b.device, self.b.for_c = device, not self.uses_triton(device)
        self.b.must_repeat = not self.b.for_c and torch.are_deterministic_algorithms_enabled()

    def check_early(self, node: fx.Node, first: int) -> None:
        """See `early_checks`. `node` has become our graph's nodes from position `first` on."""
        if node.graph not in self._early_checks:
            self._early_checks[node.graph] = EarlyChecks(node.graph)
        self._early_checks[node.graph].add(self.b, node, first, self.uses_triton(self.b.device))

    def as_traced(self, pure: Value, example: torch.Tensor) -> Value:
        """A rule's result, checked against PyTorch's own inference, and under its expressions for the sizes."""
        wanted = self.buffers.like(example)
        pairs = ((self.b.example(a), self.b.example(b)) for a, b in zip(pure.shape, wanted.shape) if a != b)
        if (pure.dtype, pure.rank) != (wanted.dtype, wanted.rank) or any(None not in p and p[0] != p[1] for p in pairs):
            op, line, *_ = self.b.origin
            raise CompilerError(
                f"{op} gives {pure.dtype}{pure.sizes}, but eager gives {wanted.dtype}{wanted.sizes}, at {line}"
            )
        pure = self.b.relabel(pure, wanted.shape)
        pure = rounding.as_in_memory(self.b, pure) if self.options.eager_rounding else pure
        pure.eager_strides = pure.eager_strides or wanted.strides
        return pure

    def results(self, node: fx.Node, values: Sequence[Value | None], examples: Any = None) -> list[Any]:
        """`values` as the first results of `node`, or as those whose `examples` are given."""
        return [
            None
            if value is None or example is None
            else Traced(example, self.as_traced(value, example), escapes=node in self.escaping, origin=self.b.origin)
            for value, example in zip(values, node.meta["val"] if examples is None else examples)
        ]

    # Inputs

    def placeholder(self, node: fx.Node) -> Any:
        example, position = node.meta.get("val"), len(self.graph.inputs)
        label = (self.labels[position] if position < len(self.labels) else None) or node.name
        if isinstance(example, torch.Tensor):
            return self.add_input(example, label)
        scalar = self.b.scalar(example) if isinstance(example, fakes.Symbolic | int | float) else Opaque(node.name)
        if isinstance(example, torch.SymFloat) and sizes.is_symbolic(scalar) and sizes.symbols_of(scalar) != {scalar}:
            # A backward graph may be given `t + 1`, from which it cannot recover `t`. So that gets its own symbol.
            scalar = sizes.float_symbol(f"given{position}")
        self.graph.inputs.append(GraphInput(label, scalar))
        self.bound |= sizes.symbols_of(scalar)
        return scalar

    def add_input(self, example: torch.Tensor, label: str) -> Traced:
        value = self.buffers.like(example)
        if len(self.graph.inputs) in self.frozen:
            self.graph.frozen[value] = True
        self.graph.inputs.append(GraphInput(label, value, self.buffers.offset(example)))
        if self.b.origin.phase is not Phase.BACKWARD:  # A gradient's size may be one that forward has yet to learn.
            self.bound |= sizes.symbols_of((value.shape, value.strides, self.buffers.offset(example)))
        return Traced(example, value, value)

    # Graphs inside graphs

    def nested(self, module: fx.GraphModule) -> Self:
        """The state for a branch or a loop body of the op that is being imported."""
        inner = type(self)(module, self.buffers.devices, (), self.options)
        inner.depth, inner.line, inner.bound = self.depth + 1, self.b.origin.line, set(self.bound)
        inner.b.origin, inner.b.examples, inner.graph.facts = Origin(line=inner.line), self.b.examples, self.b.facts
        inner.b.keeps_attention = self.b.keeps_attention
        return inner

    def write_back(self, count: int) -> None:
        """Note that the first `count` results will be written over inputs, as a loop's carried values are."""
        self.written_back |= _slice_writes_behind(list(leaves(self.module.graph.output_node().args))[:count])

    def inline(self, arguments: Sequence[Any], module: fx.GraphModule | None = None) -> list[Any]:
        """Import the body of `module`, or else of this state's own. Its results are not yet in memory."""
        graph, phase = (module or self.module).graph, self.b.origin.phase if module else Phase.FORWARD
        self.values |= zip(graph.find_nodes(op="placeholder"), arguments, strict=True)
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                self.visit(node, phase)
        return list(leaves(self.arguments(graph.output_node())[0]))

    def inline_steps(self, node: fx.Node, steps: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """Import `steps`, the decomposition of `node`, in its place."""
        outer = self.line, self.decomposing, self.b.origin
        self.line, self.decomposing = self.b.origin.line, (*self.decomposing, node.target)
        results = self.inline(arguments, steps)
        self.line, self.decomposing, self.b.origin = outer
        return results
