"""What a call does to the caller's lists and dicts once its program has run, and what it says if that fails."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from fuser.runtime.archive.manifest import Branch, Edit, Entry
from fuser.runtime.archive.trees import keys_of, label_of
from fuser.runtime.errors import UsageError
from fuser.runtime.loading.arguments import items_of, result_of
from fuser.runtime.loading.callees import Callee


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


def note_missing_writes(callee: Callee, error: BaseException) -> None:
    """A program makes its writes last, where eager may have made some before it failed."""
    targets = [f"the argument {callee.operands[position].label!r}" for position in callee.written]
    if callee.has_state:
        targets.append("this instance's state")
    if targets:
        error.add_note(
            f"The model's writes to {' and '.join(targets)} from before this error may be missing; "
            "go on from a copy that was made before the call"
        )
