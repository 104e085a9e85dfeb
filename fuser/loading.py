"""`fuser.load`. It imports nothing of the compiler."""

from __future__ import annotations

import torch

from fuser.options import target_named
from runtime.archive import container
from runtime.archive.instance import Instance, loaded
from runtime.archive.weights import Weights, replaced
from runtime.files import FileName


def load(
    path: FileName,
    target: str | None = None,
    device: torch.device | str | int | None = None,
    weights: Weights | None = None,
) -> Instance:
    """A program that `fuser.export` built. The file holds native code: trust it as you would a shared library.

    `target` and `device` default to the best that runs here. `weights` is a state dict, or the path of a safetensors
    file, whose tensors replace those of the same names.
    """
    name = "auto" if target is None else target_named(target)
    archive = container.read(path)
    return loaded(archive if weights is None else replaced(archive, weights), None if name == "auto" else name, device)
