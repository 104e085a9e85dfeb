"""The private PyTorch names that exporting uses. Everything here works on torch 2.11 to 2.14."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import TorchDynamoException, UserError
from torch._dynamo.source import ConstantSource
from torch._export.utils import _special_op_to_preserve_cia
from torch._functorch._aot_autograd import functional_utils
from torch._higher_order_ops import effects
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensorMode, PythonFunctionalizeAPI, dispatch_functionalize
from torch.export import ExportedProgram, dynamic_shapes
from torch.export._trace import _ignore_backend_decomps
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx.experimental import _config, symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fuser.frontend.torch_private.fakes import example_in, range_in
from runtime.errors import UnsupportedError, UsageError

__all__ = ["pytree"]


def _sizes_may_be_one() -> Any:
    config: Any = _config
    return config.patch(backed_size_oblivious=True)


# What the user declared


@contextmanager
def explaining_export_errors() -> Iterator[None]:
    """An error in the model's own code is left as it is."""
    try:
        yield
    except (UserError, symbolic_shapes.ConstraintViolationError) as error:
        is_constant = re.search("specialized (it )?to be a constant", str(error))
        hint = "; dimensions that change together must all be declared dynamic" * bool(is_constant)
        cause = " ".join(str(error).partition("Suggested fixes")[0].split())
        raise UsageError(f"torch.export refused the model or its dynamic sizes{hint}: {cause}") from error
    except (TorchDynamoException, UnsupportedOperatorException, symbolic_shapes.GuardOnDataDependentSymNode) as error:
        raise UnsupportedError(f"torch.export cannot trace the model: {str(error).strip()}") from error
    except RuntimeError as error:
        if strange := re.match(r"Found <class '(.*?)'> in output", str(error)):
            raise UnsupportedError(
                f"the model returns a {strange[1]}, which cannot be saved. Return tensors and containers of them, and "
                "keep a cache in buffers; a `transformers` model returns none with use_cache=False"
            ) from error
        if not re.search(r"\bs\d+\b", str(error)):  # the name of a dynamic size
            raise
        raise UsageError(
            f"the model does not take the declared sizes: {str(error).strip()}. "
            "Dimensions that change together must all be declared dynamic"
        ) from error


