"""AOTAutograd's own `autograd.Function`, which runs the graphs that are not cached.

It would make zeros for an unused result's gradient, and may drop a second derivative. Each graph has a class of its
own, so that class is changed to ask for backward as `runtime/python/autograd/wrapping.py` does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import fx
from torch._dynamo import compiled_autograd
from torch._dynamo import config as dynamo_config
from torch._dynamo.convert_frame import compile_lock
from torch._functorch._aot_autograd import utils as aot_utils
from torch._functorch._aot_autograd.descriptors import TangentAOTInput
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper

from fuser.runtime.python.autograd import inner_results
from fuser.runtime.python.autograd.gradients import Backward, Gradients, Runner, check_backward, run_backward
from fuser.torch_private import running
from fuser.torch_private.running import plain_parts

Apply = Callable[..., Sequence[Any]]


def has_compiled_autograd() -> bool:
    return bool(dynamo_config.compiled_autograd or compiled_autograd.compiled_autograd_enabled)


def rewrites_backward() -> bool:
    return has_compiled_autograd() or aot_utils.saved_tensors_hooks_are_inlineable(aot_utils.top_saved_tensors_hooks())


@contextmanager
def adapted(around: Callable[[Apply], Apply]) -> Iterator[None]:
    """For the graph that is traced meanwhile. `around` is given the class's `apply`, and returns what to call."""
    theirs = RuntimeWrapper.post_compile

    def post_compile(wrapper: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        if wrapper.trace_joint and not has_compiled_autograd():
            _adapt(compiled.__self__)
            compiled = around(compiled)
        return theirs(wrapper, compiled, *args, **kwargs)

    with compile_lock, mock.patch.object(RuntimeWrapper, "post_compile", post_compile):
        yield


def _adapt(function: Any) -> None:
    their_forward, their_backward = function.forward, function.backward

    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        return their_forward(ctx, *inputs)

    def backward(ctx: Any, *given: Any) -> Any:
        is_boxed = isinstance(given[0], list)
        gradients = given[0] if is_boxed else list(given)
        if all(each is None for each in gradients):
            return (None,) * len(ctx.needs_input_grad)
        check_backward(gradients)
        gradients[:] = map(running.without_subclass, gradients)
        found = their_backward(ctx, gradients) if is_boxed else their_backward(ctx, *gradients)
        if not (unused := vars(ctx).pop("unused_parts", None)):
            return found
        return tuple(None if all(id(part) in unused for _, part in plain_parts("", each)) else each for each in found)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def saved_by(ctx: Any) -> list[Any]:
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


def taking_every_gradient(backward: Backward, saved: int, widths: Sequence[int], parts: Mapping[int, int]) -> Runner:
    """The class passes what forward saved, then each gradient's parts or one None, then any effects' tokens.

    `parts` are the outputs from which it builds subclasses, each with a bit for each gradient that it comes from. They
    cannot be None, so those that only unused results lead to are noted, and what is built of them is dropped.
    """

    def run(args: list[Any]) -> list[Any]:
        gradients: list[Any] = []
        for width in widths:
            gradients += [args.pop(saved)] * width if args[saved] is None else [args.pop(saved) for _ in range(width)]
        node, given = running.backward_node(), sum((each is not None) << i for i, each in enumerate(gradients))
        outputs = run_backward(backward, args, gradients, inner_results.take_complete(node))
        if unused := [outputs[position] for position, sources in parts.items() if sources and not sources & given]:
            vars(node)["unused_parts"] = {id(each): each for each in unused}
        return outputs

    return run


def relaying(apply: Apply, plan: Gradients, backward: Backward) -> Apply:
    def run(*inputs: Any) -> Sequence[Any]:
        return inner_results.relayed(plan, backward, saved_by, apply(*inputs))

    return run if plan.levels else apply
