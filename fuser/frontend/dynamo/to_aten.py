"""Trace Dynamo's graph, or a block of it, to ATen ops with fuser's decompositions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fuser.aten.importer.early_checks import can_fail
from fuser.aten.tracing import eager_layouts
from fuser.aten.tracing.table import decomposition_table, tracing_corrected
from fuser.aten.tracing.writes import mark_writes
from fuser.torch_private import aot_autograd, patches
from fuser.torch_private.aot_autograd import GraphCompiler, Partitioner


def trace_to_aten(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: GraphCompiler,
    backward: GraphCompiler,
    partition: Partitioner,
) -> Callable[..., Any]:
    """AOTAutograd calls the last three back. Its graphs are functional, but for a last `copy_` into a mutated input."""
    mark_writes(module)
    with tracing_corrected(), eager_layouts.group_norms_laid_out(), patches.unused_checks_kept(can_fail):
        return aot_autograd.trace(module, inputs, forward, backward, partition, decomposition_table())
