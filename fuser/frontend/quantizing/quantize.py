"""Choose the weights to quantise, and copy the model without them."""

from __future__ import annotations

import copy
import inspect
import sys
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from fuser.frontend.quantizing import layers
from fuser.frontend.quantizing.rounding import GROUP
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.toolchain import counted

M = TypeVar("M", bound=nn.Module)


class _Use(NamedTuple):
    """A parameter as one module holds it."""

    path: str
    module: nn.Module
    parameter: nn.Parameter
    kind: Any  # a subclass of `QuantizedLayer`, or None if the module cannot do with integers


def quantize(model: M, weight_bits: int = 8) -> M:
    """A copy of the model whose linear layers and embeddings hold integers of 4 or 8 bits, with a scale for each 32.

    The copy is plain PyTorch, which eager runs too. Activations keep their dtype, and tied weights stay tied.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"cannot quantize a {type(model).__name__}; expected a module")
    if type(weight_bits) is not int or weight_bits not in (4, 8):
        raise UsageError(f"'weight_bits' is {weight_bits!r}; expected 4 or 8")
    chosen = [uses for uses in _uses_of_each_weight(model) if _is_to_be_quantized(uses)]
    small = copy.deepcopy(model, {id(use.parameter): use.parameter for uses in chosen for use in uses})
    for uses in counted(chosen, "fuser: quantising"):
        matrix = _matrix(uses, weight_bits)
        for use in uses:
            layer: Any = small.get_submodule(use.path)
            del layer.weight
            layer.__class__, layer.matrix = layers.class_for(layer.__class__, use.kind), matrix
    return small


def _uses_of_each_weight(model: nn.Module) -> list[list[_Use]]:
    found: dict[Hashable, list[_Use]] = defaultdict(list)
    for path, module in model.named_modules():
        if inspect.isfunction(forward := vars(module).get("forward")) and inspect.ismethod(inspect.unwrap(forward)):
            raise UsageError(
                f"the `forward` of {path or 'the model'} has been wrapped, so a copy would still call the original; "
                "quantize the model first, and compile it afterwards"
            )
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            kind = _kind(module) if name == "weight" else None
            if kind and (nn.parameter.is_lazy(parameter) or parameter.is_meta):
                raise UsageError(f"the weight of {path or 'the model'} has no values yet; load the model first")
            if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
                found[parameter.device, parameter.data_ptr()].append(_Use(path, module, parameter, kind))
    return list(found.values())


def _kind(module: nn.Module) -> type[layers.QuantizedLayer] | None:
    if isinstance(module, nn.Linear):
        return layers.QuantizedLinear
    if isinstance(module, nn.Embedding):
        return layers.QuantizedEmbedding if module.max_norm is None else None  # With one, it rewrites its weight.
    is_conv1d = type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return layers.QuantizedConv1D if is_conv1d else None


def _is_to_be_quantized(uses: list[_Use]) -> bool:
    """A weight is left alone unless every module that holds it can share one matrix of integers."""
    if not all(use.kind for use in uses) or len({(each.shape, each.stride()) for each in map(_by_rows, uses)}) > 1:
        return False
    weight = _by_rows(uses[0])
    # Such a table holds biases, as of attention's heads. Rounding them would do much harm, and save nothing.
    is_a_narrow_table = weight.shape[-1] < GROUP and all(use.kind is layers.QuantizedEmbedding for use in uses)
    return weight.is_floating_point() and weight.dim() == 2 and weight.numel() > 0 and not is_a_narrow_table


def _by_rows(use: _Use) -> torch.Tensor:
    return use.parameter.detach().T if use.kind is layers.QuantizedConv1D else use.parameter.detach()


def _matrix(uses: list[_Use], bits: int) -> layers.QuantizedMatrix:
    use, is_a_table = uses[0], any(each.kind is layers.QuantizedEmbedding for each in uses)
    weight = _by_rows(use)
    matrix = layers.QuantizedMatrix(weight, bits, is_a_table).train(use.module.training)
    if not (matrix.scales.isfinite().all() and torch.stack(weight.aminmax()).isfinite().all()):
        raise UnsupportedError(
            f"the weight of {use.path or 'the model'} cannot be quantised, since it holds NaN, infinity, or a number "
            "too large for a float16 scale"
        )
    return matrix
