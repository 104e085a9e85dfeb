"""Attention for one new token, where a model repeats each head of its keys and values for a group of queries.

Repeating them would copy the whole cache at each step. A group's queries can as well be rows of one head.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.aten.importer.unfused import FOR_A_LIBRARY
from fuser.graph.calls import add_call
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.torch_private import operators

OPS = tuple(
    f"_scaled_dot_product_{kind}" for kind in ("flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
)


def _unrepeated(state: ImportState, node: Any) -> Traced | None:
    """[batch, heads, length, width], if `node` is that with each head repeated."""
    merged = state.values[node].pure
    repeated = merged.node.inputs[0] if merged.op == "reshape" else merged
    if repeated.op != "broadcast" or repeated.rank != 5:
        return None
    batch, heads, group, length, width = repeated.shape
    if repeated.node.inputs[0].shape != (batch, heads, 1, length, width):
        return None
    if merged.shape != (batch, sizes.mul(heads, group), length, width):
        return None
    source = state.b.reshape(repeated.node.inputs[0], (batch, heads, length, width))
    while isinstance(node, fx.Node) and isinstance(traced := state.values[node], Traced):
        if traced.pure is source:
            *_, row, element = state.buffers.like(traced.example).strides or (0, 0)
            return traced if element == 1 and state.b.facts.at_most(width, row) else None
        node = next(iter(node.args), None)
    return None


def fold_groups(state: ImportState, node: fx.Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The op's results, or None if this is not such a case."""
    b, given = state.b, dict(zip((each.name for each in operators.schema_of(op).arguments), args)) | kwargs
    query, mask_name = args[0].pure, "attn_mask" if "attn_mask" in given else "attn_bias"
    is_alone = all(user.args[1:] == (0,) or not user.users for user in node.users)  # Backward would want more.
    if query.shape[2] != 1 or given.get("is_causal") or given.get("dropout_p") or not is_alone:
        return None
    key, value = (_unrepeated(state, each) for each in node.args[1:3])
    if not (key and value and key.pure.shape[1] == value.pure.shape[1]):
        return None
    batch, heads = query.shape[0], key.pure.shape[1]
    group = sizes.floordiv(query.shape[1], heads)
    if (mask := state.buffers.in_memory(given.get(mask_name))) is not None:
        if mask.rank != 4 or (mask.shape[1] != 1 and mask.strides[1] != 0):
            return None
        shape = ShapeOrData((mask.shape[0], 1 if mask.shape[1] == 1 else heads, group, mask.shape[3]))
        rows = replace(mask, sizes=shape, strides=(mask.strides[0], 0, 0, mask.strides[3]), base=mask.memory)
        given[mask_name] = b.append("view", [mask], [rows], offset=0).output

    def folded(width: sizes.Size) -> Value:
        """With rows outside heads in memory, which is how every such op lays out its result."""
        whole, row, head, element = sizes.contiguous_strides((batch, group, heads, width))
        return Value(query.dtype, ShapeOrData((batch, heads, group, width)), query.device, (whole, head, row, element))

    layout, result = folded(query.shape[3]), folded(value.pure.shape[3])
    given |= state.buffers.in_memory({"key": key, "value": value})
    given["query"] = b.store(b.reshape(query, layout.shape), layout.strides)
    add_call(b, op, (), given, [((0,), result)], FOR_A_LIBRARY)
    example, *others = node.meta["val"]
    unfolded = b.reshape(result, state.buffers.like(example).shape)
    escapes = any(user in state.escaping for user in node.users)
    return [Traced(example, unfolded, escapes=escapes, origin=b.origin), *(None for _ in others)]
