"""Make an archive ready to run on one device: check its ops, and give each entry point an executor."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fuser.runtime.archive.manifest import (
    Archive,
    Branch,
    Entry,
    Slot,
    Target,
    kernel_member,
    library_member,
    native_member,
    program_member,
)
from fuser.runtime.errors import CompilerError, UnsupportedError, UsageError, unknown_here
from fuser.runtime.native import distribution
from fuser.runtime.program.code import Code
from fuser.runtime.program.records import Program, variants_of
from fuser.runtime.program.traversal import parts_of
from fuser.runtime.python import saving
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.freezing.folding import Folder
from fuser.runtime.python.loading import weights
from fuser.runtime.python.loading.calling import case_chooser
from fuser.runtime.python.loading.placement import Placement
from fuser.runtime.python.support.operators import schema_text
from fuser.runtime.toolchain import Binary, Toolchain
from fuser.runtime.toolchain.c import native
from fuser.runtime.toolchain.triton import cuda_launcher, gpu

# What planning and printing raise on instructions that are each well formed, but do not fit together.
_MALFORMED = ValueError, LookupError, TypeError, AttributeError, SyntaxError, RuntimeError, CompilerError


class Bound(NamedTuple):
    choose: Callable[[Sequence[Any]], int]  # from the operands to the number of the case that serves them
    executors: list[Executor]


class _Prebuilt(Toolchain):
    """A toolchain that loads the archive's binaries, and never builds."""

    def __init__(self, archive: Archive[torch.Tensor], placement: Placement) -> None:
        super().__init__()
        self.archive, self.placement = archive, placement
        self.addresses = self._c_kernels(archive.manifest.targets["cpu"]) if placement.target == "cpu" else {}

    def _c_kernels(self, target: Target) -> dict[str, int | None]:
        """A file with no executor in C has several libraries for each instruction set, which export their kernels."""
        instruction_set = self.placement.instruction_set
        if target.interface > distribution.INTERFACE:
            raise unknown_here(f"{self.archive.origin}: its library has version {target.interface} of the C interface")
        if target.interface:
            find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int32)
            kernel = find(("fuser_kernel", self._library(native_member("cpu"))))
            return {name: kernel(instruction_set.encode(), number) for number, name in enumerate(target.kernels)}
        libraries = (self._library(library_member(number, instruction_set)) for number in range(len(target.libraries)))
        functions = (
            (name, getattr(each, name, 0)) for each, names in zip(libraries, target.libraries) for name in names
        )
        return {name: ctypes.cast(function, ctypes.c_void_p).value for name, function in functions}

    def _library(self, member: str) -> ctypes.CDLL:
        try:
            return native.open_library(Binary("library", "cpu", self.archive.members[member]), self._cache)
        except OSError as error:
            raise UnsupportedError(f"{self.archive.origin}: this system cannot load its C kernels: {error}") from None

    def load(self, code: Code) -> Callable[..., Any]:
        archive, placement, target = self.archive, self.placement, self.placement.target
        if target == "cpu":
            if not (address := self.addresses[code.name]):
                raise UsageError(f"{archive.origin}: the file is damaged: its library lacks the kernel {code.name}")
            return native.prototype_of(code)(address)
        cubin, ptx = (archive.members[kernel_member(target, code.name, each)] for each in ("cubin", "ptx"))
        metadata = dict(archive.manifest.targets[target].kernels[code.name])
        binary = Binary(code.name, target, cubin, ptx.decode(), metadata=metadata)
        if placement.through_triton:
            return gpu.load(code, binary, self._cache, exact=False)
        return cuda_launcher.load(code, binary, placement.device, placement.from_ptx)


def bind(archive: Archive[torch.Tensor], placement: Placement, settings: Mapping[str, Any]) -> dict[str, Bound]:
    """Each case's executor takes its entry point's operands and then its state. The other weights are constants.

    `settings` replace those of the same names that the programs were saved with.
    """
    _check_operators(archive, placement.target)
    constants, toolchain = weights.placed(archive, placement.device, state=False), _Prebuilt(archive, placement)
    bound, folder = dict[str, Bound](), Folder(toolchain)
    cases = ((name, *each) for name, whole in archive.manifest.entries.items() for each in enumerate(whole.cases))
    for name, case, entry in cases:
        member = program_member(placement.target, name, case)
        try:
            if not case:
                bound[name] = Bound(case_chooser(entry), [])
            program = saving.from_json(archive.members[member], Program, placement.device)
            _check_agreement(program, entry, archive.manifest.targets[placement.target])
            program = replace(program, settings=replace(program.settings, **settings))
            held = enumerate(entry.weights, len(entry.operands))
            program = folder.bound(program, {i: constants[each] for i, each in held if each in constants})
            bound[name].executors.append(Executor(program, toolchain))
        except UnsupportedError as error:
            raise UnsupportedError(f"{archive.origin}: {error}") from None
        except _MALFORMED as error:
            raise UsageError(f"{archive.origin}: the file is damaged: in {member}, {error}") from None
    return bound


def _check_operators(archive: Archive[torch.Tensor], target: str) -> None:
    for name, built_for in archive.manifest.targets[target].operators.items():
        try:
            here = schema_text(name)
        except UnsupportedError as error:
            raise UnsupportedError(f"{archive.origin}: {error}") from None
        if here != built_for:
            raise UnsupportedError(
                f"{archive.origin}: the op {name} was {built_for!r} when the file was built, but is {here!r} here; "
                "export the model again"
            )


def _has_its_keys(branch: Branch) -> bool:
    return len(branch.keys) == (len(branch.children) if branch.kind in ("dict", "namedtuple") else 0)


def _check_agreement(program: Program, entry: Entry, target: Target) -> None:
    """Raises ValueError if the program does not match what the manifest says of it."""
    count, returned = len(entry.operands), (entry.result, entry.edits, entry.views)
    slots = [each.position for each in parts_of(entry.parameters) if isinstance(each, Slot)]
    results = [each.position for each in parts_of(returned) if isinstance(each, Slot)]
    results += [view.output for view in entry.views]
    branches = [each for each in parts_of((entry.parameters, entry.result)) if isinstance(each, Branch)]
    if (
        len(program.inputs) != count + len(entry.weights)
        or not all(0 <= view.operand < count for view in entry.views)
        or not all(edit.parameter in entry.parameters for edit in entry.edits)
        or sorted(slots) != [*range(count)]
        or not all(0 <= each < len(program.outputs) for each in results)
        or not all(map(_has_its_keys, branches))
    ):
        raise ValueError("the inputs and outputs are not those of the manifest")
    held = {name for each in target.libraries for name in each} if target.libraries else target.kernels
    steps = (
        step for each in program.kernels.values() for variant in variants_of(each.buckets) for step in variant.steps
    )
    if missing := [each.code.name for each in steps if each.code.name not in held]:
        raise ValueError(f"the kernel {missing[0]!r:.100} is not in the manifest")
