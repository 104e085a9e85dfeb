"""Choose which of an archive's targets runs here, and on which device."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fuser.runtime.archive.manifest import Archive
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.toolchain import active_gpu
from fuser.runtime.toolchain.c import processors


@dataclass(frozen=True)
class Placement:
    target: str
    device: torch.device
    instruction_set: str = ""  # of C kernels
    from_ptx: bool = False  # The GPU is of a later generation, so its driver compiles the PTX.
    through_triton: bool = False  # Triton's driver has been replaced, as by a simulator, and gets the launches.


def place(archive: Archive[torch.Tensor], target: str | None, device: torch.device | str | int | None) -> Placement:
    """The best placement that agrees with the request: a GPU before the CPU, and the newest GPU target first."""
    targets, wanted = archive.manifest.targets, _device(device)
    platforms = {"cpu": f" ({' '.join(targets['cpu'].platform.split())})"} if "cpu" in targets else {}
    held = ", ".join(name + platforms.get(name, "") for name in targets)
    if target is not None and target not in targets:
        raise UsageError(f"{archive.origin}: it has no target {target}; it has {held}")
    gpu = None if target == "cpu" else _gpu(wanted)
    for found in _candidates(archive, gpu):
        if target in (None, found.target) and (wanted is None or wanted.type == found.device.type):
            return found
    problem = f"its target {target} does not run" if target else "none of its targets runs"
    where = f"{wanted} of this machine" if wanted else "this machine"
    here = f"{processors.platform_name()} with {f'an {gpu.target} GPU' if gpu else 'no NVIDIA GPU'}"
    raise UnsupportedError(f"{archive.origin}: {problem} on {where} ({here}); it has {held}")


def _device(given: torch.device | str | int | None) -> torch.device | None:
    try:
        return None if given is None else torch.device(given.strip().lower() if isinstance(given, str) else given)
    except (RuntimeError, TypeError):
        raise UsageError(f"unknown device {given!r}; expected one such as 'cpu', 'cuda' or 'cuda:1'") from None


def _gpu(wanted: torch.device | None) -> Placement | None:
    """This machine's GPU, as a placement. It asks Triton only if Triton has been imported already."""
    if sys.modules.get("triton"):
        from fuser.runtime.toolchain.triton.adapter import drivers

        if (driver := drivers.replaced_driver()) and (gpu := active_gpu()):
            return Placement(gpu.target, driver.get_active_torch_device(), through_triton=True)
    if (wanted and wanted.type != "cuda") or torch.version.hip or not torch.cuda.is_available():
        return None
    index = torch.cuda.current_device() if wanted is None or wanted.index is None else wanted.index
    if index >= torch.cuda.device_count():
        raise UsageError(f"there is no device {wanted}; this machine has {torch.cuda.device_count()} GPUs")
    return Placement("sm_{}{}".format(*torch.cuda.get_device_capability(index)), torch.device("cuda", index))


def _candidates(archive: Archive[torch.Tensor], gpu: Placement | None) -> Iterator[Placement]:
    targets = archive.manifest.targets
    if gpu:
        here = _capability(gpu.target)
        for built in sorted((_capability(name) for name in targets if name != "cpu"), reverse=True):
            # From sm_90 on, Triton's code runs only on the GPU that it was built for. An earlier cubin also runs on
            # later GPUs of its generation, and its PTX on later generations.
            if built == here or built < min(here, 90):
                yield Placement(f"sm_{built}", gpu.device, "", built // 10 != here // 10, gpu.through_triton)
    if (cpu := targets.get("cpu")) and cpu.platform == processors.platform_name():
        for name in reversed(cpu.instruction_sets):
            if name in processors.supported():
                yield Placement("cpu", torch.device("cpu"), name)


def _capability(target: str) -> int:
    return int(target.removeprefix("sm_"))
