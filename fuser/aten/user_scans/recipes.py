"""A combining function as text, which an op can take as an argument and a cache as part of its key."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from fuser.graph.ir import leaves
from fuser.torch_private import fakes, operators

# These lack PyTorch's tag for pointwise ops.
_ALSO_ELEMENTWISE = frozenset(
    [
        "_to_copy",
        "clone",
        "alias",
        "detach",
        "_conj",
        "scalar_tensor",
        "zeros_like",
        "ones_like",
        "full_like",
        "floor_divide",
    ]
)
MOST_CAPTURED = 8  # A function that makes a constant would capture a new one in every call.
_PLACEMENT = ("device", "layout", "memory_format", "pin_memory")


@dataclass(frozen=True)
class Recipe:
    """Its values are numbered: the earlier terms, the later terms, and then each step's result.

    A step is an ATen op's name, its arguments and its keyword arguments. Among those, a value is `["value", number]`.
    """

    steps: Sequence[Sequence[Any]]
    results: Sequence[int]
    is_complex: Sequence[bool]  # for each term. Callers pass a complex one as its two parts.

    @classmethod
    def read(cls, text: str) -> Recipe:
        return cls(*json.loads(text))

    @property
    def text(self) -> str:
        return json.dumps(astuple(self), separators=(",", ":"))

    def __call__(self, *both: Tensor) -> list[Tensor]:
        parts = iter(both)
        values = [torch.complex(next(parts), next(parts)) if each else next(parts) for each in [*self.is_complex] * 2]

        def argument(item: Any) -> Any:
            if not isinstance(item, list):
                return item
            return values[item[1]] if item[0] == "value" else getattr(torch, item[1])

        for name, args, kwargs in self.steps:
            op = operator.attrgetter(name)(torch.ops)
            values.append(op(*map(argument, args), **{key: argument(each) for key, each in kwargs.items()}))
        return as_reals([values[number].to(term.dtype) for number, term in zip(self.results, values)])


def as_reals(terms: Sequence[Tensor]) -> list[Tensor]:
    return [
        part for x in terms for part in (torch.view_as_real(x.resolve_conj()).unbind(-1) if x.is_complex() else [x])
    ]


class _NotElementwise(Exception):
    pass


class _Captures(Exception):
    """Its argument is a tensor that the function reads, and was not given."""


class _Recorder(fakes.TorchDispatchMode):
    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.values, self.steps = list(given), list[Any]()

    def number(self, value: Tensor) -> int:
        found = [number for number, each in enumerate(self.values) if each is value]
        if not found:
            raise _Captures(value)
        return found[-1]

    def spelled(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return "value", self.number(item)
        if isinstance(item, torch.dtype):
            return "dtype", str(item).removeprefix("torch.")
        if not isinstance(item, int | float | str | None):
            raise _NotElementwise
        return item

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        is_known = getattr(op, "namespace", "") == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
        if not (is_known and (torch.Tag.pointwise in op.tags or operators.names_of(op)[0] in _ALSO_ELEMENTWISE)):
            raise _NotElementwise
        named = {key: self.spelled(each) for key, each in (kwargs or {}).items() if key not in _PLACEMENT}
        self.steps.append((str(op), list(map(self.spelled, args)), named))
        self.values.append(result := op(*args, **(kwargs or {})))
        if not isinstance(result, Tensor):
            raise _NotElementwise
        return result


def recipe_of(function: Callable[..., Any], given: Sequence[Tensor]) -> Recipe | None:
    """It is called on `given`, the earlier terms and the later. None unless it is elementwise and closed."""
    recipe, captured = recipe_with_captures(function, given)
    return None if captured else recipe


def recipe_with_captures(function: Callable[..., Any], given: Sequence[Tensor]) -> tuple[Recipe | None, list[Tensor]]:
    """With the tensors that the function captures. Each is one more term, which is the same at every step."""
    count, captured = len(given) // 2, list[Tensor]()
    while len(captured) <= MOST_CAPTURED:
        earlier, later = [*given[:count], *captured], [*given[count:], *captured]
        try:
            with torch.no_grad(), _Recorder([*earlier, *later]) as recorder:
                results = [*leaves(function(*given)), *captured]
            is_complex = [each.is_complex() for each in earlier]
            return Recipe(recorder.steps, list(map(recorder.number, results)), is_complex), captured
        except _Captures as found:
            captured += found.args
        except _NotElementwise:
            break
    return None, []
