"""An archive's weights as PyTorch tensors: make them from its bytes, and put them on a device."""

from __future__ import annotations

import torch

from fuser.runtime.archive.manifest import Archive, Weight
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.python.support.conversions import to_torch


def as_tensors(archive: Archive[memoryview]) -> Archive[torch.Tensor]:
    """Nothing is copied. Each tensor has a storage of its own, as a model's weights have."""
    tensors = {}
    for weight in (each for each in archive.manifest.weights if each.key in archive.tensors):
        try:
            tensors[weight.key] = over(archive.tensors[weight.key], weight)
        except UnsupportedError as error:
            raise UnsupportedError(f"{archive.origin}: {error}") from None
        except (RuntimeError, TypeError):  # An empty weight's other sizes can be anything, and may overflow.
            raise UsageError(
                f"{archive.origin}: the file is damaged: the weight {weight.key!r} has an impossible shape"
            ) from None
    return Archive(archive.manifest, archive.members, tensors, archive.origin)


def over(memory: memoryview, weight: Weight) -> torch.Tensor:
    """The weight as it is stored."""
    raw = torch.frombuffer(memory, dtype=torch.uint8) if memory else torch.empty(0, dtype=torch.uint8, device="cpu")
    return raw.view(to_torch(weight.dtype)).view(weight.stored_shape)


def in_models_order(stored: torch.Tensor, weight: Weight) -> torch.Tensor:
    return stored.as_strided(weight.shape, weight.strides)


def as_bytes(archive: Archive[torch.Tensor]) -> Archive[memoryview]:
    """Only the weights that are not on the CPU are copied."""
    flat = {key: tensor.as_strided((tensor.numel(),), (1,)).cpu() for key, tensor in archive.tensors.items()}
    contents = {key: tensor.view(torch.uint8).numpy().data for key, tensor in flat.items()}
    return Archive(archive.manifest, archive.members, contents, archive.origin)


def as_stored(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """A copy."""
    return tensor.detach().resolve_conj().resolve_neg().permute(order).clone(memory_format=torch.contiguous_format)


def placed(archive: Archive[torch.Tensor], device: torch.device, state: bool) -> dict[str, torch.Tensor]:
    """By first name: either the weights that are only read, or a new copy of those that are written."""
    weights = [each for each in archive.manifest.weights if each.is_state == state]
    with torch.inference_mode(False):  # State that was made in that mode could not be written outside it.
        moved = {
            key: archive.tensors[key].to(device, copy=state)
            if key in archive.tensors
            else torch.zeros(each.stored_shape, dtype=to_torch(each.dtype), device=device)
            for key, each in {each.key: each for each in weights}.items()
        }
    return {each.names[0]: in_models_order(moved[each.key], each) for each in weights}
