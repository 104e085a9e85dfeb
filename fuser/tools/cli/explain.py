"""`fuserc explain`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import torch
from torch.export import ExportedProgram

from fuser.frontend.builder.statements.elaborate import to_primitives
from fuser.frontend.builder.statements.source import SourceGraph
from fuser.options import Options, unknown
from fuser.pipeline import compile_graph
from fuser.runtime.errors import UsageError
from fuser.tools.cli import sources
from fuser.tools.explaining.explain import explain
from fuser.tools.explaining.report import Report


def run(arguments: Namespace) -> None:
    if arguments.html is not None:
        sources.check_output(arguments.html, arguments.source)
    entries = sources.entries_in(arguments.source, arguments.imports)
    if (name := arguments.entry or next(iter(entries), "")) not in entries:
        raise unknown("entry point", name, entries or ["forward"])
    with torch.set_grad_enabled(arguments.backward):
        report = _report(arguments, *entries[name][:3])
    print(report)
    if arguments.html is not None:
        report.title = arguments.source
        report.save_html(arguments.html)
        print(f"Saved as {arguments.html}")


def _report(arguments: Namespace, model: Any, args: Any = None, kwargs: Any = None) -> Report:
    options = {name: value for name in ("target", "products") if (value := getattr(arguments, name))}
    if isinstance(model, SourceGraph):
        settings = Options.read(options)
        return Report(compilations=[compile_graph(to_primitives(model, torch.device("cpu"), settings), settings)])
    if isinstance(model, ExportedProgram):
        if model.example_inputs is None:
            raise UsageError(f"{arguments.source}: it was saved without its example inputs")
        (args, kwargs), model = model.example_inputs, model.module()
    return explain(model, args or (), kwargs, dynamic=False if arguments.static else None, **options)
