"""Trace an exported program again, into the functional ATen graph that the importer takes.

One graph serves every target, so it must hold no op that tracing picked for a device.
"""

from __future__ import annotations

import contextlib
import math
import operator
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from fuser import operators
from fuser.aot import torch_private
from fuser.aot.capture import Captured
from fuser.aot.dimensions import Dimensions, Range, example_of
from fuser.aot.layouts import convolved
from fuser.aot.weight_table import Held
from fuser.frontend import whole_interpolation
from fuser.frontend.decompositions import DECOMPOSED
from fuser.frontend.torch_private.aot_autograd import decompositions
from fuser.frontend.torch_private.fakes import OpOverload
from runtime.errors import UnsupportedError

aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default
# Tracing would put the CPU's own kernel in place of each. Left whole, it picks one where the program runs.
KEPT_WHOLE = ATTENTION, aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input
_PICKED_ATTENTION = re.compile("_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?")
# These ask about sizes only to choose among a library's kernels.
_CHOOSES_A_KERNEL = re.compile(r"scaled_dot_product_attention|_?convolution|conv(_transpose)?\dd")


@dataclass(frozen=True)
class Retraced:
    module: fx.GraphModule  # It takes the operands and then the weights, and ends by copying into those that it writes.
    operands: list[tuple[Any, Any, bool]]  # each stand-in, its example, and whether it is written
    weights: list[str]
    names: Mapping[str, str]
    dimensions: Mapping[str, Range]
    conditions: list[torch.SymBool]


def retrace(captured: Captured, labels: Sequence[str], weights: Mapping[str, Held]) -> Retraced:
    """`labels` name the arguments that are not constants."""
    program, signature = captured.program, captured.program.graph_signature
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    user = [each.arg for each in signature.input_specs if each.kind == InputKind.USER_INPUT]
    for each in signature.input_specs:
        if each.kind == InputKind.CUSTOM_OBJ:
            raise UnsupportedError(f"the model's {each.target!r} is a script object, which cannot be saved")
    fixed = {each.name: each.value for each in user if isinstance(each, ConstantArgument)}
    given = dict(zip((each.name for each in user if each.name not in fixed), labels))
    leaves = [fixed[each.name] if each.name in fixed else nodes[each.name].meta["val"] for each in user]
    dimensions = Dimensions(captured, leaves, [given.get(each.name, "") for each in user])

    # A program that has been made functional returns its inputs' new values.
    placeholders = {each.target or each.arg.name: each.arg.name for each in signature.input_specs}
    updated = [placeholders.get(each.target or "") for each in signature.output_specs]
    used = list(dict.fromkeys(held for name, held in weights.items() if nodes[name].users or name in updated))
    operands = {name: dimensions.like(nodes[name].meta["val"]) for name in given}
    squeezed: list[torch.SymBool] = []
    relaid = {user for name, held in weights.items() if held.is_relaid for user in nodes[name].users}

    def run(*inputs: Any) -> list[Any]:
        held = dict(zip(used, inputs[len(given) :]))
        values: dict[str, Any] = {name: held.get(each) for name, each in weights.items()}
        values |= fixed | dict(zip(given, inputs))
        outputs = _Neutral(program.graph_module, dimensions, squeezed, relaid).run(*map(values.get, nodes))
        for name, value in zip(updated, outputs):
            if name:
                values[name].copy_(value)
        return [value for each, value in zip(signature.output_specs, outputs) if each.kind == OutputKind.USER_OUTPUT]

    dimensions.assume(torch_private.guards_of(program, [(operands | fixed)[each.name] for each in user]))
    inputs = [*operands.values(), *(dimensions.weight(each) for each in used)]
    table = decompositions([*DECOMPOSED, "cudnn_batch_norm"])
    with whole_interpolation.kept_whole():
        module, written = dimensions.tracing.trace(run, inputs, table, KEPT_WHOLE)
    _name_defaults(module)
    for position, held in enumerate(used, len(given)):
        held.is_read, held.is_written = True, held.is_written or position in written
    dimensions.exclude_other_paths([each.tensor for each in used if each.is_written])
    described = [
        (each, example_of(getattr(each, "shape", each)), position in written)
        for position, each in enumerate(operands.values())
    ]
    conditions = list({str(each): each for each in (*dimensions.conditions(), *squeezed)}.values())
    return Retraced(
        module, described, [each.names[0] for each in used], dimensions.names, dimensions.ranges(), conditions
    )


class _Neutral(fx.Interpreter):
    """Runs a graph on the CPU, whichever device it was exported on."""

    def __init__(
        self,
        module: fx.GraphModule,
        dimensions: Dimensions,
        squeezed: list[torch.SymBool],
        relaid: Container[fx.Node] = (),
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.dimensions, self.squeezed, self.relaid = dimensions, squeezed, relaid

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        if isinstance(found, fx.GraphModule):
            return lambda *inputs: _Neutral(found, self.dimensions, self.squeezed).run(*inputs)
        return found

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        op: Any = node.target
        args, kwargs = fx.node.map_aggregate(self.fetch_args_kwargs_from_env(node), _on_the_cpu)
        name = operators.names_of(op)[0] if isinstance(op, OpOverload) and op.namespace == "aten" else ""
        if getattr(op, "__name__", "") == "with_effects":  # It takes a token first, and gives one first.
            result = args[1](*args[2:], **kwargs)
            return None, *(result if isinstance(result, tuple) else [result])
        if getattr(op, "__name__", "") == "wrap_with_autocast":
            args = ("cpu", *args[1:])
        if name in ("squeeze", "squeeze_"):
            self.note_squeezed(*args, **kwargs)
        uses_one_result = all(
            user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users
        )
        is_picked = bool(_PICKED_ATTENTION.fullmatch(name)) and uses_one_result
        unguarded = is_picked or _CHOOSES_A_KERNEL.fullmatch(name)
        with (
            torch_private.as_node(self, node),
            self.dimensions.tracing.unguarded() if unguarded else contextlib.nullcontext(),
        ):
            if node in self.relaid:
                return convolved(node, *args, **kwargs)
            if op is not ATTENTION and not is_picked:
                return op(*args, **kwargs)
            schema = operators.schema_of(op)
            result = _attention(**dict(zip((each.name for each in schema.arguments), args)), **kwargs)
            return (result, *[None] * (len(schema.returns) - 1)) if is_picked else result

    def note_squeezed(self, x: Any, dim: Any = None) -> None:
        """The result's rank depends on whether these are 1, so here no one way serves both."""
        for size in (
            x.shape
            if dim is None or not x.dim()
            else (x.shape[each] for each in ([dim] if isinstance(dim, int) else dim))
        ):
            if torch_private.depends_on_inputs(size):
                self.squeezed.append(size == 1 if example_of(size) == 1 else size != 1)


def _on_the_cpu(item: Any) -> Any:
    return torch.device("cpu") if isinstance(item, torch.device) else item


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
    for node in (n for each in module.modules() if isinstance(each, fx.GraphModule) for n in each.graph.nodes):
        arguments = operators.schema_of(node.target).arguments if isinstance(node.target, OpOverload) else ()
        takes_a_device = any(each.name == "device" and each.kwarg_only for each in arguments)
        takes_a_tensor = any(isinstance(each.meta.get("val"), torch.Tensor) for each in node.all_input_nodes)
        if takes_a_device and not takes_a_tensor:
            node.update_kwarg("device", torch.device("cpu"))
            if isinstance(made := node.meta.get("val"), torch.Tensor) and any(a.name == "dtype" for a in arguments):
                node.update_kwarg("dtype", made.dtype)
