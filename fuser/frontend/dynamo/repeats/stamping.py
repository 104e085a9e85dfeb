"""Have AOTAutograd see each repeated block as one op, and then put the block's ATen nodes in that op's place.

The graph that comes out is flat, so everything after this, fusion across a block's edges included, is as without it.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from fuser.frontend.dynamo.describing.graphs import fetched
from fuser.frontend.dynamo.nodes import changes_state, example_of
from fuser.frontend.dynamo.regions import Region, replaced
from fuser.frontend.dynamo.repeats.finding import Occurrence, find_instances
from fuser.frontend.dynamo.repeats.layouts import layout_of, offset_of
from fuser.frontend.dynamo.repeats.numbers import Number, number_in
from fuser.frontend.dynamo.repeats.template import Half, Template, trace_template
from fuser.graph.ir import map_leaves
from fuser.torch_private import dynamo, fakes, totals
from fuser.torch_private.context import is_plain_context, settings
from fuser.torch_private.state import modes_restored

_library = torch.library.Library("fuser", "FRAGMENT")
_library.define("stamp(int number, bool is_backward, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_STAMP = torch.ops.fuser.stamp.default
_numbers = itertools.count()
_templates: dict[int, Template] = {}  # An op cannot take an object, so each stamp takes its number in this table.
_own_numbers: dict[int, list[Number | None]] = {}  # what each stamp has in the place of its template's markers


class Misfit(Exception):
    """A block is used in a way that its template was not traced for, so the graph must be traced whole."""


@contextmanager
def stamped(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """A graph to trace in the place of `module`. Meanwhile, `expand` completes what comes of it."""
    found = {next(_numbers): each for each in _with_templates(module)}
    regions = [Region(each.nodes, each.outputs, _stamp, (n, *each.inputs)) for n, (each, _) in found.items()]
    _templates.update((number, template) for number, (_, template) in found.items())
    _own_numbers.update((number, list(map(number_in, each.with_numbers))) for number, (each, _) in found.items())
    try:
        with modes_restored(module):
            yield replaced(module, regions)
    finally:
        for number in found:
            del _templates[number], _own_numbers[number]


def _with_templates(module: fx.GraphModule) -> list[tuple[Occurrence, Template]]:
    """Each instance that can be stamped, with the template for its kind.

    The graph's own changes to grad mode and autocast are made along the way, so a template is traced in the state in
    which its block runs. An instance that ends in another state than it began in is left out.
    """
    changes = {node for node in module.graph.nodes if changes_state(node)}
    if not (is_plain_context() and all(node.target in dynamo.STATE_CHANGES for node in changes)):
        return []
    instances = find_instances(module)
    counts = Counter(each.kind for each in instances)
    starts, ends = ({each.nodes[end]: each for each in instances if counts[each.kind] > 1} for end in (0, -1))
    templates: dict[Hashable, Template | None] = {}
    found, values, state, now = [], dict[fx.Node, Any](), "", str(settings())
    with modes_restored(module):
        for node in module.graph.nodes if starts else ():
            if (instance := starts.get(node)) and (instance.kind, state := now) not in templates:
                with modes_restored(module):
                    templates[instance.kind, state] = trace_template(module, instance)
            if node in changes:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node], now = node.target(*args, **kwargs), str(settings())
            if (instance := ends.get(node)) and state == now and (template := templates[instance.kind, state]):
                found.append((instance, template))
    return [(each, template) for each, template in found if _offsets_suit(template, map(example_of, each.inputs))]


def _offsets_suit(template: Template, inputs: Iterable[Any]) -> bool:
    return not template.minds_offsets or all(offset_of(each) == 0 for each in inputs if torch.is_tensor(each))


# While the whole graph is traced


def _stamp(number: int, *inputs: Any) -> Sequence[torch.Tensor]:
    """What the shortened graph calls in place of a block."""
    template = _templates[number]
    for given, node, requires_grad in zip(inputs, template.forward.inputs, template.requires_grad, strict=True):
        if layout_of(given) != layout_of(node.meta["val"]) or getattr(given, "requires_grad", False) != requires_grad:
            raise Misfit
    if not _offsets_suit(template, inputs):
        raise Misfit
    with torch.set_grad_enabled(torch.is_grad_enabled() or bool(template.of_results)):  # It may begin in `no_grad`.
        made = _Stamp.apply(number, *inputs)
    with torch.no_grad():
        for position, value in zip(template.written, made[len(made) - len(template.written) :]):
            inputs[position].copy_(value)
    return made


class _Stamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, number: int, *inputs: Any) -> tuple[torch.Tensor, ...]:
        tensors, sizes = ([each for each in inputs if torch.is_tensor(each) == wanted] for wanted in (True, False))
        made = _STAMP(number, False, tensors, sizes)
        ctx.number, ctx.result = number, made[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for i, each in enumerate(made) if i not in _templates[number].of_results))
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        template = _templates[ctx.number]
        gradients = [given[position] for position in template.of_results]
        if any(each is None or each.layout != torch.strided for each in gradients):
            raise Misfit
        # The backward stamp also takes a forward result, so that the forward stamp is not removed as unused.
        found = dict(zip(template.of_inputs, _STAMP(ctx.number, True, [*gradients, ctx.result], [])))
        return None, *map(found.get, range(len(template.forward.inputs)))


@torch.library.register_fake(_STAMP, lib=_library)
def _results(number: int, is_backward: bool, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    template = _templates[number]
    nodes = [*(template.backward if is_backward else template.forward).outputs]
    if template.written and not is_backward:
        nodes[-len(template.written) :] = (template.forward.inputs[position] for position in template.written)
    return [fakes.fake_like(each.meta["val"]) for each in nodes]


# Afterwards


def expand(aten: fx.GraphModule) -> None:
    """Replace each stamp in a traced graph by a copy of its template's nodes."""
    copies: dict[int, dict[fx.Node, Any]] = {}
    for stamp in aten.graph.find_nodes(op="call_function", target=_STAMP):
        number, is_backward, tensors, sizes = stamp.args
        template, own = _templates[number], copies.setdefault(number, {})
        half, tensors, sizes = template.backward if is_backward else template.forward, iter(tensors), iter(sizes)
        with aten.graph.inserting_before(stamp):
            for node in half.inputs:
                example = node.meta["val"]
                given = next(tensors if torch.is_tensor(example) else sizes)
                is_as_traced = not torch.is_tensor(example) or (not is_backward and _has_layout(given, example))
                own[node] = given if is_as_traced else _laid_out(given, example, stamp)
            _copy(aten, half, number, own)
            if is_backward:
                totals.carry_inside(stamp, zip(template.of_results, stamp.args[2]), map(own.get, half.nodes))
            outputs = [_laid_out(own[node], example, stamp) for node, example in zip(half.outputs, stamp.meta["val"])]
        for item in list(stamp.users):
            is_update = not is_backward and item.args[1] >= len(outputs) - len(template.written)
            updates = [user for user in item.users if is_update and user.target is torch.ops.aten.copy.default]
            for each in [*updates, item]:
                each.replace_all_uses_with(outputs[item.args[1]])
                aten.graph.erase_node(each)
        aten.graph.erase_node(stamp)


