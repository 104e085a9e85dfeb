"""Trace one of Dynamo's graphs again, long after Dynamo has closed its books on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import sympy
import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

T = TypeVar("T")
SET_GRAD_MODE = torch._C._set_grad_enabled


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def is_once_differentiable(node: fx.Node) -> bool:
    """Whether Dynamo traced the node inside that decorator's wrapper."""
    return 'autograd/function.py", line' in (node.stack_trace or "").replace("\\", "/")


@contextmanager
def saving_through(pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], torch.Tensor]) -> Iterator[None]:
    """`saved_tensors_hooks`, which AOTAutograd would leave for when the graph runs."""
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


def forbids_saving_hooks(module: torch.fx.GraphModule) -> bool:
    """As `torch.func.grad` and its kin do."""
    disable = torch._C._autograd._saved_tensors_hooks_disable
    return any(node.target is disable for node in module.graph.nodes)


class Ambience:
    """The state of this thread that decides which ops a graph is traced to."""

    def __init__(self) -> None:
        self.has_gradients, self.dtype = torch.is_grad_enabled(), torch.get_default_dtype()
        self.casts = {
            each: torch.get_autocast_dtype(each) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)
        }
        self.attention = torch.nn.attention._cur_sdpa_kernel_backends()
        self.has_dual_level = forward_ad._current_level >= 0

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            stack.enter_context(torch._C._DisableAutocast())
            for device, dtype in self.casts.items():
                stack.enter_context(torch.autocast(device, dtype))
            if self.attention != torch.nn.attention._cur_sdpa_kernel_backends():
                stack.enter_context(torch.nn.attention.sdpa_kernel(self.attention))
            if self.dtype != torch.get_default_dtype():
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.dtype)
            if self.has_dual_level and forward_ad._current_level < 0:
                stack.enter_context(forward_ad.dual_level())
            yield


class Retracing:
    """New symbols for a graph's sizes. `numbers` are the present values of its inputs that are not tensors."""

    def __init__(self, module: fx.GraphModule, numbers: Mapping[int, Any]) -> None:
        self.environment, self.guards = ShapeEnv(), "True"
        self.old = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        is_size = {i: isinstance(self.old[i], torch.SymInt) and each > 1 for i, each in numbers.items()}
        self.symbols = {i: self._symbol(i, each) for i, each in numbers.items() if is_size[i]}
        self.constants = {i: each for i, each in numbers.items() if not is_size[i]}

    def _symbol(self, position: int, value: int) -> Any:
        source = LocalSource(f"input{position}")
        symbol = self.environment.create_symbol(value, source, DimDynamic.DYNAMIC)
        return self.environment.create_symintnode(symbol, hint=value, source=source)

    @contextmanager
    def tracing(self, ambience: Ambience) -> Iterator[list[Any]]:
        """It gives the inputs to trace with."""
        mode = FakeTensorMode(shape_env=self.environment, allow_non_fake_inputs=True)
        with compile_lock, tracing(TracingContext(mode)), ambience.restored():
            with mode:
                examples = self._examples()
            yield examples
        if self.symbols:
            self.guards = self.environment.produce_guards_expression(list(self.symbols.values())) or "True"

    def _examples(self) -> list[Any]:
        numbers = self.symbols | self.constants
        olds = {i: self.old[i].node for i in numbers if isinstance(self.old[i], torch.SymInt)}
        new = {symbol: numbers[i] for i, old in olds.items() for symbol in (old._expr, old.expr) if symbol.is_Symbol}

        def size(old: Any) -> Any:
            if isinstance(old, int) or old.node.expr.is_Integer:
                return int(old)
            return sympy_interp(PythonReferenceAnalysis, new, old.node.expr)

        def tensor(old: torch.Tensor) -> torch.Tensor:
            shape, strides = [size(each) for each in old.shape], [size(each) for each in old.stride()]
            made = torch.empty_strided(shape, strides, dtype=old.dtype, device=old.device)
            if not isinstance(offset := size(old.storage_offset()), int) or offset:
                span = sum((length - 1) * stride for length, stride in zip(shape, strides))
                made = made.new_empty(offset + span + 1).as_strided(shape, strides, offset).detach()
            return made.requires_grad_(old.requires_grad)

        return [numbers[i] if i in numbers else tensor(old) for i, old in enumerate(self.old)]

    def serves(self, numbers: Mapping[int, Any]) -> bool:
        """Whether a tracing with these numbers would have gone the same way."""
        sizes = [numbers[i] for i in self.symbols]
        is_alike = all(numbers[i] == each for i, each in self.constants.items()) and all(each > 1 for each in sizes)
        return is_alike and bool(self.environment.evaluate_guards_expression(self.guards, sizes))

    def evaluate(self, numbers: Mapping[int, Any], size: sympy.Expr) -> int | None:
        """None for a size that comes from data."""
        if size.is_Integer:
            return int(size)
        values = {each.node._expr: numbers[i] for i, each in self.symbols.items()}
        if size.is_Symbol or not size.free_symbols <= values.keys():
            return values.get(size)
        return int(sympy_interp(PythonReferenceAnalysis, values, size))


class BySizes(Generic[T]):
    """What `make` makes of a new tracing of `module`. It is called again for sizes that no tracing so far serves."""

    def __init__(self, module: fx.GraphModule, make: Callable[[Retracing], T]) -> None:
        self.module, self.make = module, make
        self.made: list[tuple[T, Retracing]] = []
        self.latest: tuple[Sequence[Any], tuple[T, Retracing]] | None = None

    def find(self, numbers: Mapping[int, Any]) -> tuple[T, Retracing]:
        if (latest := self.latest) and latest[0] == [*numbers.values()]:
            return latest[1]
        if not (found := next((each for each in self.made if each[1].serves(numbers)), None)):
            sizes = Retracing(self.module, numbers)
            self.made.append(found := (self.make(sizes), sizes))
        self.latest = [*numbers.values()], found
        return found
