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
from fuser.frontend.generators.export import export_generator
from fuser.frontend.quantizing.quantize import quantize
from fuser.options import unknown
from fuser.runtime.archive import files
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.loading.instance import Instance
from fuser.tools.cli import sources
from fuser.tools.cli.dynamic import DynamicDim
from fuser.tools.cli.sources import Entries
from fuser.tools.cli.user_code import imported


def run(arguments: Namespace) -> None:
    start, is_from_hub = time.perf_counter(), arguments.from_hub is not None
    source = arguments.from_hub if is_from_hub else arguments.source
    stem = Path(source).resolve().name if is_from_hub else Path(sources.split(source)[0]).stem
    output = f"{stem}.fuser" if arguments.output is None else arguments.output
    sources.check_output(output, source)
    given = {"workers": arguments.jobs, "products": arguments.products, "standalone": arguments.standalone}
    options = {"targets": arguments.target, **{name: value for name, value in given.items() if value}}
    if sys.stderr.isatty():
        print(f"fuserc: compiling {source}", file=sys.stderr)
    program = (_language_model if is_from_hub else _model)(arguments, options)
    program.save(output, weights=not arguments.no_weights)
    size, seconds = files.path_of(output).stat().st_size, time.perf_counter() - start
    print(f"{output}: {size:,} bytes for {', '.join(program.targets)}, in {seconds:.1f} s")


def _model(arguments: Namespace, options: dict[str, Any]) -> Instance:
    if arguments.max_length or arguments.max_batch or arguments.dtype:
        raise UsageError("--max-length, --max-batch and --dtype need --from-hub")
    entries = sources.entries_in(arguments.source, arguments.imports)
    if arguments.weight_bits:
        entries = _quantized(entries, arguments.weight_bits)
    if arguments.dynamic:
        entries = _with_dynamic(entries, arguments.dynamic)
    return export(entries, **options)


def _language_model(arguments: Namespace, options: dict[str, Any]) -> Instance:
    if arguments.dynamic:
        raise UsageError("with --from-hub, give --max-length and --max-batch, and not --dynamic")
    try:
        from fuser.tools.cli.hub import pretrained
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"--from-hub needs {error.name}; run `pip install transformers`") from None
    for name in arguments.imports:
        imported(name)
    model, tokenizer = pretrained(arguments.from_hub, arguments.dtype or "float32")
    if arguments.weight_bits:
        model = quantize(model, arguments.weight_bits)
    return export_generator(model, arguments.max_length, arguments.max_batch or 1, tokenizer=tokenizer, **options)


def _quantized(entries: Entries, bits: int) -> Entries:
    """The modules are quantised together, so that entry points go on sharing their weights."""
    owners: dict[str, Any] = {name: getattr(model, "__self__", model) for name, (model, *_) in entries.items()}
    if not all(isinstance(each, torch.nn.Module) for each in owners.values()):
        raise UsageError("--weight-bits needs --from-hub, or FILE.py:FUNCTION that returns a module or its method")
    copies = quantize(torch.nn.ModuleList(owners.values()), bits)
    return {
        name: (small if model is owners[name] else getattr(small, model.__name__), *rest)
        for small, (name, (model, *rest)) in zip(copies, entries.items())
    }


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
