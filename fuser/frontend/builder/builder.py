"""`fuser.Builder`."""

from __future__ import annotations

import functools
import linecache
import numbers
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fuser.frontend.builder.parser import DEEPEST
from fuser.frontend.builder.statements import control
from fuser.frontend.builder.statements.elaborate import Elaborator, checked_hints, is_op, unknown_op
from fuser.frontend.builder.statements.source import (
    COMPARISONS,
    Arithmetic,
    Carried,
    DeclaredDimension,
    DeclaredInput,
    Name,
    SourceGraph,
    Statement,
    Type,
    spell,
)
from fuser.graph import ir
from fuser.runtime.errors import UsageError
from fuser.runtime.program.records import NO_HINTS


class _Handle:
    def __init__(self, builder: Builder, item: Any, depth: int = 0) -> None:
        self._builder, self._item, self._depth = builder, item, depth

    def __repr__(self) -> str:
        return spell(self._item)

    def __bool__(self) -> bool:
        raise UsageError(f"{self} has no value until the program runs; to branch on it, use the Builder's cond")


def _comparisons(method: Callable[..., Any], names: Sequence[str]) -> list[Any]:
    return [functools.partialmethod(method, name, True) for name in names]


class NumberHandle(_Handle):
    """A size, or another number that is known only when the program runs. Integers take `+ - * // %` and compare."""

    def _combine(self, operator: str, is_left: bool, other: Any) -> NumberHandle:
        if isinstance(other, TensorHandle):
            return NotImplemented
        depth = 1 + max(self._depth, getattr(other, "_depth", 0))
        if depth > DEEPEST // 2:
            raise UsageError(f"arithmetic on sizes may nest {DEEPEST // 2} deep at most")
        item = Arithmetic(operator, *self._builder._plain((self, other) if is_left else (other, self)))
        self._builder._elaborator.evaluate(item)
        return NumberHandle(self._builder, item, depth)

    __add__, __radd__ = (functools.partialmethod(_combine, "+", True), functools.partialmethod(_combine, "+", False))
    __sub__, __rsub__ = (functools.partialmethod(_combine, "-", True), functools.partialmethod(_combine, "-", False))
    __mul__, __rmul__ = (functools.partialmethod(_combine, "*", True), functools.partialmethod(_combine, "*", False))
    __floordiv__ = functools.partialmethod(_combine, "//", True)
    __rfloordiv__ = functools.partialmethod(_combine, "//", False)
    __mod__, __rmod__ = (functools.partialmethod(_combine, "%", True), functools.partialmethod(_combine, "%", False))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = _comparisons(_combine, COMPARISONS)
    __and__ = __rand__ = functools.partialmethod(_combine, "&", True)
    __or__ = __ror__ = functools.partialmethod(_combine, "|", True)
    __hash__ = _Handle.__hash__


