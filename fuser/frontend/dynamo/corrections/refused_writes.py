"""Refuse the writes in place that eager refuses and the tracer accepts.

Their target overlaps their source or itself, or is of a type that cannot hold the result, as in `counts *= 0.5`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.sources import users_line
from fuser.aten.tracing.writes import refuse_boolean_scan
from fuser.frontend.dynamo.nodes import are_ordinary, example_of, spelling
from fuser.runtime.errors import SizeError
from fuser.torch_private import fakes

_WRITES = re.compile(r"setitem|i(add|sub|mul|truediv)|(copy|add|sub|mul|div|put|index_\w+|\w*scatter\w*)_")
_PRODUCTS = re.compile(r"imul|(_foreach_)?(mul|multiply|addcmul)_|_foreach_(add|sub|div)_")
_REFUSAL = "to a single memory location"
_TYPES = {int: torch.int64, torch.SymInt: torch.int64, float: torch.float32, torch.SymFloat: torch.float32}


def refuse_writes(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if _WRITES.fullmatch(spelling(node)) and _may_overlap(node) and _REFUSAL in (error := _eagers_error(node)):
            raise SizeError(f"{error.partition(':')[2].strip()} At {users_line(node) or 'an unknown line'}")
        if node.args and spelling(node).startswith("cum"):
            refuse_boolean_scan(spelling(node), example_of(node.args[0]), users_line(node))
        for target, source in _types_written(node):
            if not torch.can_cast(source, target):
                line = users_line(node) or "an unknown line"
                raise SizeError(f"a result of dtype {source} cannot be written in place to {target}, at {line}")


def _types_written(node: fx.Node) -> Iterator[tuple[torch.dtype, torch.dtype]]:
    """Pairs of a target's type and an operand's, for the ops whose types the tracer does not check."""
    if not (_PRODUCTS.fullmatch(spelling(node)) and node.args):
        return
    given: Any = fx.node.map_arg(node.args[:3], example_of)
    targets, *operands = given if isinstance(given[0], list | tuple) else ([given[0]], *given[1:])
    for operand in operands:
        for target, source in zip(targets, operand if isinstance(operand, list | tuple) else itertools.repeat(operand)):
            if are_ordinary(target):
                yield target.dtype, source.dtype if are_ordinary(source) else _TYPES.get(type(source), torch.bool)


def _may_overlap(node: fx.Node) -> bool:
    examples = list(map(example_of, node.all_input_nodes))
    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    if not tensors or not are_ordinary(*tensors):
        return False
    if spelling(node) == "setitem" and any(not (each.dim() or each.is_floating_point()) for each in tensors[1:]):
        return False  # Such an index picks a view, and only data tells which.
    is_known = not fakes.symbols_from_data(*examples, *(each.storage_offset() for each in tensors))
    is_shared = any(each.untyped_storage() is tensors[0].untyped_storage() for each in tensors[1:])
    return is_known and (is_shared or 0 in map(fakes.example_number, tensors[0].stride()))


def _eagers_error(node: fx.Node) -> str:
    """Run the write in eager, on new tensors that overlap as the examples do. Returns its error, or ""."""
    memories: dict[torch.UntypedStorage, torch.Tensor] = {}

    def real(operand: fx.Node) -> Any:
        example = example_of(operand)
        if not isinstance(example, torch.Tensor):
            return fakes.example_number(example)
        if (storage := example.untyped_storage()) not in memories:
            allocate = torch.empty if example.is_floating_point() else torch.zeros  # An index must be in range.
            memories[storage] = allocate(fakes.example_number(storage.nbytes()), dtype=torch.uint8, device="cpu")
        shape, strides = ([fakes.example_number(n) for n in each] for each in (example.shape, example.stride()))
        offset = fakes.example_number(example.storage_offset())
        return torch.empty(0, dtype=example.dtype, device="cpu").set_(
            memories[storage].untyped_storage(), offset, shape, strides
        )

    with fakes.as_in_eager():
        (target, *args), kwargs = fx.node.map_arg((node.args, node.kwargs), real)
        write = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
        try:
            write(target, *args, **kwargs)
        except (RuntimeError, IndexError) as error:
            return str(error)
    return ""
