"""Run a program.

It is planned once, and printed as straight-line Python, so a call does only integer arithmetic, allocation and
launches. All state is in local variables: any number of threads may call.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from typing import Any

from runtime import counters, cuda_graphs
from runtime.devices import Cuda
from runtime.plan import main_device, plan_program
from runtime.plan.listing import listing
from runtime.plan_printer import print_program
from runtime.program import Call, Program, View, walk
from runtime.toolchain import Toolchain


class Executor:
    def __init__(
        self,
        program: Program,
        toolchain: Toolchain | None = None,
        *,
        trust_inputs: bool = False,
        accelerator: Cuda | None = None,
    ) -> None:
        """`trust_inputs` is for a caller that has checked their types and layouts itself, as Dynamo's guards do."""
        accelerator, settings = accelerator or Cuda(), program.settings
        device = main_device(program, accelerator.device_type)
        self.program, self.plan = program, plan_program(program, device)
        self.only_kernels = not any(isinstance(each, Call | View) for each in walk(program.instructions))
        source = print_program(program, self.plan, device, toolchain or Toolchain(), accelerator, trust_inputs)
        source.run()
        self.source, self._origins, self._namespace = "\n".join(source.lines), source.origins, source.namespace
        self._run = self._namespace["run"]
        if settings.log:
            print(f"fuser: a new program\n{self}", file=sys.stderr)
        if settings.cuda_graphs and device and not settings.log and settings.check_values == "off":
            if reason := cuda_graphs.obstacle(self.plan):
                cuda_graphs.warn_no_graphs(reason)
            else:
                inputs = [each.name for each in program.inputs]
                self._run = cuda_graphs.Replayer(self._run, self.plan, inputs, device, accelerator)

    def __str__(self) -> str:
        return "\n".join(listing(self.plan))

    def __call__(self, *args: Any) -> list[Any]:
        return self.consume(list(args))

    def consume(self, args: list[Any]) -> list[Any]:
        """Empties `args`, so that an input which nothing else holds is freed after its last use."""
        try:
            return self._run(args)
        except BaseException as error:
            counters.forget()
            self._blame(error)
            raise

    def _blame(self, error: BaseException) -> None:
        """Name the instruction and each one around it, and let go of the values that the traceback would keep."""
        for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
            is_printed = frame.f_globals is self._namespace
            if is_printed and (origin := self._origins.get(line)):
                error.add_note(origin)
            if is_printed or frame.f_globals.get("__package__") == __package__:
                with contextlib.suppress(RuntimeError):
                    frame.clear()
