"""What a pipeline asks of a model besides its results, recorded for `program.module()`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from fuser.runtime.archive.manifest import ModelFacts

_SCALARS = bool, int, float, str, type(None)
_UNKNOWN = "<an object>"  # stands for a default that is not plain data, and equals nothing that a caller passes


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def facts_of(owner: Any, signature: inspect.Signature) -> ModelFacts | None:
    defaults = {
        name: each.default if type(each.default) in _SCALARS else _UNKNOWN
        for name, each in signature.parameters.items()
        if each.default is not each.empty
    }
    config = getattr(owner, "config", None) if hasattr(owner, "save_pretrained") else None  # That would publish it.
    fields = config.to_dict() if config is not None and hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        return ModelFacts(defaults) if defaults else None
    return ModelFacts(defaults, _public(fields), class_name(type(config)))


def _public(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """A name with an underscore may hold a path of the exporting machine."""
    return {
        key: _plain(value)
        for key, value in fields.items()
        if _is_data(key) and _is_data(value) and not str(key).startswith("_")
    }


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_data, value))
    return type(value) in _SCALARS or isinstance(value, Mapping)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _public(value)
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value
