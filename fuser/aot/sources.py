"""Whatever can be exported, in one form: an entry point's description, and a way to make its graph."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from fuser.aot import signatures
from fuser.aot.capture import Captured, capture
from fuser.aot.layouts import choose_layouts
from fuser.aot.retrace import retrace
from fuser.aot.weight_table import Held, WeightTable
from fuser.assembly.launches import Examples
from fuser.builder import source as built
from fuser.builder.elaborate import to_primitives
from fuser.builder.parser import parse
from fuser.builder.program import BuiltProgram
from fuser.frontend.importer import Importer
from fuser.graph.ir import Graph, Origin, Stack, Value
from fuser.options import Options
from runtime.archive.manifest import Branch, Entry, Operand, Slot
from runtime.errors import UsageError
from symbolic import sizes

CPU = torch.device("cpu")  # Every graph is made here. Loading reads each device as the one that the program runs on.
USUAL_SIZE = 64  # A built graph has no example, so this stands in when it is timed.


@dataclass(frozen=True)
class Source:
    entry: Entry
    graph: Callable[[Options], tuple[Graph, Examples | None]]  # a new one each time, since compiling changes it
    names: Mapping[str, str] = field(default_factory=dict)  # what the user calls tracing's symbols


def renamed(text: str, names: Mapping[str, str]) -> str:
    return re.sub(r"(?<![\w'.])s\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), text)


def sources_of(entries: Mapping[str, tuple[Any, ...]], table: WeightTable) -> dict[str, Source]:
    """Each entry point is given as `export`'s first arguments."""
    found = {name: _captured(*given) for name, given in entries.items()}
    traced = {name: (each, table.held_by(name, each)) for name, each in found.items() if isinstance(each, Captured)}
    choose_layouts(traced.values())
    return {
        name: _built(each) if isinstance(each, built.Graph) else _traced(*traced[name]) for name, each in found.items()
    }


def _captured(model: Any, args: Any = None, kwargs: Any = None, dynamic_shapes: Any = None) -> Captured | built.Graph:
    if not isinstance(model, ExportedProgram | built.Graph | BuiltProgram | str | os.PathLike):
        return capture(model, args, kwargs, dynamic_shapes)
    if dynamic_shapes is not None:
        kind = "an ExportedProgram" if isinstance(model, ExportedProgram) else "a built graph"
        raise UsageError(f"{kind} has declared its sizes already, so no others can be made dynamic")
    if isinstance(model, ExportedProgram):
        return Captured(model)
    return (
        model._graph if isinstance(model, BuiltProgram) else model if isinstance(model, built.Graph) else parse(model)
    )


def _traced(captured: Captured, weights: Mapping[str, Held]) -> Source:
    signature = signatures.signature_of(captured)
    traced = retrace(captured, signature.labels, weights)
    conditions = [renamed(str(each), traced.names) for each in traced.conditions]

    def graph(options: Options) -> tuple[Graph, Examples]:
        importer = Importer(traced.module, [CPU.type], [*signature.labels, *traced.weights], options)
        state = {each.names[0] for each in weights.values() if each.is_written}  # by any entry point
        importer.frozen = {i for i, name in enumerate(traced.weights, len(traced.operands)) if name not in state}
        made, b = importer.run(), importer.b
        b.origin = Origin()
        for condition, text in zip(map(b.scalar, traced.conditions), conditions):
            message = f"the model was traced for sizes where {text}".replace("{", "{{").replace("}", "}}")
            b.require(condition, message, *sorted(sizes.symbols_of(condition), key=str))
        return made, b.examples

    def shown(size: Any) -> int | str:
        return int(text) if (text := str(size)).isdecimal() else renamed(text, traced.names)

    operands = [
        Operand(label, fake.dtype, tuple(map(shown, fake.shape)), example, written)
        if isinstance(fake, torch.Tensor)
        else Operand(label, "int", (), example)
        for label, (fake, example, written) in zip(signature.labels, traced.operands)
    ]
    entry = Entry(
        signature.parameters,
        signature.by_position,
        tuple(operands),
        tuple(traced.weights),
        signature.result,
        traced.dimensions,
        tuple(conditions),
    )
    return Source(entry, graph, traced.names)


def _built(source: built.Graph) -> Source:
    graph = to_primitives(source, CPU)
    usual = {sizes.symbol(str(each.name)): _usual(each) for each in source.dimensions}

    def operand(label: str, value: Any) -> Operand:
        if isinstance(value, Stack):
            return Operand(label, "stack", (), ())
        if not isinstance(value, Value):
            return Operand(label, "int", (), 1) if value.is_integer else Operand(label, "float", (), 1.0)
        shape = tuple(size if isinstance(size, int) else sizes.show(size) for size in value.shape)
        return Operand(label, value.dtype, shape, sizes.substitute(value.shape, usual))

    results = tuple(map(Slot, range(len(graph.outputs))))
    entry = Entry(
        {each.label: Slot(position) for position, each in enumerate(graph.inputs)},
        len(graph.inputs),
        tuple(operand(each.label, each.value) for each in graph.inputs),
        (),
        results[0] if len(results) == 1 else Branch("tuple", results),
        {str(each.name): (each.min, each.max) for each in source.dimensions},
        tuple(f"{each.name} % {each.multiple_of} == 0" for each in source.dimensions if each.multiple_of > 1),
    )
    return Source(entry, lambda options: (to_primitives(source, CPU), None))


def _usual(dimension: built.Dimension) -> int:
    step, most = dimension.multiple_of, math.inf if dimension.max is None else dimension.max
    return int(min(-(-max(USUAL_SIZE, dimension.min) // step), most // step if most < math.inf else most)) * step