def exported(module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram:
    """torch 2.11 cannot prove guards such as `min(16 * n, 32 * n) == 16 * n`, so those are left to run time."""
    try:
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    except UserError as error:
        if not re.search(r"generated guard (min|max)\(", str(error)):
            raise
    return torch.export.export(
        module, args, kwargs, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True
    )


def declared_dims(module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any) -> tuple[Any, list[dict[int, Any]]]:
    """`shapes` as plain containers, and the dynamic dimensions of each leaf of the arguments. An int has one, 0."""
    if hasattr(shapes, "dynamic_shapes"):
        shapes = shapes.dynamic_shapes(module, args, kwargs)
    leaves, structure = pytree.tree_flatten((args, kwargs))
    # Each leaf that can be dynamic becomes an object of its own.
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
        dynamic_shapes._check_dynamic_shapes(named, shapes)
        tree = named if isinstance(shapes, dict) else type(shapes)(named.values())
        dynamic_shapes._tree_map_with_path(note, tree, shapes, tree_name="inputs")
    return shapes, [found.get(id(each), {}) for each in leaves]


def leaves_with_keys(tree: Any) -> Iterator[tuple[list[Any], Any]]:
    found: Any = pytree.tree_flatten_with_path(tree)[0]
    for path, leaf in found:
        yield [getattr(step, dataclasses.fields(step)[0].name) for step in path], leaf


def _is_dynamic(dim: Any) -> bool:
    return dim.type.name != "STATIC" if isinstance(dim, dynamic_shapes._DimHint) else hasattr(dim, "min")


def must_be_dynamic(dim: Any) -> bool:
    """Not `Dim.AUTO`, nor one that another decides."""
    return dim.type.name == "DYNAMIC" if isinstance(dim, dynamic_shapes._DimHint) else not hasattr(dim, "root")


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
    """What the first tracing asked of its own stand-ins, asked of `leaves`."""
    args, kwargs = program.call_spec.in_spec.unflatten(leaves)
    names = {**symbolic_shapes.SYMPY_INTERP, "inf": math.inf, "L": dict(zip(parameters_of(program)[0], args)) | kwargs}
    return (eval(guard, names) for guard in program._guards_code)  # as `ExportedProgram.module` does with them


def evaluated(expression: sympy.Expr, values: Mapping[sympy.Symbol, Any]) -> Any:
    return sympy_interp(PythonReferenceAnalysis, dict(values), expression)


def example_value(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def depends_on_inputs(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols) and size.node.hint is not None


def as_node(interpreter: fx.Interpreter, node: fx.Node) -> Any:
    """What is traced inside it gets the node's line of source."""
    return interpreter._set_current_node(node)


# Tracing it again


def _without_a_token(discovering: bool, tokens: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """An op with an effect stays a plain call. Nothing here moves or removes it, and the importer keeps its place."""
    functional = PythonFunctionalizeAPI()
    args, kwargs = functional.unwrap_tensors((args, kwargs))
    with functional.redispatch_to_next():
        return functional.wrap_tensors(op(*args, **kwargs))


class Tracing:
    def __init__(self) -> None:
        self.environment = symbolic_shapes.ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.environment, allow_non_fake_inputs=True)

    def symbol(self, example: int, low: int, high: int | None) -> Any:
        source = ConstantSource(f"size{len(self.environment.var_to_range)}")
        symbol = self.environment.create_symbol(
            example, source, symbolic_shapes.DimDynamic.DYNAMIC, positive=None, do_not_specialize_zero_one=True
        )
        self.environment.constrain_symbol_range(symbol, low, int_oo if high is None else high)
        return self.environment.create_symintnode(symbol, hint=example)

    def raise_least(self, symbol: sympy.Symbol, low: int) -> None:
        self.environment.constrain_symbol_range(symbol, low, int_oo)

    def tensor(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        with self.mode, _sizes_may_be_one():
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    def unguarded(self) -> Any:
        return self.environment.suppress_guards()

    def guards(self) -> list[torch.SymBool]:
        """Those that say more than the symbols' ranges and equalities do."""
        environment = self.environment
        guards = (environment.simplify(each.expr) for each in environment.guards)
        open_ = (each for each in guards if environment._maybe_evaluate_static(each, axioms=()) is None)
        return [torch.SymBool(symbolic_shapes.SymNode(each, environment, bool, True)) for each in open_]

    def trace(
        self, function: Callable[..., Any], inputs: Sequence[Any], table: Any, whole: Iterable[Any]
    ) -> tuple[fx.GraphModule, list[int]]:
        """A functional graph, but for a last `copy_` into each input that is written; and those inputs' positions."""
        written: list[int] = []

        def with_new_values(*args: Any) -> tuple[Any, list[torch.Tensor]]:
            outputs = function(*args)
            tensors = {position: each for position, each in enumerate(args) if isinstance(each, torch.Tensor)}
            if any(
                functional_utils.has_metadata_mutation(each, inputs[i], check_only_storage_mutation=False)
                for i, each in tensors.items()
            ):
                raise UnsupportedError("the model changes an input's or a buffer's shape or storage in place")
            written.extend(position for position, each in tensors.items() if functional_utils.has_data_mutation(each))
            return outputs, [args[position] for position in written]

        def functional(*args: Any) -> Any:
            outputs, values = dispatch_functionalize(with_new_values, FunctionalTensorMode())(*args)
            for position, value in zip(written, values):
                args[position].copy_(value)
            return outputs

        with (
            torch.no_grad(),
            self.mode,
            _sizes_may_be_one(),
            _ignore_backend_decomps(),
            _override_composite_implicit_decomp(dict.fromkeys(whole, _special_op_to_preserve_cia)),
            mock.patch.object(effects, "handle_effects", _without_a_token),
            enable_python_dispatcher(),
            fx.traceback.preserve_node_meta(),
        ):
            return make_fx(functional, table)(*inputs), written


def is_cpu_only(op: Any) -> bool:
    """Known only of PyTorch's own ops, in a build that has its CUDA kernels."""
    is_known = torch.version.cuda and op.namespace in ("aten", "mkl", "mkldnn", "onednn")
    if not (is_known and torch._C._dispatch_has_kernel(op.name())):
        return False
    return not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CUDA")
