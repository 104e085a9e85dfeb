"""Find the results that are arguments, or views of them, and record how the model took each view.

A program may work on a copy of an argument, and computes a written argument's new value apart from it. So it takes
these views again, from the caller's own tensor, when it has run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.frontend.export.arguments.strides import MAY_COPY
from fuser.frontend.export.state.observer import memory_of
from fuser.runtime.archive.manifest import ArgumentView, Slot, ViewStep
from fuser.runtime.python.support.conversions import to_plain
from fuser.torch_private import operators
from fuser.torch_private.exported_programs import pytree
from fuser.torch_private.fakes import OpOverload

_RESHAPES = "reshape", "reshape_as", "flatten", "view_as"
_CONTIGUOUS = ViewStep("aten.contiguous.default")


class _View(NamedTuple):
    tensor: torch.Tensor  # It is held, so that no other tensor gets its `id`.
    operand: int
    steps: tuple[ViewStep, ...]  # Their arguments may still be symbolic.
    was_copied: bool  # In this trace a step made a copy, where other strides would have given a view.


class ArgumentViews:
    """Follows the ops of one trace."""

    def __init__(self, operands: Sequence[Any]) -> None:
        self._views = {id(x): _View(x, i, (), False) for i, x in enumerate(operands) if isinstance(x, torch.Tensor)}
        self._written: set[int] = set()  # the operands that were written, themselves or through a view or such a copy

    def note(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        """Returns what is to stand for `result`."""
        if not isinstance(op, OpOverload):
            return result
        schema, name = operators.schema_of(op), operators.names_of(op)[0]
        is_reshaped_in_place = torch.Tag.inplace_view in op.tags
        if schema.is_mutable and not is_reshaped_in_place:
            targets = pytree.tree_leaves((args if op.namespace != "aten" else args[:1], kwargs))
            self._written.update(self._views[id(x)].operand for x in targets if id(x) in self._views)
            return result
        base = self._views.get(id(args[0])) if args and op.namespace == "aten" else None
        if base is None or not any(returned.alias_info for returned in schema.returns):
            return result
        if isinstance(result, list | tuple):
            for item, part in enumerate(result):
                self._add(base, part, _steps(op, args, kwargs, part, item), may_copy=False)
            return result
        needs_a_layout = name == "contiguous" or kwargs.get("memory_format") not in (None, torch.preserve_format)
        if result is args[0] and not is_reshaped_in_place:
            if not needs_a_layout:
                return result
            result = torch.ops.aten.alias(result)  # It must be told from its operand, which may have any layout.
        self._add(base, result, _steps(op, args, kwargs, result, None), may_copy=name in MAY_COPY)
        return result

    def _add(self, base: _View, result: torch.Tensor, steps: Sequence[ViewStep], may_copy: bool) -> None:
        is_a_copy = memory_of(result) != memory_of(base.tensor)
        takes_a_tensor = any(map(torch.is_tensor, pytree.tree_leaves([(step.args, step.kwargs) for step in steps])))
        if (may_copy or not is_a_copy) and not takes_a_tensor:
            self._views[id(result)] = _View(result, base.operand, (*base.steps, *steps), base.was_copied or is_a_copy)

    def note_new_value(self, operand: torch.Tensor, value: torch.Tensor) -> None:
        """A functional program returns a written argument's new value, and its `module()` returns the argument."""
        if view := self._views.get(id(operand)):
            self._views = {key: other for key, other in self._views.items() if other.operand != view.operand}
            self._views[id(value)] = view._replace(tensor=value)

    def among(self, results: Sequence[Any]) -> tuple[list[ArgumentView], list[torch.SymInt]]:
        """The views, and the symbolic numbers in their steps, which the program is to return after its results."""
        found, numbers = [], list[torch.SymInt]()

        def as_plain_data(value: Any) -> Any:
            if not isinstance(value, torch.SymInt):
                return value
            numbers.append(value)
            return Slot(len(results) + len(numbers) - 1)

        for position, result in enumerate(results):
            view = self._views.get(id(result))
            if view and not (view.was_copied and view.operand in self._written):
                steps = (replace(step, args=fx.node.map_aggregate(step.args, as_plain_data)) for step in view.steps)
                found.append(ArgumentView(position, view.operand, tuple(steps)))
        return found, numbers


def _steps(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: torch.Tensor, item: int | None
) -> list[ViewStep]:
    """The op as steps that never copy and that take no other tensor."""
    name, shape = operators.names_of(op)[0], tuple(result.shape)
    if name in (*_RESHAPES, "ravel"):
        view = ViewStep("aten.view.default", (shape,))
        return [_CONTIGUOUS, view] if name == "ravel" else [view]
    if name == "expand_as":
        return [ViewStep("aten.expand.default", (shape,))]
    if name in ("contiguous", "to"):
        return [replace(_CONTIGUOUS, kwargs={key: to_plain(kwargs[key]) for key in kwargs.keys() & {"memory_format"}})]
    named = {key: to_plain(value) for key, value in kwargs.items()}
    return [ViewStep(str(op), tuple(map(to_plain, args[1:])), named, item)]