class TensorHandle(_Handle):
    """A tensor of a graph being built. It takes `+ - * / @`, and compares."""

    def _apply(self, op: str, is_left: bool, other: Any) -> TensorHandle:
        return self._builder.call(op, *((self, other) if is_left else (other, self)))

    __add__, __radd__ = (functools.partialmethod(_apply, "add", True),) * 2
    __mul__, __rmul__ = (functools.partialmethod(_apply, "mul", True),) * 2
    __sub__, __rsub__ = functools.partialmethod(_apply, "sub", True), functools.partialmethod(_apply, "rsub", True)
    __truediv__ = functools.partialmethod(_apply, "div", True)
    __rtruediv__ = functools.partialmethod(_apply, "div", False)
    __matmul__ = functools.partialmethod(_apply, "matmul", True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = _comparisons(_apply, ("lt", "le", "gt", "ge", "eq", "ne"))
    __hash__ = _Handle.__hash__

    def __neg__(self) -> TensorHandle:
        return self._builder.call("neg", self)

    @property
    def dtype(self) -> torch.dtype:
        return self._builder._elaborator.evaluate(self._item).dtype

    @property
    def shape(self) -> tuple[int | NumberHandle, ...]:
        sizes = enumerate(self._builder._elaborator.evaluate(self._item).shape)
        return tuple(
            n if isinstance(n, int) else NumberHandle(self._builder, Arithmetic("size", self._item, i))
            for i, n in sizes
        )


class StackHandle(_Handle):
    """A stack of a graph being built."""


class Builder:
    """Builds a graph with named dimensions, with no tracing and no guards.

    Every ATen op is a method that takes that op's arguments: `g.add(x, y)`, `g.sum(x, axes=[1])`, `g.mm(x, w)`.
    """

    def __init__(self) -> None:
        self._elaborator = Elaborator(torch.device("cpu"))
        self._count = 0
        self._hints = NO_HINTS

    def dim(self, name: str, *, min: int = 0, max: int | None = None, multiple_of: int = 1) -> NumberHandle:
        """Declare a dimension's limits, before any input uses it."""
        self._elaborator.declare(DeclaredDimension(_named(name), min, max, multiple_of))
        return NumberHandle(self, Name(name))

    def input(
        self, name: str, shape: Sequence[int | str | NumberHandle], dtype: torch.dtype = torch.float32
    ) -> TensorHandle:
        """A string in `shape` names a dimension. Inputs that share one must agree on its size."""
        sizes = self._shape(f"the input {name!r}", shape, dtype)
        self._elaborator.add_input(DeclaredInput(_named(name), dtype, sizes, _callers_line()))
        return TensorHandle(self, Name(name))

    def _shape(self, what: str, shape: Any, dtype: Any) -> tuple[Any, ...]:
        if isinstance(shape, str) or not isinstance(shape, Sequence) or not isinstance(dtype, torch.dtype):
            raise UsageError(f"{what} needs a list of sizes and a torch.dtype, not {shape!r} and {dtype!r}")
        return tuple(_named(each) if isinstance(each, str) else self._plain(each) for each in shape)

    def stack_input(self, name: str) -> StackHandle:
        """An input that is a stack, as another program has returned it."""
        self._elaborator.add_input(DeclaredInput(_named(name), ir.Stack))
        return StackHandle(self, Name(name))

    def scalar(self, name: str, type: type = float) -> NumberHandle:
        """An input that is a Python `int` or `float`."""
        if type not in (int, float):
            raise UsageError(f"the scalar {name!r} must be an int or a float, not {type!r}")
        self._elaborator.add_input(DeclaredInput(_named(name), type))
        return NumberHandle(self, Name(name))

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Apply an op, given by its name or from `torch.ops`. Several results come back as a tuple."""
        op, line = str(op), _callers_line()
        plain, named = self._plain(args), {key: self._plain(value) for key, value in kwargs.items()}
        results = self._elaborator.run(op, plain, named, line, self._hints)
        statement = Statement((), op, plain, named, line, hints=self._hints)
        return self._record(statement, results) if isinstance(results, list) else self._record(statement, [results])[0]

    def _new_names(self, count: int) -> tuple[Name, ...]:
        self._count += count
        return tuple(map(Name, range(self._count - count, self._count)))

    def _handles(self, names: Sequence[Name]) -> tuple[Any, ...]:
        kinds: dict[type, type] = {ir.Value: TensorHandle, ir.Stack: StackHandle}
        return tuple(kinds.get(type(self._elaborator.evaluate(name)), NumberHandle)(self, name) for name in names)

    def _record(self, statement: Any, results: Sequence[Any]) -> tuple[Any, ...]:
        names = self._new_names(len(results))
        self._elaborator.record(replace(statement, results=names), results)
        return self._handles(names)

    def cond(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """The result of one of two blocks. Each function is called once, now, and returns a value, a tuple or None."""
        returned: list[Any] = []
        blocks = self._writer(then, (), returned), self._writer(otherwise, (), returned)
        results = self._record(*control.branch(self._elaborator, self._plain(condition), *blocks, _callers_line()))
        return results if isinstance(returned[0], tuple | list) else results[0] if results else None

    def while_loop(
        self,
        condition: Callable[..., Any],
        body: Callable[..., Any],
        initial: Sequence[Any],
        varying: Mapping[int, Sequence[int]] | None = None,
    ) -> tuple[Any, ...]:
        """The carried values once `condition` fails. Both functions take those values, and are called once, now.

        `varying` gives, for the position of a carried tensor, the dimensions whose sizes `body` may change.
        """
        if not isinstance(initial, tuple | list):
            raise UsageError(f"a loop's initial values must be a tuple, not this {type(initial).__name__}")
        varying, names = varying or {}, self._new_names(len(initial))
        if not isinstance(varying, Mapping) or not all(each in range(len(initial)) for each in varying):
            raise UsageError(f"'varying' must map positions below {len(initial)} to lists of dimensions")
        dimensions = (self._plain(_listed(varying.get(position))) for position in range(len(initial)))
        carried = list(map(Carried, names, self._plain(initial), dimensions))
        blocks = self._writer(condition, names, []), self._writer(body, names, [])
        return self._record(*control.loop(self._elaborator, carried, *blocks, _callers_line()))

    def _writer(self, function: Callable[..., Any], names: Sequence[Name], returned: list[Any]) -> control.Writer:
        if not callable(function):
            raise UsageError(f"a block must be a function that builds it, not this {type(function).__name__}")

        def write() -> tuple[Any, ...]:
            returned.append(function(*self._handles(names)))
            return self._plain(_listed(returned[-1]))

        return write

    def tensor_type(self, shape: Sequence[int | str | NumberHandle | None], dtype: torch.dtype = torch.float32) -> Type:
        """Of a tensor to pop. A size that is None is read from the tensor."""
        return Type(dtype, self._shape("a type", shape, dtype))

    def pop(self, stack: StackHandle, *types: Any) -> tuple[Any, ...]:
        """The top entry, given the type of each of its values: `int`, `float`, a `tensor_type`, or a list of them."""
        plain = ir.map_leaves(lambda each: Type(each) if each is int or each is float else each, types)
        results = iter(self.call("pop", stack, *plain))
        return ir.map_leaves(lambda _: next(results), types)

    @contextmanager
    def hints(self, *, stream: str = "", stream_priority: int = 0, priority: int = 0) -> Iterator[None]:
        """Say where and how soon the ops inside are to run. It changes no result."""
        outer, self._hints = self._hints, checked_hints(stream, stream_priority, priority)
        try:
            yield
        finally:
            self._hints = outer

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("__") or op == "_elaborator" or not is_op(op):
            raise AttributeError(unknown_op(op))
        return functools.partial(self.call, op)

    def finish(self, *outputs: Any) -> SourceGraph:
        """The graph that returns `outputs`, given one by one or as a list."""
        if len(outputs) == 1 and isinstance(outputs[0], tuple | list):
            outputs = tuple(outputs[0])
        if not outputs:
            raise UsageError("a graph must return something")
        return self._elaborator.finish(self._plain(outputs))

    def _plain(self, item: Any, depth: int = 0) -> Any:
        """An argument as a graph's text can hold it."""
        match item:
            case _Handle() if item._builder is self:
                return item._item
            case None | bool() | str() | torch.dtype() | Type():
                return item
            case numbers.Integral() if abs(int(item)) < 1 << 63:
                return int(item)
            case numbers.Real() if not isinstance(item, numbers.Integral):
                return float(item)
            case tuple() | list() if depth < 4:
                return tuple(self._plain(each, depth + 1) for each in item)
        what = "a value of another Builder" if isinstance(item, _Handle) else f"this {type(item).__name__}"
        raise UsageError(f"a graph cannot hold {what}; it takes its own values, numbers, strings, dtypes and lists")


def _listed(items: Any) -> Sequence[Any]:
    return items if isinstance(items, tuple | list) else () if items is None else (items,)


def _named(name: object) -> Name:
    if not isinstance(name, str) or not name:
        raise UsageError(f"a name must be a string that is not empty, not {name!r}")
    return Name(name)


def _callers_line() -> str:
    ours = str(Path(__file__).parent)
    frame, number = next(
        each for each in traceback.walk_stack(sys._getframe()) if not each[0].f_code.co_filename.startswith(ours)
    )
    return f"{frame.f_code.co_filename}:{number}: {linecache.getline(frame.f_code.co_filename, number).strip()}".rstrip(
        ": "
    )
