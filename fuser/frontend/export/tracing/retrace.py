"""Trace an exported program again, into the functional ATen graph that the importer takes.

One graph serves every target, so it must hold no op that tracing picked for a device.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from fuser.aten import recurrent
from fuser.aten.importer.sources import users_line
from fuser.aten.importer.traced_sizes import guard_ones
from fuser.aten.tracing import written_windows
from fuser.aten.tracing.table import decomposition_table, tracing_corrected
from fuser.aten.tracing.writes import mark_writes, refuse_boolean_scan
from fuser.aten.tracing.written_layouts import is_permuted, loses_its_layout, write_
from fuser.frontend.export.arguments.strides import source_of
from fuser.frontend.export.state.observer import ask_what_is_squeezed
from fuser.frontend.export.tracing.argument_views import ArgumentViews
from fuser.frontend.export.tracing.capture import Captured
from fuser.frontend.export.tracing.weight_table import Held
from fuser.runtime.archive.manifest import ArgumentView, strides_of
from fuser.runtime.errors import UnsupportedError
from fuser.torch_private import exported_programs, operators
from fuser.torch_private.export_tracing import RECURRENT, LayoutChanged, Tracing
from fuser.torch_private.exported_programs import example_of, pytree
from fuser.torch_private.fakes import OpOverload
from fuser.torch_private.patches import sizes_may_be_one

aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default
# Tracing would put the CPU's own kernel in place of each. Left whole, it is generated, or picks one where it runs.
KEPT_WHOLE = ATTENTION, *RECURRENT
_PICKED_ATTENTION = re.compile("_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?")
# These ask about sizes only to choose among a library's kernels.
_CHOOSES_A_KERNEL = re.compile(r"scaled_dot_product_attention|_?convolution|conv(_transpose)?\dd")


@dataclass(frozen=True)
class Retraced:
    module: fx.GraphModule  # It takes the operands and then the weights, and ends by copying into those that it writes.
    operands: list[tuple[Any, Any, bool]]  # each stand-in, its example, and whether it is written
    weights: list[Held]
    views: list[ArgumentView]


def retrace(
    captured: Captured, weights: Mapping[str, Sequence[Held]], tracing: Tracing, leaves: Sequence[Any]
) -> Retraced:
    """`leaves` are fake values for the leaves of the arguments. The guards on their sizes are left in `tracing`."""
    program, signature = captured.program, captured.program.graph_signature
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    user = [each.arg for each in signature.input_specs if each.kind == InputKind.USER_INPUT]
    for each in signature.input_specs:
        if each.kind == InputKind.CUSTOM_OBJ:
            raise UnsupportedError(f"the model's {each.target!r} is a script object, which cannot be saved")
    arguments = {each.name: leaf for each, leaf in zip(user, leaves, strict=True)}
    operands = {name: arguments[name] for position in captured.operands for name in [user[position].name]}

    # A program that has been made functional returns its inputs' new values.
    placeholders = {each.target or each.arg.name: each.arg.name for each in signature.input_specs}
    updated = [placeholders.get(each.target or "") for each in signature.output_specs]
    read = {name: parts for name, parts in weights.items() if nodes[name].users or name in updated}
    originals = {
        each.arg.name: captured.weight(str(each.target)) for each in signature.input_specs if each.arg.name in read
    }
    used = list(dict.fromkeys(held for parts in read.values() for held in parts))
    relaid = {user: nodes[name] for name, parts in read.items() if parts[0].is_relaid for user in nodes[name].users}

    views: list[ArgumentView] = []

    def run(*inputs: Any) -> list[Any]:
        held = dict(zip(used, inputs[len(operands) :]))
        values = {
            name: exported_programs.rebuilt(originals[name], (held[each] for each in read[name])) for name in read
        }
        values |= arguments | dict(zip(operands, inputs))
        followed = ArgumentViews(inputs[: len(operands)])
        interpreter = _Neutral(program.graph_module, tracing, captured.shares_symbols, followed, relaid, operands)
        outputs = interpreter.run(*map(values.get, nodes))
        for name, value in zip(updated, outputs):
            if name:
                values[name].copy_(value)
                followed.note_new_value(values[name], value)
        results = [value for spec, value in zip(signature.output_specs, outputs) if spec.kind == OutputKind.USER_OUTPUT]
        views[:], numbers = followed.among(results)
        return [*results, *numbers]

    def stand_in(held: Held) -> torch.Tensor:
        shape = tuple(held.tensor.shape)
        return tracing.tensor(shape, strides_of(shape, held.order), held.tensor.dtype)

    mark_writes(program.graph_module)
    table = decomposition_table("cudnn_batch_norm")
    try:
        with tracing_corrected():
            module, written = tracing.trace(run, [*operands.values(), *map(stand_in, used)], table, KEPT_WHOLE)
    except LayoutChanged:
        raise UnsupportedError("the model changes an input's or a buffer's shape or storage in place") from None
    _name_defaults(module)
    guard_ones(module)
    for position, held in enumerate(used, len(operands)):
        held.is_read, held.is_written = True, held.is_written or position in written
    described = [
        (each, example_of(getattr(each, "shape", each)), position in written)
        for position, each in enumerate(operands.values())
    ]
    return Retraced(module, described, used, views)


class _Neutral(fx.Interpreter):
    """Runs a graph on the CPU, whichever device it was exported on."""

    def __init__(
        self,
        module: fx.GraphModule,
        tracing: Tracing,
        shares_symbols: bool,
        views: ArgumentViews,
        relaid: Mapping[fx.Node, fx.Node],
        arguments: Container[str] = (),
    ) -> None:
        """`relaid` has the weight that each node reads, if that was laid out anew."""
        super().__init__(module)
        self.extra_traceback = False
        self.tracing, self.shares_symbols, self.relaid = tracing, shares_symbols, relaid
        self.views, self.arguments = views, arguments

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        if isinstance(found, fx.GraphModule):
            return lambda *inputs: _Neutral(found, self.tracing, self.shares_symbols, self.views, {}).run(*inputs)
        return found

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        result = self.call(node)
        if self.shares_symbols:
            _hold_to_shapes(result, node.meta.get("val"))
        return result

    def call(self, node: fx.Node) -> Any:
        op: Any = node.target
        args, kwargs = fx.node.map_aggregate(self.fetch_args_kwargs_from_env(node), _on_the_cpu)
        name = operators.names_of(op)[0] if isinstance(op, OpOverload) and op.namespace == "aten" else ""
        if getattr(op, "__name__", "") == "with_effects":  # It takes a token first, and gives one first.
            result = args[1](*args[2:], **kwargs)
            return None, *(result if isinstance(result, tuple) else [result])
        if getattr(op, "__name__", "") == "wrap_with_autocast":
            args = ("cpu", *args[1:])
        if name in ("squeeze", "squeeze_"):
            ask_what_is_squeezed(*args, **kwargs)
        uses_one_result = all(
            user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users
        )
        is_picked = bool(_PICKED_ATTENTION.fullmatch(name)) and uses_one_result
        unguarded = is_picked or _CHOOSES_A_KERNEL.fullmatch(name)
        if op is ATTENTION or is_picked:
            _ask_how_attention_broadcasts(**_by_name(op, args, kwargs))
        with (
            exported_programs.as_node(self, node),
            self.tracing.unguarded() if unguarded else contextlib.nullcontext(),
            # A slice's length is then worked out as it was the first time.
            sizes_may_be_one(False) if name == "slice" and self.shares_symbols else contextlib.nullcontext(),
        ):
            if weight := self.relaid.get(node):
                value = self.env[weight]
                args, kwargs = fx.node.map_aggregate((args, kwargs), lambda x: x.contiguous() if x is value else x)
            if name == "contiguous" and source_of(node).name not in self.arguments and _made_a_copy(node):
                return args[0].clone(memory_format=kwargs.get("memory_format", torch.contiguous_format))
            if written_windows.is_written_unfold(node):
                return written_windows.unfolded(users_line(node), *args, **kwargs)
            if op in RECURRENT and (results := recurrent.as_one_kernel(op, *_by_name(op, args, kwargs).values())):
                return results
            if name.startswith("cum"):
                refuse_boolean_scan(name, args[0], users_line(node))
            if args and loses_its_layout(name, args[0]):
                return self.views.note(op, args, kwargs, write_(op, *args, **kwargs))
            if is_permuted(kwargs.get("out")):
                out = kwargs["out"]
                return self.views.note(op, args, kwargs, out.copy_(op(*args, **kwargs | {"out": out.clone()})))
            if op is not ATTENTION and not is_picked:
                return self.views.note(op, args, kwargs, op(*args, **kwargs))
            result = _attention(**_by_name(op, args, kwargs))
            unused = [None for _ in operators.schema_of(op).returns[1:]]
            return (result, *unused) if is_picked else result


def _hold_to_shapes(result: Any, first: Any) -> None:
    """The model may have read a result's shape when it was exported, so this trace is right only where that holds."""
    for ours, theirs in zip(pytree.tree_leaves(result), pytree.tree_leaves(first)):
        if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
            for a, b in zip(ours.shape, theirs.shape):
                if None not in (example_of(a), example_of(b)) and str(a) != str(b):
                    bool(a == b)


