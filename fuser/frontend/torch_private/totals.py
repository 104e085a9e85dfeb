"""Find in a joint graph where each result's gradient is complete: the caller's part, plus those of its uses inside."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from fuser.frontend.torch_private import dynamo

# A tag of such a node. For each result's position, it has the autograd node that made the result, as its sequence
# number, and the result's place among that node's.
TOTALS = "fuser_totals"


def is_autograds_sum(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.add.Tensor and node.meta.get("is_gradient_acc", False)


def tagging(module: fx.GraphModule) -> fx.GraphModule:
    """A graph to trace in the place of `module`, so that the joint graph's nodes are tagged."""
    results: Any = module.graph.output_node().args[0]
    examples = (each.meta.get("example_value") for each in module.graph.output_node().all_input_nodes)
    if not any(getattr(each, "requires_grad", False) for each in examples) or len(results) < 2:
        return module
    graph = fx.Graph()
    results = graph.graph_copy(module.graph, {})
    graph.call_function(_add_hooks, tuple(results))
    graph.output(results)
    return dynamo.in_place_of(module, graph)


@fx.node.has_side_effect
def _add_hooks(*results: Any) -> None:
    for position, result in enumerate(results if get_proxy_mode() else ()):
        if isinstance(result, torch.Tensor) and result.grad_fn:
            result.register_hook(functools.partial(_tag, position, (result.grad_fn._sequence_nr(), result.output_nr)))


def _tag(position: int, maker: tuple[int, int], gradient: torch.Tensor | None) -> None:
    mode = get_proxy_mode()
    traced: Any = from_fun(gradient)
    if mode and traced is not None and (slot := get_proxy_slot(traced, mode.tracer, None)):
        slot.proxy.node.meta.setdefault(TOTALS, {})[position] = maker


def carry_inside(block: fx.Node, gradients: Iterable[tuple[int, fx.Node]], copies: Iterable[Any]) -> None:
    """A block's backward op is being replaced by `copies`, whose tags are about the block's own results.

    `gradients` are its operands, each with that result's position. Where the whole graph returns the same result, its
    gradient is complete only once the block has added its own uses.
    """
    inside = {position: node for node in copies for position in node.meta.pop(TOTALS, ())}
    for position, gradient in gradients:
        for outer, maker in list(gradient.meta.get(TOTALS, {}).items()):
            if position in inside and maker == (block.meta.get("seq_nr"), position):
                inside[position].meta.setdefault(TOTALS, {})[outer] = gradient.meta[TOTALS].pop(outer)
