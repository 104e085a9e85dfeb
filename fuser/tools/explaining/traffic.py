"""The bytes that are moved at the example's sizes: by eager's ops one at a time, and by our unfused ops."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch

from fuser.assembly.launches import Examples
from fuser.aten.importer.state import is_view
from fuser.aten.importer.traced_sizes import TracedEmitter
from fuser.fusion.plan import Fused
from fuser.graph.ir import Node, Value, leaves
from fuser.pipeline import Compilation
from fuser.symbolic import sizes
from fuser.torch_private.fakes import example_size, symbols_from_data

_LOOKUPS = ("embedding", "gather", "index", "index_select")  # They read only as much of their table as they return.
_BY_LAYOUT = ("new_", "full_like", "zeros_like", "ones_like", "rand_like", "randn_like")  # They read nothing.


def _bytes_in(example: Any, examples: Examples) -> Iterator[int]:
    def at_the_example(size: Any) -> int:
        if not symbols_from_data(size):
            return example_size(size)
        return sizes.typical(sizes.substitute(TracedEmitter().scalar(size), examples))

    for each in leaves(example):
        if isinstance(each, torch.Tensor) and each.layout == torch.strided:
            distinct = (size for size, stride in zip(each.shape, each.stride()) if example_size(stride))
            yield math.prod(map(at_the_example, distinct)) * each.itemsize


def _eagers_bytes(node: Any, name: str, examples: Examples) -> int:
    made = sum(_bytes_in(node.meta.get("val"), examples))
    read = [sum(_bytes_in(each.meta.get("val"), examples)) for each in node.all_input_nodes]
    if name in _LOOKUPS:
        read[0] = made
    return made if name.startswith(_BY_LAYOUT) else made + sum(read)


def before_fusion(compilation: Compilation, counted: set[Any]) -> dict[Fused, int]:
    """For each group, the bytes that eager's ops would move for its work.

    An op that several groups recompute is charged only to the first. `counted` holds those that have been charged.
    """
    ops: dict[Value, list[Any]] = {}
    for node, value in compilation.graph.traced.items():
        op = node.args[0] if node.target is operator.getitem else node
        if isinstance(value, Value) and op.op == "call_function" and not is_view(op):
            ops.setdefault(value, []).append(op)
    found = dict.fromkeys(compilation.kernels if ops else (), 0)
    for fused in found:
        for op in (op for node in fused.nodes for op in ops.get(node.output, ()) if op not in counted):
            counted.add(op)
            found[fused] += _eagers_bytes(op, op.target.__name__.partition(".")[0], compilation.examples)
    return found


def _bytes_of(value: Value, compilation: Compilation) -> int:
    return sizes.typical(sizes.substitute(value.numel, compilation.examples)) * value.dtype.itemsize


def of_call(call: Node, compilation: Compilation) -> int:
    return sum(_bytes_of(each, compilation) for each in {*call.inputs, *call.outputs})


def of_result(anchor: Node, compilation: Compilation) -> int:
    return _bytes_of(anchor.output, compilation)
