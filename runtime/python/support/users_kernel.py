"""A user's own Triton kernel as an instruction. It is not plain data, so a program with one cannot be exported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fuser.runtime.program.records import Call


class UsersKernel:
    def __init__(self, kernel: Any, constants: Mapping[str, Any]) -> None:
        self.kernel, self.constants = kernel, constants
        self.name = f"triton.{getattr(kernel, 'base_fn', kernel).__name__}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UsersKernel) and self.kernel is other.kernel and self.constants is other.constants

    def __hash__(self) -> int:
        return id(self.constants)

    def __call__(self, grids: Sequence[Any], arguments: dict[str, Any]) -> dict[str, Any]:
        """An autotuned kernel has a grid for each of its configurations. Returns the arguments."""

        def grid(chosen: Mapping[str, Any]) -> Any:
            pairs = zip(self.kernel.configs, grids)
            fitting = (pair for pair in pairs if all(chosen.get(key) == it for key, it in pair[0].kwargs.items()))
            return max(fitting, key=lambda pair: len(pair[0].kwargs))[1]

        self.kernel[grids[0] if len(grids) == 1 else grid](**arguments, **self.constants)
        return arguments


@dataclass(frozen=True)
class UsersLaunch(Call):
    kernel: UsersKernel | None = None
