"""Replace an archive's weights by name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fuser.runtime.archive import files
from fuser.runtime.archive.manifest import Archive, Weight
from fuser.runtime.errors import UsageError
from fuser.runtime.loading import arrays, dlpack, optional_torch, safetensors_files

Weights: TypeAlias = Mapping[str, Any] | files.FileName


def replaced(archive: Archive[memoryview], weights: Weights) -> Archive[memoryview]:
    """The caller's own tensors and arrays are copied, so that later changes to them do not reach the program."""
    is_a_file = isinstance(weights, str | os.PathLike)
    if isinstance(weights, str | os.PathLike):
        weights = safetensors_files.read(weights)
    if not isinstance(weights, Mapping):
        raise UsageError(f"'weights' is a {type(weights).__name__}; expected a state dict or a safetensors file's path")
    known = {name: weight for weight in archive.manifest.weights for name in weight.names}
    given: dict[str, tuple[str, memoryview]] = {}
    for name, value in (part for each in weights.items() for part in optional_torch.plain_parts(*each)):
        if name in archive.manifest.unused:
            continue
        if name not in known:
            import difflib

            hint = "".join(f"; did you mean {each!r}?" for each in difflib.get_close_matches(str(name), known, n=1))
            raise UsageError(f"{archive.origin}: it has no weight called {name!r}{hint}")
        stored = _as_stored(value, known[name], f"{archive.origin}: the weight {name!r}")
        is_usable = is_a_file and stored.flags.c_contiguous and stored.flags.aligned
        memory = arrays.bytes_of(stored if is_usable else arrays.aligned_copy(stored))
        first, earlier = given.setdefault(known[name].key, (name, memory))
        if earlier is not memory and not np.array_equal(earlier, memory):
            raise UsageError(f"{archive.origin}: the weights {first!r} and {name!r} are tied, but were given apart")
    return replace(archive, tensors={**archive.tensors, **{key: memory for key, (_, memory) in given.items()}})


def _as_stored(value: Any, weight: Weight, what: str) -> np.ndarray:
    if optional_torch.is_tensor(value):
        is_dense = value.layout is optional_torch.imported().strided and not (value.is_meta or value.is_quantized)
        value = optional_torch.tensor_calls().array_of(value) if is_dense else None
    array = dlpack.as_array(value, what)
    if array is None:
        raise UsageError(f"{what} must be a dense tensor that has data")
    if (dtype := arrays.element_type(array.dtype)) != weight.dtype or array.shape != weight.shape:
        raise UsageError(
            f"{what} is torch.{dtype} {list(array.shape)}; expected torch.{weight.dtype} {list(weight.shape)}"
        )
    return array.transpose(weight.order)


def check_complete(archive: Archive[memoryview], parameter: str = "'weights'") -> None:
    needed = (each for each in archive.manifest.weights if not each.is_blank)
    if missing := [each.names[0] for each in needed if each.key not in archive.tensors]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UsageError(f"{archive.origin}: the weight {missing[0]!r}{others} was left out; give it in {parameter}")
