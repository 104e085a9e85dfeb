"""Keep the order of a foreach op that writes a tensor and then reads it, as `_foreach_add_([a, b], [b, a])` does.

Eager takes the lists' entries one after another. Tracing would compute them all from the old values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.sources import users_line
from fuser.frontend.dynamo.nodes import example_of
from fuser.frontend.dynamo.regions import Region
from fuser.runtime.errors import UnsupportedError


def one_by_one(node: fx.Node) -> Region | None:
    """For such an op, a region that calls it once for each entry of its lists."""
    name = getattr(node.target, "__name__", "").partition(".")[0] if node.op == "call_function" else ""
    is_lerps = name == "_foreach_sub" and "_foreach_lerp_" in users_line(node)  # Dynamo decomposes that op.
    if is_lerps and _reads_what_it_wrote(node.args[1], node.args):
        raise UnsupportedError(
            "fuser cannot compile a torch._foreach_lerp_ that reads a tensor after writing it, at "
            f"{users_line(node)}. List each tensor once, or call lerp_ in a loop"
        )
    writes = name.startswith("_foreach_") and name.endswith("_") and node.args
    if writes and _reads_what_it_wrote(node.args[0], [*node.args, *node.kwargs.values()]):
        return Region([node], [node], _in_turn(node.target), (node.args, node.kwargs))
    return None


def _reads_what_it_wrote(targets: Any, operands: Sequence[Any]) -> bool:
    written: list[torch.Tensor] = []
    memories: set[torch.UntypedStorage] = set()
    for position, target in enumerate(targets):
        for read in (example_of(each[position] if isinstance(each, list | tuple) else each) for each in operands):
            is_shared = _is_dense(read) and read.untyped_storage() in memories
            if is_shared and not all(_are_apart(read, each) for each in written):
                return True
        if _is_dense(example := example_of(target)):
            written.append(example)
            memories.add(example.untyped_storage())
    return False


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _are_apart(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they are known not to overlap, as parameters that are pieces of one flat buffer are."""
    if a.untyped_storage() is not b.untyped_storage():
        return True
    first, second = _span(a), _span(b)
    return first is not None and second is not None and (first.stop <= second.start or second.stop <= first.start)


def _span(tensor: torch.Tensor) -> range | None:
    """The bytes from its first element to its last. None if that depends on a symbolic size."""
    start = tensor.storage_offset()
    stop = start + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(start * tensor.itemsize, stop * tensor.itemsize) if type(start) is type(stop) is int else None


def _in_turn(op: Any) -> Callable[..., Any]:
    def in_turn(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any]:
        for position in range(len(args[0])):
            op(*(_entry(each, position) for each in args), **{key: _entry(it, position) for key, it in kwargs.items()})
        return (args[0],)

    return in_turn


def _entry(operand: Any, position: int) -> Any:
    return [operand[position]] if isinstance(operand, list | tuple) else operand
