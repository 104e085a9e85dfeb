"""A compiled graph, with all that it takes to trace it again when a higher derivative is asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import fx

from fuser.options import Options
from fuser.runtime.errors import AutogradError
from fuser.torch_private import retracing

if TYPE_CHECKING:
    from fuser.assembly.launches import Examples
    from fuser.passes.partition.recall import Recall


@dataclass(frozen=True)
class Interface:
    """The outputs of a graph's autograd node: some inputs' new values, the results, and the bases of some results."""

    updated: Sequence[int] = ()
    based: Sequence[int] = ()

    def outputs(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        return [*(inputs[i] for i in self.updated), *results, *(retracing.base_of(results[i]) for i in self.based)]


@dataclass(frozen=True)
class Subject:
    """Make it in the backend, where the thread's state is that of the graph's calls."""

    module: fx.GraphModule
    recall: Callable[[], tuple[Recall, Examples]]
    options: Options
    backend: Callable[..., Any]  # compiles what is derived
    interface: Interface = field(default_factory=Interface)
    ambience: retracing.Ambience = field(default_factory=retracing.Ambience)


def refusal(reason: str, remedy: str = "") -> AutogradError:
    return AutogradError(
        f"fuser cannot differentiate this compiled backward pass, nor batch it: {reason}. "
        + (f"{remedy}, or make this call uncompiled" if remedy else "Make this call uncompiled")
    )
