"""Read what `torch.export` is given and what it returns."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.exc import TorchDynamoException, UserError
from torch._subclasses.fake_tensor import UnsupportedOperatorException, unset_fake_temporarily
from torch.export import ExportedProgram, dynamic_shapes
from torch.fx.experimental import symbolic_shapes
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fuser.torch_private.fakes import example_in, range_in

__all__ = ["TorchDispatchMode", "pytree", "unset_fake_temporarily"]

# What `torch.export` raises for dynamic sizes that do not fit the model, and for a model that it cannot trace.
BAD_DECLARATIONS = UserError, symbolic_shapes.ConstraintViolationError
UNTRACEABLE = TorchDynamoException, UnsupportedOperatorException, symbolic_shapes.GuardOnDataDependentSymNode


# What the user declared


def declared_dims(module: Any, args: Any, kwargs: Any, shapes: Any) -> list[dict[int, Any]]:
    """The dynamic dimensions of each leaf of the arguments. An int has one, 0."""
    if hasattr(shapes, "dynamic_shapes"):
        shapes = shapes.dynamic_shapes(module, args, kwargs)
    leaves, structure = pytree.tree_flatten((args, kwargs))
    # Leaves are matched by `id` below, so each that can be dynamic becomes an object of its own.
    leaves = [dynamic_shapes._IntWrapper(each) if type(each) is int else each for each in leaves]
    leaves = [each.detach() if isinstance(each, torch.Tensor) else each for each in leaves]
    found: dict[int, dict[int, Any]] = {}

    def note(path: Any, leaf: Any, dims: Any) -> None:
        pairs = (
            dims.items() if isinstance(dims, dict) else enumerate(dims if isinstance(dims, list | tuple) else [dims])
        )
        found[id(leaf)] = {dim: each for dim, each in pairs if _is_dynamic(each)}

    if shapes:
        named: Any = dynamic_shapes._combine_args(module, *structure.unflatten(leaves))
        if isinstance(shapes, dict) and shapes.keys() != named.keys():  # What goes to `**kwargs` may be named singly.
            args, kwargs = structure.unflatten(leaves)
            named = inspect.signature(module.forward).bind_partial(*args).arguments | kwargs
        dynamic_shapes._check_dynamic_shapes(named, shapes)
        tree = named if isinstance(shapes, dict) else type(shapes)(named.values())
        dynamic_shapes._tree_map_with_path(note, tree, shapes, tree_name="inputs")
    return [found.get(id(each), {}) for each in leaves]


def leaves_with_keys(tree: Any) -> Iterator[tuple[list[Any], Any]]:
    found: Any = pytree.tree_flatten_with_path(tree)[0]
    for path, leaf in found:
        yield [getattr(step, dataclasses.fields(step)[0].name) for step in path], leaf


def _is_dynamic(dim: Any) -> bool:
    return dim.type.name != "STATIC" if isinstance(dim, dynamic_shapes._DimHint) else hasattr(dim, "min")


def kind_of(dim: Any) -> str:
    return dim.type.name.lower() if isinstance(dim, dynamic_shapes._DimHint) else "named"


# An exported program


def children_of(spec: Any) -> list[Any]:
    return spec.children()


def parameters_of(program: ExportedProgram) -> tuple[dict[str, Any], dict[str, Any]]:
    """The structure of each argument that the example gave by position, and of each that it gave by name."""
    args, kwargs = children_of(program.call_spec.in_spec)
    names = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    positional = {names[i] if i < len(names) else f"arg{i}": each for i, each in enumerate(children_of(args))}
    return positional, dict(zip(kwargs.context, children_of(kwargs)))


def exported_range(program: ExportedProgram, environment: Any, symbol: sympy.Symbol) -> tuple[float, float]:
    if (known := program.range_constraints.get(symbol)) is None:
        return range_in(environment, symbol)
    low, high = known.lower, known.upper
    return int(low) if low.is_Integer else -math.inf, int(high) if high.is_Integer else math.inf


def hint_of(environment: Any, symbol: sympy.Symbol) -> int:
    return int(example_in(environment, symbol) or 2)


def guards_of(program: ExportedProgram, leaves: Sequence[Any]) -> Iterator[Any]:
    """Evaluate the guards that `torch.export` recorded for its own inputs, on `leaves` as the inputs."""
    args, kwargs = program.call_spec.in_spec.unflatten(leaves)
    names = {**symbolic_shapes.SYMPY_INTERP, "inf": math.inf, "L": dict(zip(parameters_of(program)[0], args)) | kwargs}
    return (eval(guard, names) for guard in program._guards_code)  # as `ExportedProgram.module` does with them


def evaluated(expression: sympy.Expr, values: Mapping[sympy.Symbol, Any]) -> Any:
    if expression.is_Integer:
        return int(expression)
    return sympy_interp(PythonReferenceAnalysis, dict(values), expression)


def example_value(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def depends_on_inputs(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols) and size.node.hint is not None


def example_of(value: Any) -> Any:
    return tuple(map(example_of, value)) if isinstance(value, tuple) else example_value(value)


def as_node(interpreter: fx.Interpreter, node: fx.Node) -> Any:
    """A context in which whatever is traced gets the node's line of source."""
    return interpreter._set_current_node(node)


# Running a model on fake tensors


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write to the tensor or to a view of it, but not in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper that `vmap` or the like has made."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers


def rebuilt(like: Any, parts: Iterator[torch.Tensor]) -> Any:
    """A subclass like this one, around other plain tensors."""
    if not hasattr(like, "__tensor_flatten__"):
        return next(parts)
    names, context = like.__tensor_flatten__()
    inner = {name: rebuilt(getattr(like, name), parts) for name in names}
    return type(like).__tensor_unflatten__(inner, context, like.shape, like.stride())


def is_cpu_only(op: Any) -> bool:
    """Whether it is known to have no CUDA kernel. That can be told only of PyTorch's own ops, in a CUDA build."""
    is_known = torch.version.cuda and op.namespace in ("aten", "mkl", "mkldnn", "onednn")
    if not (is_known and torch._C._dispatch_has_kernel(op.name())):
        return False
    return not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CUDA")
