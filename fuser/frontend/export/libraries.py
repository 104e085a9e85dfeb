"""A target's one shared library: its executor in C, the runtime that this calls, and its kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from fuser.runtime.archive.manifest import Entry, Obstacle, Target, Weight
from fuser.runtime.errors import UnsupportedError
from fuser.runtime.native import distribution, sources
from fuser.runtime.native.obstacles import obstacles_in
from fuser.runtime.native.printing.gpu_launches import GpuLauncher, print_cubins
from fuser.runtime.native.printing.launches import CpuLauncher, Launcher
from fuser.runtime.native.printing.library import Programs, print_executor, print_refusal
from fuser.runtime.native.printing.source import Unprintable
from fuser.runtime.program.code import Code
from fuser.runtime.toolchain import Binary, Toolchain
from fuser.runtime.toolchain.binaries.binary import needing_room
from fuser.runtime.toolchain.c import native, processors

_BASELINE = "cpu-baseline"
_QUICKLY = ("-O1",)  # The executor is one long list of calls, which more effort would not make faster.


@dataclass(frozen=True)
class LibraryParts:
    """Nothing has been compiled yet."""

    objects: Sequence[Callable[[], Binary]]  # jobs that can run side by side, and that remember their results
    obstacles: tuple[Obstacle, ...]
    platform: str
    instruction_sets: tuple[str, ...] = ()
    cubins: Sequence[Callable[[], Binary]] = ()  # jobs too

    def linked(self) -> bytes:
        objects = list(self.objects)
        if self.cubins:
            source = sources.with_headers(print_cubins([job() for job in self.cubins]))
            objects.append(_job(native.unit("cubins", _BASELINE, source)))
        with needing_room():
            return native.link([job() for job in objects])

    def described(self, target: Target) -> Target:
        found = replace(target, platform=self.platform, instruction_sets=self.instruction_sets)
        return replace(found, interface=distribution.INTERFACE, obstacles=self.obstacles)


def library_for_cpu(
    codes: Sequence[Code], entries: Mapping[str, Entry], programs: Programs, weights: Sequence[Weight]
) -> LibraryParts:
    system, machine = native.compilers_platform()
    sets = tuple(processors.instruction_sets(machine))
    executor, obstacles = executor_of(entries, programs, weights, CpuLauncher(codes, sets))
    objects = [job for each in reversed(sets) for job in _kernels(codes, each)]
    return LibraryParts([*_host_code(executor, sources.CPU), *objects], obstacles, f"{system} {machine}", sets)


def library_for_gpu(
    target: str,
    cubins: Mapping[Code, Callable[[], Binary]],
    entries: Mapping[str, Entry],
    programs: Programs,
    weights: Sequence[Weight],
) -> LibraryParts | tuple[Obstacle, ...]:
    """With obstacles there is none, since the executor in Python launches the cubins by itself."""
    launcher = GpuLauncher(target, list(cubins))
    executor, obstacles = executor_of(entries, programs, weights, launcher)
    if obstacles:
        return obstacles
    try:
        platform = " ".join(native.compilers_platform())
    except UnsupportedError:
        return (Obstacle("a program that was exported with no C compiler"),)
    jobs = [cubins.get(each) or cubin_job(each) for each in launcher.codes]
    return LibraryParts(_host_code(executor, sources.GPU), (), platform, cubins=jobs)


def cubin_job(code: Code) -> Callable[[], Binary]:
    return cache(partial(Toolchain().build, code))


def executor_of(
    entries: Mapping[str, Entry], programs: Programs, weights: Sequence[Weight], launcher: Launcher
) -> tuple[str, tuple[Obstacle, ...]]:
    """The printed part of a library, and what keeps it from running the programs."""
    if not (obstacles := obstacles_in(each for cases in programs.values() for each in cases)):
        try:
            return print_executor(entries, programs, weights, launcher), ()
        except Unprintable as error:
            obstacles = (Obstacle(str(error), error.line),)
    return print_refusal(obstacles, launcher), obstacles


def _host_code(executor: str, device: Sequence[str]) -> list[Callable[[], Binary]]:
    runtime = [_job(native.unit("runtime", _BASELINE, each)) for each in sources.runtime(device)]
    return [_job(native.unit("executor", _BASELINE, sources.with_headers(executor)), _QUICKLY), *runtime]


def _kernels(codes: Sequence[Code], instruction_set: str) -> list[Callable[[], Binary]]:
    def unit(kind: str, source: str, kernels: Sequence[Code] = ()) -> Code:
        renamed = sources.for_instruction_set(source, [each.name for each in kernels], instruction_set)
        return native.unit(kind, f"cpu-{instruction_set}", renamed)

    count = -(-len(codes) // native.MOST_JOINED)  # The bytes must not depend on the number of workers.
    batches = [codes[first::count] for first in range(count)]
    links = [_job(unit("linked", each)) for each in dict.fromkeys(link for code in codes for link in code.links)]
    return [*links, *(_job(unit("kernels", native.joined(each).source, each), is_counted=True) for each in batches)]


def _job(code: Code, flags: Sequence[str] = (), is_counted: bool = False) -> Callable[[], Binary]:
    return cache(partial(Toolchain().build_object, code, flags, is_counted))
