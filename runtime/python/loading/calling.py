"""What a call does with the caller's tensors: it chooses a case, notes writes, and takes views."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.runtime.archive.manifest import Entry, ViewStep
from fuser.runtime.archive.trees import operand_name, with_numbers
from fuser.runtime.errors import UsageError
from fuser.runtime.program import formula
from fuser.runtime.python.support import checks
from fuser.runtime.python.support.conversions import elements_spanned, to_torch
from fuser.runtime.python.support.operators import find_operator


def case_chooser(entry: Entry) -> Callable[[Sequence[Any]], int]:
    """A function from the operands to the number of the first case that serves them.

    If an operand has the wrong type or rank, it returns 0, since that case's program has the better error message.
    """
    if entry.when is True:
        return lambda operands: 0
    names = [operand_name(position) for position in range(len(entry.operands))]
    tests = "".join(f"{case} if {formula.to_python(each.when)} else " for case, each in enumerate(entry.cases))
    first_match = eval(f"lambda {', '.join(names)}: {tests}None", dict(formula.NAMESPACE))

    def choose(operands: Sequence[Any]) -> int:
        try:
            if (case := first_match(*operands)) is not None:
                return case
            value = functools.partial(formula.evaluate, values=dict(zip(names, operands)))
            broken = next(each for each in entry.requires if not value(each.condition))
            found = [value(each) for _, each in broken.sources]
        except (AttributeError, LookupError, TypeError, ArithmeticError, RuntimeError):
            return 0
        checks.refuse(broken, (), found)

    return choose


def check_apart(entry: Entry, operands: Sequence[Any]) -> None:
    """Refuse a written argument that overlaps another. The model was traced with arguments that did not."""
    for operand, given in zip(entry.operands, operands):
        if operand.is_written and isinstance(given, torch.Tensor):
            for other, tensor in zip(entry.operands, operands):
                if other is not operand and isinstance(tensor, torch.Tensor) and overlap(given, tensor):
                    raise UsageError(
                        f"argument {operand.label!r} is written, so it cannot share memory with {other.label!r}"
                    )


def note_writes(entry: Entry, operands: Sequence[Any]) -> None:
    """Raise the version of each written argument, so that autograd refuses a backward that needs its old values."""
    for operand, given in zip(entry.operands, operands):
        if operand.is_written and isinstance(given, torch.Tensor):
            if given.requires_grad and torch.is_grad_enabled():
                raise UsageError(
                    f"argument {operand.label!r} requires a gradient, but the program writes it and has none; "
                    "pass it detached, or call the program under torch.no_grad()"
                )
            torch.autograd.graph.increment_version(given)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the ranges of memory from their first elements to their last intersect."""
    if a.layout != torch.strided or b.layout != torch.strided or a.untyped_storage() is not b.untyped_storage():
        return False
    first, second = _span(a), _span(b)
    return max(first.start, second.start) < min(first.stop, second.stop)


def _span(tensor: torch.Tensor) -> range:
    start = int(tensor.storage_offset())
    return range(start * tensor.itemsize, (start + elements_spanned(tensor)) * tensor.itemsize)


def take_views(entry: Entry, operands: Sequence[Any], outputs: list[Any]) -> None:
    """Replaces the outputs that are to share memory with arguments. The others have the right values already."""
    for view in entry.views:
        given = operands[view.operand]
        if given.device == outputs[view.output].device:
            found = _view(given.detach() if given.requires_grad else given, view.steps, outputs)
            if found is not None:
                outputs[view.output] = found


def _view(tensor: torch.Tensor, steps: Sequence[ViewStep], outputs: Sequence[Any]) -> torch.Tensor | None:
    """None if the tensor's strides allow no such view, so that eager makes a copy too."""
    for step in steps:
        kwargs = {name: to_torch(value) for name, value in step.kwargs.items()}
        if step.op == "aten.contiguous.default":
            if not tensor.is_contiguous(**kwargs):
                return None
            continue
        try:
            made = find_operator(step.op)(tensor, *map(to_torch, with_numbers(step.args, outputs)), **kwargs)
        except RuntimeError:
            return None
        tensor = made if step.item is None else made[step.item]
    return tensor
