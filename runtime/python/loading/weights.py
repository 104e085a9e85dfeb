"""An archive's weights as PyTorch tensors: make them from its bytes, replace them by name, and put them on a device."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import torch

from fuser.runtime.archive import files
from fuser.runtime.archive.manifest import Archive, Weight
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.python.support.conversions import to_torch
from fuser.torch_private.running import plain_parts

Weights: TypeAlias = Mapping[str, torch.Tensor] | files.FileName


def as_tensors(archive: Archive[memoryview]) -> Archive[torch.Tensor]:
    """Nothing is copied. Each tensor has a storage of its own, as a model's weights have."""
    tensors = {}
    for weight in archive.manifest.weights:
        try:
            dtype = to_torch(weight.dtype)
        except UnsupportedError as error:
            raise UnsupportedError(f"{archive.origin}: {error}") from None
        if (memory := archive.tensors.get(weight.key)) is not None:
            raw = (
                torch.frombuffer(memory, dtype=torch.uint8)
                if memory
                else torch.empty(0, dtype=torch.uint8, device="cpu")
            )
            try:
                tensors[weight.key] = raw.view(dtype).view(weight.stored_shape)
            except (RuntimeError, TypeError):  # An empty weight's other sizes can be anything, and may overflow.
                raise UsageError(
                    f"{archive.origin}: the file is damaged: the weight {weight.key!r} has an impossible shape"
                ) from None
    return Archive(archive.manifest, archive.members, tensors, archive.origin)


def as_bytes(archive: Archive[torch.Tensor]) -> Archive[memoryview]:
    """Only the weights that are not on the CPU are copied."""
    flat = {key: tensor.as_strided((tensor.numel(),), (1,)).cpu() for key, tensor in archive.tensors.items()}
    contents = {key: tensor.view(torch.uint8).numpy().data for key, tensor in flat.items()}
    return Archive(archive.manifest, archive.members, contents, archive.origin)


def read_safetensors(path: files.FileName) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(files.existing(path))
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path}: it is not a whole safetensors file ({error})") from None


def replaced(archive: Archive[torch.Tensor], weights: Weights) -> Archive[torch.Tensor]:
    """The caller's own tensors are copied, so that later changes to them do not reach the program."""
    copy = not isinstance(weights, str | os.PathLike)
    if isinstance(weights, str | os.PathLike):
        weights = read_safetensors(weights)
    if not isinstance(weights, Mapping):
        raise UsageError(f"'weights' is a {type(weights).__name__}; expected a state dict or a safetensors file's path")
    known = {name: weight for weight in archive.manifest.weights for name in weight.names}
    given: dict[str, tuple[str, torch.Tensor]] = {}
    for name, tensor in (part for each in weights.items() for part in plain_parts(*each)):
        if name in archive.manifest.unused:
            continue
        if name not in known:
            hint = "".join(f"; did you mean {each!r}?" for each in difflib.get_close_matches(str(name), known, n=1))
            raise UsageError(f"{archive.origin}: it has no weight called {name!r}{hint}")
        stored = _as_stored(tensor, known[name], f"{archive.origin}: the weight {name!r}")
        first, earlier = given.setdefault(known[name].key, (name, stored))
        if earlier.data_ptr() != stored.data_ptr() and not torch.equal(earlier, stored):
            raise UsageError(f"{archive.origin}: the weights {first!r} and {name!r} are tied, but were given apart")
    tensors = {key: tensor.clone() if copy else tensor for key, (_, tensor) in given.items()}
    return replace(archive, tensors={**archive.tensors, **tensors})


def _as_stored(tensor: torch.Tensor, weight: Weight, what: str) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise UsageError(f"{what} must be a dense tensor that has data")
    dtype = to_torch(weight.dtype)
    if (tensor.dtype, tensor.shape) != (dtype, weight.shape):
        raise UsageError(f"{what} is {tensor.dtype} {list(tensor.shape)}; expected {dtype} {list(weight.shape)}")
    return as_stored(tensor, weight.order, copy=False)


def as_stored(tensor: torch.Tensor, order: tuple[int, ...], copy: bool) -> torch.Tensor:
    """Unless `copy` is set, the same memory wherever that has the right layout."""
    permuted = tensor.detach().resolve_conj().resolve_neg().permute(order)
    return permuted.clone(memory_format=torch.contiguous_format) if copy else permuted.contiguous()


def placed(archive: Archive[torch.Tensor], device: torch.device, state: bool) -> dict[str, torch.Tensor]:
    """By first name: either the weights that are only read, or a new copy of those that are written."""
    if missing := [each.names[0] for each in archive.manifest.weights if each.key not in archive.tensors]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UsageError(f"{archive.origin}: the weight {missing[0]!r}{others} was left out; give it in 'weights'")
    weights = [each for each in archive.manifest.weights if each.is_state == state]
    with torch.inference_mode(False):  # State that was made in that mode could not be written outside it.
        moved = {key: archive.tensors[key].to(device, copy=state) for key in {each.key for each in weights}}
    return {
        each.names[0]: moved[each.key].as_strided(each.shape, strides_of(each.shape, each.order)) for each in weights
    }


def strides_of(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)
