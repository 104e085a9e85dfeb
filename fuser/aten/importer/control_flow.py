"""Import PyTorch's branches and loops as blocks. Their gradients are branches and loops too.

`scan` and `map` are counted loops, which read a row of each operand and write a row of each result in place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.aten.importer.unfused import results_of
from fuser.aten.rules import Unfusible
from fuser.graph.blocks import Closure, add_if, add_while, close, updates_in_place, write_over
from fuser.graph.calls import add_empty
from fuser.graph.emitter import Emitter, on_host
from fuser.graph.ir import GraphInput, Value, leaves
from fuser.graph.views import fills_its_span
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar


class _Scope:
    """Imports one traced subgraph as a block."""

    def __init__(self, outer: ImportState, subgraph: Any) -> None:
        self.outer, self.inner = outer, outer.nested(outer.graph.constants[subgraph])
        self.b = self.inner.b
        self.placeholders = list(self.inner.module.graph.find_nodes(op="placeholder"))
        self.sources: dict[Any, Callable[[], Any]] = {}

    def carry(self, placeholder: fx.Node) -> Any:
        if isinstance(example := placeholder.meta.get("val"), torch.Tensor):
            carried = self.inner.add_input(example, "a carried tensor")
            if any(stride == 0 and size != 1 for size, stride in zip(carried.pure.shape, carried.pure.strides or ())):
                raise Unfusible("it carries a broadcast tensor, which the next iteration's may not be")
            return carried
        value = self.inner.placeholder(placeholder)
        if not getattr(value, "is_Symbol", False) or value in self.outer.bound:
            raise Unfusible("tracing has fixed a number that the loop carries")
        return value

    def capture(self, given: Any, placeholder: fx.Node | None = None) -> Any:
        """A tensor has the layout that its `placeholder` was traced with, or else the one that it has outside."""
        if isinstance(given, Traced):
            value = self.inner.add_input(placeholder.meta["val"] if placeholder else given.example, "a captured tensor")
        elif sizes.is_symbolic(given) or isinstance(given, int | float | None):
            traced = self.b.scalar(placeholder.meta.get("val")) if placeholder else given
            if not sizes.symbols_of(traced) <= self.outer.bound:
                raise Unfusible("tracing has renamed a number that it captures")
            return given
        else:
            self.b.graph.inputs.append(GraphInput("a captured value", value := given))
        key = value.pure if isinstance(value, Traced) else value
        self.sources[key] = functools.partial(self.outer.buffers.in_memory, given)
        return value

    def run(self, carried: int, captured: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The carried values, and the subgraph's results."""
        before = list(map(self.carry, self.placeholders[:carried]))
        return before, self.inner.inline([*before, *map(self.capture, captured, self.placeholders[carried:])])

    def close(self, outputs: Sequence[Any], carried: int = 0) -> Closure:
        self.b.graph.outputs = self.inner.buffers.in_memory(list(outputs))
        return close(self.outer.b, self.b, carried, self.sources, self.outer.bound.__contains__)

    def handed_on(self, before: Sequence[Any], after: Sequence[Any]) -> list[Any]:
        """A carried tensor of which only some elements change, as in a cache, is written in place."""
        outputs = list(after)
        for position, (old, new) in enumerate(zip(before, after)):
            if isinstance(old, Traced) and updates_in_place(self.b.graph, old.pure, new.pure):
                write_over(self.b, old.pure, new.pure)
                outputs[position] = old
        return outputs


def _cond(state: ImportState, node: fx.Node, condition: Any, then: Any, otherwise: Any, operands: Any) -> Any:
    scopes = _Scope(state, then), _Scope(state, otherwise)
    first, second = (scope.close(scope.run(0, operands)[1]) for scope in scopes)
    condition = state.buffers.in_memory(condition)
    returned, results, from_data = results_of(state, node)
    add_if(state.b, condition, first, second, results, from_data)
    return returned


def _while_loop(
    state: ImportState, node: fx.Node, condition: Any, body: Any, initial: Any, operands: Any, history: bool = False
) -> Any:
    if history and not all(isinstance(each, Traced) for each in initial):
        raise Unfusible("it stacks numbers")
    test, step, count = _Scope(state, condition), _Scope(state, body), len(initial)
    if not history:
        step.inner.write_back(count)
    goes_on, (before, after) = test.run(count, operands)[1], step.run(count, operands)
    blocks = test.close(goes_on, count), step.close(after if history else step.handed_on(before, after), count)
    initial = state.buffers.in_memory(initial)
    returned, results, from_data = results_of(state, node)
    add_while(state.b, initial, *blocks, results, from_data, history)
    return returned


