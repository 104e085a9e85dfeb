"""`fuser.load`. It imports nothing of the compiler, and PyTorch only for a file that needs it."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from fuser.options import Options, target_named
from fuser.runtime.archive import container
from fuser.runtime.archive.files import FileName
from fuser.runtime.loading.dispatch import Dispatcher
from fuser.runtime.loading.instance import Instance
from fuser.runtime.loading.weights import Weights, replaced


def load(
    path: FileName,
    target: str | None = None,
    device: Any = None,
    weights: Weights | None = None,
) -> Instance:
    """A program that `fuser.export` built. The file holds native code: trust it as you would a shared library.

    `target` and `device` default to the best that runs here. `weights` is a state dict, or the path of a safetensors
    file, whose tensors replace those of the same names.
    """
    name = "auto" if target is None else target_named(target)
    archive = container.read(path)
    if weights is not None:
        archive = replaced(archive, weights)
    dispatcher = Dispatcher(archive, None if name == "auto" else name, device, _settings_from_variables())
    dispatcher.prepare()  # Any reason why it cannot run here is raised now.
    if archive.manifest.generation is None:
        return Instance(dispatcher)
    from fuser.runtime.generating.instance import GeneratingInstance

    return GeneratingInstance(dispatcher)


def _settings_from_variables() -> dict[str, Any]:
    """The executor's options that a `FUSER_*` variable sets. They replace those that the file was built with."""
    settings = dataclasses.asdict(Options.read().settings)
    return {name: value for name, value in settings.items() if os.environ.get(f"FUSER_{name.upper()}", "").strip()}
