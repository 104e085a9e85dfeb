"""The table of decompositions that every tracing to ATen ops uses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from fuser.aten.tracing import (
    affine_grids,
    attention_layers,
    eager_layouts,
    elementwise_layouts,
    refusals,
    transfers,
    whole_interpolation,
)
from fuser.aten.tracing.decompositions import DECOMPOSED, REGISTERED
from fuser.aten.user_scans import scans_as_one_op
from fuser.torch_private import aot_autograd

aten = torch.ops.aten


def decomposition_table(*more: str) -> dict[Any, Any]:
    """`more` are the names of further ops that PyTorch is to decompose. The importer applies the user's own."""
    theirs = aot_autograd.decompositions_of([*DECOMPOSED, *more])
    table: dict[Any, Any] = {op: functools.partial(refusals.unless_refused, op, steps) for op, steps in theirs.items()}
    eager_layouts.add_to(table)
    table[aten.copy.default] = transfers.copy
    table[aten._native_multi_head_attention.default] = attention_layers.multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = attention_layers.encoder_layer
    return {op: steps for op, steps in table.items() if op not in REGISTERED}


@contextmanager
def tracing_corrected() -> Iterator[None]:
    """The corrections that a table of decompositions cannot make. Every tracing to ATen ops needs them."""
    with (
        whole_interpolation.kept_whole(),
        elementwise_layouts.laid_out_as_in_eager(),
        affine_grids.traced_as_steps(),
        scans_as_one_op(),
    ):
        yield


def trace_steps(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    """While a graph is being compiled: a function of some of its values, as functional ATen ops."""
    with tracing_corrected():
        return aot_autograd.trace_function(function, examples, decomposition_table())
