"""From a caller's arguments to a program's inputs, and from its outputs to the caller's result."""

from __future__ import annotations

import collections
import functools
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from fuser.runtime.archive.manifest import Branch, Entry, Fixed, Slot, Tree
from fuser.runtime.archive.trees import keys_of, label_of
from fuser.runtime.errors import UsageError
from fuser.runtime.loading import optional_torch

MakeObject: TypeAlias = Callable[[Branch, dict[Any, Any]], Any]


def operands_of(entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    names = list(entry.parameters)
    if len(args) > entry.by_position or kwargs.keys() != set(names[len(args) :]):
        shown = list(names)
        if entry.by_position < len(names):
            shown.insert(entry.by_position, "*")
        given = ", ".join([f"{len(args)} by position", *map(repr, kwargs)])
        raise UsageError(f"the program takes the arguments ({', '.join(shown)}), but was given {given}")
    operands: list[Any] = [None] * len(entry.operands)
    for name, value in itertools.chain(zip(names, args), kwargs.items()):
        if type(tree := entry.parameters[name]) is Slot:  # the usual argument, with no call spent on it
            operands[tree.position] = value
        else:
            _flatten(tree, value, name, operands)
    return operands


def _flatten(tree: Tree, value: Any, label: str, operands: list[Any]) -> None:
    match tree:
        case Slot(position):
            operands[position] = value
        case Fixed(saved):
            if not _is_the_constant(value, constant := optional_torch.constant(saved)):
                raise UsageError(f"argument {label!r} is {_shown(value)}, but was fixed at {constant!r} when exported")
        case Branch(children=children):
            for key, child, item in zip(keys_of(tree), children, items_of(tree, value, label)):
                _flatten(child, item, label_of(label, key), operands)


def _is_the_constant(value: Any, constant: Any) -> bool:
    """Equal is not enough: 2 and 2.0, 1 and True, or 0.0 and -0.0 give different results."""
    for kind in (bool, numbers.Integral):
        if isinstance(value, kind) != isinstance(constant, kind):
            return False
    if isinstance(constant, float):
        return isinstance(value, numbers.Real) and repr(float(value)) == repr(float(constant))
    return not _has_elements(value) and bool(value == constant)


def _has_elements(value: Any) -> bool:
    """Whether it is a tensor or an array."""
    return hasattr(value, "__dlpack__") and not isinstance(value, numbers.Number)


def items_of(branch: Branch, value: Any, label: str) -> Sequence[Any]:
    """The children of an argument. A dict may stand for an object, whose class may not exist in this process."""
    is_named = branch.kind in ("dict", "namedtuple")
    items: Sequence[Any] | None
    if branch.takes_any_length and isinstance(value, list):
        return ()
    if isinstance(value, Mapping):
        items = [value[key] for key in branch.keys] if is_named and value.keys() == set(branch.keys) else None
    elif is_named and not _has_elements(value) and all(hasattr(value, str(key)) for key in branch.keys):
        items = [getattr(value, key) for key in branch.keys]
    else:
        items = value if isinstance(value, tuple | list) else optional_torch.children_of(value)
    if items is not None and len(items) == len(branch.children):
        return items
    expected = f"the keys {list(branch.keys)}" if is_named else f"a {branch.kind} of {len(branch.children)}"
    raise UsageError(f"argument {label!r} is {_shown(value)}; expected {expected}")


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"


def result_of(tree: Tree, outputs: Sequence[Any], make: MakeObject | None = None) -> Any:
    """`make` turns each dict into what is returned in its place."""
    if not isinstance(tree, Branch):
        return outputs[tree.position] if isinstance(tree, Slot) else optional_torch.constant(tree.value)
    items = [result_of(child, outputs, make) for child in tree.children]
    if tree.kind == "namedtuple":
        return _named_tuple(tree.name, tree.keys)(*items)
    if tree.kind == "dict":
        fields = dict(zip(tree.keys, items))
        return make(tree, fields) if make else fields
    return tuple(items) if tree.kind == "tuple" else items


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