def _all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes)


def _made_a_copy(node: fx.Node) -> bool:
    """Whether this `contiguous` copied when the model ran. A weight may have had gaps then, and has none now."""
    before, after = node.all_input_nodes[0].meta["val"], node.meta["val"]
    steps = zip(*map(example_of, (after.shape, before.stride(), after.stride())))
    return any(None not in (size, a, b) and size > 1 and a != b for size, a, b in steps)


def _on_the_cpu(item: Any) -> Any:
    return torch.device("cpu") if isinstance(item, torch.device) else item


def _by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in operators.schema_of(op).arguments), args)) | dict(kwargs)


def _ask_how_attention_broadcasts(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None, attn_bias: Any = None, **_: Any
) -> None:
    """The op is traced with no guards, but the kernels that stand for it rely on which of its sizes are equal or 1."""
    pairs = [(query.shape[-1], key.shape[-1]), (key.shape[-2], value.shape[-2])]
    shapes = [(*each.shape[:-2], 1, 1) for each in (key, value)]
    shapes += [each.shape for each in (attn_mask, attn_bias) if each is not None]
    for first, second in itertools.combinations([(*query.shape[:-1], key.shape[-2]), *shapes], 2):
        pairs += zip(reversed(first), reversed(second))
    for a, b in pairs:
        if not any(isinstance(size, int) and size == 1 for size in (a, b)):
            bool(a == b or a == 1 or b == 1)


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None, attn_bias: Any = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False, **_: Any,
) -> torch.Tensor:  # fmt: skip
    """A mask of truth values is turned into numbers here, where that fuses and is done once for all layers."""
    mask = attn_bias if attn_mask is None else attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    grouped = enable_gqa or (
        query.dim() == key.dim() == 4 and example_of(query.shape[1]) > example_of(key.shape[1]) > 1
    )
    return ATTENTION(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped)


def _name_defaults(module: fx.GraphModule) -> None:
    """An op that makes a tensor from nothing would make it on the CPU, and of the loading process's default type."""
    for node in _all_nodes(module):
        arguments = operators.schema_of(node.target).arguments if isinstance(node.target, OpOverload) else ()
        takes_a_device = any(each.name == "device" and each.kwarg_only for each in arguments)
        takes_a_tensor = any(isinstance(each.meta.get("val"), torch.Tensor) for each in node.all_input_nodes)
        if takes_a_device and not takes_a_tensor:
            node.update_kwarg("device", torch.device("cpu"))
            if isinstance(made := node.meta.get("val"), torch.Tensor) and any(a.name == "dtype" for a in arguments):
                node.update_kwarg("dtype", made.dtype)
