"""The ops that are written in terms of others: by the user, or by PyTorch while it traces.

PyTorch's are the rarer ops. Common ones have rules in `fuser.aten.rules`, which are quicker to apply and give better
kernels. Nothing that a library does well belongs here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from fuser.runtime.errors import UsageError
from fuser.torch_private import operators

Function = TypeVar("Function", bound=Callable[..., Any])

_ACTIVATIONS = """
    celu elu glu hardshrink log_sigmoid_forward logit mish _prelu_kernel softplus softshrink threshold
"""
_ELEMENTWISE = """
    addr deg2rad rad2deg heaviside isneginf isposinf ldexp linalg_cross logaddexp logaddexp2 mvlgamma nan_to_num sinc
    special_entr special_xlog1py xlogy
"""
_LOSSES = """
    binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss soft_margin_loss
"""
_REDUCTIONS = "count_nonzero dist nansum renorm trace _weight_norm_interface"
_MOVEMENT = """
    block_diag channel_shuffle _chunk_cat linspace logspace pixel_shuffle pixel_unshuffle rot90 _unsafe_masked_index
    _unsafe_masked_index_put_accumulate
"""
_BACKWARD = """
    binary_cross_entropy_backward elu_backward glu_backward huber_loss_backward log_sigmoid_backward logit_backward
    mish_backward _prelu_kernel_backward smooth_l1_loss_backward soft_margin_loss_backward softplus_backward
"""

GRADIENTS = _BACKWARD.split()
DECOMPOSED = " ".join([_ACTIVATIONS, _ELEMENTWISE, _LOSSES, _REDUCTIONS, _MOVEMENT]).split() + GRADIENTS
REGISTERED: dict[Any, Callable[..., Any]] = {}  # by overload


def register_decomposition(op: Any) -> Callable[[Function], Function]:
    """A decorator for a function that computes `op` with other PyTorch ops, which can then fuse.

    It takes the op's arguments, and may return `NotImplemented`. The op's gradient stays the one registered for it.
    """
    if not (overloads := operators.overloads_of(op)):
        raise UsageError(f"cannot decompose a {type(op).__name__}; expected a custom op, or an op from torch.ops")
    if not (plain := [each for each in overloads if not operators.has_aliases(each)]):
        raise UsageError(f"cannot decompose {overloads[0]}, since it writes to an argument or returns a view")
    if all(map(operators.is_composite, plain)):
        raise UsageError(f"{plain[0]} is already defined by other ops; `fuser.explain` shows those that do not fuse")

    def register(function: Function) -> Function:
        REGISTERED.update(dict.fromkeys(plain, function))
        return function

    return register
