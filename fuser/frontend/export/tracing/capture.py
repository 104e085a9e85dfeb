"""What can be traced at any sizes: a model, which `torch.export` runs, or a program that has been exported already."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from fuser.aten.tracing.associative_scans import exported_for_every_length
from fuser.aten.tracing.padded_encoders import zeroing_padding
from fuser.frontend.export.arguments import space
from fuser.frontend.export.arguments.strides import Layout, placed_in, seen_in
from fuser.frontend.export.state.edits import Path, TracedEdit
from fuser.frontend.export.state.keeping import State
from fuser.frontend.export.state.observer import Observer
from fuser.frontend.export.tracing.errors import explaining_export_errors
from fuser.runtime.archive.trees import label_of
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.torch_private import exported_programs
from fuser.torch_private.dynamo import uncompiled
from fuser.torch_private.export_guards import picks_a_layout
from fuser.torch_private.export_tracing import Tracing
from fuser.torch_private.exported_programs import pytree
from fuser.torch_private.fakes import expression_of
from fuser.torch_private.running import wraps_tensors

Values = Mapping[sympy.Symbol, Any]  # what stands for each variable in one trace


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    operands: Sequence[int]  # the leaves of the arguments that are not constants
    shares_symbols: bool = False  # It was exported with the very symbols that it is to be traced again with.
    positional: Sequence[str] | None = None  # the parameters that the model takes by position
    names: Mapping[str, str] = field(default_factory=dict)  # of the attributes that were exported as buffers
    sees_layouts: Mapping[int, bool] = field(default_factory=dict)  # as `Observer.sees_layouts`
    edits: Sequence[TracedEdit] = ()  # If there are any, the program returns the result and a list of what they store.
    open_lists: Sequence[Path] = ()  # the list arguments that may have any length
    asked_offsets: Collection[int] = ()  # as `Observer.sees_offsets`

    def sees_offsets(self) -> set[int]:
        """The leaves whose place in their storage matters to the model. They were traced at its start."""
        user = [each.arg.name for each in self.program.graph_signature.input_specs if each.kind == InputKind.USER_INPUT]
        placed = {node.name for node in placed_in(self.program.graph)}
        return {*self.asked_offsets, *(leaf for leaf in self.operands if user[leaf] in placed)}

    def name_of(self, target: str) -> str:
        """A weight's name as the user knows it."""
        return self.names.get(target, target.removeprefix("model.") if self.shares_symbols else target)

    def weight(self, target: str) -> Any:
        program = self.program
        return program.state_dict[target] if target in program.state_dict else program.constants[target]


def _signature(function: Callable[..., Any], count: int) -> inspect.Signature:
    """An op such as `torch.tanh` has no signature, so it gets one with its example's `count` positional arguments."""
    try:
        return inspect.signature(function)
    except ValueError:
        positional = (inspect.Parameter(f"arg{i}", inspect.Parameter.POSITIONAL_ONLY) for i in range(count))
        return inspect.Signature([*positional, inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)])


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
        return _signature(function, len(args or ())).bind(*args or (), **kwargs or {})
    except TypeError as error:
        raise UsageError(f"the example arguments do not fit the model: {error}") from None


