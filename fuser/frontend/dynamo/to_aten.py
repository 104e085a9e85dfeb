"""Trace Dynamo's graph, or a block of it, to ATen ops with fuser's decompositions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fuser.aten.importer.early_checks import can_fail
from fuser.aten.tracing import eager_layouts
from fuser.aten.tracing.table import decomposition_table, tracing_corrected
from fuser.aten.tracing.writes import mark_writes
from fuser.frontend.dynamo import regions
from fuser.frontend.dynamo.corrections import foreach, permuted_writes, seeded_blocks, unfolds
from fuser.options import Options
from fuser.torch_private import aot_autograd, patches
from fuser.torch_private.aot_autograd import GraphCompiler, Partitioner

CORRECTIONS = (foreach.one_by_one, unfolds.as_slices, permuted_writes.through_a_copy)


def corrected(module: fx.GraphModule, options: Options) -> fx.GraphModule:
    """The graph to trace in the place of Dynamo's."""
    rules = [*CORRECTIONS]
    if not options.eager_random:
        rules.append(seeded_blocks.with_a_seed)
    found = (match(node) for node in module.graph.nodes for match in rules)
    return regions.replaced(module, list(filter(None, found)))


def trace_to_aten(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: GraphCompiler,
    backward: GraphCompiler,
    partition: Partitioner,
    decompositions: Mapping[Any, Any] | None = None,
) -> Callable[..., Any]:
    """AOTAutograd calls the functions back. Its graphs are functional, but for a last `copy_` into a mutated input."""
    mark_writes(module)
    with tracing_corrected(), eager_layouts.group_norms_laid_out(), patches.unused_checks_kept(can_fail):
        return aot_autograd.trace(module, inputs, forward, backward, partition, decompositions or decomposition_table())
