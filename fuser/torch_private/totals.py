"""Find in a joint graph where each result's gradient is complete: the caller's part, plus those of its uses inside."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from fuser.torch_private import dynamo

# A key in the `meta` of a node that is such a complete gradient. Its value maps the result's position to a pair: the
# sequence number of the autograd node that made the result, and which of that node's outputs the result is.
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
    output = graph.output(graph.graph_copy(module.graph, {}))
    for view in _viewed_views(output):
        with graph.inserting_after(view):
            base = graph.call_function(_as_a_base, (view,))
        base.meta.update(view.meta)
        view.replace_all_uses_with(base, lambda user, base=base: user is not base)  # type: ignore[misc]
    with graph.inserting_before(output):
        results = output.args[0]
        graph.call_function(_add_hooks, tuple(results))
    return dynamo.in_place_of(module, graph)


def _viewed_views(output: fx.Node) -> list[fx.Node]:
    """The results that are views, and of which all other results in the same memory are views in turn.

    In `h = linear(x); return h, h[:, 0]`, `h` is such a result, since `linear` returns a view of a hidden matrix.
    AOTAutograd would rebuild each from the hidden base, and `h` would get no gradient. So `h` is made the base.
    """
    by_memory: dict[Any, list[fx.Node]] = {}
    for node in (*output.graph.find_nodes(op="placeholder"), *output.all_input_nodes):
        if isinstance(example := node.meta.get("example_value"), FakeTensor) and example.layout == torch.strided:
            by_memory.setdefault(example.untyped_storage(), []).append(node)
    found = []
    for first, *others in map(sorted, by_memory.values()):
        example = first.meta["example_value"]
        is_a_view = others and first.op != "placeholder" and example._is_view() and example.grad_fn
        if is_a_view and not example._version and all(_is_taken_from(first, each) for each in others):
            found.append(first)
    return found


def _is_taken_from(first: fx.Node, node: fx.Node) -> bool:
    while node > first and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node is first


def _as_a_base(view: torch.Tensor) -> torch.Tensor:
    """The same memory, which autograd does not take for a view. That is safe since the graph never writes to it."""
    return torch.ops.aten._unsafe_view(view, view.shape) if is_contiguous_or_false(view) else view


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
