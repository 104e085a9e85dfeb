"""Branches and loops in a built graph.

A block is given as a function, which elaborates the block's statements and returns what it yields. So the Builder, the
parser and the replay of a finished graph all come the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fuser.frontend.builder.emitter import BuiltEmitter
from fuser.frontend.builder.scopes import Scope
from fuser.frontend.builder.source import COMPARISONS, Carried, IfStatement, StatementList, WhileStatement, spell
from fuser.graph.blocks import add_if, add_while, keeps, updates_in_place, write_over
from fuser.graph.ir import GraphInput, Origin, Value
from fuser.graph.primitives import dtypes
from fuser.runtime.errors import UsageError
from fuser.symbolic import sizes

if TYPE_CHECKING:
    from fuser.frontend.builder.elaborate import Elaborator

DEEPEST_BLOCK = 64  # Every stage recurses over blocks, and must stay within Python's limit.
Writer = Callable[[], tuple[Any, ...]]


class _Written(NamedTuple):
    scope: Scope
    body: StatementList
    outputs: list[Any]


def is_truth(value: Any) -> bool:
    return isinstance(value, bool) or getattr(value, "spelling", None) in (*COMPARISONS, "and", "or")


def as_condition(b: BuiltEmitter, value: Any) -> Any:
    """A truth value on the host, or a buffer that holds one."""
    if is_truth(value):
        return value
    if (
        not isinstance(value, Value)
        or value.dtype != torch.bool
        or any(b.facts.equal(n, 1) is False for n in value.shape)
    ):
        raise UsageError(f"a condition must be one boolean, but this is {_type_of(value)}")
    b.require_equal(value.numel, 1, "a condition has {} elements, but must be {} boolean")
    return value.sizes.data[0] if value.sizes.data else b.in_memory(value)


def _type_of(value: Any) -> str:
    if isinstance(value, Value):
        return f"{dtypes.short_name(value.dtype)}{value.sizes}"
    return (
        _kind(value)
        if sizes.is_symbolic(value) or isinstance(value, int | float)
        else f"a {type(value).__name__.lower()}"
    )


def _kind(value: Any) -> Any:
    """What two values must share to take each other's place."""
    if isinstance(value, Value):
        return value.dtype, value.rank
    return "float" if dtypes.of_scalar(value).is_floating_point else "int"


def _passed(elaborator: Elaborator, items: Sequence[Any]) -> list[Any]:
    values = elaborator.evaluate(tuple(items))
    for item, value in zip(items, values):
        if not (isinstance(value, Value | int | float) or sizes.is_symbolic(value)):
            raise UsageError(f"a block takes and yields tensors and numbers, not {spell(item)}")
    return values


def _write(elaborator: Elaborator, writer: Writer, carried: Sequence[tuple[Carried, Any]] = ()) -> _Written:
    outer = elaborator.scope
    if outer.depth == DEEPEST_BLOCK:
        raise UsageError(f"blocks may nest {DEEPEST_BLOCK} deep at most")
    scope = elaborator.scope = outer.nested()
    try:
        for each, initial in carried:
            elaborator.define(each.name, value := _any_like(scope.b, initial, each.varying))
            scope.b.graph.inputs.append(GraphInput(str(each.name), value))
        items = writer()
        return _Written(scope, StatementList(tuple(scope.statements), items), _passed(elaborator, items))
    finally:
        elaborator.scope = outer
        elaborator.ended.update(scope.values)


def _any_like(b: BuiltEmitter, value: Any, varying: Sequence[int]) -> Any:
    """A new value of the same type, with new symbols for a number, or for the sizes of some dimensions."""
    if not isinstance(value, Value):
        return b.new_symbol(_kind(value))
    return b.new_buffer(value.dtype, [b.new_symbol() if dim in varying else n for dim, n in enumerate(value.shape)])


def _match(first: Sequence[Any], second: Sequence[Any], message: str) -> None:
    """`message` has a `{}` for each side."""
    if len(first) != len(second):
        raise UsageError(message.format(f"{len(first)} values", len(second)))
    for position, (a, b) in enumerate(zip(first, second)):
        if _kind(a) != _kind(b):
            raise UsageError(message.format(_type_of(a), _type_of(b)) + f" for value {position}")


def _with_paths(values: Sequence[Any]) -> list[Any]:
    return [((position,), value) for position, value in enumerate(values)]


def branch(
    elaborator: Elaborator, test: Any, then: Writer, otherwise: Writer, line: str
) -> tuple[IfStatement, list[Any]]:
    """The statement, whose results are yet to be named, and those results."""
    b = elaborator.b
    b.origin = origin = Origin("if", line)
    condition = as_condition(b, elaborator.evaluate(test))
    first, second = _write(elaborator, then), _write(elaborator, otherwise)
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
    elaborator: Elaborator, carried: Sequence[Carried], condition: Writer, body: Writer, line: str
) -> tuple[WhileStatement, list[Any]]:
    b, count = elaborator.b, len(carried)
    b.origin = origin = Origin("while", line)
    initial = _passed(elaborator, [each.initial for each in carried])
    for each, value in zip(carried, initial):
        if not all(type(dim) is int and 0 <= dim < getattr(value, "rank", 0) for dim in each.varying):
            raise UsageError(f"{_type_of(value)} cannot vary along {spell(each.varying)}; count its dimensions from 0")
    test = _write(elaborator, condition, list(zip(carried, initial)))
    if len(test.outputs) != 1:
        raise UsageError(f"a condition must be one boolean, but this is {len(test.outputs)} values")
    goes_on = test.scope.close([as_condition(test.scope.b, test.outputs[0])], count)

    step = _write(elaborator, body, list(zip(carried, initial)))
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
    """`is_kept`: the loop's condition may have pushed `old`."""
    if not isinstance(old, Value):
        return new
    for dim, pair in enumerate(zip(old.shape, new.shape)):
        if dim not in carried.varying:
            b.require_equal(*pair, f"the loop changes size {dim} of a tensor from {{}} to {{}}; declare it as varying")
    if not is_kept and updates_in_place(b.graph, old, new):
        write_over(b, old, new)
        return old
    return new
