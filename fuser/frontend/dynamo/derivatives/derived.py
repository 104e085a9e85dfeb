"""Compile a function that fuser has derived from a graph. Call it under `vmap` and on dual tensors, too.

Kernels take only plain tensors. So a call with batched or dual tensors unwraps them, and goes to another derived
function, which has the `vmap` or the dual tensors inside it. Dynamo compiles each, and so guards it and caches it.
"""

from __future__ import annotations

import functools
import itertools
import types
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from fuser.aten.user_scans import scans_as_one_op
from fuser.frontend.process import set_for_compiling
from fuser.runtime.errors import AutogradError
from fuser.runtime.python.autograd.gradients import is_dual
from fuser.torch_private import batching, frames, patches, running

Function = Callable[..., Sequence[Any]]
_numbers = itertools.count()


class Derived:
    """`dynamic` has the leading arguments' dimensions to trace as symbols. `plain` is `function`, compiled."""

    def __init__(
        self,
        function: Function,
        dynamic: Sequence[Collection[int]],
        backend: Callable[..., Any],
        plain: Function | None = None,
    ) -> None:
        self.function, self.dynamic, self.backend, self.plain = function, dynamic, backend, plain
        self.transformed: dict[Hashable, Derived] = {}

    def __call__(self, *args: Any) -> Sequence[Any]:
        if batch := batching.innermost_batch(args):
            return self._on_batches(batch)
        if batching.innermost_transform():  # `grad` or `jvp`, under which Dynamo compiles nothing
            return _uncompiled(self.function, *args)
        if running.has_dual_level() and any(duals := tuple(map(is_dual, args))):
            return self._on_duals(args, duals)
        if self.plain is None:
            self.plain = _compiled(self.function, self.dynamic, self.backend)
        return self.plain(*args)

    def _on_batches(self, batch: batching.Batch) -> Sequence[Any]:
        if (key := (batch.dims, batch.randomness)) not in self.transformed:
            shifted = [[d + (at is not None and d >= at) for d in dims] for dims, at in zip(self.dynamic, batch.dims)]
            self.transformed[key] = Derived(_mapped(self.function, *key), [(), *shifted], self.backend)
        with batch.left():
            # An argument that is always batched, since a random op may be all that differs within the batch.
            results = self.transformed[key](torch.empty(batch.size, 0, device="cpu"), *batch.args)
        return [batch.entered(each) if torch.is_tensor(each) else each for each in results]

    def _on_duals(self, args: Sequence[Any], duals: tuple[bool, ...]) -> Sequence[Any]:
        if duals not in self.transformed:
            dynamic = [*itertools.compress(self.dynamic, duals), *self.dynamic]
            self.transformed[duals] = Derived(_with_tangents(self.function, duals), dynamic, self.backend)
        pairs = [forward_ad.unpack_dual(each) if dual else (each, None) for each, dual in zip(args, duals)]
        found = self.transformed[duals](*(t for _, t in pairs if t is not None), *(primal for primal, _ in pairs))
        for node in {each.grad_fn for each in found if torch.is_tensor(each) and each.grad_fn}:
            node.register_prehook(_refuse_forward_over_reverse)
        pairs = list(zip(found[::2], found[1::2]))
        return [primal if tangent is None else forward_ad.make_dual(primal, tangent) for primal, tangent in pairs]


def _uncompiled(function: Function, *args: Any) -> Sequence[Any]:
    with scans_as_one_op():
        return function(*args)


def _mapped(function: Function, dims: Sequence[int | None], randomness: str) -> Function:
    def mapped(*args: Any) -> list[Any]:
        others = {}

        def tensors(_: torch.Tensor, *each: Any) -> list[torch.Tensor]:
            results = function(*each)
            others.update({i: result for i, result in enumerate(results) if not torch.is_tensor(result)})
            return [result for result in results if torch.is_tensor(result)]

        results = torch.vmap(tensors, (0, *dims), randomness=randomness)(*args)
        for position, other in others.items():
            results.insert(position, other)
        return results

    return mapped


def _with_tangents(function: Function, duals: Sequence[bool]) -> Function:
    """It takes the tangents and then the primals. It returns each result, followed by its tangent."""

    def with_tangents(*args: Any) -> list[Any]:
        tangents, primals = list(args[: sum(duals)]), args[sum(duals) :]
        results = function(
            *[forward_ad.make_dual(x, tangents.pop(0)) if dual else x for x, dual in zip(primals, duals)]
        )
        return [part for x in results for part in (forward_ad.unpack_dual(x) if torch.is_tensor(x) else (x, None))]

    return with_tangents


@torch.compiler.disable
def _refuse_forward_over_reverse(gradients: Any) -> None:
    if running.has_dual_level():
        raise AutogradError(
            "fuser cannot give tangents to the gradients of compiled code that was called on dual tensors. "
            "Leave forward_ad.dual_level before the backward pass, or use create_graph=True for a second derivative"
        )


def _compiled(function: Function, dynamic: Sequence[Collection[int]], backend: Callable[..., Any]) -> Function:
    def derived(*args: Any) -> Sequence[Any]:
        return function(*args)

    def around(code: types.CodeType, arguments: list[Any], trace: Callable[[], Any]) -> Any:
        tensors = [(each, dims) for each, dims in zip(arguments[0], dynamic) if dims]
        with (
            set_for_compiling(),
            patches.no_limit_on_compilations(),
            frames.dimensions_dynamic(tensors),
            scans_as_one_op(),
        ):
            return trace()

    # Dynamo remembers compilations by the code object, and which sizes have changed by its name.
    derived.__code__ = derived.__code__.replace(co_name=f"derived{next(_numbers)}")
    return functools.partial(_called, [frames.compile_frames(derived, backend, {}, None, True, around)], function)


def _called(compiled: list[Function], function: Function, *args: Any) -> Sequence[Any]:
    """`compiled` has what to call, which becomes `function` itself if Dynamo cannot trace that."""
    try:
        return compiled[0](*args)
    except frames.BackendCompilerFailed as error:  # such as eager's error for an op that has no derivative
        failure = error.inner_exception
    except frames.TorchDynamoException as error:
        reason = " ".join(str(error).split("\n")[:2])
        warnings.warn(
            f"fuser runs a derivative or a vmap unfused, since Dynamo cannot trace it: {reason}", stacklevel=2
        )
        compiled[0] = functools.partial(_uncompiled, function)
        return compiled[0](*args)
    raise failure
