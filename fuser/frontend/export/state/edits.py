"""Find the changes that a traced call has made to the lists, dicts and dataclasses among its arguments.

The program makes the same changes to its caller's containers. What it stores in them are further results of the trace.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from fuser.frontend.export.state.attributes import MISSING, Attributes, Change
from fuser.runtime.errors import UnsupportedError
from fuser.torch_private.running import children_of

# An argument's position or keyword, and then the position of the child to take at each level inside it.
Path = tuple[int | str, tuple[int, ...]]


class TracedEdit(NamedTuple):
    path: Path  # of the container
    action: Literal["set", "delete", "append"]
    key: Any


def containers_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Path, Any]:
    def walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        children = value if isinstance(value, tuple) else children_of(value)
        if children is not None and (isinstance(value, list | dict) or dataclasses.is_dataclass(value)):
            yield path, value
        for position, child in enumerate(children or ()):
            yield from walk(child, (path[0], (*path[1], position)))

    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return dict(found for key, value in arguments for found in walk(value, (key, ())))


class Arguments:
    """Made before the call."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._before = Attributes([(args, kwargs)])
        self._paths = {id(container): path for path, container in containers_in(args, kwargs).items()}

    def edits(self, result: Any) -> tuple[list[TracedEdit], list[Any]]:
        """In the order to make them, with the value that each stores. A deletion stores None."""
        edits, values, others = [], [], []
        for change in self._before.changes():
            holder, key, _, old, new = change
            if id(holder) not in self._paths:
                others.append(change)
                continue
            if new is MISSING:  # A list is shortened from its end, so the indices of other edits stay right.
                edit = TracedEdit(self._paths[id(holder)], "delete", -1 if isinstance(holder, list) else key)
            elif old is MISSING and isinstance(holder, list):
                edit = TracedEdit(self._paths[id(holder)], "append", None)
            else:
                edit = TracedEdit(self._paths[id(holder)], "set", key)
            edits.append(edit)
            values.append(None if new is MISSING else new)
        _check_other_objects(others, [result, values])
        return edits, values


def tensors_in(value: Any) -> list[Any]:
    return [place.old for place in Attributes([[value]]).tensors()]


def _check_other_objects(changes: Sequence[Change], results: list[Any]) -> None:
    """A program cannot change an object of any other class.

    That loses nothing if the model returns the object, only takes items out, or adds tensors that it returns too.
    """
    if not changes:
        return
    returned = Attributes([results])
    tensors = {id(place.old) for place in returned.tensors()}
    for holder, key, _, old, new in changes:
        if new is MISSING or returned.sees(holder):
            continue
        stored = tensors_in(new)
        if old is not MISSING or not tensors.issuperset(map(id, stored)):
            raise UnsupportedError(
                f"the model stores a {'tensor' if stored else 'value'} in a {type(holder).__name__} that it is given, "
                f"as {key!r}, and a program cannot; return that object, or pass a list, a dict or a dataclass instead"
            )
