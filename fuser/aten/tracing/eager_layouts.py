"""Where the tracer would mispredict the strides of an op's result, give the op operands from which it predicts eager's.

The copies that this adds are fused away.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fuser.torch_private import operators, patches, running

aten = torch.ops.aten

# Eager orders these results' dimensions by the first operand and then the second. The tracer works them out in steps.
_OF_TWO_OPERANDS = """
    complex.default copysign.Tensor div.Tensor_mode floor_divide.default heaviside.default logaddexp.default
    ldexp.Tensor logaddexp2.default logical_and.default logical_or.default logical_xor.default polar.default
    rsub.Tensor special_xlog1py.default xlogy.Tensor
"""
_NORMS = """
    native_group_norm.default _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional.default
    _native_batch_norm_legit_no_training.default _batch_norm_with_update.default
    _batch_norm_with_update_functional.default
"""
_LIKE_FIRST = "index_fill.int_Scalar index_fill.int_Tensor binary_cross_entropy.default huber_loss.default ldexp.Tensor"
_CONTIGUOUS = "nll_loss2d_forward.default normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor"
_UNIQUE = "unique_dim.default unique_consecutive.default"


def _unchanged(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


def _two_operands(op: Any, otherwise: Callable[..., Any], a: Any, b: Any, **kwargs: Any) -> Any:
    if all(isinstance(each, Tensor) and each.dim() and each.layout == torch.strided for each in (a, b)):
        alike = a.shape == b.shape and a.stride() == b.stride()
        if not alike and not (a.is_contiguous() and b.is_contiguous()):
            layout = b == a if op is aten.rsub.Tensor else a == b
            return op(*(aten.copy(torch.empty_like(layout, dtype=each.dtype), each) for each in (a, b)), **kwargs)
    return otherwise(a, b, **kwargs)


def _norm(op: Any, otherwise: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """On the CPU, eager gives channels-last for channels-last, and a contiguous result for all else."""
    if op is aten.native_group_norm.default:
        int(x.shape[1])  # Guards the channels. Only a constant can be split into groups with no division in an index.
    layout = operators.suggest_memory_format(x)
    if x.device.type != "cpu" or x.is_contiguous():
        return otherwise(x, *args)
    result, *statistics = op(x.contiguous(), *args)
    return result.contiguous(memory_format=layout), *statistics


def _group_norm(x: Tensor, *args: Any) -> Tensor:
    result = operators.composite(aten.group_norm.default, x, *args)
    if not x.is_cpu or running.is_transformed(result):  # Under `vmap` a tensor cannot be asked for a memory format.
        return result
    return result.contiguous(memory_format=operators.suggest_memory_format(x))


def group_norms_laid_out() -> AbstractContextManager[None]:
    """Autograd must see a group norm's layout too. Otherwise each gradient of its result is first made contiguous."""
    return patches.traced_as({aten.group_norm.default: _group_norm})


def _group_norm_gradients(op: Any, otherwise: Callable[..., Any], grad: Tensor, x: Tensor, *args: Any) -> Any:
    if not x.is_cpu or x.is_contiguous():
        return otherwise(grad, x, *args)
    of_input, *others = op(grad, x.contiguous(), *args)
    return None if of_input is None else of_input.contiguous(memory_format=operators.suggest_memory_format(x)), *others


def _unique(op: Any, otherwise: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """Eager works along the first dimension, and moves it back."""
    position = 2 if op is aten.unique_consecutive.default else 0
    if len(args) <= position or not args[position]:
        return otherwise(x, *args)
    result, *others = op(x.movedim(args[position], 0), *args[:position], 0, *args[position + 1 :])
    return result.movedim(0, args[position]), *others


def _like_first(op: Any, otherwise: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """Eager writes into a clone, or into memory like one."""
    is_broadcast = op is aten.ldexp.Tensor and torch.broadcast_shapes(x.shape, args[0].shape) != x.shape
    if is_broadcast or _are_contiguous(x, *args):
        return otherwise(x, *args)
    result = op(*_made_contiguous(x, *args))
    return aten.copy(torch.empty_like(x, dtype=result.dtype), result) if result.shape == x.shape else result


def _contiguous(op: Any, otherwise: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return otherwise(*args, **kwargs) if _are_contiguous(*args) else op(*_made_contiguous(*args), **kwargs)


def _are_contiguous(*args: Any) -> bool:
    return all(each.is_contiguous() for each in args if isinstance(each, Tensor))


def _made_contiguous(*args: Any) -> list[Any]:
    return [each.contiguous() if isinstance(each, Tensor) else each for each in args]


def _shuffle(op: Any, otherwise: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """On the CPU, channels-last stays so."""
    result = otherwise(x, *args)
    is_kept = x.is_cpu and result is not NotImplemented
    return result.contiguous(memory_format=operators.suggest_memory_format(x)) if is_kept else result


def _pad(op: Any, otherwise: Callable[..., Any], x: Tensor, pad: Any, *args: Any) -> Any:
    """Padding that only cuts keeps the order of the dimensions. The tracer knows that only of constant amounts."""
    fixed = [each for each in pad if isinstance(each, int)]
    may_differ = len(fixed) < len(pad) and max(fixed, default=0) <= 0 and not x.is_contiguous()
    if not may_differ or not all(operators.is_guarded_as_true(each <= 0) for each in pad):
        return otherwise(x, pad, *args)
    for dim, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        x = x.narrow(-dim, -before, x.shape[-dim] + before + after)
    return x.clone()


def add_to(decompositions: MutableMapping[Any, Callable[..., Any]]) -> None:
    """Each correction is given the op and its decomposition so far, which it calls when it has nothing to correct."""
    correct: Callable[..., Any]
    kinds = (
        (_OF_TWO_OPERANDS, _two_operands),
        (_NORMS, _norm),
        ("native_group_norm_backward.default", _group_norm_gradients),
        (_UNIQUE, _unique),
        (_LIKE_FIRST, _like_first),
        (_CONTIGUOUS, _contiguous),
        ("channel_shuffle.default", _shuffle),
        ("constant_pad_nd.default", _pad),
    )
    for names, correct in kinds:
        for op in (functools.reduce(getattr, name.split("."), aten) for name in names.split()):
            decompositions[op] = functools.partial(correct, op, decompositions.get(op, _unchanged))