def _copy(aten: fx.GraphModule, half: Half, number: int, own: dict[fx.Node, Any]) -> None:
    template = _templates[number]
    for node in half.nodes:
        copy = own[node] = aten.graph.node_copy(node, own.__getitem__)
        if node in template.marked:
            copy.update_arg(1, _own_numbers[number][template.marked[node]])
        if node in template.views and offset_of(base := own[template.views[node]].meta["val"]) != 0:
            copy.meta["val"] = map_leaves(functools.partial(fakes.fake_view, base), node.meta["val"])
        if node.op == "get_attr":
            copy.target = name = f"stamp{number}_{node.target}"
            setattr(aten, name, fetched(node))
        if "ac_graph_id" in copy.meta:  # Each instance's checkpoints are its own.
            copy.meta["ac_graph_id"] = number, copy.meta["ac_graph_id"]


def _has_layout(node: fx.Node, example: torch.Tensor) -> bool:
    return node.meta["val"] is example or layout_of(node.meta["val"]) == layout_of(example)


def _laid_out(node: fx.Node, example: torch.Tensor, stamp: fx.Node) -> fx.Node:
    """`node` with the example's strides, which the template's views rely on. A copy that this adds fuses away."""
    if _has_layout(node, example) and offset_of(node.meta["val"]) == offset_of(example):
        return node
    copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    copy.meta = stamp.meta | {"val": example}
    return copy
