"""Turn a built graph's statements into primitives, one at a time, so that a mistake is reported where it is made."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fuser.aten.importer.rounding import as_in_memory
from fuser.aten.rules import Unfusible
from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.frontend.builder.operations.library import call_aten
from fuser.frontend.builder.operations.ops import OPS
from fuser.frontend.builder.statements import (
    control,
    effects,  # noqa: F401  (importing it adds its ops to OPS)
    source,
)
from fuser.frontend.builder.statements.names import Names
from fuser.frontend.builder.statements.source import (
    Arithmetic,
    DeclaredDimension,
    DeclaredInput,
    IfStatement,
    Name,
    Statement,
    StatementList,
    Type,
    WhileStatement,
)
from fuser.graph.ir import Graph, GraphInput, Origin, Stack, Value, map_leaves
from fuser.graph.primitives import dtypes
from fuser.options import Options
from fuser.runtime.errors import UsageError
from fuser.runtime.program.records import Hints
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrDataList

MOST_STATEMENTS, MOST_DIMENSIONS = 100_000, 64
VIEWS = {
    *("reshape", "view", "flatten", "squeeze", "unsqueeze", "expand", "broadcast_to", "permute", "transpose", "t"),
    *("slice", "select", "split", "split_with_sizes", "chunk", "unbind", "unfold", "narrow", "unflatten"),
    *("movedim", "moveaxis", "swapaxes", "swapdims", "expand_as", "reshape_as", "view_as"),
}
REDUCTIONS = ("none", "mean", "sum")  # of a loss, which ATen numbers


def is_op(name: str) -> bool:
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts) or len(parts) > 3:
        return False
    try:
        found = name in OPS or functools.reduce(getattr, _qualified(name).split("."), torch.ops)
    except (AttributeError, RuntimeError):
        return False
    return found is True or type(found).__name__.endswith(("OpOverload", "OpOverloadPacket"))


def _qualified(name: str) -> str:
    return name if "." in name else f"aten.{name}"


def unknown_op(name: str) -> str:
    nearest = difflib.get_close_matches(name, [*OPS, *dir(torch.ops.aten), *dir(torch)], n=5)
    return f"unknown op {name!r}" + next((f"; did you mean {each!r}?" for each in nearest if is_op(each)), "")


class Elaborator(Names):
    def __init__(self, device: torch.device, options: Options | None = None) -> None:
        super().__init__(device, options)
        self.views: set[Name] = set()  # the inputs, and the values that view ops alone have made from them
        self.parameters: list[DeclaredInput] = []
        self.count = 0  # of statements

    def require_top(self, what: str) -> None:
        if self.scope.outer:
            raise UsageError(f"cannot {what} inside a branch or a loop")

    def declare(self, dimension: DeclaredDimension) -> None:
        self.require_top("declare a dimension")
        name, low, high, divisor = dimension.name, dimension.min, dimension.max, dimension.multiple_of
        if any(type(each) is not int for each in (low, high or 0, divisor)) or low < 0 or divisor < 1:
            raise UsageError(f"the limits of {name} must be whole numbers: min at least 0, and multiple_of at least 1")
        if high is not None and -(-low // divisor) * divisor > high:
            raise UsageError(f"no size of {name} meets its limits")
        self.define(name, symbol := sizes.symbol(str(name)))
        self.dimensions[name] = dimension
        facts = self.b.facts.with_range(symbol, low, math.inf if high is None else high)
        self.b.graph.facts = facts.with_multiple(symbol, divisor) if divisor > 1 else facts

    def add_input(self, parameter: DeclaredInput) -> None:
        """A name in the shape that has not been seen before declares a new dimension."""
        self.require_top("add an input")
        if parameter.dtype is Stack:
            value: Any = Stack(str(parameter.name))
        elif isinstance(parameter.dtype, type):
            value = (sizes.symbol if parameter.dtype is int else sizes.float_symbol)(str(parameter.name))
        else:
            if len(parameter.shape) > MOST_DIMENSIONS:
                raise UsageError(f"a tensor may have {MOST_DIMENSIONS} dimensions at most")
            for name in _names_in(parameter.shape):
                if name not in self.scope:
                    self.declare(DeclaredDimension(name))
                elif name not in self.dimensions:
                    raise UsageError(f"{name} is the name of a value; an input's shape takes dimensions and numbers")
            shape = [self.size(each) for each in parameter.shape]
            if any(self.b.facts.less(size, 0) for size in shape):
                raise UsageError(f"{parameter.name} has a negative size")
            value = self.b.new_buffer(parameter.dtype, shape)
        self.define(parameter.name, value)
        self.views.add(parameter.name)
        self.parameters.append(parameter)
        self.b.graph.inputs.append(GraphInput(str(parameter.name.key), value, line=parameter.line))

    def run(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], line: str, hints: Hints) -> Any:
        """Emit an op, and return its result or a list of its results. The caller then names them with `record`."""
        if not is_op(op):
            raise UsageError(unknown_op(op))
        self.b.origin = Origin(op.removeprefix("aten.").partition(".")[0], line, hints=hints)
        given, named = self.evaluate(args), {key: self.evaluate(value) for key, value in kwargs.items()}
        try:
            results = _apply(self.b, op, given, named)
        except (
            UsageError,
            Unfusible,
            TypeError,
            RuntimeError,
            ValueError,
            IndexError,
            AttributeError,
            ZeroDivisionError,
        ) as error:
            # A rule assumes arguments that tracing has checked. Here nothing has, so any error is the caller's mistake.
            described = ", ".join(
                f"{source.spell(arg)}: {_describe(x)}" for arg, x in zip(args, given) if isinstance(x, Value)
            )
            raise UsageError(f"{op}({described}): {_first_lines(error)}") from None
        if self.b.eager_rounding:
            results = map_leaves(lambda x: as_in_memory(self.b, x) if isinstance(x, Value) else x, results)
        return [each for each in results if each is not None] if isinstance(results, tuple | list) else results

    def record(self, statement: Statement | IfStatement | WhileStatement, results: Sequence[Any]) -> None:
        if isinstance(statement, Statement):
            op = statement.op
        else:
            op = "the branch" if isinstance(statement, IfStatement) else "the loop"
        if len(statement.results) != len(results):
            raise UsageError(f"{op} gives {len(results)} results here, but {len(statement.results)} are named")
        if self.count >= MOST_STATEMENTS:
            raise UsageError(f"a graph may have {MOST_STATEMENTS:,} ops at most")
        for name, value in zip(statement.results, results):
            self.define(name, value)
        is_view = op.removeprefix("aten.").partition(".")[0] in VIEWS and not self.scope.outer
        if isinstance(statement, Statement) and is_view and any(map(self.is_view, statement.args[:1])):
            self.views.update(statement.results)
        self.scope.statements.append(replace(statement, inferred=_describe(results) if results else ""))
        self.count += 1

    def replay(self, body: StatementList) -> tuple[Any, ...]:
        """Elaborate the statements of a finished graph again, and return its outputs."""

        def writer(block: StatementList) -> control.Writer:
            return functools.partial(self.replay, block)

        for step in body.statements:
            if isinstance(step, IfStatement):
                _, results = control.branch(self, step.condition, writer(step.then), writer(step.otherwise), step.line)
            elif isinstance(step, WhileStatement):
                _, results = control.loop(self, step.carried, writer(step.condition), writer(step.body), step.line)
            else:
                results = self.run(step.op, step.args, step.kwargs, step.line, step.hints)
            self.record(step, results if isinstance(results, list) else [results])
        return body.outputs

    def is_view(self, item: Any) -> bool:
        return isinstance(item, Name) and item in self.views

    def finish(self, outputs: tuple[Any, ...]) -> source.SourceGraph:
        self.require_top("finish a graph")
        for item in outputs:
            if isinstance(value := self.evaluate(item), list | str | torch.dtype | Type) or value is None:
                raise UsageError(f"a graph returns tensors, numbers and stacks, not {source.spell(item)}")
        supplied: set[Any] = set()
        shapes = [size for each in self.b.graph.inputs if isinstance(each.value, Value) for size in each.value.shape]
        for size in shapes * 2:  # The second round solves `m + n` once a later size has given `n`.
            unknown = sizes.symbols_of(size) - supplied
            supplied |= unknown if len(unknown) == 1 and sizes.linear_in(size, *unknown) else set()
        for name in self.dimensions:
            if self.scope[name] not in supplied:
                raise UsageError(
                    f"no input's size tells the dimension {name}; use it alone, or times or plus a known size"
                )
        declared = sorted(self.dimensions.values(), key=lambda each: str(each.name))
        return source.SourceGraph(tuple(declared), tuple(self.parameters), tuple(self.scope.statements), outputs)


def checked_hints(stream: Any = "", stream_priority: Any = 0, priority: Any = 0) -> Hints:
    if not isinstance(stream, str) or not (stream.isidentifier() or stream == ""):
        raise UsageError(f"a stream's name must be an identifier, not {stream!r}")
    if not all(type(each) is int and abs(each) < 1 << 31 for each in (stream_priority, priority)):
        raise UsageError(f"priorities must be integers of 31 bits, not {stream_priority!r} and {priority!r}")
    return Hints(stream, stream_priority, priority)


def to_primitives(graph: source.SourceGraph, device: torch.device, options: Options | None = None) -> Graph:
    """An output is a view of an input where view ops made it one, and new memory otherwise.

    With no `options`, the graph suits every target, and its products are calls.
    """
    elaborator = Elaborator(device, options)
    for dimension in graph.dimensions:
        elaborator.declare(dimension)
    for parameter in graph.parameters:
        elaborator.add_input(parameter)
    elaborator.replay(StatementList(graph.statements, graph.outputs))
    b = elaborator.b
    buffers: dict[Name, Value] = {}
    for item in dict.fromkeys(each for each in graph.outputs if isinstance(elaborator.evaluate(each), Value)):
        value = elaborator.evaluate(item)
        b.origin = value.node.origin if value.node else Origin()
        is_made = value.node is not None and value.op == "call" and value.node.attrs["op"] != "pop"
        is_new = is_made and value.base is None and value not in buffers.values()
        buffers[item] = value if is_new else (elaborator.is_view(item) and b.as_view(value)) or b.store(value)
    b.graph.outputs = [buffers.get(item) or elaborator.evaluate(item) for item in graph.outputs]
    return b.graph


def _apply(b: BuiltEmitter, op: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`axes` and `axis` stand for whatever the op calls its dimensions."""
    axes = [kwargs.pop(word) for word in ("axes", "axis") if word in kwargs]
    word = "dims" if op in ("permute", "flip", "roll") else "dimension" if op == "unfold" else "dim"
    if len(axes) + (word in kwargs) > 1:
        raise UsageError(f"give only one of axes, axis and {word}")
    # A list of one axis is unwrapped. Some ops take only a single dimension, and the rest accept one too.
    kwargs |= zip([word], (each[0] if isinstance(each, list) and len(each) == 1 else each for each in axes))
    if isinstance(kwargs.get("reduction"), str) and op.endswith(("loss", "entropy", "logits")):
        if kwargs["reduction"] not in REDUCTIONS:
            raise UsageError(f"the reduction must be one of {REDUCTIONS}")
        kwargs["reduction"] = REDUCTIONS.index(kwargs["reduction"])
    if op in OPS:
        inspect.signature(OPS[op]).bind(b, *args, **kwargs)  # for a message that does not name our function
        return OPS[op](b, *args, **kwargs)
    if axes and op in ("max", "min"):
        op = f"a{op}"  # Over axes, these give the values alone.
    return call_aten(b, _qualified(op), args, kwargs)


def _names_in(item: Any) -> list[Name]:
    parts = (item.left, item.right) if isinstance(item, Arithmetic) else item if isinstance(item, tuple) else ()
    return [item] if isinstance(item, Name) else [name for part in parts for name in _names_in(part)]


def _describe(values: Any) -> str:
    values = values if isinstance(values, list) else [values]
    if not all(isinstance(each, Value) for each in values):
        shown = ("stack" if isinstance(each, Stack) else sizes.show(each) for each in values)
        return "; ".join(_describe(each) if isinstance(each, Value) else text for each, text in zip(values, shown))
    types = "/".join(dict.fromkeys(dtypes.short_name(each.dtype) for each in values))
    return f"{types}{ShapeOrDataList(tuple(each.sizes for each in values))}"


def _first_lines(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
