"""Run `torch.export` on a model, and keep what it forgets of the user's declarations."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram

from fuser.aot import assignments, torch_private
from fuser.aot.small_sizes import Trial, noting_questions, trial_of
from fuser.aot.weight_table import order_of
from fuser.frontend.torch_private.dynamo import uncompiled
from runtime.archive.calling import label_of
from runtime.errors import UsageError

OWNER = "owner"  # what a method's module is called while it is traced


class Declared(NamedTuple):
    name: str | None
    least: int | None
    most: int | None


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    declared: Mapping[tuple[int, int], Declared] = field(default_factory=dict)  # by leaf of the arguments and dimension
    positional: Sequence[str] | None = None  # the parameters that the model takes by position
    prefix: str = ""  # of each weight's name, which the user's own lack
    trial: Trial | None = None
    answers: Sequence[sympy.Basic] = ()  # to the questions that the model's own code asked about sizes


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
            self.add_module(OWNER, owner)


def _bound(model: Any, args: Any, kwargs: Any) -> inspect.BoundArguments:
    if not callable(model):
        raise UsageError(
            f"cannot export a {type(model).__name__}; expected a module, a function, an ExportedProgram or a graph"
        )
    if not isinstance(args, tuple | list | None) or not isinstance(kwargs, Mapping | None):
        raise UsageError(
            f"the example arguments are a {type(args).__name__} and a {type(kwargs).__name__}; "
            "expected a tuple and a dict, as in export(model, (x,), {'mask': mask})"
        )
    function = uncompiled(model).forward if isinstance(model, torch.nn.Module) else model
    try:
        return inspect.signature(function).bind(*args or (), **kwargs or {})
    except TypeError as error:
        raise UsageError(f"the example arguments do not fit the model: {error}") from None


def tensors_by_label(model: Any, args: Any, kwargs: Any) -> dict[str, torch.Tensor]:
    """The example's tensors, under the labels that the program will give them."""
    bound = _bound(model, args, kwargs)
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        match bound.signature.parameters[name].kind:
            case inspect.Parameter.VAR_POSITIONAL:
                named |= {f"{name}_{position}": each for position, each in enumerate(value)}
            case kind:
                named |= value if kind == inspect.Parameter.VAR_KEYWORD else {name: value}
    return {
        functools.reduce(label_of, keys): leaf
        for keys, leaf in torch_private.leaves_with_keys(named)
        if isinstance(leaf, torch.Tensor)
    }


def capture(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Captured:
    signature, args, kwargs = _bound(model, args, kwargs).signature, tuple(args or ()), dict(kwargs or {})
    is_module = isinstance(model, torch.nn.Module)
    module = uncompiled(model) if is_module else _Function(model)
    prefix = "" if is_module else f"{OWNER}."
    with torch_private.explaining_export_errors(), torch.no_grad():
        dynamic_shapes, dims = torch_private.declared_dims(module, args, kwargs, dynamic_shapes)
        leaves, structure = torch_private.pytree.tree_flatten((args, kwargs))
        args_traced, kwargs_traced = structure.unflatten(list(map(_example, leaves, dims)))
        with noting_questions() as asked, assignments.as_writes(module, prefix):
            program = torch_private.exported(module, args_traced, kwargs_traced, dynamic_shapes)
    declared = {
        (position, dim): Declared(
            getattr(each, "__name__", None), each.min, each.max if isinstance(each.max, int) else None
        )
        for position, its_dims in enumerate(dims)
        for dim, each in its_dims.items()
    }
    positional = [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    trial = trial_of(module, (args, kwargs), program)
    return Captured(program, declared, positional, prefix, trial, tuple(dict.fromkeys(asked)))


def _example(leaf: Any, dims: Mapping[int, Any]) -> Any:
    """Tracing takes a size of 0 or 1 for a constant, and a tensor that is given twice for one argument."""
    if not isinstance(leaf, torch.Tensor | int | float | str | None | torch.dtype | torch.device | enum.Enum):
        raise UsageError(
            f"an example argument is a {type(leaf).__name__}; expected tensors, numbers, text and containers of them"
        )
    if type(leaf) is not torch.Tensor or leaf.layout != torch.strided:
        return leaf
    shape = list(leaf.shape)
    for dim, each in dims.items():
        if not -len(shape) <= dim < len(shape):
            raise UsageError(f"an example has shape {shape}, so its dimension {dim} cannot be dynamic")
        if shape[dim] < 2 and torch_private.must_be_dynamic(each):
            shape[dim] = 2
    return torch.empty_permuted(shape, order_of(leaf), dtype=leaf.dtype, device=leaf.device)
