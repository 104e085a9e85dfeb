"""`fuserc compile`."""

from __future__ import annotations

import inspect
import logging
import os
import sys
import time
import zipfile
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from fuser.aot.capture import tensors_by_label
from fuser.aot.export import export
from fuser.builder.parser import parse
from fuser.cli.dynamic import DynamicDim
from fuser.cli.user_code import imported, not_exiting
from fuser.options import unknown
from runtime import files
from runtime.errors import UsageError

Entries = dict[str, tuple[Any, ...]]  # each as `export`'s arguments


def run(arguments: Namespace) -> None:
    start, source = time.perf_counter(), arguments.source
    location, colon, function = source.rpartition(":")
    if not colon or os.path.exists(source) or not function.strip().isidentifier():
        location, function = source, ""
    output = f"{Path(location).stem}.fuser" if arguments.output is None else arguments.output
    if files.writable(output) == Path(os.path.realpath(files.path_of(location))):
        raise UsageError(f"{output}: the output would replace the source")
    for name in arguments.imports:
        imported(name)
    entries = _called(location, function.strip()) if function else {"forward": (_read(location),)}
    if arguments.dynamic:
        entries = _with_dynamic(entries, arguments.dynamic)
    if sys.stderr.isatty():
        print(f"fuserc: compiling {source}", file=sys.stderr)
    program = export(entries, targets=arguments.target, **({"workers": arguments.jobs} if arguments.jobs else {}))
    program.save(output, weights=not arguments.no_weights)
    size, seconds = files.path_of(output).stat().st_size, time.perf_counter() - start
    print(f"{output}: {size:,} bytes for {', '.join(program.targets)}, in {seconds:.1f} s")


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
        raise UsageError(f"{location}: it has no function {name!r}" + f"; it has {', '.join(own)}" * bool(own))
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


def _with_dynamic(entries: Entries, dims: Sequence[DynamicDim]) -> Entries:
    """Tracing finds which of the dimensions must be equal, so none needs a name."""
    changed = dict(entries)
    labels: list[str] = []
    for name, given in entries.items():
        model, args, kwargs, declared, *_ = *given, None, None, None, None
        if isinstance(model, ExportedProgram) or args is kwargs is None:
            continue
        tensors = tensors_by_label(model, args, kwargs)
        tensors |= {f"{name}.{label}": tensor for label, tensor in tensors.items() if len(entries) > 1}
        labels += tensors
        ranges: dict[torch.Tensor, dict[int, Any]] = {}
        for each in (each for each in dims if each.argument in tensors):
            if declared is not None:
                raise UsageError(f"the function has declared the sizes of {name!r}, so --dynamic cannot")
            tensor = tensors[each.argument]
            hint = Dim.DYNAMIC(min=each.least, max=each.most)
            if ranges.setdefault(tensor, {}).setdefault(_checked_dim(each, tensor), hint) != hint:
                raise UsageError(f"--dynamic gives dimension {each.dim} of {each.argument!r} two ranges")
        if ranges:
            shapes = ShapesCollection()
            for tensor, hints in ranges.items():
                shapes[tensor] = hints
            changed[name] = model, args, kwargs, shapes
    if not labels:
        raise UsageError("--dynamic needs FILE.py:FUNCTION with example tensors; other sources declare their own sizes")
    for each in dims:
        if each.argument not in labels:
            raise unknown("argument", each.argument, dict.fromkeys(labels))
    return changed


def _checked_dim(given: DynamicDim, example: torch.Tensor) -> int:
    what = f"the example of {given.argument!r} has shape {list(example.shape)}"
    if not -example.dim() <= given.dim < example.dim():
        raise UsageError(f"{what}, so it has no dimension {given.dim}")
    if not given.least <= (size := example.shape[given.dim]) <= (given.most or size):
        raise UsageError(f"{what}, so its dimension {given.dim} is outside {given.least}..{given.most or ''}")
    return given.dim % example.dim()
