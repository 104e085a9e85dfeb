"""What a library does once, when its model is opened: it computes the values that depend on the weights alone.

All programs share those values. A value is known by how it is made, so one that several programs need is held once.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fuser.runtime.native.printing.blocks import ProgramPrinter
from fuser.runtime.native.printing.kernels import KernelFunctions
from fuser.runtime.native.printing.memory import array_of
from fuser.runtime.native.printing.source import Array, Function, Value, string
from fuser.runtime.plan.arenas import aligned, static_bytes
from fuser.runtime.plan.folding import Identities, Known, needed_for, split
from fuser.runtime.plan.planner import plan_program
from fuser.runtime.plan.tasks import Task
from fuser.runtime.program.records import Launch, Program, Use, View
from fuser.runtime.program.values import TensorBytes


class Opening:
    def __init__(self, printer: KernelFunctions) -> None:
        self.printer, self.function = printer, Function()
        self.nbytes = 0  # of all the values
        self._addresses: dict[int, str] = {}  # by identity
        self._identities = Identities()

    def folded(
        self, program: Program, weights: Mapping[str, tuple[int, Known]], scope: Mapping[str, Value]
    ) -> tuple[Program, dict[str, Value]]:
        """The rest of the program, and all its constants.

        `weights` has the number in the manifest of each input that is a constant, and `scope` has those inputs.
        """
        constants = {name: each for name, each in program.constants.items() if isinstance(each, TensorBytes)}
        known = {name: each for name, (_, each) in weights.items()}
        known |= {name: Known(len(each.memory), each.dtype) for name, each in constants.items()}
        once, at_each_call, kept = split(program, known, can_run=lambda each: isinstance(each, Launch | View))
        found = {**scope, **{name: self._constant(each) for name, each in constants.items()}}

        # A view costs nothing, so each call takes its own, and only the results of kernels are kept.
        views = needed_for(kept, [each for each in once if isinstance(each, View)], program)
        wanted = {*kept, *(each.base for each in views if isinstance(each, View))}
        identities = self._identities.within(once, found, program)
        results = [each for launch in once if isinstance(launch, Launch) for each in launch.results]
        new = {}
        for tensor in (each for each in results if each.name in wanted):
            if (identity := identities[tensor.name]) not in self._addresses:
                new[tensor.name] = self._reserve(identity, static_bytes(tensor) or 0)
            found[tensor.name] = array_of(tensor, self._addresses[identity], {})
        if new:
            work = needed_for(new, once, program)
            opening = Program((), (), (), dict.fromkeys(known), program.kernels, work, tuple(map(Use, new)))
            self._print(opening, {name: found[name] for name in known}, new, weights)
        others = {*program.constants, *found}.difference(each.name for each in program.inputs)
        return replace(program, instructions=(*views, *at_each_call), constants=dict.fromkeys(sorted(others))), found

    def _print(
        self,
        opening: Program,
        scope: Mapping[str, Value],
        addresses: Mapping[str, str],
        weights: Mapping[str, tuple[int, Known]],
    ) -> None:
        """A weight's pages are given back as soon as it has been read, so that the process never holds two of all."""
        program, bases = ProgramPrinter(self.function, opening.kernels, self.printer), dict[str, str]()

        def forget_weights(task: Task) -> None:
            if isinstance(view := task.instruction, View):
                bases[view.result.name] = bases.get(view.base, view.base)
            for name in dict.fromkeys(bases.get(each, each) for each in task.access.reads):
                if name in weights:
                    self.function.line(f"fz_forget_weight(run, {weights[name][0]});")

        program.after_task = forget_weights
        with self.function.under(""):
            program.block(plan_program(opening, None), scope, addresses)

    def _reserve(self, identity: int, nbytes: int) -> str:
        self._addresses[identity] = f"(run->folded + {self.nbytes})"
        self.nbytes += aligned(nbytes)
        return self._addresses[identity]

    def _constant(self, constant: TensorBytes) -> Array:
        if (identity := self._identities.of(constant.memory)) not in self._addresses:
            address = self._reserve(identity, len(constant.memory))
            self.function.line(f"fz_upload(run, {address}, {string(constant.memory)}, {len(constant.memory)});")
        shape, strides = (tuple(map(str, each)) for each in (constant.shape, constant.strides))
        return Array(self._addresses[identity], constant.dtype, shape, strides)
