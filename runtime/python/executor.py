"""Run a program.

It is planned once and printed as straight-line Python, so that a call does only integer arithmetic, allocation and
launches. A call keeps all its state in local variables, so any number of threads may call at once. Under a profiler, a
second copy with timers in it is printed and run instead.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from fuser.runtime.plan.listing import listing
from fuser.runtime.plan.planner import main_device, plan_program
from fuser.runtime.program.records import Call, Program, View, walk
from fuser.runtime.python.gpu import counters, cuda_graphs
from fuser.runtime.python.gpu.devices import Cuda
from fuser.runtime.python.gpu.obstacles import obstacle, warn_no_graphs
from fuser.runtime.python.observing import profiling, watching
from fuser.runtime.python.observing.watching import Watcher
from fuser.runtime.python.printing.kernels import Loader
from fuser.runtime.python.printing.plans import print_program
from fuser.runtime.python.printing.source import PythonSource
from fuser.runtime.python.support.conversions import to_torch
from fuser.runtime.toolchain import Toolchain
from fuser.torch_private.running import is_profiled


class Executor:
    def __init__(
        self,
        program: Program,
        toolchain: Toolchain | None = None,
        *,
        trust_inputs: bool = False,
        accelerator: Cuda | None = None,
        watchers: Sequence[Watcher] = (),
        results: int | None = None,
    ) -> None:
        """`trust_inputs` skips the checks of the inputs, for a caller that has made them, as Dynamo's guards do.

        `results` is for a forward program: its outputs after that many are only saved for backward.
        """
        accelerator, settings = accelerator or Cuda(), program.settings
        device = main_device(program, accelerator.device_type)
        self.program, self.plan = program, plan_program(program, device)
        self.only_kernels = not any(isinstance(each, Call | View) for each in walk(program.instructions))
        self._print = partial(
            print_program, program, self.plan, device, Loader(toolchain or Toolchain()), accelerator, trust_inputs
        )
        self._watchers, self._sources = [*watching.asked_for(settings), *watchers], list[PythonSource]()
        self._run = self._printed(self._watchers)
        self.source = "\n".join(self._sources[0].lines)
        if settings.log:
            watching.log.info("a new program\n%s", self)
        if settings.cuda_graphs and device and not self._watchers:
            if reason := obstacle(self.plan):
                warn_no_graphs(reason)
            else:
                inputs = [each.name for each in program.inputs]
                self._run = cuda_graphs.Replayer(self._run, self.plan, inputs, results, to_torch(device), accelerator)

    def _printed(self, watchers: Sequence[Watcher], names_kernels: bool = False) -> cuda_graphs.Run:
        self._sources.append(source := self._print(watchers, names_kernels))
        source.run()
        return source.namespace["run"]

    @cached_property
    def _run_timed(self) -> cuda_graphs.Run:
        return self._printed([*self._watchers, partial(profiling.timed, self.program.kernels)], names_kernels=True)

    @cached_property
    def _run_named(self) -> cuda_graphs.Run:
        """For PyTorch's profiler. A CUDA graph is kept, since the profiler sees its kernels anyway."""
        return self._run if isinstance(self._run, cuda_graphs.Replayer) else self._printed(self._watchers, True)

    def __str__(self) -> str:
        return "\n".join(listing(self.plan))

    def __call__(self, *args: Any) -> list[Any]:
        return self.consume(list(args))

    def consume(self, args: list[Any]) -> list[Any]:
        """Empties `args`, so that an input which nothing else holds is freed after its last use."""
        try:
            return (self._run_timed if profiling.traces else self._run_named if is_profiled() else self._run)(args)
        except BaseException as error:
            counters.forget()
            self._blame(error)
            raise

    def _blame(self, error: BaseException) -> None:
        """Add a note naming the failed instruction, and clear our frames, so that the traceback holds no tensors."""
        for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
            source = next((each for each in self._sources if each.namespace is frame.f_globals), None)
            if source and (origin := source.origins.get(line)):
                error.add_note(origin)
            if source or str(frame.f_globals.get("__package__")).startswith(str(__package__)):
                with contextlib.suppress(RuntimeError):
                    frame.clear()
