"""The Builder's ops that have effects: those on stacks, printing and assertions. They keep their order."""

from __future__ import annotations

import string
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.frontend.builder.operations.ops import op
from fuser.frontend.builder.statements.conditions import as_condition
from fuser.frontend.builder.statements.source import Type
from fuser.graph.calls import Path, add_assertion, add_call, append_call
from fuser.graph.ir import Stack, Value, leaves, map_leaves
from fuser.runtime.errors import UsageError
from fuser.symbolic import sizes


def _stack(given: Any) -> Stack:
    if not isinstance(given, Stack):
        raise UsageError("its first argument must be a stack")
    return given


def _in_memory(b: BuiltEmitter, values: Any) -> Any:
    if not all(isinstance(each, Value | int | float) or sizes.is_symbolic(each) for each in leaves(values)):
        raise UsageError("it takes tensors, numbers and lists of them")
    return map_leaves(lambda each: b.in_memory(each) if isinstance(each, Value) else each, values)


@op("new_stack")
def new_stack(b: BuiltEmitter) -> Stack:
    append_call(b, "new_stack", (), {}, [((), stack := Stack(f"stack {b.new_symbol()}"))])
    return stack


@op("push")
def push(b: BuiltEmitter, stack: Stack, *values: Any) -> list[Any]:
    append_call(b, "push", (_stack(stack), *_in_memory(b, values)), {}, [], keeps=True)
    return []


@op("depth")
def depth(b: BuiltEmitter, stack: Stack) -> Any:
    append_call(b, "depth", (_stack(stack),), {}, [((), count := b.new_symbol())])
    return count


@op("pop")
def pop(b: BuiltEmitter, stack: Stack, *types: Any) -> list[Any]:
    """The results are in one flat list."""

    def results(items: Sequence[Any], path: Path) -> Iterator[tuple[Path, Any]]:
        for position, item in enumerate(items):
            if isinstance(item, list):
                yield from results(item, (*path, position))
            elif not isinstance(item, Type):
                raise UsageError("it takes the type of each value, such as f32[m, none], int or a list of types")
            elif isinstance(item.dtype, type):
                yield (*path, position), b.new_symbol(item.dtype.__name__)
            else:
                shape = [b.new_symbol() if size is None else size for size in item.shape]
                yield (*path, position), b.new_buffer(item.dtype, shape)

    def form(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return tuple(map(form, item))
        return item.dtype.__name__ if isinstance(item.dtype, type) else len(item.shape)

    known, popped = len(b.learned), list(results(types, ()))
    append_call(b, "pop", (_stack(stack),), {}, popped, form=form(types), binds=len(b.learned) > known)
    return [value for _, value in popped]


@op("print")
def print_(b: BuiltEmitter, template: str, *values: Any) -> list[Any]:
    fields = [name for _, name, _, _ in string.Formatter().parse(template) if name is not None]
    if any(fields) or len(fields) != len(values) or template.count("{") > len(fields) + 2 * template.count("{{"):
        raise UsageError(f"the text must have one '{{}}' for each value, and there are {len(values)}")
    append_call(b, "print", (template, *_in_memory(b, values)), {}, [])
    return []


@op("check")
def check(b: BuiltEmitter, condition: Any, message: str) -> list[Any]:
    if not isinstance(message, str):
        raise UsageError("the message must be a string")
    holds, aten = as_condition(b, condition), torch.ops.aten
    if not b.standalone:
        asserts = aten._assert_async.msg if isinstance(holds, Value) else aten._assert_scalar.default
        add_call(b, asserts, (holds, message), {}, [], "")
    elif isinstance(holds, Value):
        add_assertion(b, holds, message)
    else:
        b.require_as_said(holds, message)
    return []
