"""Whatever can be exported, in one form: an entry point's description, and a way to make its graph."""

from __future__ import annotations

import functools
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from fuser.assembly.launches import Examples
from fuser.aten.importer.importer import Importer
from fuser.frontend.builder.parser import parse
from fuser.frontend.builder.program import BuiltProgram
from fuser.frontend.builder.statements import source as built
from fuser.frontend.builder.statements.elaborate import to_primitives
from fuser.frontend.export import signatures
from fuser.frontend.export.arguments.space import SizeSpace, renamed
from fuser.frontend.export.dispatch import Dispatch
from fuser.frontend.export.layouts import choose_layouts
from fuser.frontend.export.model_facts import facts_of
from fuser.frontend.export.state.keeping import AttributesAreState, State
from fuser.frontend.export.tracing.capture import Exported, Model
from fuser.frontend.export.tracing.cases import Case, Tracer
from fuser.frontend.export.tracing.weight_table import WeightTable
from fuser.graph.ir import Graph, Origin, Stack, Value
from fuser.options import Options
from fuser.runtime.archive.manifest import Branch, Entry, Operand, Slot
from fuser.runtime.errors import UsageError
from fuser.runtime.python.support.conversions import to_plain
from fuser.runtime.toolchain import counted
from fuser.symbolic import sizes

CPU = torch.device("cpu")  # Every graph is made here. Loading reads each device as the one that the program runs on.
USUAL_SIZE = 64  # A built graph has no example, so this stands in when it is timed.


@dataclass(frozen=True)
class EntrySource:
    entry: Entry
    # A function for each case. It makes a new graph for each target, since compiling changes a graph.
    graphs: Sequence[Callable[[Options], tuple[Graph, Examples | None]]]
    names: Mapping[str, str] = field(default_factory=dict)  # what the user calls tracing's symbols


def sources_of(entries: Mapping[str, tuple[Any, ...]]) -> tuple[dict[str, EntrySource], WeightTable]:
    """Each entry point is given as `export`'s first arguments."""
    try:
        return _sources(entries, State(keeps_attributes=False))
    except AttributesAreState:
        pass
    return _sources(entries, State(keeps_attributes=True))


def _sources(entries: Mapping[str, tuple[Any, ...]], state: State) -> tuple[dict[str, EntrySource], WeightTable]:
    table, found = WeightTable(), {name: _origin(state, *given) for name, given in entries.items()}
    tracers = {
        name: Tracer(name, each, table)
        for name, each in counted(found.items(), "fuser: tracing")
        if not isinstance(each, built.SourceGraph)
    }
    choose_layouts((each.first.captured, each.first.weights) for each in tracers.values())
    traced = {name: Dispatch(each, each.cases()) for name, each in counted(tracers.items(), "fuser: covering sizes")}
    for name, each in traced.items():
        for message in each.left_out():
            warnings.warn(f"in the entry point {name!r}, {message}" if len(entries) > 1 else message, stacklevel=4)
    sources = {
        name: _built(each) if isinstance(each, built.SourceGraph) else _traced(traced[name])
        for name, each in found.items()
    }
    return sources, table


def _origin(
    state: State, model: Any, args: Any = None, kwargs: Any = None, dynamic_shapes: Any = None
) -> Model | Exported | built.SourceGraph:
    if not isinstance(model, ExportedProgram | built.SourceGraph | BuiltProgram | str | os.PathLike):
        return Model(model, args, kwargs, dynamic_shapes, state)
    if dynamic_shapes is not None:
        kind = "an ExportedProgram" if isinstance(model, ExportedProgram) else "a built graph"
        raise UsageError(f"{kind} has declared its sizes already, so no others can be made dynamic")
    if isinstance(model, ExportedProgram):
        return Exported(model)
    return (
        model._graph
        if isinstance(model, BuiltProgram)
        else model
        if isinstance(model, built.SourceGraph)
        else parse(model)
    )


def _traced(dispatch: Dispatch) -> EntrySource:
    space, cases = dispatch.space, dispatch.cases
    entry = dispatch.joined([_entry(space, each) for each in cases])
    if isinstance(origin := dispatch.tracer.origin, Model):
        entry = replace(entry, model=facts_of(origin.owner, origin.signature))
    return EntrySource(entry, [functools.partial(_graph, space, each) for each in cases], space.names)


def _graph(space: SizeSpace, case: Case, options: Options) -> tuple[Graph, Examples]:
    traced, labels = case.retraced, [space.labels[position] for position in case.captured.operands]
    importer = Importer(traced.module, [CPU.type], [*labels, *(each.names[0] for each in traced.weights)], options)
    # A weight is constant unless some case of some entry point writes it.
    importer.frozen = {i for i, each in enumerate(traced.weights, len(labels)) if not each.is_written}
    made, b = importer.run(), importer.b
    b.origin = Origin()
    for theirs in case.conditions:
        message = f"the model was traced for sizes where {theirs}".replace("{", "{{").replace("}", "}}")
        condition = b.scalar(theirs)
        b.require(condition, renamed(message, space.names), *sorted(sizes.symbols_of(condition), key=str))
    return made, b.examples


def _entry(space: SizeSpace, case: Case) -> Entry:
    def shown(size: Any) -> int | str:
        return int(text) if (text := str(size)).isdecimal() else renamed(text, space.names)

    signature, traced = signatures.signature_of(case.captured), case.retraced
    placed = case.captured.sees_offsets()
    operands = [
        Operand(label, to_plain(fake.dtype), tuple(map(shown, fake.shape)), example, written, leaf in placed)
        if isinstance(fake, torch.Tensor)
        else Operand(label, "int", (), example)
        for label, leaf, (fake, example, written) in zip(signature.labels, case.captured.operands, traced.operands)
    ]
    weights = tuple(each.names[0] for each in traced.weights)
    conditions = tuple(renamed(str(each), space.names) for each in case.conditions)
    entry = Entry(
        signature.parameters, signature.by_position, tuple(operands), weights, signature.result, {}, conditions
    )
    return replace(entry, views=tuple(traced.views), edits=signature.edits)


def _built(source: built.SourceGraph) -> EntrySource:
    graph = to_primitives(source, CPU)
    usual = {sizes.symbol(str(each.name)): _usual(each) for each in source.dimensions}

    def operand(label: str, value: Any) -> Operand:
        if isinstance(value, Stack):
            return Operand(label, "stack", (), ())
        if not isinstance(value, Value):
            return Operand(label, "int", (), 1) if value.is_integer else Operand(label, "float", (), 1.0)
        shape = tuple(size if isinstance(size, int) else sizes.show(size) for size in value.shape)
        return Operand(label, to_plain(value.dtype), shape, sizes.substitute(value.shape, usual))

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
    return EntrySource(entry, [lambda options: (to_primitives(source, CPU, options), None)])


def _usual(dimension: built.DeclaredDimension) -> int:
    step, most = dimension.multiple_of, math.inf if dimension.max is None else dimension.max
    return int(min(-(-max(USUAL_SIZE, dimension.min) // step), most // step if most < math.inf else most)) * step
