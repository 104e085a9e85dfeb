"""Turn a traced ATen graph into ours.

An op goes through its rule if it has one that covers its arguments, and otherwise becomes a call.
"""

from __future__ import annotations

import itertools
import operator
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.importer import bias, control_flow, convolutions, decoding, extensions, mutations, rounding, vectors
from fuser.aten.importer.buffers import Buffers, Traced, is_dense
from fuser.aten.importer.early_checks import EarlyChecks
from fuser.aten.importer.sources import users_line
from fuser.aten.importer.traced_sizes import TracedEmitter
from fuser.aten.rules import Unfusible, rule_for
from fuser.aten.tracing import assumptions, refusals
from fuser.aten.tracing.decompositions import REGISTERED
from fuser.aten.tracing.writes import is_a_write
from fuser.graph.calls import Path, Results, add_call, append_call, returns_a_view
from fuser.graph.emitter import on_host
from fuser.graph.freezing import join_products
from fuser.graph.ir import Graph, GraphInput, Opaque, Origin, Phase, Value, leaves, map_leaves
from fuser.graph.primitives import dtypes
from fuser.options import Options
from fuser.runtime.errors import CompilerError, UnsupportedError
from fuser.symbolic import sizes
from fuser.torch_private import fakes, operators
from fuser.torch_private.fakes import HigherOrderOperator, OpOverload

LIVE = "fuser_live"  # tags a node that is an input's own memory, to be saved with no copy and no check for changes
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_ONLY_FOR_TRACING = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
# The others that share a name with an ATen op differ from it in meaning or in arguments.
_PRIMS = ("prims.convert_element_type.default", "prims.iota.default", "prims.rev.default", "prims.fma.default")
_CONDITIONS = {
    operator.eq: "==", operator.ne: "!=", operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=",
}  # fmt: skip
_ARITHMETIC = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.neg: "*", operator.truediv: "/",
    operator.pow: "**", operator.abs: "abs", torch.sym_float: "float", torch.sym_min: "min", torch.sym_max: "max",
}  # fmt: skip
_COPIES = ("_to_copy", "convert_element_type", "clone", "copy", "copy_", "embedding", "index", "index_select", "gather")
_REWRITES: dict[str, Sequence[Callable[..., Any]]] = {  # Each gives the op's results, or None where it does not apply.
    "mm": [vectors.as_a_sum],
    "addmm": [vectors.as_a_sum, bias.added_later],
    **dict.fromkeys(("convolution", "convolution_backward"), (convolutions.relaid,)),
    "_native_batch_norm_legit_no_training": [convolutions.with_batch_norm],
    **dict.fromkeys(decoding.OPS, (decoding.fold_groups,)),
}
_LIBRARY = re.compile("mm$|^addmv$|^mv$|dot$|convolution|attention")


def import_graph(
    module: fx.GraphModule, devices: Sequence[str], labels: Sequence[str | None] = (), options: Options | None = None
) -> TracedEmitter:
    """Ops on `devices` are fused. `labels` name the inputs."""
    importer = Importer(module, devices, labels, options or Options())
    importer.run()
    return importer.b


def is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or (isinstance(node.target, OpOverload) and returns_a_view(node.target))


def _moves(op: OpOverload) -> bool:
    """Whether it only copies or converts elements, which is all that kernels do with 8-bit floats."""
    return returns_a_view(op) or operators.names_of(op)[0] in _COPIES


def _written_back(written: Sequence[Any]) -> set[fx.Node]:
    """The writes to slices that end up in one of these."""
    aten, found, pending = torch.ops.aten, set(), list(written)
    while pending:
        if getattr(node := pending.pop(), "target", None) in (aten.slice_scatter.default, aten.select_scatter.default):
            pending += () if node in found else node.args[:2]
            found.add(node)
    return found


