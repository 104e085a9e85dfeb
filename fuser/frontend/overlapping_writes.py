"""Refuse a write whose source shares memory with its target, where eager does. The tracer would read the old values."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import fx

from fuser.frontend.regions import example_of
from fuser.frontend.rewrites.matching import are_ordinary, spelling
from fuser.frontend.sources import users_line
from fuser.frontend.torch_private import fakes
from runtime.errors import SizeError

_WRITES = re.compile(r"setitem|i(add|sub|mul|truediv)|(copy|add|sub|mul|div|put|index_\w+|\w*scatter\w*)_")
_REFUSAL = "refer to a single memory location"


def refuse_overlaps(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if _WRITES.fullmatch(spelling(node)) and _may_overlap(node) and _REFUSAL in (error := _eagers_error(node)):
            raise SizeError(f"{error.partition(':')[2].strip()} At {users_line(node) or 'an unknown line'}")


def _may_overlap(node: fx.Node) -> bool:
    examples = list(map(example_of, node.all_input_nodes))
    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    if len(tensors) < 2 or not are_ordinary(*tensors):
        return False
    if spelling(node) == "setitem" and any(not (each.dim() or each.is_floating_point()) for each in tensors[1:]):
        return False  # Such an index picks a view, and only data tells which.
    is_known = not fakes.symbols_from_data(*examples, *(each.storage_offset() for each in tensors))
    return is_known and any(each.untyped_storage() is tensors[0].untyped_storage() for each in tensors[1:])


def _eagers_error(node: fx.Node) -> str:
    """Eager's rules are its own, so it is asked, with tensors that lie in memory as the examples do."""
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
