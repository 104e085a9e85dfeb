"""`fuser.Builder`."""

from __future__ import annotations

import functools
import linecache
import numbers
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fuser.builder.elaborate import Elaborator, is_op, unknown_op
from fuser.builder.parser import DEEPEST
from fuser.builder.source import Arithmetic, Dimension, Graph, Name, Parameter, Statement, spell
from fuser.graph.ir import Value
from runtime.errors import UsageError


class _Handle:
    def __init__(self, builder: Builder, item: Any, depth: int = 0) -> None:
        self._builder, self._item, self._depth = builder, item, depth

    def __repr__(self) -> str:
        return spell(self._item)

    def __bool__(self) -> bool:
        raise UsageError(f"{self} has no value until the program runs")


class Number(_Handle):
    """A size, or another number that is known only when the program runs. Integers take `+ - * // %`."""

    def _combine(self, operator: str, is_left: bool, other: Any) -> Number:
        if isinstance(other, Tensor):
            return NotImplemented
        depth = 1 + max(self._depth, getattr(other, "_depth", 0))
        if depth > DEEPEST // 2:
            raise UsageError(f"arithmetic on sizes may nest {DEEPEST // 2} deep at most")
        item = Arithmetic(operator, *self._builder._plain((self, other) if is_left else (other, self)))
        self._builder._elaborator.evaluate(item)
        return Number(self._builder, item, depth)

    __add__, __radd__ = (functools.partialmethod(_combine, "+", True), functools.partialmethod(_combine, "+", False))
    __sub__, __rsub__ = (functools.partialmethod(_combine, "-", True), functools.partialmethod(_combine, "-", False))
    __mul__, __rmul__ = (functools.partialmethod(_combine, "*", True), functools.partialmethod(_combine, "*", False))
    __floordiv__ = functools.partialmethod(_combine, "//", True)
    __rfloordiv__ = functools.partialmethod(_combine, "//", False)
    __mod__, __rmod__ = (functools.partialmethod(_combine, "%", True), functools.partialmethod(_combine, "%", False))


class Tensor(_Handle):
    """A tensor of a graph being built. It takes `+ - * / @`."""

    def _apply(self, op: str, is_left: bool, other: Any) -> Tensor:
        return self._builder.call(op, *((self, other) if is_left else (other, self)))

    __add__, __radd__ = (functools.partialmethod(_apply, "add", True),) * 2
    __mul__, __rmul__ = (functools.partialmethod(_apply, "mul", True),) * 2
    __sub__, __rsub__ = functools.partialmethod(_apply, "sub", True), functools.partialmethod(_apply, "rsub", True)
    __truediv__ = functools.partialmethod(_apply, "div", True)
    __rtruediv__ = functools.partialmethod(_apply, "div", False)
    __matmul__ = functools.partialmethod(_apply, "matmul", True)

    def __neg__(self) -> Tensor:
        return self._builder.call("neg", self)

    @property
    def dtype(self) -> torch.dtype:
        return self._builder._elaborator.values[self._item].dtype

    @property
    def shape(self) -> tuple[int | Number, ...]:
        sizes = enumerate(self._builder._elaborator.values[self._item].shape)
        return tuple(
            n if isinstance(n, int) else Number(self._builder, Arithmetic("size", self._item, i)) for i, n in sizes
        )


class Builder:
    """Builds a graph with named dimensions, with no tracing and no guards.

    Every ATen op is a method that takes that op's arguments: `g.add(x, y)`, `g.sum(x, axes=[1])`, `g.mm(x, w)`.
    """

    def __init__(self) -> None:
        self._elaborator = Elaborator(torch.device("cpu"))
        self._count = 0

    def dim(self, name: str, *, min: int = 0, max: int | None = None, multiple_of: int = 1) -> Number:
        """Declare a dimension's limits, before any input uses it."""
        self._elaborator.declare(Dimension(_named(name), min, max, multiple_of))
        return Number(self, Name(name))

    def input(self, name: str, shape: Sequence[int | str | Number], dtype: torch.dtype = torch.float32) -> Tensor:
        """A string in `shape` names a dimension. Inputs that share one must agree on its size."""
        if isinstance(shape, str) or not isinstance(shape, Sequence) or not isinstance(dtype, torch.dtype):
            raise UsageError(f"the input {name!r} needs a list of sizes and a torch.dtype, not {shape!r} and {dtype!r}")
        sizes = tuple(_named(each) if isinstance(each, str) else self._plain(each) for each in shape)
        self._elaborator.add_input(Parameter(_named(name), dtype, sizes, _callers_line()))
        return Tensor(self, Name(name))

    def scalar(self, name: str, type: type = float) -> Number:
        """An input that is a Python `int` or `float`."""
        if type not in (int, float):
            raise UsageError(f"the scalar {name!r} must be an int or a float, not {type!r}")
        self._elaborator.add_input(Parameter(_named(name), type))
        return Number(self, Name(name))

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Apply an op, given by its name or from `torch.ops`. Several results come back as a tuple."""
        op, line = str(op), _callers_line()
        plain, named = self._plain(args), {key: self._plain(value) for key, value in kwargs.items()}
        results = self._elaborator.run(op, plain, named, line)
        values = results if isinstance(results, list) else [results]
        names = tuple(Name(self._count + position) for position in range(len(values)))
        self._count += len(values)
        self._elaborator.record(Statement(names, op, plain, named, line), values)
        handles = tuple(
            (Tensor if isinstance(value, Value) else Number)(self, name) for name, value in zip(names, values)
        )
        return handles if isinstance(results, list) else handles[0]

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("__") or op == "_elaborator" or not is_op(op):
            raise AttributeError(unknown_op(op))
        return functools.partial(self.call, op)

    def finish(self, *outputs: Any) -> Graph:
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
            case None | bool() | str() | torch.dtype():
                return item
            case numbers.Integral() if abs(int(item)) < 1 << 63:
                return int(item)
            case numbers.Real() if not isinstance(item, numbers.Integral):
                return float(item)
            case tuple() | list() if depth < 4:
                return tuple(self._plain(each, depth + 1) for each in item)
        what = "a value of another Builder" if isinstance(item, _Handle) else f"this {type(item).__name__}"
        raise UsageError(f"a graph cannot hold {what}; it takes its own values, numbers, strings, dtypes and lists")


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
