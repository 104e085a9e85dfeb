"""What a call does once its program has run: it takes views of the caller's tensors, and edits the caller's lists."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch

from fuser.runtime.archive.manifest import Branch, Edit, Entry, Slot, ViewStep
from fuser.runtime.archive.trees import keys_of, label_of
from fuser.runtime.errors import UsageError
from fuser.runtime.python.loading.calling import items_of, result_of
from fuser.runtime.python.support.conversions import to_torch
from fuser.runtime.python.support.operators import find_operator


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
            made = find_operator(step.op)(tensor, *_with_numbers(step.args, outputs), **kwargs)
        except RuntimeError:
            return None
        tensor = made if step.item is None else made[step.item]
    return tensor


def _with_numbers(value: Any, outputs: Sequence[Any]) -> Any:
    if isinstance(value, tuple | list):
        return [_with_numbers(item, outputs) for item in value]
    return outputs[value.position] if isinstance(value, Slot) else to_torch(value)


def edit_arguments(entry: Entry, arguments: Mapping[str, Any], outputs: Sequence[Any]) -> None:
    """Every container is found first, since an edit may move or remove the container of another."""
    for edit, container in [(edit, _container(entry, edit, arguments)) for edit in entry.edits]:
        value, has_items = result_of(edit.value, outputs), isinstance(container, list | MutableMapping)
        if edit.action == "append":
            container.append(value)
        elif edit.action == "set" and has_items:
            container[edit.key] = value
        elif edit.action == "set":
            setattr(container, edit.key, value)
        elif has_items:
            del container[edit.key]
        else:
            delattr(container, edit.key)


def _container(entry: Entry, edit: Edit, arguments: Mapping[str, Any]) -> Any:
    tree, value, label = entry.parameters[edit.parameter], arguments[edit.parameter], edit.parameter
    for position in edit.path:
        assert isinstance(tree, Branch)
        key = list(keys_of(tree))[position]
        value = items_of(tree, value, label)[position]
        tree, label = tree.children[position], label_of(label, key)
    if isinstance(value, tuple):
        raise UsageError(f"the model changes the argument {label!r}, so it cannot be a tuple")
    return value


def note_missing_writes(entry: Entry, has_state: bool, error: BaseException) -> None:
    """A program makes its writes last, where eager may have made some before it failed."""
    targets = [f"the argument {operand.label!r}" for operand in entry.operands if operand.is_written]
    if has_state:
        targets.append("this instance's state")
    if targets:
        error.add_note(
            f"The model's writes to {' and '.join(targets)} from before this error may be missing; "
            "go on from a copy that was made before the call"
        )
