"""`fuserc compile`."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from fuser.frontend.export.export import export
from fuser.frontend.export.tracing.capture import tensors_by_label
from fuser.options import unknown
from fuser.runtime.archive import files
from fuser.runtime.errors import UsageError
from fuser.tools.cli import sources
from fuser.tools.cli.dynamic import DynamicDim
from fuser.tools.cli.sources import Entries


def run(arguments: Namespace) -> None:
    start, source = time.perf_counter(), arguments.source
    output = f"{Path(sources.split(source)[0]).stem}.fuser" if arguments.output is None else arguments.output
    sources.check_output(output, source)
    entries = sources.entries_in(source, arguments.imports)
    if arguments.dynamic:
        entries = _with_dynamic(entries, arguments.dynamic)
    if sys.stderr.isatty():
        print(f"fuserc: compiling {source}", file=sys.stderr)
    options = {"workers": arguments.jobs, "products": arguments.products, "standalone": arguments.standalone}
    program = export(entries, targets=arguments.target, **{name: value for name, value in options.items() if value})
    program.save(output, weights=not arguments.no_weights)
    size, seconds = files.path_of(output).stat().st_size, time.perf_counter() - start
    print(f"{output}: {size:,} bytes for {', '.join(program.targets)}, in {seconds:.1f} s")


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