def _labelled(bound: inspect.BoundArguments, count: int, kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each leaf of the arguments, of which `count` were given by position, with the program's label for it."""
    named: dict[str, Any] = {}
    for name, value in bound.signature.bind_partial(*bound.args[:count]).arguments.items():
        is_variadic = bound.signature.parameters[name].kind == inspect.Parameter.VAR_POSITIONAL
        named |= {f"{name}_{position}": each for position, each in enumerate(value)} if is_variadic else {name: value}
    leaves = exported_programs.leaves_with_keys(named | dict(kwargs))
    return [(functools.reduce(label_of, keys), leaf) for keys, leaf in leaves]


def tensors_by_label(model: Any, args: Any, kwargs: Any) -> dict[str, torch.Tensor]:
    leaves = _labelled(_bound(model, args, kwargs), len(args or ()), kwargs or {})
    return {label: leaf for label, leaf in leaves if isinstance(leaf, torch.Tensor)}


class _Wrapper(torch.nn.Module):
    """What `torch.export` is given. It holds the model, and as buffers any other tensors that are to be inputs."""

    def __init__(
        self, owner: Any, signature: inspect.Signature, run: Callable[..., Any], others: Sequence[Any]
    ) -> None:
        super().__init__()

        def forward(*args: Any, **kwargs: Any) -> Any:
            return run(args, kwargs, list(self.others.buffers(recurse=False)))

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward, self.others = forward, torch.nn.Module()
        if isinstance(owner, torch.nn.Module):
            self.model = owner
        for number, tensor in enumerate(others):
            self.others.register_buffer(str(number), tensor, persistent=False)


class Model:
    """A module, a method or a function, which `torch.export` runs afresh for each case."""

    def __init__(self, model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, state: State) -> None:
        bound, args, kwargs = _bound(model, args, kwargs), tuple(args or ()), dict(kwargs or {})
        self.function = uncompiled(model) if isinstance(model, torch.nn.Module) else model
        self.owner = getattr(self.function, "__self__", self.function)
        self.signature, self.state = bound.signature, state
        labels = [label for label, _ in _labelled(bound, len(args), kwargs)]
        leaves, self.structure = pytree.tree_flatten((args, kwargs))
        for label, leaf in zip(labels, leaves):
            _check_example(label, leaf)
        with explaining_export_errors():
            dims = exported_programs.declared_dims(
                _Wrapper(None, self.signature, print, ()), args, kwargs, dynamic_shapes
            )
        self.space = space.declared(leaves, labels, dims)
        self.operands = [i for i, leaf in enumerate(leaves) if dims[i] or isinstance(leaf, torch.Tensor)]
        state.entry_points.append(self)

    def arguments(self, tracing: Tracing, values: Values, layouts: Mapping[int, Layout]) -> Any:
        return self.structure.unflatten(self.space.stand_ins(tracing, values, layouts, on_cpu=False))

    def capture(self, tracing: Tracing, point: space.Point, values: Values, layouts: Mapping[int, Layout]) -> Captured:
        state, observer = self.state, Observer()
        with state.left_unchanged(self, point) as others, torch.no_grad():

            def run(args: Any, kwargs: Any, stand_ins: Sequence[torch.Tensor]) -> Any:
                return state.traced_call(self, observer, args, kwargs, list(zip(others.values(), stand_ins)))

            wrapper = _Wrapper(self.owner, self.signature, run, list(others.values()))
            with explaining_export_errors(), tracing.exporting(), zeroing_padding(wrapper), exported_for_every_length():
                program = tracing.export(wrapper, *self.arguments(tracing, values, layouts))
        positional = [name for name, p in self.signature.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names = {f"others.{number}": name for number, name in enumerate(others)}
        lists = state.open_lists(self, point)
        layouts_seen, offsets = observer.sees_layouts, observer.sees_offsets
        return Captured(program, self.operands, True, positional, names, layouts_seen, state.edits, lists, offsets)


def _check_example(label: str, leaf: Any) -> None:
    if not isinstance(leaf, torch.Tensor | int | float | str | None | torch.dtype | torch.device | enum.Enum):
        raise UsageError(
            f"an example argument is a {type(leaf).__name__}; expected tensors, numbers, text and containers of them"
        )
    if isinstance(leaf, torch.Tensor) and (leaf.layout != torch.strided or wraps_tensors(leaf)):
        raise UnsupportedError(f"the argument {label!r} is not a plain, dense tensor; pass its parts instead")


class Exported:
    """An `ExportedProgram`. Its model's code is not at hand, so the program is all that there is to trace."""

    def __init__(self, program: ExportedProgram) -> None:
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        user = [each.arg for each in program.graph_signature.input_specs if each.kind == InputKind.USER_INPUT]
        leaves = [each.value if isinstance(each, ConstantArgument) else nodes[each.name].meta["val"] for each in user]
        self.program = program
        self.operands = [i for i, each in enumerate(user) if not isinstance(each, ConstantArgument)]
        args, kwargs = program.call_spec.in_spec.unflatten(list(range(len(user))))
        named = dict(zip(exported_programs.parameters_of(program)[0], args)) | kwargs
        labels = [functools.reduce(label_of, keys) for keys, _ in exported_programs.leaves_with_keys(named)]
        self.space = space.of_program(program, leaves, labels)
        seen = {node.name for node in seen_in(program.graph)}
        self.sees_layouts = {i: False for i in self.operands if user[i].name in seen}

    def capture(self, tracing: Tracing, point: space.Point, values: Values, layouts: Mapping[int, Layout]) -> Captured:
        """Evaluates the program's guards on our symbols, which makes them guards of this trace.

        Those that only rule out a size of 0 or 1 are skipped: an op that needs one will make it again when retraced.
        """
        general = Tracing()
        symbols = self.space.stand_ins(general, self.space.values(general, self.space.example), {}, on_cpu=True)
        leaves = self.space.stand_ins(tracing, values, layouts, on_cpu=True)
        with tracing.mode:
            for form, guard in zip(*(exported_programs.guards_of(self.program, each) for each in (symbols, leaves))):
                if not (isinstance(form, torch.SymBool) and _rules_out_small(expression_of(form)[0])) and not guard:
                    raise UnsupportedError(
                        "the ExportedProgram was traced for other sizes; give fuser.export the model itself"
                    )
        return Captured(self.program, self.operands, sees_layouts=self.sees_layouts)


def _rules_out_small(guard: sympy.Basic) -> bool:
    """Whether it says no more than that a size, or a product of sizes, is not 0 or 1."""
    bounds = {sympy.Gt: (0, 1), sympy.Ge: (1, 2)}.get(type(guard), ())
    is_a_bound = bool(bounds) and guard.rhs in bounds and all(each.is_Symbol for each in sympy.Mul.make_args(guard.lhs))
    return is_a_bound or picks_a_layout(guard)
