"""Compile each entry point for each target, and build every variant of every kernel, all side by side."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fuser.frontend.export.arguments.space import renamed
from fuser.frontend.export.libraries import LibraryParts, cubin_job, library_for_cpu, library_for_gpu
from fuser.frontend.export.sources import EntrySource
from fuser.frontend.export.standalone import refusal
from fuser.options import Options
from fuser.pipeline import compile_graph
from fuser.runtime.archive.manifest import Target, Weight, kernel_member, native_member, program_member, source_member
from fuser.runtime.errors import UnsupportedError
from fuser.runtime.program import serial
from fuser.runtime.program.code import Code
from fuser.runtime.program.records import Call, Program, Require, uses_in
from fuser.runtime.program.traversal import parts_of, rewritten
from fuser.runtime.program.values import OperatorName
from fuser.runtime.python import saving
from fuser.runtime.python.support.operators import find_operator, schema_text
from fuser.runtime.python.support.users_kernel import UsersLaunch
from fuser.runtime.toolchain import Binary, counted, run_parallel
from fuser.torch_private import exported_programs


def build_targets(
    sources: Mapping[str, EntrySource], weights: Sequence[Weight], each_target: Sequence[Options], standalone: bool
) -> tuple[dict[str, Target], dict[str, bytes]]:
    """The manifest's records of the targets, and the archive's members. `standalone` refuses any obstacle."""
    members: dict[str, bytes] = {}
    cubins: dict[Code, Callable[[], Binary]] = {}
    targets: dict[str, Target] = {}
    libraries: dict[str, LibraryParts] = {}
    entries = {name: source.entry for name, source in sources.items()}
    for options in each_target:
        target = options.target
        programs = {
            (name, case): compile_graph(graph, options, examples, ahead_of_time=True).program
            for name, source in counted(sources.items(), f"fuser: compiling for {target}")
            for case, (graph, examples) in enumerate(make(options) for make in source.graphs)
        }
        parts = list(parts_of(programs))
        its_codes = list({each.name: each for each in parts if isinstance(each, Code)}.values())
        members |= {source_member(target, each.name): each.source.encode() for each in its_codes}
        targets[target] = Target({each.name: {} for each in its_codes}, _schemas(parts, target))
        as_read: dict[str, list[Program]] = {name: [] for name in sources}
        for (name, case), program in programs.items():
            _refuse_unfused_functions(program)
            text = saving.to_json(rewritten(program, functools.partial(_as_saved, sources[name].names)))
            members[program_member(target, name, case)] = text.encode()
            as_read[name].append(serial.from_json(text, Program))
        its_cubins = {each: cubin_job(each) for each in its_codes if target != "cpu"}
        cubins |= its_cubins
        library = (
            library_for_cpu(its_codes, entries, as_read, weights)
            if target == "cpu"
            else library_for_gpu(target, its_cubins, entries, as_read, weights)
        )
        if isinstance(library, LibraryParts):
            libraries[target], targets[target] = library, library.described(targets[target])
        else:
            targets[target] = replace(targets[target], obstacles=library)
        if standalone and targets[target].obstacles:
            raise refusal(targets[target].obstacles, options)

    objects = [job for library in libraries.values() for job in library.objects]
    binaries = run_parallel([*cubins.values(), *objects], each_target[0].workers, "fuser: building kernels")
    for code, binary in zip(cubins, binaries):
        launched = {**targets[code.target].kernels, code.name: binary.metadata}
        targets[code.target] = replace(targets[code.target], kernels=launched)
        members[kernel_member(code.target, code.name, "cubin")] = binary.image
        members[kernel_member(code.target, code.name, "ptx")] = binary.ptx.encode()
    members |= {native_member(target): library.linked() for target, library in libraries.items()}
    return targets, members


def _refuse_unfused_functions(program: Program) -> None:
    functions = {name for name, each in program.constants.items() if isinstance(each, fx.GraphModule)}
    for call in (each for each in program.instructions if isinstance(each, Call)):
        if not functions.isdisjoint(uses_in((call.args, call.kwargs))):
            raise UnsupportedError(
                f"{call.op}, at {call.line}, cannot be saved, since it takes a function and is not fused. "
                "If that is a branch which writes to its inputs, return the new values instead"
            )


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
