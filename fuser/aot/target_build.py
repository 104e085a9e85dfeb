"""Compile each entry point for each target, and build every variant of every kernel, all side by side."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fuser.aot import torch_private
from fuser.aot.sources import Source, renamed
from fuser.options import Options
from fuser.pipeline import compile_graph
from runtime import serial
from runtime.archive.manifest import Target, kernel_member, program_member, source_member
from runtime.code import Code
from runtime.errors import UnsupportedError
from runtime.program import Call, Program, Require
from runtime.toolchain import Binary, Toolchain, processors, run_parallel
from runtime.torch_private import Operator, find_operator, schema_text


def build_targets(
    sources: Mapping[str, Source], each_target: Sequence[Options]
) -> tuple[dict[str, Target], dict[str, bytes]]:
    """The manifest's records of the targets, and the archive's members."""
    members: dict[str, bytes] = {}
    codes: dict[str, dict[str, Code]] = {}
    schemas: dict[str, dict[str, str]] = {}
    for options in each_target:
        target, programs = options.target, {name: _compiled(source, options) for name, source in sources.items()}
        parts = list(serial.parts_of(programs))
        codes[target] = {each.name: each for each in parts if isinstance(each, Code)}
        schemas[target] = _schemas(parts, target)
        for name, program in programs.items():
            saved = serial.rewritten(program, functools.partial(_as_saved, sources[name].names))
            members[program_member(target, name)] = serial.to_json(saved).encode()

    sets = list(processors.instruction_sets())
    wanted = [
        replace(code, target=variant)
        for target, named in codes.items()
        for code in named.values()
        for variant in ([f"cpu-{each}" for each in sets] if target == "cpu" else [target])
    ]
    jobs = [functools.partial(Toolchain().build, code) for code in wanted]
    binaries = run_parallel(jobs, each_target[0].workers, "fuser: building kernels")
    kernels: dict[str, dict[str, Mapping[str, int]]] = {target: {} for target in codes}
    for code, binary in zip(wanted, binaries):
        kernels[code.target.partition("-")[0]][code.name] = binary.metadata
        members |= _members(code, binary)
    host = {"cpu": (processors.platform_name(), tuple(sets))}
    return {name: Target(kernels[name], schemas[name], *host.get(name, ())) for name in codes}, members


def _compiled(source: Source, options: Options) -> Program:
    graph, examples = source.graph(options)
    return compile_graph(graph, options, examples, ahead_of_time=True).program


def _members(code: Code, binary: Binary) -> dict[str, bytes]:
    target, _, instruction_set = code.target.partition("-")
    built = (
        {f"{instruction_set}.so": binary.image}
        if instruction_set
        else {"cubin": binary.image, "ptx": binary.ptx.encode()}
    )
    found = {kernel_member(target, code.name, extension): content for extension, content in built.items()}
    return found | {source_member(target, code.name): code.source.encode()}


def _as_saved(names: Mapping[str, str], record: Any) -> Any:
    """A source is a member of its own. A user's line loses its folder, so that no byte depends on where it lay."""
    if isinstance(record, Code):
        return replace(record, source="")
    if isinstance(record, Require):
        record = replace(record, message=renamed(record.message, names))
    if getattr(record, "line", ""):
        return replace(record, line=re.sub(r"^[^:]*/", "", record.line))
    return record


def _schemas(parts: Iterable[Any], target: str) -> dict[str, str]:
    found = {}
    for part in parts:
        if not isinstance(part, Call | Operator):
            continue
        name = part.op if isinstance(part, Call) else str(part)
        if name not in found:
            found[name] = schema_text(name)
            if target != "cpu" and torch_private.is_cpu_only(find_operator(name)):
                where = f", at {part.line}" if isinstance(part, Call) and part.line else ""
                raise UnsupportedError(
                    f"PyTorch has {name} only for the CPU, so it cannot be built for {target}{where}"
                )
    return dict(sorted(found.items()))
