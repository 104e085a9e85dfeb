"""`fuser.export`."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fuser.frontend.export.sources import sources_of
from fuser.frontend.export.standalone import options_for
from fuser.frontend.export.target_build import build_targets
from fuser.frontend.process import subnormals_kept
from fuser.options import Options, export_targets
from fuser.runtime.archive.manifest import FORMAT, VERSION, Archive, Manifest
from fuser.runtime.errors import UsageError
from fuser.runtime.interrupts import interrupted_safely
from fuser.runtime.loading.dispatch import Dispatcher
from fuser.runtime.loading.instance import Instance
from fuser.runtime.python.loading.weights import as_bytes
from fuser.runtime.toolchain import active_gpu


@interrupted_safely()
@subnormals_kept()
def export(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    targets: Iterable[str] | str | None = None,
    *,
    standalone: bool = False,
    **options: Any,
) -> Instance:
    """Compile every variant that the declared sizes allow, for each target. No GPU is needed.

    `model` is a module, a method or a function, with example arguments and `dynamic_shapes` as `torch.export` takes
    them; or an `ExportedProgram`; or a built graph. For several entry points it is a dict from their names to any of
    those, each in a tuple with its own arguments. `targets` defaults to the CPU, and this machine's GPU if it has one.

    `standalone` generates every op for every target, so that the file needs no PyTorch, or else refuses the model.
    """
    names, settings = checked_settings(targets, options, standalone)
    archive = archive_of(_entry_points(model, args, kwargs, dynamic_shapes), names, settings, standalone)
    return Instance(Dispatcher(archive, None, None, {}))


def checked_settings(
    targets: Iterable[str] | str | None, options: Mapping[str, Any], standalone: bool
) -> tuple[list[str], Options]:
    if "target" in options:
        raise UsageError("export takes a list, as in targets=['sm_90', 'cpu'], and not the option 'target'")
    if not isinstance(standalone, bool):
        raise UsageError(f"'standalone' is {standalone!r}; expected True or False")
    settings = Options.read(options)
    if targets is None:
        targets = ["cpu", *(gpu.target for gpu in [torch.cuda.is_available() and active_gpu()] if gpu)]
    return export_targets(targets), settings


def archive_of(
    entry_points: Mapping[str, tuple[Any, ...]], targets: list[str], settings: Options, standalone: bool
) -> Archive[memoryview]:
    sources, weights = sources_of(entry_points)
    records, tensors = weights.finish()
    each_target = [options_for(name, settings, standalone) for name in targets]
    built, members = build_targets(sources, records, each_target, standalone)
    entries = {name: source.entry for name, source in sources.items()}
    manifest = Manifest(FORMAT, VERSION, _versions(targets), entries, built, records, weights.unused)
    return as_bytes(Archive(manifest, members, tensors, "the exported program"))


def _entry_points(model: Any, *examples: Any) -> dict[str, tuple[Any, ...]]:
    if not isinstance(model, Mapping):
        return {"forward": (model, *examples)}
    if not model or any(each is not None for each in examples):
        raise UsageError("give each entry point its own arguments, as in export({'encode': (model.encode, (x,)), ...})")
    for name, given in model.items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise UsageError(f"an entry point is called {name!r}; expected a name of letters, digits and underscores")
        if isinstance(given, tuple) and not 1 <= len(given) <= 4:
            raise UsageError(
                f"the entry point {name!r} is a tuple of {len(given)}; expected (model, args, kwargs, ...)"
            )
    return {name: given if isinstance(given, tuple) else (given,) for name, given in model.items()}


def _versions(targets: list[str]) -> dict[str, str]:
    """These are only for a person who inspects the file. Loading checks each op's schema instead."""
    packages = ["torch"] if targets == ["cpu"] else ["torch", "triton"]
    return {name: str(importlib.import_module(name).__version__) for name in packages}
