"""Which code generator serves a device, and a group's way through it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fuser.groups.group import OpLoweringGroup
from fuser.kernel import ir
from fuser.kernel.leaves import over_leaves
from fuser.loops.ir import Nest
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.program.records import Choice, Kernel, Variant
from fuser.runtime.python.support.conversions import to_plain
from fuser.runtime.toolchain import active_gpu
from fuser.symbolic.sizes import show
from fuser.targets.c.generator import CGenerator
from fuser.targets.generator import CodeGenerator
from fuser.targets.triton.attention.generator import FlashGenerator
from fuser.targets.triton.chips import CHIPS, Chip
from fuser.targets.triton.generator import TritonGenerator
from fuser.targets.triton.library.generator import ChoosingGenerator, suits_a_library
from fuser.targets.triton.printer import Dialect
from fuser.targets.triton.products.generator import DotGenerator


@dataclass(frozen=True)
class CodeTarget:
    name: str  # "cpu", "interpreter", or a GPU such as "sm_90"
    device: torch.device
    chip: Chip = CHIPS["sm_90"]
    autotune: bool = False
    uses_library: bool = False  # A GPU's library does the products, at the sizes where it is the faster.
    ahead_of_time: bool = False  # Its kernels may be launched by the executor in C.


def target_for(option: str, device: torch.device, graph_has_gpu: bool) -> CodeTarget:
    """What a graph does on the CPU beside its GPU work is done in C, whichever Triton target was asked for."""
    if option == "interpreter":
        return CodeTarget(option, device)
    if device.type == "cpu" and (option in ("auto", "cpu") or graph_has_gpu):
        return CodeTarget("cpu", device)
    if option == "cpu":
        raise UsageError(f"target='cpu' cannot run tensors on {device}; move them to the CPU or use target='auto'")
    if option in CHIPS:
        return CodeTarget(option, device, CHIPS[option])
    with torch.cuda.device(device if device.type == "cuda" and torch.cuda.is_available() else -1):
        gpu = active_gpu()
    if gpu is None:
        raise UnsupportedError(
            f"target={option!r} needs Triton and an NVIDIA GPU for tensors on {device}, and found no such pair; "
            "use 'cpu' or 'interpreter' with CPU tensors, or name a GPU such as 'sm_90' to build only"
        )
    if gpu.torch_device_type != device.type:
        raise UsageError(f"target={option!r} runs tensors on {gpu.torch_device_type}, but these are on {device}")
    chip = CHIPS.get(gpu.target, CHIPS["sm_90" if int(gpu.target.removeprefix("sm_")) >= 89 else "sm_80"])
    chip = replace(chip, multiprocessors=gpu.multiprocessors, shared_bytes=min(chip.shared_bytes, gpu.shared_bytes))
    return CodeTarget(gpu.target, device, chip)


def generator_for(target: CodeTarget, kernel: ir.KernelIR, comment: str) -> CodeGenerator:
    if target.name == "cpu":
        return CGenerator(kernel, target.device, comment)
    generator = FlashGenerator if kernel.walked else DotGenerator if kernel.contracts else TritonGenerator
    generator = ChoosingGenerator if target.uses_library and suits_a_library(kernel) else generator
    return generator(
        kernel, target.device, comment, Dialect(target.name, target.ahead_of_time), target.chip, target.autotune
    )


def parameters_of(group: OpLoweringGroup) -> tuple[str, ...]:
    return *(each.buffer.name for each in group.arguments), *map(show, group.symbol_sources)


def generate(group: OpLoweringGroup, target: CodeTarget) -> Kernel:
    """The source of every variant. `group` is canonical, so that its symbols are the kernel's scalar parameters."""
    buckets = over_leaves(group, lambda kernel, comment: generator_for(target, kernel, comment).buckets())
    return Kernel(group.name, parameters_of(group), to_plain(target.device), buckets)


def nests_of(group: OpLoweringGroup, target: CodeTarget) -> list[Nest]:
    """The loops of every variant, which `generate` prints and then forgets."""
    generators: list[CodeGenerator] = []

    def buckets(kernel: ir.KernelIR, comment: str) -> Choice | Variant:
        generators.append(generator_for(target, kernel, comment))
        return generators[-1].buckets()

    over_leaves(group, buckets)
    return [nest for generator in generators for nest in generator.written]
