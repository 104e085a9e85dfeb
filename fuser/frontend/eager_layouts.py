"""Where the tracer would mispredict the strides of an op's result, give the op operands from which it predicts eager's.

The copies that this adds are fused away.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from fuser import operators

aten = torch.ops.aten

# Eager orders these results' dimensions by the first operand and then the second. The tracer works them out in steps.
_OF_TWO_OPERANDS = """
    copysign.Tensor div.Tensor_mode floor_divide.default heaviside.default logaddexp.default logaddexp2.default
    ldexp.Tensor logical_and.default logical_or.default logical_xor.default rsub.Tensor special_xlog1py.default
    xlogy.Tensor
"""
_NORMS = """
    native_group_norm.default _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional.default
    _native_batch_norm_legit_no_training.default _batch_norm_with_update.default
    _batch_norm_with_update_functional.default
"""
_FILLS = "index_fill.int_Scalar index_fill.int_Tensor"
_UNIQUE = "unique_dim.default unique_consecutive.default"


def _unchanged(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


def _two_operands(op: Any, otherwise: Callable[..., Any], a: Any, b: Any, **kwargs: Any) -> Any:
    if all(isinstance(each, Tensor) and each.dim() and each.layout == torch.strided for each in (a, b)):
        alike = a.shape == b.shape and a.stride() == b.stride()
        if not alike and not (a.is_contiguous() and b.is_contiguous()):
            layout = a == b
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


def _unique(op: Any, otherwise: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """Eager works along the first dimension, and moves it back."""
    position = 2 if op is aten.unique_consecutive.default else 0
    if len(args) <= position or not args[position]:
        return otherwise(x, *args)
    result, *others = op(x.movedim(args[position], 0), *args[:position], 0, *args[position + 1 :])
    return result.movedim(0, args[position]), *others


def _like_first(op: Any, otherwise: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """Eager writes into a clone."""
    return otherwise(x, *args) if x.is_contiguous() else aten.copy(torch.empty_like(x), op(x.contiguous(), *args))


def add_to(decompositions: MutableMapping[Any, Callable[..., Any]]) -> None:
    correct: Callable[..., Any]
    kinds = (_OF_TWO_OPERANDS, _two_operands), (_NORMS, _norm), (_UNIQUE, _unique), (_FILLS, _like_first)
    for names, correct in kinds:
        for op in (functools.reduce(getattr, name.split("."), aten) for name in names.split()):
            decompositions[op] = functools.partial(correct, op, decompositions.get(op, _unchanged))
