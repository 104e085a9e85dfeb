"""The `autograd.Function` that AOTAutograd makes for a graph, and how it describes gradients and subclasses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import fx
from torch._dynamo import compiled_autograd
from torch._dynamo import config as dynamo_config
from torch._functorch._aot_autograd import utils as aot_utils
from torch._functorch._aot_autograd.descriptors import TangentAOTInput


def has_compiled_autograd() -> bool:
    return bool(dynamo_config.compiled_autograd or compiled_autograd.compiled_autograd_enabled)


def rewrites_backward() -> bool:
    """Whether PyTorch will change the backward graph itself: for compiled autograd, or to inline hooks."""
    return has_compiled_autograd() or aot_utils.saved_tensors_hooks_are_inlineable(aot_utils.top_saved_tensors_hooks())


def wrap_methods(apply: Any, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
    """In the class whose `apply` this is, which serves one graph. Each wrapper is given the original first."""
    function = apply.__self__
    function.forward = staticmethod(functools.partial(forward, function.forward))
    function.backward = staticmethod(functools.partial(backward, function.backward))


def saved_by(ctx: Any) -> list[Any]:
    """What the class passes to its backward graph before the gradients."""
    unchecked, objects = getattr(ctx, "_tensors_no_vc_check", ()), getattr(ctx, "opaque_objects", ())
    tokens = [None] * ctx._forward_cls.metadata.num_backward_tokens
    return [*ctx.symints, *ctx.saved_tensors, *unchecked, *objects, *tokens]


def whole_of(description: Any) -> Any:
    """For the description of a subclass's part, that of the subclass."""
    return whole_of(description.base) if hasattr(description, "base") else description


def gradients_of(graph: fx.Graph) -> list[list[fx.Node]]:
    """The inputs that hold each result's gradient. A subclass has several."""
    found: dict[Any, list[fx.Node]] = {}
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(whole := whole_of(node.meta.get("desc")), TangentAOTInput):
            found.setdefault(whole, []).append(node)
    return list(found.values())


def has_subclasses(graph: fx.Graph) -> bool:
    descriptions = (node.meta.get("desc") for node in graph.find_nodes(op="placeholder"))
    return any(hasattr(each, "base") for each in (*descriptions, *graph.output_node().meta["desc"]))


def parts_of_subclasses(graph: fx.Graph, first: int) -> frozenset[int]:
    """Among the outputs from `first` on."""
    return frozenset(i for i, each in enumerate(graph.output_node().meta["desc"][first:]) if hasattr(each, "base"))
