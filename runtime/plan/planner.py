"""Plan a program, once: find its dependencies, and from them the lanes, the order, the events and the frees."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fuser.runtime.plan.accesses import access_of
from fuser.runtime.plan.dependencies import Dependencies
from fuser.runtime.plan.lanes import choose_lanes, place_events
from fuser.runtime.plan.memory import plan_memory
from fuser.runtime.plan.order import choose_order
from fuser.runtime.plan.tasks import Enter, Leave, Plan, Task
from fuser.runtime.program.records import If, Instruction, Kernel, Program, Settings, While, walk
from fuser.runtime.program.values import Device


def main_device(program: Program, device_type: str = "cuda") -> Device | None:
    """The first GPU that the program uses. It is current for the whole call, and only it has side streams."""
    devices = (access_of(each, program.kernels).device for each in walk(program.instructions))
    return next((each for each in devices if each is not None and each.type == device_type), None)


def plan_program(program: Program, device: Device | None) -> Plan:
    """`device` is the program's `main_device`."""
    parameters = [*(each.name for each in program.inputs), *(each.name for each in program.symbols)]
    planner = _BlockPlanner(program.kernels, program.settings, device)
    return planner.plan(parameters, program.constants, program.instructions, program.outputs)


class _BlockPlanner:
    def __init__(self, kernels: Mapping[str, Kernel], settings: Settings, device: Device | None) -> None:
        self.kernels, self.settings, self.device = kernels, settings, device

    def plan(
        self,
        parameters: Sequence[str],
        constants: Collection[str],
        instructions: Sequence[Instruction],
        outputs: Sequence[Any],
    ) -> Plan:
        ends = Enter(tuple(parameters), tuple(constants), self.device), Leave(tuple(outputs), self.device)
        traced = enumerate([ends[0], *instructions, ends[1]])
        tasks = [Task(number, each, access_of(each, self.kernels)) for number, each in traced]
        is_watched = self.settings.log or self.settings.check_values != "off"
        reorders = self.settings.order == "dependency"

        dependencies = Dependencies(tasks)
        choose_lanes(tasks, dependencies, self.device, use_pool=reorders and not is_watched)
        tasks = choose_order(tasks, dependencies) if reorders else tasks
        place_events(tasks, dependencies)
        plan_memory(tasks, dependencies, reuse=self.settings.check_values == "off")
        for task in tasks:
            task.after = tuple(sorted(dependencies.before[task.number]))
            if isinstance(task.instruction, If | While):
                blocks = task.instruction.blocks
                task.blocks = tuple(self.plan(each.parameters, (), each.instructions, each.outputs) for each in blocks)
        return Plan(tasks)
