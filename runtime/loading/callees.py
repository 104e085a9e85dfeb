"""What every call of an entry point needs to know of it, found once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fuser.runtime.archive.manifest import Manifest, Slot

# Runs a program on its operands. It gives the number of the case that ran, and that case's outputs.
Execute: TypeAlias = Callable[[Sequence[Any]], tuple[int, list[Any]]]


class Callee:
    def __init__(self, manifest: Manifest, name: str) -> None:
        entry, state = manifest.entries[name], {each.names[0] for each in manifest.weights if each.is_state}
        self.name, self.entry, self.cases, self.operands = name, entry, entry.cases, entry.operands
        self.written = entry.written
        self.starting = {i for case in entry.cases for i, each in enumerate(case.operands) if each.starts_storage}
        self.has_state = any(not state.isdisjoint(case.weights) for case in entry.cases)
        # Whether its operands are just its arguments, in their order.
        slots = [*map(Slot, range(len(entry.operands)))]
        self.is_flat = [*entry.parameters.values()] == slots and entry.by_position == len(slots)
        self.choose: Callable[[Sequence[Any]], int] | None = None  # the case for some tensors, once a call has asked
