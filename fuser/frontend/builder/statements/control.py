"""Branches and loops in a built graph.

A block is given as a `Writer`: a function that elaborates the block's statements and returns what the block yields. The
Builder, the parser and the replay of a finished graph each supply their own, and share all the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.frontend.builder.statements.conditions import as_condition, kind_of, type_of
from fuser.frontend.builder.statements.names import Names
from fuser.frontend.builder.statements.scopes import Scope
from fuser.frontend.builder.statements.source import (
    Carried,
    IfStatement,
    StatementList,
    WhileStatement,
    spell,
)
from fuser.graph.blocks import add_if, add_while, keeps, updates_in_place, write_over
from fuser.graph.ir import GraphInput, Origin, Value
from fuser.runtime.errors import UsageError
from fuser.symbolic import sizes

DEEPEST_BLOCK = 64  # Every stage recurses over blocks, and must stay within Python's limit.
Writer = Callable[[], tuple[Any, ...]]


class _Written(NamedTuple):
    scope: Scope
    body: StatementList
    outputs: list[Any]


def _passed(names: Names, items: Sequence[Any]) -> list[Any]:
    values = names.evaluate(tuple(items))
    for item, value in zip(items, values):
        if not (isinstance(value, Value | int | float) or sizes.is_symbolic(value)):
            raise UsageError(f"a block takes and yields tensors and numbers, not {spell(item)}")
    return values


def _write(names: Names, writer: Writer, carried: Sequence[tuple[Carried, Any]] = ()) -> _Written:
    outer = names.scope
    if outer.depth == DEEPEST_BLOCK:
        raise UsageError(f"blocks may nest {DEEPEST_BLOCK} deep at most")
    scope = names.scope = outer.nested()
    try:
        for each, initial in carried:
            names.define(each.name, value := _any_like(scope.b, initial, each.varying))
            scope.b.graph.inputs.append(GraphInput(str(each.name), value))
        items = writer()
        return _Written(scope, StatementList(tuple(scope.statements), items), _passed(names, items))
    finally:
        names.scope = outer
        names.ended.update(scope.values)


def _any_like(b: BuiltEmitter, value: Any, varying: Sequence[int]) -> Any:
    """A new value of the same type. A number gets a new symbol, and so does each size in `varying`."""
    if not isinstance(value, Value):
        return b.new_symbol(kind_of(value))
    return b.new_buffer(value.dtype, [b.new_symbol() if dim in varying else n for dim, n in enumerate(value.shape)])


def _match(first: Sequence[Any], second: Sequence[Any], message: str) -> None:
    """`message` has a `{}` for each side."""
    if len(first) != len(second):
        raise UsageError(message.format(f"{len(first)} values", len(second)))
    for position, (a, b) in enumerate(zip(first, second)):
        if kind_of(a) != kind_of(b):
            raise UsageError(message.format(type_of(a), type_of(b)) + f" for value {position}")


def _with_paths(values: Sequence[Any]) -> list[Any]:
    return [((position,), value) for position, value in enumerate(values)]


def branch(names: Names, test: Any, then: Writer, otherwise: Writer, line: str) -> tuple[IfStatement, list[Any]]:
    """Returns the statement, whose results have no names yet, and the values of those results."""
    b = names.b
    b.origin = origin = Origin("if", line)
    condition = as_condition(b, names.evaluate(test))
    first, second = _write(names, then), _write(names, otherwise)
    _match(first.outputs, second.outputs, "one branch yields {}, but the other {}")

    def differing(x: Any, y: Any) -> list[int]:
        pairs = enumerate(zip(x.shape, y.shape)) if isinstance(x, Value) else ()
        return [i for i, p in pairs if not (all(map(first.scope.is_outer, sizes.symbols_of(p))) and b.facts.equal(*p))]

    blocks = first.scope.close(first.outputs), second.scope.close(second.outputs)
    varying = list(map(differing, first.outputs, second.outputs))
    results = [_any_like(b, *each) for each in zip(first.outputs, varying)]
    b.origin = origin
    add_if(b, condition, *blocks, _with_paths(results), from_data=any(varying))
    return IfStatement((), test, first.body, second.body, line), results


def loop(
    names: Names, carried: Sequence[Carried], condition: Writer, body: Writer, line: str
) -> tuple[WhileStatement, list[Any]]:
    b, count = names.b, len(carried)
    b.origin = origin = Origin("while", line)
    initial = _passed(names, [each.initial for each in carried])
    for each, value in zip(carried, initial):
        if not all(type(dim) is int and 0 <= dim < getattr(value, "rank", 0) for dim in each.varying):
            raise UsageError(f"{type_of(value)} cannot vary along {spell(each.varying)}; count its dimensions from 0")
    test = _write(names, condition, list(zip(carried, initial)))
    if len(test.outputs) != 1:
        raise UsageError(f"a condition must be one boolean, but this is {len(test.outputs)} values")
    goes_on = test.scope.close([as_condition(test.scope.b, test.outputs[0])], count)

    step = _write(names, body, list(zip(carried, initial)))
    step.scope.b.origin, before = origin, [each.value for each in step.scope.b.graph.inputs[:count]]
    _match(before, step.outputs, "the loop carries {}, but its body yields {}")
    after = [
        _handed_on(step.scope.b, *each, keeps(goes_on[0].graph.nodes)) for each in zip(carried, before, step.outputs)
    ]
    blocks = goes_on, step.scope.close(after, count)
    results = [_any_like(b, value, each.varying) for each, value in zip(carried, initial)]
    b.origin = origin
    given = [b.contiguous(each) if isinstance(each, Value) else each for each in initial]
    add_while(b, given, *blocks, _with_paths(results), from_data=any(each.varying for each in carried))
    return WhileStatement((), tuple(carried), test.body, step.body, line), results


def _handed_on(b: BuiltEmitter, carried: Carried, old: Any, new: Any, is_kept: bool) -> Any:
    """The value for the next iteration, written over `old` if that is safe.

    It is not if `is_kept`, which says that the loop's condition may have pushed `old` on a stack.
    """
    if not isinstance(old, Value):
        return new
    for dim, pair in enumerate(zip(old.shape, new.shape)):
        if dim not in carried.varying:
            b.require_equal(*pair, f"the loop changes size {dim} of a tensor from {{}} to {{}}; declare it as varying")
    if not is_kept and updates_in_place(b.graph, old, new):
        write_over(b, old, new)
        return old
    return new
