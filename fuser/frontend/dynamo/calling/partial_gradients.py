"""Refuse to show a gradient that would lack the part from a tensor's uses inside the graph.

`runtime/python/autograd/inner_results.py` shows a result's whole gradient. It cannot for three kinds of tensor: a view
that AOTAutograd makes again outside the graph, an argument that it writes outside the graph, and any result of a graph
with wrapper subclasses. The inputs' gradients are right all the same, so only a look at such a tensor's own is refused.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.tracing.writes import writes
from fuser.frontend.dynamo.nodes import example_of
from fuser.graph.ir import leaves
from fuser.runtime.errors import AutogradError
from fuser.runtime.python.autograd.results import is_pytorchs
from fuser.torch_private import running

_REFUSAL = (
    "fuser cannot show the whole gradient of this tensor to {}: the compiled code also uses it, and it is {}. "
    "Register a hook on it inside the function that you compile, or make this call uncompiled"
)
_VIEW = "a view of an argument or of another result (a `clone()` of it, made before those uses, would do)"
_WRITTEN, _IN_A_SUBCLASS_GRAPH = "an argument that was written", "a result of code that has a wrapper subclass"


def guarded(compiled: Callable[..., Any], module: fx.GraphModule, has_subclasses: bool) -> Callable[..., Any]:
    """Most graphs have no such tensor, and get no wrapper."""
    inputs, outputs = module.graph.find_nodes(op="placeholder"), list(leaves(module.graph.output_node().args))
    sharers: dict[Any, list[fx.Node]] = collections.defaultdict(list)
    for node in dict.fromkeys(node for node in (*inputs, *outputs) if _needs_a_gradient(node)):
        sharers[_memory_of(node)].append(node)
    last_writes = {_memory_of(node.args[0]): node for node in module.graph.nodes if writes(node) and node.args}
    suspects = {
        node
        for memory, nodes in sharers.items()
        for node in nodes
        if (memory in last_writes if node.op == "placeholder" else has_subclasses or len(nodes) > 1)
    }
    if not suspects:
        return compiled
    used = _used_inside(module.graph, last_writes)
    written = [i for i, node in enumerate(inputs) if node in suspects and id(example_of(node)) in used]
    returned = [i for i, node in enumerate(outputs) if node in suspects and id(example_of(node)) in used]

    def call(*args: Any) -> Any:
        older = [getattr(argument, "grad_fn", None) for argument in args]
        results = compiled(*args)
        found = {id(args[i]): (args[i], _WRITTEN) for i in written}
        for result in (results[i] for i in returned):
            if has_subclasses or not isinstance(result.grad_fn, torch.autograd.function.BackwardCFunction):
                found.setdefault(id(result), (result, _IN_A_SUBCLASS_GRAPH if has_subclasses else _VIEW))
        partial = [(tensor, why) for tensor, why in found.values() if tensor.grad_fn and tensor.grad_fn not in older]
        if partial:
            _watch(partial, results)
        return results

    return call if written or returned else compiled


def _needs_a_gradient(node: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves(example_of(node)))


def _memory_of(node: Any) -> Any:
    example = example_of(node)
    is_plain = isinstance(example, torch.Tensor) and example.layout == torch.strided
    is_wrapper = is_plain and (running.wraps_tensors(example) or running.is_transformed(example))
    return example.untyped_storage() if is_plain and not is_wrapper else id(example)


def _used_inside(graph: fx.Graph, last_writes: dict[Any, fx.Node]) -> set[int]:
    """The tensors whose last values lead to a gradient inside the graph, each as the `id` of its example."""
    live, found = set(graph.output_node().all_input_nodes), set()
    for node in reversed(graph.nodes):
        if node.op == "output" or not ((node in live and _needs_a_gradient(node)) or writes(node)):
            continue
        live.update(node.all_input_nodes)
        for operand in node.all_input_nodes:
            last_write = last_writes.get(_memory_of(operand))
            if example_of(operand) is not example_of(node) and (last_write is None or node > last_write):
                found.add(id(example_of(operand)))
    return found


def _watch(partial: Sequence[tuple[torch.Tensor, str]], results: Sequence[Any]) -> None:
    """A hook is refused when it is registered. `retain_grad` and `torch.autograd.grad` show only in backward."""
    references = [(weakref.ref(tensor), why) for tensor, why in partial]
    check = torch.utils.hooks.unserializable_hook(functools.partial(_refuse_a_look, references))
    for tensor, why in partial:
        hooks = _RefusedHooks(why)
        collections.OrderedDict.__setitem__(hooks, -1, check)
        running.keep_hooks_in(tensor, hooks)
    for node in {result.grad_fn for result in results if isinstance(result, torch.Tensor) and result.grad_fn}:
        node.register_prehook(check)


@torch.compiler.disable
def _refuse_a_look(references: Sequence[tuple[weakref.ref[torch.Tensor], str]], gradients: Any) -> None:
    for reference, why in references:
        if (tensor := reference()) is None:
            continue
        node = tensor.grad_fn  # It keeps its `id` only while it is held.
        if tensor.retains_grad or (id(node), tensor.output_nr) in running.edges_asked_for(in_a_hook=True):
            raise AutogradError(_REFUSAL.format("`retain_grad`" if tensor.retains_grad else "`autograd.grad`", why))


class _RefusedHooks(collections.OrderedDict[int, Any]):
    def __init__(self, why: str) -> None:
        super().__init__()
        self.why = why

    @torch.compiler.disable
    def __setitem__(self, key: int, hook: Any) -> None:
        if not is_pytorchs(hook):
            raise AutogradError(_REFUSAL.format("a hook", self.why))
        super().__setitem__(key, hook)
