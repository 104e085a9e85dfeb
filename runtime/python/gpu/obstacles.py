"""Find what keeps a program from being replayed as a CUDA graph."""

from __future__ import annotations

import warnings

from fuser.runtime.plan.listing import describe
from fuser.runtime.plan.tasks import Mode, Plan, Task
from fuser.runtime.program.records import Call, Collective, Copy, Depth, If, NewStack, Pop, Print, Push, While


def obstacle(plan: Plan) -> str | None:
    """Why a replay would not do what a run does, or None if it would."""
    for task in plan.tasks[1:-1]:
        if reason := _obstacle(task):
            return f"{describe(task.instruction)} {reason}"
        for block in task.blocks:
            if reason := obstacle(block):
                return reason
    return None


def _obstacle(task: Task) -> str | None:
    instruction = task.instruction
    if task.mode is Mode.SYNC:
        return "reads data back from the device"
    if isinstance(instruction, Print | NewStack | Push | Pop | Depth | Copy | Collective):
        return "needs the host at each call"
    if isinstance(instruction, Call) and not instruction.op.startswith(("aten.", "prims.", "triton.")):
        return "may need the host at each call"
    reads_a_number = isinstance(instruction, Call) and instruction.op == "aten._local_scalar_dense.default"
    is_scalar = reads_a_number or isinstance(instruction, If | While) or task.access.device is None
    is_assert = isinstance(instruction, Call) and instruction.op == "aten._assert_scalar.default"
    return "runs on the host" if task.mode is Mode.HOST and not (is_scalar or is_assert) else None


def warn_no_graphs(reason: str) -> None:
    warnings.warn(f"fuser runs a program without CUDA graphs, because {reason}", stacklevel=3)
