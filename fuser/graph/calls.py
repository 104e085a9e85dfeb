"""Unfused ops. What one reads, writes and aliases is taken from its schema, once."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Node, OperandRef, Value, leaves, map_leaves
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.graph.views import dense_strides
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.torch_private.operators import is_composite, schema_of

Path = tuple[int | str, ...]
Results = Sequence[tuple[Path, Any]]  # buffers, scalars or opaque values, each with its place in what an op returns

_UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")
# A schema does not tell whether an op holds on to an operand, or returns one. These ops are known to do neither.
_CONTAINED = re.compile(
    r"aten\.(mm|addmm|bmm|baddbmm|matmul|linear|conv[123]d|convolution(_backward)?|_?scaled_dot_product_\w+)\.\w+"
)
_PRODUCTS = ("aten.mm.default", "aten.addmm.default", "aten.bmm.default", "aten.baddbmm.default")


@functools.lru_cache(maxsize=1024)
def returns_a_view(op: Any) -> bool:
    schema = schema_of(op)
    return schema is not None and (
        schema.name in _UNDECLARED_VIEWS or any(each.alias_info is not None for each in schema.returns)
    )


def is_contained(call: Node) -> bool:
    """Whether it is known to keep no operand, and to return memory that nothing else has."""
    is_dense = all(each.strides is not None for each in (*call.inputs, *call.outputs))
    return is_dense and bool(_CONTAINED.fullmatch(call.attrs["op"]))


def arguments_of(call: Node) -> tuple[Any, ...]:
    """Its positional arguments, with values in place of `OperandRef`s."""
    return map_leaves(
        lambda leaf: call.inputs[leaf.position] if isinstance(leaf, OperandRef) else leaf, call.attrs["args"]
    )


def is_allocation(call: Node) -> bool:
    """Whether it only returns new memory, as `add_empty` does."""
    return call.attrs["op"] == "aten.empty_strided.default"


def takes_memory(call: Node) -> bool:
    """Whether it has an `out=` form that writes straight into the memory that it is given."""
    return call.attrs["op"] in _PRODUCTS and is_contained(call) and not call.attrs["binds"]


def append_call(
    b: Emitter, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], results: Results, **attrs: Any
) -> Node:
    """A call of an op or of one of the executor's own instructions. `attrs` replace the defaults below."""
    inputs: list[Value] = []

    def operand(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        inputs.append(leaf)
        return OperandRef(len(inputs) - 1)

    args, kwargs = map_leaves(operand, (tuple(args), kwargs))
    tensors = {path: each for path, each in results if isinstance(each, Value)}
    others = tuple((path, each) for path, each in results if not isinstance(each, Value))
    devices = (each.device for each in (*tensors.values(), *inputs) if each.device.type != "cpu")
    defaults = {
        "device": next(devices, torch.device("cpu")),
        "reason": "",  # why it is unfused; empty if it moves no data
        "by_choice": False,  # A kernel could have done it.
        "ordered": True,  # It keeps its place among random ops and those with effects.
        "barrier": False,  # It writes its operands, or asserts something.
        "writes": (),  # the positions of those operands
        "keeps": False,  # It holds on to its operands, which nothing may then overwrite.
        "synchronises": False,
        "blocks": (),
    }
    attrs |= {"binds": attrs.get("binds", False) or bool(others)}  # Only running it tells some size or number.
    form = {"op": name, "args": args, "kwargs": kwargs, "paths": tuple(tensors), "others": others}
    return b.append("call", inputs, list(tensors.values()), **form, **defaults | attrs)


def add_call(
    b: Emitter,
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Results,
    reason: str,
    from_data: bool = False,
) -> Node:
    """`reason` says why the op is unfused. `from_data`: only running the op tells its results' sizes."""
    schema, tags = schema_of(op), getattr(op, "tags", ())
    operands = [each for each in leaves((args, kwargs)) if isinstance(each, Value)]
    is_aten, is_mutable = op.namespace in ("aten", "prims"), bool(schema and schema.is_mutable)
    written = _written(schema, args, kwargs) if is_mutable else []
    if not (is_mutable or results or is_aten):  # A custom op that returns nothing may write any of its operands.
        written = operands
    if returns_a_view(op):
        for _, value in results:
            if isinstance(value, Value):
                value.base = (written or operands)[0].memory
    barrier = not results or is_mutable
    return append_call(
        b,
        str(op) if schema else f"{op.namespace}.{op.name()}",
        args,
        kwargs,
        results,
        binds=from_data,
        keeps=bool(schema) and is_composite(op) and not _CONTAINED.fullmatch(str(op)),  # It may return an operand.
        barrier=barrier,
        writes=tuple(position for position, each in enumerate(operands) if each in written),
        ordered=barrier or not is_aten or draws(op, args, kwargs),
        synchronises=torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags,
        reason="" if returns_a_view(op) or not (operands or results) else reason,
    )


def _by_name(schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in schema.arguments}
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


def draws(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call draws random numbers. Attention has the tag for that, but draws none without dropout."""
    is_tagged = torch.Tag.nondeterministic_seeded in op.tags
    given = _by_name(schema_of(op), args, kwargs) if is_tagged else {}
    return is_tagged and given.get("dropout_p") != 0 and given.get("train") is not False


def _written(schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Value]:
    """The operands that the schema marks as written."""
    given = _by_name(schema, args, kwargs)
    changed = [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    return [each for each in leaves(changed) if isinstance(each, Value)]


def add_transfer(b: Emitter, x: Value, device: torch.device) -> Value:
    """A contiguous copy of `x` on `device`."""
    result = Value(x.dtype, ShapeOrData(x.shape), device, sizes.contiguous_strides(x.shape))
    source, placement = x if x.is_buffer else b.store(x), {"device": device, "memory_format": torch.contiguous_format}
    add_call(b, torch.ops.aten._to_copy.default, [source], placement, [((), result)], "it copies between devices")
    return result


def add_copy(b: Emitter, x: Value) -> Value:
    """A buffer's contents in new memory, by a kernel where one can do it."""
    strides = None if x.strides is None else dense_strides(replace(x, eager_strides=x.strides))
    if strides is not None and x.dtype in SPELLINGS and x.device.type in ("cpu", "cuda"):
        return b.store(x, strides)
    copy = Value(x.dtype, ShapeOrData(x.shape), x.device, strides)
    add_call(b, torch.ops.aten.clone.default, [x], {}, [((), copy)], "kernels cannot copy such a tensor")
    return copy


def add_barrier(b: Emitter, passed: Value) -> None:
    """Compute `passed`, which checks data and so can fail, before anything that follows. Its value is not read."""
    append_call(b, "barrier", [b.store(passed)], {}, [], barrier=True)


def add_assertion(b: Emitter, holds: Value, message: str) -> None:
    """`torch._assert_async`, as a kernel. `holds` has one element."""
    holds = b.cast(holds, torch.bool)
    add_barrier(b, b.checked(b.cast(holds, torch.int32), holds, Failure("RuntimeError", message)))


def add_empty(b: Emitter, like: Value) -> Value:
    """Memory that assignments will fill."""
    empty, placement = replace(like, node=None, base=None), {"dtype": like.dtype, "device": like.device}
    add_call(b, torch.ops.aten.empty_strided.default, (like.shape, like.strides), placement, [((), empty)], "")
    return empty
