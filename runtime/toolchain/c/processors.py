"""The instruction sets that C is built for when it is to run on other machines, and which of them run on this one."""

from __future__ import annotations

import platform

import torch

# By processor, from the baseline up. The wider sets are PyTorch's own, so that its test of the processor serves.
# A model's library makes the same test in runtime/native/include/cpu.c.
_FLAGS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "baseline": ("-march=x86-64",),
        "avx2": ("-march=x86-64", "-mavx2", "-mfma"),
        "avx512": ("-march=x86-64", "-mfma", "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"),
    },
    "aarch64": {"baseline": ("-march=armv8-a",)},
}


def platform_name() -> str:
    return f"{platform.system()} {platform.machine()}"


def instruction_sets(machine: str = "") -> dict[str, tuple[str, ...]]:
    """Those of a kind of processor, or else of this one's, with their compiler flags."""
    return _FLAGS.get(machine or platform.machine(), {"baseline": ()})


def supported() -> list[str]:
    """ATEN_CPU_CAPABILITY lowers it, as it does for PyTorch's kernels."""
    names, widest = list(instruction_sets()), torch.backends.cpu.get_cpu_capability().lower()
    return names[: names.index(widest) + 1] if widest in names else names[:1]
