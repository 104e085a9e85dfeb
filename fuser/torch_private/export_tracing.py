"""Run `torch.export`, and trace its graph again, with symbols of our own.

PyTorch's symbols are taken to be at least 2, and a question about 0 or 1 leaves no guard. Ours have just their declared
ranges, so the guards of a trace say exactly which sizes it is right for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._functorch._aot_autograd import functional_utils
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram, dynamic_shapes
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo

from fuser.torch_private import fake_results, patches
from fuser.torch_private.export_guards import ExportShapeEnv

aten = torch.ops.aten
RECURRENT = aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input


class LayoutChanged(Exception):
    """The traced function changes an input's shape, strides or storage in place."""


def _fake_mode(environment: ExportShapeEnv, export: bool = False) -> FakeTensorMode:
    """PyTorch finds the shapes of a recurrent layer's results by running each step, which would fix their number.

    The mode cannot be of a subclass, since higher-order ops look up their rules by its exact type.
    """
    mode: Any = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True, export=export)
    usual = mode.dispatch

    def dispatch(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in RECURRENT:
            return fake_results.unshared(mode, func, (args, kwargs), usual(func, types, args, kwargs))
        with mode:
            return _recurrent_results(args[0], pytree.tree_leaves(args[1]), *args[-2:])

    mode.dispatch = dispatch
    return mode


def _recurrent_results(x: Any, hidden: Sequence[Any], is_bidirectional: bool, is_batch_first: bool) -> tuple[Any, ...]:
    steps, batch = (x.shape[1], x.shape[0]) if is_batch_first else x.shape[:2]
    torch._check(steps > 0, lambda: "Expected sequence length to be larger than 0 in RNN")
    output = x.new_empty(steps, batch, hidden[0].shape[2] * (1 + is_bidirectional))
    return output.transpose(0, 1) if is_batch_first else output, *(each.new_empty(each.shape) for each in hidden)


def _as_dynamic(number: torch.SymInt) -> Any:
    wrapper = dynamic_shapes._IntWrapper(number)  # type: ignore[arg-type]
    wrapper.dynamism = torch.export.Dim.AUTO
    return wrapper


class Tracing:
    """One set of symbols and fake tensors, and the guards that running, exporting and tracing a model put on them."""

    def __init__(self) -> None:
        patches.add_shape_rule_for_encoder_layers()
        patches.add_shape_rule_for_grouped_products()
        self.environment = ExportShapeEnv()
        self.mode = _fake_mode(self.environment)

    def symbol(self, example: int, low: int, high: int | None) -> Any:
        """A new size, from `low` to `high`. Questions about it are answered as for `example`."""
        source = ConstantSource(f"size{len(self.environment.var_to_range)}")
        symbol = self.environment.create_symbol(
            example,
            source,
            symbolic_shapes.DimDynamic.DYNAMIC,
            positive=low > 0 or None,
            do_not_specialize_zero_one=True,
        )
        self.environment.constrain_symbol_range(symbol, low, int_oo if high is None else high)
        return self.environment.create_symintnode(symbol, hint=example)

    def unknown(self, like: float) -> Any:
        """A number of that type, about which no question can be answered."""
        environment = self.environment
        with environment.ignore_fresh_unbacked_symbols():
            return environment.create_unbacked_symint() if type(like) is int else environment.create_unbacked_symfloat()

    def wrapped(self, expression: sympy.Basic) -> Any:
        if isinstance(expression, sympy.Expr):
            return torch.SymInt(symbolic_shapes.SymNode(expression, self.environment, int, None))
        return torch.SymBool(symbolic_shapes.SymNode(expression, self.environment, bool, True))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Meanwhile, a model runs on fake tensors as it does when it is exported, and nothing is recorded."""
        with (
            torch.no_grad(),
            patches.flagged_as_exporting(),
            patches.composites_kept_whole(RECURRENT),
            self.mode,
            enable_python_dispatcher(),
        ):
            yield

    def tensor(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: Any = "cpu") -> Any:
        with self.mode, patches.sizes_may_be_one():
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def is_own(self, tensor: torch.Tensor) -> bool:
        """Whether it is a fake tensor of this tracing."""
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self.mode

    def fake_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A fake tensor like a real one, with constant sizes."""
        return self.mode.from_tensor(tensor, static_shapes=True)

    def resolved(self, symbol: sympy.Symbol) -> sympy.Expr:
        """The number or the expression that the guards have made it equal to, or else the symbol itself."""
        return self.environment.replace(symbol)

    def unguarded(self) -> Any:
        return self.environment.suppress_guards()

    def assumptions(self) -> list[sympy.Basic]:
        """All the guards, in order. Later ones may rely on earlier ones, as a quotient does on its divisor."""
        return list(dict.fromkeys(each.expr for each in self.environment.guards))

    def conditions(self) -> list[torch.SymBool]:
        """The guards that say more than the symbols' ranges and equalities do."""
        environment = self.environment
        guards = dict.fromkeys(environment.simplify(each) for each in self.assumptions())
        return [self.wrapped(each) for each in guards if environment._maybe_evaluate_static(each, axioms=()) is None]

    @contextmanager
    def exporting(self) -> Iterator[None]:
        """Meanwhile, tensors are made for `export`. What an op asks there is asked again when it is traced again."""
        plain = self.mode
        with patches.data_pointers_refused():
            self.mode = _fake_mode(self.environment, export=True)
        self.environment.ops_are_kept_whole = True
        try:
            yield
            self.environment.unguarded = []
        finally:
            self.mode, self.environment.ops_are_kept_whole, self.environment.frozen = plain, False, False
            self.environment.pending_fresh_unbacked_symbols.clear()
            self.environment.fake_tensor_cache.clear()  # An op whose result is remembered would ask nothing.

    def export(self, module: torch.nn.Module, args: Any, kwargs: Any) -> ExportedProgram:
        """`torch.export` uses the symbols of the context that it finds, and takes tensors made of them as they are."""
        args, kwargs = pytree.tree_map_only(torch.SymInt, _as_dynamic, (args, kwargs))
        with (
            tracing(TracingContext(self.mode)),
            patches.composites_kept_whole(RECURRENT),
            patches.innermost_line_kept(),
        ):
            return torch.export.export(module, args, kwargs)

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
                raise LayoutChanged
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
            patches.sizes_may_be_one(),
            patches.libraries_switched_off(),
            patches.composites_kept_whole(whole),
            patches.effects_without_tokens(),
            patches.any_size_rebuilt(),
            enable_python_dispatcher(),
            fx.traceback.preserve_node_meta(),
        ):
            return make_fx(functional, table)(*inputs), written
