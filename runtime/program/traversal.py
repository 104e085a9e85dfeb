"""Visit or rewrite everything that a record holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fuser.runtime.program.values import PlainValue


def is_record(value: Any) -> bool:
    """An unfused op's argument may be some other dataclass, which is no record."""
    is_ours = dataclasses.is_dataclass(value) and type(value).__module__.startswith("fuser.runtime.")
    return is_ours and not isinstance(value, PlainValue)


def parts_of(value: Any) -> Iterator[Any]:
    """`value`, and all that it holds at any depth."""
    yield value
    if is_record(value):
        value = _fields_of(value)
    if isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from parts_of(item)


def rewritten(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy in which each record has been through `change`, the innermost first."""
    if is_record(value):
        return change(type(value)(**rewritten(_fields_of(value), change)))
    if isinstance(value, Mapping):
        return {key: rewritten(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(rewritten(item, change) for item in value)
    return value


def _fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
