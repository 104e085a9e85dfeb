"""Which code generator serves a device, and a group's way through it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fuser.codegen.buckets import Questions, decision_tree
from fuser.codegen.c_printer import CPrinter
from fuser.codegen.c_schedule import choose_schedule
from fuser.codegen.printer import print_variant
from fuser.codegen.triton_printer import TritonPrinter
from fuser.codegen.triton_schedule import Scheduler
from fuser.fusion.group import OpLoweringGroup
from fuser.fusion.leaves import over_leaves
from fuser.kernel import ir
from fuser.options import GPUS
from runtime.errors import UnsupportedError, UsageError
from runtime.program import Choice, Kernel, Variant
from runtime.toolchain import active_gpu
from symbolic.sizes import show


@dataclass(frozen=True)
class Target:
    name: str  # "cpu", "interpreter", or a GPU such as "sm_90"
    device: torch.device
    multiprocessors: int = GPUS["sm_90"]


def target_for(option: str, device: torch.device, graph_has_gpu: bool) -> Target:
    """What a graph does on the CPU beside its GPU work is done in C, whichever Triton target was asked for."""
    if option == "interpreter":
        return Target(option, device)
    if device.type == "cpu" and (option in ("auto", "cpu") or graph_has_gpu):
        return Target("cpu", device)
    if option == "cpu":
        raise UsageError(f"target='cpu' cannot run tensors on {device}; move them to the CPU or use target='auto'")
    if option in GPUS:
        return Target(option, device, GPUS[option])
    with torch.cuda.device(device if device.type == "cuda" and torch.cuda.is_available() else -1):
        gpu = active_gpu()
    if gpu is None:
        raise UnsupportedError(
            f"target={option!r} needs Triton and an NVIDIA GPU for tensors on {device}, and found no such pair; "
            "use 'cpu' or 'interpreter' with CPU tensors, or name a GPU such as 'sm_90' to build only"
        )
    if gpu.torch_device_type != device.type:
        raise UsageError(f"target={option!r} runs tensors on {gpu.torch_device_type}, but these are on {device}")
    return Target(gpu.target, device, gpu.multiprocessors)


def _buckets(target: Target, kernel: ir.Kernel, comment: str) -> Choice | Variant:
    if not kernel.effects or any(axis.extent == 0 and axis not in kernel.reduced for axis in kernel.axes):
        return Variant(())
    choose: Callable[[Questions], Any] = (
        functools.partial(choose_schedule, kernel)
        if target.name == "cpu"
        else Scheduler(kernel, target.multiprocessors)
    )

    def variant(ask: Questions) -> Variant:
        if (schedule := choose(ask)) is None:
            return Variant(())
        printer: Any = CPrinter if target.name == "cpu" else functools.partial(TritonPrinter, target=target.name)
        return print_variant(functools.partial(printer, schedule), schedule.label, target.device, comment)

    return decision_tree(kernel.facts, variant)


def parameters_of(group: OpLoweringGroup) -> tuple[str, ...]:
    return *(each.buffer.name for each in group.arguments), *map(show, group.symbol_sources)


def generate(group: OpLoweringGroup, target: Target) -> Kernel:
    """The source of every variant. `group` is canonical, so that its symbols are the kernel's scalar parameters."""
    buckets = over_leaves(group, functools.partial(_buckets, target))
    return Kernel(group.name, parameters_of(group), target.device, buckets)
