"""Compile each entry point for each target, and build every variant of every kernel, all side by side."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fuser.frontend.export.arguments.space import renamed
from fuser.frontend.export.sources import EntrySource
from fuser.options import Options
from fuser.pipeline import compile_graph
from fuser.runtime.archive.manifest import Target, kernel_member, library_member, program_member, source_member
from fuser.runtime.errors import UnsupportedError
from fuser.runtime.program.code import Code
from fuser.runtime.program.records import Call, Require
from fuser.runtime.program.traversal import parts_of, rewritten
from fuser.runtime.program.values import OperatorName
from fuser.runtime.python import saving
from fuser.runtime.python.support.operators import find_operator, schema_text
from fuser.runtime.python.support.users_kernel import UsersLaunch
from fuser.runtime.toolchain import Toolchain, run_parallel
from fuser.runtime.toolchain.c import native, processors
from fuser.torch_private import exported_programs


def build_targets(
    sources: Mapping[str, EntrySource], each_target: Sequence[Options]
) -> tuple[dict[str, Target], dict[str, bytes]]:
    """The manifest's records of the targets, and the archive's members."""
    members: dict[str, bytes] = {}
    codes: list[Code] = []
    schemas: dict[str, dict[str, str]] = {}
    for options in each_target:
        target = options.target
        programs = {
            (name, case): compile_graph(graph, options, examples, ahead_of_time=True).program
            for name, source in sources.items()
            for case, (graph, examples) in enumerate(make(options) for make in source.graphs)
        }
        parts = list(parts_of(programs))
        codes += {each.name: each for each in parts if isinstance(each, Code)}.values()
        schemas[target] = _schemas(parts, target)
        for (name, case), program in programs.items():
            saved = rewritten(program, functools.partial(_as_saved, sources[name].names))
            members[program_member(target, name, case)] = saving.to_json(saved).encode()

    members |= {source_member(each.target, each.name): each.source.encode() for each in codes}
    in_c, sets = [each for each in codes if each.target == "cpu"], tuple(processors.instruction_sets())
    count = -(-len(in_c) // native.MOST_JOINED)  # The bytes must not depend on the number of workers.
    libraries = [in_c[first::count] for first in range(count)]
    wanted: dict[str | Code, Code] = {
        library_member(number, each): replace(native.joined(library), target=f"cpu-{each}")
        for number, library in enumerate(libraries)
        for each in sets
    }
    wanted |= {each: each for each in codes if each.target != "cpu"}
    jobs = [functools.partial(Toolchain().build, code) for code in wanted.values()]
    kernels: dict[str, dict[str, Mapping[str, int]]] = {target: {} for target in schemas}
    for key, binary in zip(wanted, run_parallel(jobs, each_target[0].workers, "fuser: building kernels")):
        if isinstance(key, str):
            members[key] = binary.image
        else:
            kernels[key.target][key.name] = binary.metadata
            members[kernel_member(key.target, key.name, "cubin")] = binary.image
            members[kernel_member(key.target, key.name, "ptx")] = binary.ptx.encode()
    targets = {name: Target(kernels[name], schemas[name]) for name in schemas}
    if "cpu" in targets:
        held = tuple(tuple(each.name for each in library) for library in libraries)
        targets["cpu"] = Target(
            {each.name: {} for each in in_c}, schemas["cpu"], processors.platform_name(), sets, held
        )
    return targets, members


def _as_saved(names: Mapping[str, str], record: Any) -> Any:
    """A record as the file holds it.

    A kernel's source is left out, since it is a member of the archive. A user's line loses its folder, so that the
    file's bytes do not depend on where the model's code lay.
    """
    if isinstance(record, Code):
        return replace(record, source="", links=())
    if isinstance(record, Require):
        record = replace(record, message=renamed(record.message, names))
    if getattr(record, "line", ""):
        return replace(record, line=re.sub(r"^[^:]*/", "", record.line))
    return record


def _schemas(parts: Iterable[Any], target: str) -> dict[str, str]:
    found = {}
    for part in parts:
        if not isinstance(part, Call | OperatorName):
            continue
        if isinstance(part, UsersLaunch):
            raise UnsupportedError(
                f"the kernel {part.op}, at {part.line}, cannot be saved; call it from a `torch.library.custom_op`"
            )
        name = part.op if isinstance(part, Call) else str(part)
        if name not in found:
            found[name] = schema_text(name)
            if target != "cpu" and exported_programs.is_cpu_only(find_operator(name)):
                where = f", at {part.line}" if isinstance(part, Call) and part.line else ""
                raise UnsupportedError(
                    f"PyTorch has {name} only for the CPU, so it cannot be built for {target}{where}"
                )
    return dict(sorted(found.items()))
