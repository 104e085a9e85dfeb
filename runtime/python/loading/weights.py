"""Replace an archive's weights by name, and put them on a device."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import torch

from fuser.runtime.archive import files
from fuser.runtime.archive.manifest import Archive, Weight
from fuser.runtime.errors import UsageError
from fuser.torch_private.running import plain_parts

Weights: TypeAlias = Mapping[str, torch.Tensor] | files.FileName


def read_safetensors(path: files.FileName) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(files.existing(path))
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path}: it is not a whole safetensors file ({error})") from None


def replaced(archive: Archive, weights: Weights) -> Archive:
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
    if (tensor.dtype, tensor.shape) != (weight.dtype, weight.shape):
        raise UsageError(f"{what} is {tensor.dtype} {list(tensor.shape)}; expected {weight.dtype} {list(weight.shape)}")
    return as_stored(tensor, weight.order, copy=False)


def as_stored(tensor: torch.Tensor, order: tuple[int, ...], copy: bool) -> torch.Tensor:
    """Unless `copy` is set, the same memory wherever that has the right layout."""
    permuted = tensor.detach().resolve_conj().resolve_neg().permute(order)
    return permuted.clone(memory_format=torch.contiguous_format) if copy else permuted.contiguous()


def placed(archive: Archive, device: torch.device, state: bool) -> dict[str, torch.Tensor]:
    """By first name: either the weights that are only read, or a new copy of those that are written."""
    if missing := [each.names[0] for each in archive.manifest.weights if each.key not in archive.tensors]:
        others = f" and {len(missing) - 1} more" * (len(missing) > 1)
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
