"""The weights of all entry points. Tensors that are the same memory are one weight, whatever they are called."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import torch
from torch.export.graph_signature import InputKind

from fuser.frontend.export.arguments.strides import order_of
from fuser.frontend.export.tracing.capture import Captured
from fuser.runtime.archive.manifest import Weight
from fuser.runtime.errors import UnsupportedError
from fuser.runtime.python.loading.calling import overlap
from fuser.runtime.python.loading.weights import as_stored
from fuser.runtime.python.support.conversions import to_plain
from fuser.torch_private.running import plain_parts

_KINDS = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR
_LEAST_BLANK_BYTES = 1 << 16  # A file with only smaller state stays readable by a fuser that knows no `is_blank`.


def _identity(tensor: torch.Tensor) -> Hashable:
    bits = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), bits


@dataclass(eq=False)
class Held:
    tensor: torch.Tensor
    order: tuple[int, ...]  # as it is to be stored
    names: list[str] = field(default_factory=list)
    in_state_dict: bool = False
    is_read: bool = False
    is_written: bool = False
    is_relaid: bool = False  # stored channels-last for its convolutions, though the model's own is contiguous


class WeightTable:
    def __init__(self) -> None:
        self._held: dict[Hashable, Held] = {}
        self._named: dict[str, Held] = {}

    @property
    def unused(self) -> tuple[str, ...]:
        return tuple(name for name, held in self._named.items() if held.in_state_dict and not held.is_read)

    def held_by(self, entry: str, captured: Captured) -> dict[str, list[Held]]:
        """A program's weights, by the names of their placeholders. A tensor subclass has one for each plain part.

        If another entry point has a different weight of the same name, this one's name gets the prefix `entry.`.
        """
        found: dict[str, list[Held]] = {}
        copies: list[bool] = []
        for spec in (each for each in captured.program.graph_signature.input_specs if each.kind in _KINDS):
            for name, tensor in plain_parts(captured.name_of(str(spec.target)), captured.weight(str(spec.target))):
                if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
                    raise UnsupportedError(f"the weight {name!r} is not a plain, dense tensor, so it cannot be saved")
                held = self._held.setdefault(_identity(tensor), Held(tensor.detach(), order_of(tensor)))
                found.setdefault(spec.arg.name, []).append(held)
                is_new = not held.names
                if spec.kind == InputKind.PARAMETER and is_new and (namesake := self._named.get(name)):
                    copies.append(not tensor.is_meta and torch.equal(namesake.tensor, tensor))
                while self._named.setdefault(name, held) is not held:
                    name = f"{entry}.{name}"
                if name not in held.names:
                    held.names.append(name)
                held.in_state_dict |= spec.kind == InputKind.PARAMETER or bool(spec.persistent)
        if copies and all(copies):
            message = f"the entry point {entry!r} has its own copy of another's weights, whose names begin '{entry}.'"
            warnings.warn(f"{message}; to share them, export both from one module", stacklevel=1)
        return found

    def finish(self) -> tuple[tuple[Weight, ...], dict[str, torch.Tensor]]:
        """The records, and the tensors to store. They are copies, so the model may go on running or training."""
        used = [each for each in self._held.values() if each.is_read]
        _check_apart(used)
        keys: dict[Hashable, str] = {}
        records, tensors = {}, {}
        for held in sorted(used, key=lambda each: not each.tensor.is_contiguous()):
            tensor, order = held.tensor, held.order
            suffix = "" if order == tuple(sorted(order)) else f"@{','.join(map(str, order))}"
            key = keys.setdefault(_identity(tensor.permute(order)), held.names[0] + suffix)
            layout = to_plain(tensor.dtype), tuple(tensor.shape), order
            is_blank = _is_blank(held)
            records[held] = Weight(tuple(held.names), *layout, key, held.in_state_dict, held.is_written, is_blank)
            if key not in tensors and not is_blank and tensor.untyped_storage().device.type != "meta":
                tensors[key] = as_stored(tensor, order)
        return tuple(records[each] for each in used), tensors


def _is_blank(held: Held) -> bool:
    """Whether it is large state whose bits are all 0, as an empty cache is."""
    tensor = held.tensor
    is_large_state = held.is_written and not held.in_state_dict and tensor.nbytes >= _LEAST_BLANK_BYTES
    if not (is_large_state and tensor.is_contiguous()) or tensor.untyped_storage().device.type == "meta":
        return False
    return not tensor.resolve_conj().resolve_neg().view(-1).view(torch.uint8).max()


def _check_apart(weights: Iterable[Held]) -> None:
    weights = list(weights)
    for written, other in itertools.product((each for each in weights if each.is_written), weights):
        if other is not written and overlap(written.tensor, other.tensor):
            raise UnsupportedError(
                f"the model writes {written.names[0]!r}, which shares memory with {other.names[0]!r}; "
                "keep one buffer, and take the views in `forward`"
            )
