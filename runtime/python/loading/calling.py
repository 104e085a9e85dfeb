"""From a caller's arguments to a program's inputs, and from its outputs to the caller's result."""

from __future__ import annotations

import collections
import functools
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuser.runtime.archive.manifest import Branch, Entry, Fixed, Slot, Tree
from fuser.runtime.archive.trees import keys_of, label_of, operand_name
from fuser.runtime.errors import UsageError
from fuser.runtime.program import formula
from fuser.runtime.python.support import checks
from fuser.runtime.python.support.conversions import elements_spanned, to_torch
from fuser.torch_private.running import children_of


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
        _flatten(entry.parameters[name], value, name, operands)
    return operands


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


def _flatten(tree: Tree, value: Any, label: str, operands: list[Any]) -> None:
    match tree:
        case Slot(position):
            operands[position] = value
        case Fixed(saved):
            if not _is_the_constant(value, constant := to_torch(saved)):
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
    return not isinstance(value, torch.Tensor) and bool(value == constant)


def items_of(branch: Branch, value: Any, label: str) -> Sequence[Any]:
    """The children of an argument. A dict may stand for an object, whose class may not exist in this process."""
    is_named = branch.kind in ("dict", "namedtuple")
    items: Sequence[Any] | None
    if branch.takes_any_length and isinstance(value, list):
        return ()
    if isinstance(value, Mapping):
        items = [value[key] for key in branch.keys] if is_named and value.keys() == set(branch.keys) else None
    elif is_named and not isinstance(value, torch.Tensor) and all(hasattr(value, str(key)) for key in branch.keys):
        items = [getattr(value, key) for key in branch.keys]
    else:
        items = value if isinstance(value, tuple | list) else children_of(value)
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


def result_of(tree: Tree, outputs: Sequence[Any]) -> Any:
    if not isinstance(tree, Branch):
        return outputs[tree.position] if isinstance(tree, Slot) else to_torch(tree.value)
    items = [result_of(child, outputs) for child in tree.children]
    if tree.kind == "namedtuple":
        return _named_tuple(tree.name, tree.keys)(*items)
    return dict(zip(tree.keys, items)) if tree.kind == "dict" else tuple(items) if tree.kind == "tuple" else items


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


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
