"""The names of a built graph, or of one of its blocks. A block captures an outer value when it first names it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.frontend.builder.statements.source import Name
from fuser.graph.blocks import Closure, close
from fuser.graph.ir import GraphInput, Opaque, Value


class Scope:
    def __init__(self, b: BuiltEmitter, outer: Scope | None = None) -> None:
        self.b, self.outer = b, outer
        self.depth: int = outer.depth + 1 if outer else 0
        self.values: dict[Name, Any] = {}
        self.statements: list[Any] = []
        self._sources: dict[Any, Callable[[], Any]] = {}
        self._first_symbol = len(b.learned)

    def nested(self) -> Scope:
        """The scope of a block. It gets a copy of the facts, since what it learns about sizes holds only inside it."""
        b = BuiltEmitter(self.b.device, self.b.options)
        b.learned, b.origin, b.graph.facts = self.b.learned, self.b.origin, self.b.facts
        return Scope(b, self)

    def __contains__(self, name: Name) -> bool:
        return name in self.values or (self.outer is not None and name in self.outer)

    def __iter__(self) -> Iterator[Name]:
        yield from self.values
        yield from self.outer or ()

    def __getitem__(self, name: Name) -> Any:
        if name not in self.values:
            assert self.outer is not None
            self.values[name] = self._capture(name, self.outer[name], self.outer)
        return self.values[name]

    def _capture(self, name: Name, value: Any, outer: Scope) -> Any:
        if isinstance(value, Value):
            source: Any = outer.b.in_memory(value)
            value = replace(source, sizes=value.sizes, node=None, base=None)
        elif not isinstance(source := value, Opaque):
            return value
        if value not in self._sources:
            self._sources[value] = lambda: source
            self.b.graph.inputs.append(GraphInput(str(name), value))
        return value

    def is_outer(self, symbol: Any) -> bool:
        return symbol not in self.b.learned[self._first_symbol :]

    def close(self, outputs: Sequence[Any], carried: int = 0) -> Closure:
        assert self.outer is not None
        self.b.graph.outputs = [self.b.contiguous(each) if isinstance(each, Value) else each for each in outputs]
        return close(self.outer.b, self.b, carried, self._sources, self.is_outer)
