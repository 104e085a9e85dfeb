"""Read the graph that Dynamo has made of a Python frame, and what Dynamo knows of that frame."""

from __future__ import annotations

import re
from types import MethodType
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fuser.torch_private.fakes import lazy_module


def in_place_of(module: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """`graph` has the same inputs as Dynamo's `module`, and AOTAutograd is to know as much about them."""
    made = lazy_module(graph, module)
    made.meta |= module.meta
    vars(made).update((name, value) for name, value in vars(module).items() if "source" in name)
    for new, old in zip(graph.find_nodes(op="placeholder"), module.graph.find_nodes(op="placeholder"), strict=True):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    return made


# The calls in a graph that change only what `state.modes_restored` restores, or nothing that matters to tracing.
STATE_CHANGES = (
    torch._C._set_grad_enabled, torch._C._log_api_usage_once, torch.amp._enter_autocast, torch.amp._exit_autocast,
    torch.nn.attention._sdpa_kernel, torch.nn.attention._backend_from_string,
)  # fmt: skip


def source_name(placeholder: fx.Node) -> str | None:
    """What the user calls an input of the graph that Dynamo made, such as `L['x']`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None) or getattr(placeholder, "_dynamo_source", None)
    return source and (source.name() if callable(source.name) else source.name)


def is_a_wrapped_number(placeholder: fx.Node) -> bool:
    """Whether it is a Python number, which Dynamo puts in a 0-d tensor at each call."""
    argument: Any = placeholder.meta.get("grapharg")
    return getattr(argument, "pass_arg_as_tensor", False) and not argument.is_tensor


def without_tables(source: str) -> str:
    """`m._modules['fc']._parameters['weight']` becomes `m.fc.weight`."""
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", source)


def is_a_buffer(placeholder: fx.Node) -> bool:
    return "._buffers[" in (source_name(placeholder) or "")


def encoder_of(weight: str) -> str | None:
    """Given the source of a layer's `in_proj_weight`, that of the `nn.TransformerEncoder` that has the layer."""
    found = re.fullmatch(r"(.*)(\._modules\['layers'\]|\.layers)\W.*in_proj_weight.*", weight)
    return found[1] if found else None


def has_read(source: str) -> bool:
    """Whether the code that is being traced has looked at what has this name."""
    return any(guard.name == source for guard in TracingContext.get().guards_context.dynamo_guards)


def value_of(source: str) -> Any:
    """Dynamo's names are Python, in terms of the locals and globals of the frame that is being traced."""
    output = InstructionTranslator.current_tx().output
    return eval(source, {"L": output.local_scope, "G": output.global_scope})


ENCODER_LAYER = torch._transformer_encoder_layer_fwd


def _environment() -> Any:
    """What is known of the sizes of the frame that is being traced, if one is."""
    context = TracingContext.try_get()
    return context and context.fake_mode and context.fake_mode.shape_env


def has_read_data() -> bool:
    """Whether some size or number of the frame that is being traced comes from data."""
    return bool((environment := _environment()) and any(map(free_unbacked_symbols, environment.var_to_range)))


def has_assumed_of_data() -> bool:
    """Whether the graph asserts more about a number from data than that it lies between two bounds.

    The tracer asserts that two such sizes are equal where they broadcast, though one may be 1.
    """
    environment = _environment()
    asserted = (each.expr for asserts in environment.deferred_runtime_asserts.values() for each in asserts)
    is_replaced = any(map(free_unbacked_symbols, environment.replacements))
    return is_replaced or any(each.has(sympy.Eq, sympy.Ne) for each in asserted)


def all_nodes_made(graph: fx.Graph) -> list[fx.Node]:
    """In the order that they were made. Dynamo erases those whose results it has folded into its own decisions."""
    return [each for each in graph._graph_namespace._obj_to_name if isinstance(each, fx.Node)]


def is_erased(node: fx.Node) -> bool:
    return node._erased


def uncompiled(fn: Any) -> Any:
    """What `torch.compile` was given, if `fn` is its result."""
    if isinstance(fn, MethodType) and (inner := innermost_fn(fn.__func__)) is not fn.__func__:
        return MethodType(inner, fn.__self__)
    return fn._orig_mod if isinstance(fn, OptimizedModule) else innermost_fn(fn)


def is_a_launch(node: fx.Node) -> bool:
    """Whether it launches a user's own Triton kernel."""
    return node.target is triton_kernel_wrapper_mutation


def is_foreign(node: fx.Node) -> bool:
    """Whether it calls an op that is not PyTorch's own arithmetic."""
    op: Any = node.target
    if isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not str(op).startswith(("aten.", "prims."))
    is_a_print = isinstance(op, torch._ops.HigherOrderOperator) and op.name() == "print"
    return is_a_print or is_a_launch(node) or isinstance(op, torch.library.CustomOpDef)


def launched_by(node: fx.Node) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """A user's Triton kernel and its constant arguments, which a node holds by number, and the other operands."""
    rest: dict[str, Any] = dict(node.kwargs)
    kernel = kernel_side_table.get_kernel(rest.pop("kernel_idx"))
    return kernel, kernel_side_table.get_constant_args(rest.pop("constant_args_idx")), rest
