"""Choose a GPU's library in a process that has no PyTorch. The library itself knows whether it runs here."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from fuser.runtime.archive.manifest import Archive, obstacles_of
from fuser.runtime.errors import UnsupportedError
from fuser.runtime.loading import optional_torch
from fuser.runtime.loading.library import NativeModel


def without_pytorch(
    archive: Archive[memoryview], target: str | None, device: Any, open_target: Callable[[str, int], NativeModel]
) -> NativeModel | None:
    """The newest standalone GPU target that runs here. None if the CPU's will do instead, or if there is PyTorch."""
    targets, place = archive.manifest.targets, str("cuda" if device is None else device).strip().lower()
    wanted = re.fullmatch(r"cuda|(?:cuda:)?(\d{1,9})", place)
    names = [name for name in targets if name != "cpu" and target in (None, name) and not obstacles_of(targets[name])]
    has_a_choice = "cpu" in targets and target is None and device is None
    if not (wanted and names) or (has_a_choice and not optional_torch.has_cuda_driver()) or optional_torch.is_there():
        return None
    reasons: list[Exception] = []
    for name in sorted(names, key=lambda name: int(name.removeprefix("sm_")), reverse=True):
        try:
            return open_target(name, int(wanted[1] or 0))
        except UnsupportedError as reason:
            reasons.append(reason)
    if not has_a_choice:
        raise reasons[-1]
    return None