class Importer:
    def __init__(
        self, module: fx.GraphModule, devices: Sequence[str], labels: Sequence[str | None], options: Options
    ) -> None:
        self.module, self.labels, self.options = module, labels, options
        self.b = TracedEmitter()
        self.b.eager_random, self.b.eager_rounding = options.eager_random, options.eager_rounding
        self.graph = self.b.graph
        copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        self.written_back = _written_back([node.args[1] for node in copies])
        self.early_checks: dict[fx.Graph, EarlyChecks] = {}  # for the module's graph, and those that are inlined
        self.frozen: Collection[int] = ()  # the positions of the inputs that are the same at each call
        self.has_gradients = mutations.has_gradients(module.graph)
        self.runs_channels_last = convolutions.pays(module.graph)
        self.depth, self.line = 0, ""  # of the block that this is
        self.decomposing: tuple[Any, ...] = ()  # A decomposition may call its own op.
        self.values: dict[fx.Node, Any] = {}
        self.bound: set[Any] = set()
        self.buffers = Buffers(self.b, devices)
        self.escaping = set(module.graph.output_node().all_input_nodes)
        for node in reversed(module.graph.nodes):
            if node in self.escaping and is_view(node):
                self.escaping.update(node.all_input_nodes[:1])

    def run(self, phase_of: Callable[[fx.Node], Phase] = lambda node: Phase.FORWARD) -> Graph:
        for node in self.module.graph.nodes:
            self.visit(node, phase_of(node))
        if self.runs_channels_last:
            convolutions.prefer_channels_last(self.graph)
        if self.frozen and self.options.freeze:
            join_products(self.graph)
        return self.graph

    def visit(self, node: fx.Node, phase: Phase = Phase.FORWARD) -> None:
        name = operators.names_of(node.target)[0] if isinstance(node.target, OpOverload) else ""
        floats = tuple(each for each in leaves((node.args, node.kwargs)) if isinstance(each, float))
        self.b.origin = Origin(name, users_line(node) or self.line, floats, phase)
        self.values[node] = getattr(self, node.op)(node)

    def nested(self, module: fx.GraphModule) -> Importer:
        """For a block of the op that is being imported."""
        inner = Importer(module, self.buffers.devices, (), self.options)
        inner.depth, inner.line, inner.bound = self.depth + 1, self.b.origin.line, set(self.bound)
        inner.b.origin, inner.b.examples, inner.graph.facts = Origin(line=inner.line), self.b.examples, self.b.facts
        return inner

    def write_back(self, count: int) -> None:
        """The first results will be written over inputs."""
        self.written_back |= _written_back(list(leaves(self.module.graph.output_node().args))[:count])

    def inline(self, arguments: Sequence[Any], module: fx.GraphModule | None = None) -> list[Any]:
        """The module's results for these arguments, not yet in memory."""
        graph, phase = (module or self.module).graph, self.b.origin.phase if module else Phase.FORWARD
        self.values |= zip(graph.find_nodes(op="placeholder"), arguments, strict=True)
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                self.visit(node, phase)
        return list(leaves(self.arguments(graph.output_node())[0]))

    def inline_steps(self, node: fx.Node, steps: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """Of the op that is being imported."""
        outer = self.line, self.decomposing, self.b.origin
        self.line, self.decomposing = self.b.origin.line, (*self.decomposing, node.target)
        results = self.inline(arguments, steps)
        self.line, self.decomposing, self.b.origin = outer
        return results

    def keep_traced(self) -> None:
        """For reports. It keeps the ATen graph alive."""
        found = ((node, self.values.get(node)) for node in self.module.graph.nodes)
        self.graph.traced = {node: each.pure if isinstance(each, Traced) else each for node, each in found}

    def add_input(self, example: torch.Tensor, label: str) -> Traced:
        value = self.buffers.like(example)
        self.graph.frozen |= {value: True} if len(self.graph.inputs) in self.frozen else {}
        self.graph.inputs.append(GraphInput(label, value, self.buffers.offset(example)))
        if self.b.origin.phase is not Phase.BACKWARD:  # A gradient's size may be one that forward has yet to learn.
            self.bound |= sizes.symbols_of((value.shape, value.strides, self.buffers.offset(example)))
        return Traced(example, value, value)

    def arguments(self, node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def lookup(leaf: Any) -> Any:
            return self.values[leaf] if isinstance(leaf, fx.Node) else self.b.scalar(leaf)

        return map_leaves(lookup, node.args), map_leaves(lookup, node.kwargs)

    # One method for each kind of FX node

    def placeholder(self, node: fx.Node) -> Any:
        example, position = node.meta.get("val"), len(self.graph.inputs)
        label = (self.labels[position] if position < len(self.labels) else None) or node.name
        if isinstance(example, torch.Tensor):
            return self.add_input(example, label)
        scalar = self.b.scalar(example) if isinstance(example, fakes.Symbolic | int | float) else Opaque(node.name)
        if isinstance(example, torch.SymFloat) and sizes.is_symbolic(scalar) and sizes.symbols_of(scalar) != {scalar}:
            scalar = sizes.float_symbol(f"given{position}")  # Saved for a backward graph, `t + 1` does not tell `t`.
        self.graph.inputs.append(GraphInput(label, scalar))
        self.bound |= sizes.symbols_of(scalar)
        return scalar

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
        op = node.target
        example: Any = node.meta.get("val")
        args, kwargs = self.arguments(node)
        if op is operator.getitem:
            return args[0][args[1]]
        if LIVE in node.meta:
            returned = self.unfused(node, op, (args[0], args[0].pure.shape), {}, "")
            returned.pure.base = None
            return returned
        if op in _CONDITIONS:  # From its operands: tracing may take for granted the very thing that is being asserted.
            return on_host(_CONDITIONS[op], True, *args)
        if isinstance(example, fakes.Symbolic | int | float):
            scalar = self.b.scalar(example)
            reads_data = isinstance(op, OpOverload | HigherOrderOperator) and not self.b.origin.op.startswith(
                ("sym_", "is_")
            )
            if not reads_data and sizes.symbols_of(scalar) <= self.bound:
                return scalar
            if op in _ARITHMETIC:
                whole = not isinstance(example, torch.SymFloat | float)
                return on_host(_ARITHMETIC[op], whole, *args, *([-1] if op is operator.neg else []))
        if isinstance(op, HigherOrderOperator):
            return self.higher_order(node, op, args, kwargs)
        if not isinstance(op, OpOverload):
            raise UnsupportedError(f"fuser cannot run {op}, at {self.b.origin.line or 'an unknown line'}")
        name = self.b.origin.op
        if name in _ONLY_FOR_TRACING:
            return None
        if name == "_assert_scalar" and sizes.is_symbolic(args[0]) and (message := assumptions.explained(args[1])):
            shown = tuple(sorted(sizes.symbols_of(args[0]), key=str))
            return self.b.require(args[0], message.replace("{", "{{").replace("}", "}}"), *shown)
        if op is torch.ops.aten._local_scalar_dense.default:  # Dynamo passes a changing float as a CPU tensor.
            is_argument = args[0].pure.op == "input" and args[0].pure.device.type == "cpu"
            return self.unfused(node, op, args, kwargs, "" if is_argument else "it reads a number back")
        if op.namespace == "aten" and name in _ALLOCATIONS and is_dense(example) and not kwargs.get("pin_memory"):
            like, placement = self.buffers.like(example), {"dtype": example.dtype, "device": example.device}
            if torch.are_deterministic_algorithms_enabled():  # PyTorch's own op then fills it, and ours would not.
                empty, placement = torch.ops.prims.empty_strided.default, placement | {"requires_grad": False}
                return self.unfused(node, empty, (like.shape, like.strides), placement, "")
            return self.unfused(node, torch.ops.aten.empty_strided.default, (like.shape, like.strides), placement, "")
        is_handled = name in _REWRITES or rule_for(*operators.names_of(op))
        if is_handled and self.b.origin.phase is not Phase.BACKWARD:
            if refusals.is_refused(node):
                return self.unfused(node, op, args, kwargs, refusals.REASON)
            refusals.require_numbers_to_fit(self.b, node)
        is_decomposed = op in REGISTERED and op not in self.decomposing
        is_rewritable = op.namespace == "aten" and not (self.options.eager_rounding or is_decomposed)
        for rewrite in _REWRITES.get(name, ()) if is_rewritable else ():
            if results := rewrite(self, node, op, args, kwargs):
                return results
        if op is torch.ops.aten.copy_.default and mutations.has_nothing_to_copy(node):
            return args[1]
        try:
            return extensions.decomposed(self, node) if is_decomposed else self.fused(node, op, args, kwargs)
        except Unfusible as reason:
            return self.unfused(node, op, args, kwargs, str(reason))

    def higher_order(self, node: fx.Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.name()
        has_token = name == "with_effects" and isinstance(args[1], HigherOrderOperator) and args[1].name() == "print"
        if has_token or name == "print":
            shown, named = self.buffers.in_memory((args[2 * has_token :], kwargs))
            append_call(self.b, "print", shown, named, [])
            return args[:1] if has_token else None
        if name == mutations.WRAPPER and any(in_place := mutations.written_in_place(node)):
            return self.mutation(node, op, args, kwargs, in_place)
        if name == "flex_attention":
            warnings.warn(f"fuser runs flex_attention unfused, which is slow, at {self.b.origin.line}", stacklevel=1)
        try:
            if name == mutations.TRITON_WRAPPER:
                return extensions.users_kernel(self, node, kwargs)
            if name not in control_flow.RULES or kwargs:
                raise Unfusible("it is a higher-order op")
            return control_flow.RULES[name](self, node, *args)
        except Unfusible as reason:
            return self.unfused(node, op, args, kwargs, str(reason))

    def mutation(self, node: fx.Node, op: Any, args: Any, kwargs: dict[str, Any], in_place: list[bool]) -> Any:
        copied = tuple(position for position, each in enumerate(in_place) if not each)
        returned = self.unfused(
            node, op, args, kwargs | {"_only_clone_these_bases": copied}, "fuser has no rule for it"
        )
        call, written = self.graph.nodes[-1], []
        for result, base in itertools.compress(zip(returned[-len(in_place) :], kwargs["_all_bases"]), in_place):
            result.pure.base = base.buffer.memory
            written.append(call.inputs.index(base.buffer))
        call.attrs = {**call.attrs, "barrier": True, "writes": tuple(written)}
        return returned

    def fused(self, node: fx.Node, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, overload = operators.names_of(op)
        is_copy = op is torch.ops.aten.copy_.default
        rule = rule_for("copy" if is_copy else name, overload) if op.namespace == "aten" or str(op) in _PRIMS else None
        if rule is None or (operators.schema_of(op).is_mutable and not is_copy):
            is_a_librarys = _LIBRARY.search(name) or op.namespace == "_c10d_functional"
            raise Unfusible("a library does it best" if is_a_librarys else "fuser has no rule for it")
        examples = [each for each in leaves(node.meta["val"]) if isinstance(each, torch.Tensor)]
        given = list(leaves((args, kwargs)))
        for each in (*examples, *(each.example for each in given if isinstance(each, Traced))):
            if not self.buffers.can_fuse(each) or (each.dtype in dtypes.QUARTERS and not _moves(op)):
                kind = "lazily negated" if each.is_neg() else each.layout
                raise Unfusible(f"kernels do not handle {kind} tensors of {each.dtype} on {each.device.type}")
        if kwargs.get("pin_memory") or any(isinstance(each, complex) for each in given):
            raise Unfusible("it pins memory or takes a complex number")
        base = (args[0].view_of or args[0]) if returns_a_view(op) else None
        if base and node in self.escaping and not base.pure.memory.node and 0 in (base.pure.memory.strides or ()):
            raise Unfusible("autograd must replay this very view, since the input's elements overlap")
        for each in examples:
            like, start = self.buffers.like(each), self.buffers.offset(base.example) if base else 0
            if (
                not sizes.symbols_of((like.shape, like.strides, sizes.sub(self.buffers.offset(each), start)))
                <= self.bound
            ):
                raise Unfusible("only running it tells its result's size or place")

        self.b.device = examples[0].device if examples else self.b.device
        self.b.writes_input = node in self.written_back
        uses_triton = self.b.device.type != "cpu" or self.options.target not in ("auto", "cpu")
        self.b.must_repeat = uses_triton and torch.are_deterministic_algorithms_enabled()
        pure_args, pure_kwargs = map_leaves(
            lambda each: each.pure if isinstance(each, Traced) else each, (args, kwargs)
        )
        pure_args, pure_kwargs = rounding.operands_for(self.b, (pure_args, pure_kwargs), examples)
        count = len(self.graph.nodes)
        results = rule(self.b, *pure_args, **pure_kwargs)
        self.early_checks.setdefault(node.graph, EarlyChecks(node.graph)).add(
            self.b, node, self.graph.nodes[count:], uses_triton
        )
        if is_copy:
            return self.buffers.assign(args[0], results)

        def traced(pure: Value, example: torch.Tensor, is_statistic: bool = False) -> Traced:
            # Whether a norm's statistics are rounded to its input's type depends on the device.
            pure = rounding.as_in_memory(self.b, pure) if is_a_write(node) and not base else pure
            pure = self.as_traced(self.b.narrow(pure, example.dtype) if is_statistic else pure, example)
            return Traced(example, pure, None, base, node in self.escaping, self.b.origin)

        if isinstance(results, Value):
            return traced(results, node.meta["val"])
        return [
            None if pure is None or example is None else traced(pure, example, i > 0 and "norm" in name)
            for i, (pure, example) in enumerate(zip(results, node.meta["val"], strict=True))
        ]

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

    def unfused(self, node: fx.Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
        contiguous = torch.Tag.needs_contiguous_strides in getattr(op, "tags", ())
        args, kwargs = self.buffers.in_memory((args, kwargs), contiguous)
        if op.namespace == "aten" and self.b.origin.op.startswith("_") and _LIBRARY.search(self.b.origin.op):
            args = self.buffers.with_plain_rows(args)
        returned, results, is_learnt = self.results_of(node)
        is_learnt = is_learnt or torch.Tag.dynamic_output_shape in getattr(op, "tags", ())
        add_call(self.b, op, args, kwargs, results, reason, is_learnt)
        return returned

    def results_of(self, node: fx.Node) -> tuple[Any, Results, bool]:
        """New values for what a call returns: in that form, and as a list. And whether they have new symbols."""
        results: list[tuple[Path, Any]] = []
        paths = iter(operators.with_paths(node.meta.get("val")))

        def result(example: Any) -> Any:
            path = next(paths)[0]
            if isinstance(example, torch.Tensor):
                results.append((path, value := self.buffers.like(example)))
                return Traced(example, value, value)
            if isinstance(example, torch.SymBool) and (new := sizes.symbols_of(self.b.scalar(example)) - self.bound):
                results.append((path, new.pop()))  # Tracing spells an unknown truth `u == 1`, and this gives `u`.
                return self.b.scalar(example)
            if isinstance(example, fakes.Symbolic | int | float):
                results.append((path, self.b.scalar(example)))
            elif example is not None:
                results.append((path, Opaque(f"{node.name}{path}")))
            return None if example is None else results[-1][1]

        returned = map_leaves(result, node.meta.get("val"))
        mentioned = sizes.symbols_of(
            [(each.shape, each.strides) if isinstance(each, Value) else each for _, each in results]
        )
        is_learnt = not mentioned <= self.bound
        self.bound |= mentioned
        return returned, results, is_learnt
