"""The model that a command is given: a .pt2 file, graph text, or a function that returns it with its example."""

from __future__ import annotations

import inspect
import logging
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fuser.frontend.builder.parser import parse
from fuser.runtime.archive import files
from fuser.runtime.errors import UsageError
from fuser.tools.cli.user_code import imported, not_exiting

Entries = dict[str, tuple[Any, ...]]  # each as `export`'s arguments


def split(source: str) -> tuple[str, str]:
    """A file or a module, and the name of a function if there is one."""
    location, colon, function = source.rpartition(":")
    names_one = colon and not os.path.exists(source) and function.strip().isidentifier()
    return (location, function.strip()) if names_one else (source, "")


def check_output(output: str, source: str) -> None:
    if files.writable(output) == Path(os.path.realpath(files.path_of(split(source)[0]))):
        raise UsageError(f"{output}: the output would replace the source")


def entries_in(source: str, imports: Sequence[str]) -> Entries:
    location, function = split(source)
    for name in imports:
        imported(name)
    return _called(location, function) if function else {"forward": (_read(location),)}


def _read(name: str) -> Any:
    path = files.existing(name)
    if path.suffix.lower() == ".py":
        raise UsageError(f"{name}: name the function that returns the model and its example, as in {name}:build")
    if path.suffix.lower() != ".pt2" and not zipfile.is_zipfile(path):
        return parse(path)
    logging.disable(logging.WARNING)  # PyTorch logs a traceback for each format that it tries.
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise UsageError(
            f"{name}: it is damaged, or is not from `torch.export.save`, or needs `--import` for its ops or classes "
            f"({cause})"
        ) from None
    finally:
        logging.disable(logging.NOTSET)


def _called(location: str, name: str) -> Entries:
    module = imported(location)
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        hint = f"; it has {', '.join(own)}" if own else ""
        raise UsageError(f"{location}: it has no function {name!r}{hint}")
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise UsageError(f"{location}:{name} is called with no arguments, but is {error}") from None
    with not_exiting(f"{location}:{name}"):
        made = function()
    return {
        entry: _as_arguments(each, f"{location}:{name}")
        for entry, each in (made if isinstance(made, Mapping) else {"forward": made}).items()
    }


def _as_arguments(made: Any, source: str) -> tuple[Any, ...]:
    match made:
        case (model, Mapping() as kwargs):
            return model, (), kwargs
        case (model, torch.Tensor() as only):
            return model, (only,)
        case torch.nn.Module() | None:
            found = "nothing" if made is None else "a model alone"
            raise UsageError(f"{source} returned {found}; expected (model, args) or (model, args, kwargs)")
    return tuple(made) if isinstance(made, tuple | list) else (made,)
