"""How a traced graph's backward pass is asked for.

Eager never runs the derivative of a result that nothing uses. Running it on zeros is not the same, since zero times
infinity is NaN. So there is a backward program for each set of results that have gradients, built when first needed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from fuser.runtime.errors import AutogradError, UnsupportedError
from fuser.torch_private import running

Runner = Callable[[list[Any]], list[Any]]  # It empties the list, so that it can free each item after its last use.


class Request(NamedTuple):
    """One backward program. Each field has a bit for each result that needs a gradient."""

    given: int  # the gradients that it takes, after what forward saved
    complete: int = 0  # those of them that already count the result's uses inside the graph
    wanted: int = (
        0  # If not 0, it returns what the uses inside add to these results' gradients, instead of the inputs'.
    )


Backward = Callable[[Request], Runner]  # A program returns None for a gradient that no given one leads to.


@dataclass(frozen=True)
class Gradients:
    """Forward returns its results, the tensors that it saves, and some numbers.

    Backward takes those numbers, those tensors and some results' gradients, and returns something for each input.
    """

    results: int
    saved: int
    of_inputs: tuple[int, ...]  # the positions of the inputs for which backward returns a gradient
    of_results: tuple[int, ...]  # the positions of the results whose gradients backward takes
    constant: tuple[int, ...]  # the tensors among the results that need no gradient
    is_deterministic: bool
    levels: tuple[tuple[int, ...], ...] = ()  # each a group of places in `of_results`; see `inner_results`
    # For `independent_results`, by place in `of_results`. Both are empty if every two results share work.
    shares: tuple[int, ...] = ()  # a bit for each result that goes through an op with saved tensors as this one does
    needs: tuple[int, ...] = ()  # a bit for each saved tensor that its backward program may read
    unsaved: tuple[int, ...] = ()  # the inputs that forward leaves as they are, and that backward does not have
    read: tuple[int, ...] = ()  # those of `of_results` that eager's backward pass may read


class Higher(Protocol):
    """Answers the backward passes that no program can: those with `create_graph=True`, a batch or tangents."""

    def hold(self, inputs: Sequence[Any]) -> Any:
        """What a call's node must keep for that."""

    def backward(self, node: Any, saved: Sequence[Any], given: Mapping[int, Any]) -> Mapping[int, Any]:
        """`saved` is as a backward program takes it. The gradients are by the positions of outputs, and of inputs.

        The call's node has that as `held`, and any `results.Returned` in the dict `returned`.
        """


def refuse_tangents(values: Sequence[Any]) -> None:
    """Kernels read only the primal part of a dual tensor."""
    if running.has_dual_level() and any(map(is_dual, values)):
        raise AutogradError(
            "fuser does not support forward-mode derivatives (dual tensors) that enter or leave compiled code. "
            "Call torch.func.jvp inside the function that you compile, or make this call uncompiled"
        )


def is_dual(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and torch.autograd.forward_ad.unpack_dual(value).tangent is not None


def is_plain_backward(gradients: Sequence[Any]) -> bool:
    """Whether a program can answer it. Autograd would take a program's results for constants, and say nothing."""
    if torch.is_grad_enabled() or any(each is not None and running.is_batched(each) for each in gradients):
        return False
    return not (running.has_dual_level() and any(map(is_dual, gradients)))


def plain_gradient(gradient: Any) -> torch.Tensor:
    if (plain := running.as_plain_gradient(gradient)) is None:
        raise UnsupportedError(f"the gradient of a plain tensor is a {type(gradient).__name__}")
    return plain


def run_backward(
    backward: Backward, args: list[Any], gradients: list[Any], complete: int = 0, wanted: int = 0
) -> list[Any]:
    """`args` are what forward saved, and `gradients` has None for an unused result. It empties both."""
    given = 0
    for bit, gradient in enumerate(gradients):
        if gradient is not None:
            args.append(plain_gradient(gradient))
            given |= 1 << bit
    gradients.clear()
    gradient = None
    return running.as_traced(backward(Request(given, complete, wanted)), args)
