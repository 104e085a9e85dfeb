"""The names that are in scope while a graph is built, and the values of expressions over them."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from typing import Any

import torch

from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.frontend.builder.statements import source
from fuser.frontend.builder.statements.conditions import is_truth
from fuser.frontend.builder.statements.scopes import Scope
from fuser.frontend.builder.statements.source import (
    Arithmetic,
    DeclaredDimension,
    Name,
    Type,
)
from fuser.graph.emitter import on_host
from fuser.graph.ir import Value
from fuser.options import Options
from fuser.runtime.errors import UsageError
from fuser.symbolic import sizes

MOST_TERMS = 64  # in one size
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": sizes.add, "-": sizes.sub, "*": sizes.mul, "//": sizes.floordiv, "%": sizes.mod,
    "min": sizes.minimum, "max": sizes.maximum,
}  # fmt: skip


class Names:
    def __init__(self, device: torch.device, options: Options | None) -> None:
        self.scope = Scope(BuiltEmitter(device, options))  # the innermost one that is open
        self.ended: set[Name] = set()  # names defined in blocks that have ended, kept for a better error message
        self.dimensions: dict[Name, DeclaredDimension] = {}

    @property
    def b(self) -> BuiltEmitter:
        return self.scope.b

    def define(self, name: Name, value: Any) -> None:
        if name in self.scope:
            raise UsageError(f"{name} is already the name of a {'dimension' if name in self.dimensions else 'value'}")
        self.scope.values[name] = value

    def evaluate(self, item: Any) -> Any:
        match item:
            case Name() if item not in self.scope:
                if item in self.ended:
                    raise UsageError(f"{item} belongs to a block that has ended; yield it from there")
                nearest = difflib.get_close_matches(str(item), map(str, self.scope), n=1)
                alike = nearest or [str(each) for each in self.scope if str(each).lower() == str(item).lower()]
                raise UsageError(f"{item} is not defined" + (f"; did you mean {alike[0]}?" if alike else ""))
            case Name():
                return self.scope[item]
            case tuple():
                return [self.evaluate(each) for each in item]
            case Arithmetic("size", tensor, dim):
                if not (isinstance(x := self.evaluate(tensor), Value) and type(dim) is int and -x.rank <= dim < x.rank):
                    raise UsageError(f"{source.spell(tensor)} has no dimension {source.spell(dim)}")
                return x.shape[dim]
            case Type(dtype, shape):
                return Type(dtype, tuple(each if each is None else self.size(each) for each in shape))
            case Arithmetic("&" | "|" as operator, left, right):
                if not all(map(is_truth, operands := self.evaluate((left, right)))):
                    raise UsageError(f"{operator} takes comparisons of sizes, which {source.spell(item)} does not")
                return on_host("and" if operator == "&" else "or", True, *operands)
            case Arithmetic(operator, left, right):
                a, b = self.size(left), self.size(right)
                if operator in source.COMPARISONS:
                    return on_host(operator, True, a, b)
                if operator in ("//", "%"):
                    self.b.require_at_most(1, b, "a size can be divided only by {} or more, not by {}")
                result = _ARITHMETIC[operator](a, b)
                if len(getattr(result, "args", ())) > MOST_TERMS or abs(sizes.constant_factor(result)) >= 1 << 63:
                    raise UsageError(f"a size may have {MOST_TERMS} terms of 63 bits at most")
                return result
        return item

    def size(self, item: Any) -> Any:
        value = self.evaluate(item)
        if not (type(value) is int or (sizes.is_symbolic(value) and value.is_integer)):
            raise UsageError(f"expected a size, but found {source.spell(item)}")
        return value