def _scan(state: ImportState, node: fx.Node, body: Any, initial: Any, sequences: Any, operands: Any) -> Any:
    step, count, buffers = _Scope(state, body), len(initial), state.buffers
    examples = list(leaves(node.meta["val"]))
    stacks = [each for each in examples[count:] if each is not None]
    if not all(map(buffers.can_fuse, [*stacks, *(each.example for each in sequences)])):
        raise Unfusible("kernels cannot read or write its rows")
    layouts = list(map(buffers.like, stacks))
    if not all(fills_its_span(each) and sizes.symbols_of(each.shape) <= state.bound for each in layouts):
        raise Unfusible("only running it tells the size of a row")

    length, counter = sequences[0].pure.shape[0], sizes.symbol(f"row{step.inner.depth}")
    step.inner.write_back(count)
    before = list(map(step.carry, step.placeholders[:count]))
    written = [step.inner.add_input(each, "a loop's result") for each in stacks]
    step.b.graph.inputs.append(GraphInput("a loop's counter", counter))
    step.b.graph.facts = step.b.facts.with_range(counter, 0, state.b.facts.interval(length)[1])
    step.inner.bound.add(counter)
    rows, others = step.placeholders[count : count + len(sequences)], step.placeholders[count + len(sequences) :]
    read = []
    for whole, source, each in zip(sequences, list(leaves(node.args[-2])), rows):
        is_flipped = source.target is torch.ops.aten.flip.default and list(source.args[1]) == [0]
        whole = state.values[source.args[0]] if is_flipped else whole  # It is read from its end, with no copy.
        row = sizes.sub(sizes.sub(length, 1), counter) if is_flipped else counter
        read.append(_row(step.inner, step.capture(whole), row, each.meta["val"]))
    after = step.inner.inline([*before, *read, *map(step.capture, operands, others)])
    outputs = step.handed_on(before, after[:count])
    for whole, row in zip(written, (each for each in after[count:] if each is not None), strict=True):
        write_over(step.b, _view_of_row(step.b, whole.pure, counter), row.pure)
    carried = count + len(stacks) + 1
    closure = step.close([*outputs, *written, sizes.add(counter, 1)], carried)

    test = Emitter(state.b.device)
    test.graph.inputs = [GraphInput("a carried value", None)] * (carried - 1) + [
        GraphInput("a loop's counter", counter)
    ]
    test.graph.outputs = [on_host("<", True, counter, length)]
    goes_on = close(state.b, test, carried, {}, state.bound.__contains__)
    initial = [*buffers.in_memory(initial), *(add_empty(state.b, each) for each in layouts), 0]
    returned, results, from_data = results_of(state, node)
    in_order = [((position,), value) for position, (_, value) in enumerate(results)]
    add_while(state.b, initial, goes_on, closure, in_order, from_data)
    return returned


def _map(state: ImportState, node: fx.Node, body: Any, sequences: Any, operands: Any) -> Any:
    return _scan(state, node, body, (), sequences, operands)


def _view_of_row(b: Emitter, whole: Value, row: Scalar) -> Value:
    stride, *strides = whole.strides or ()
    view = replace(whole, sizes=replace(whole.sizes, shape=whole.shape[1:]), strides=tuple(strides), base=whole)
    return b.append("view", [whole], [view], offset=sizes.mul(row, stride)).output


def _row(state: ImportState, whole: Traced, row: Scalar, example: torch.Tensor) -> Traced:
    """One row of `whole`. Kernels read it in place. So do unfused ops, unless it was traced with other strides."""
    b, wanted = state.b, state.buffers.like(example)
    view = _view_of_row(b, whole.pure, row)
    is_as_traced = (view.shape, view.strides) == (wanted.shape, wanted.strides)
    return Traced(example, b.relabel(view, wanted.shape), view if is_as_traced else None, origin=b.origin)


RULES: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "while_loop_stack_output": functools.partial(_while_loop, history=True),
    "scan": _scan,
    "map_impl": _map,
}
