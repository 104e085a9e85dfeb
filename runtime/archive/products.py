"""Choose the library for products with weights, now that the processor is known.

PyTorch sends float32 products to MKL, which is slow on AMD's processors. oneDNN, which PyTorch also carries, takes
about half the time on those that have AVX-512.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from runtime.archive.placement import Placement
from runtime.program import Call, Conform, Instruction, Program, Result, Use, View
from runtime.torch_private import ONEDNN_LINEAR

LEAST_WEIGHT = 1 << 18  # elements. oneDNN takes 10 microseconds more to start, which a smaller product does not repay.


def prefers_onednn(placement: Placement) -> bool:
    libraries = torch.backends
    has_both = libraries.mkl.is_available() and libraries.mkldnn.is_available() and bool(libraries.mkldnn.enabled)
    return (
        placement.instruction_set == "avx512" and has_both and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    )


def through_onednn(program: Program) -> Program:
    known = {name: each for name, each in program.constants.items() if isinstance(each, torch.Tensor)}
    added: dict[str, torch.Tensor] = {}

    def changed(instruction: Instruction) -> Iterator[Instruction]:
        match instruction:
            case View(result, base, int(offset)) if base in known and _are_numbers(result.shape, result.strides):
                layout: Any = result.shape, result.strides, known[base].storage_offset() + offset
                known[result.name] = known[base].as_strided(*layout)
            case Call("aten.mm.out" | "aten.addmm.out", (*bias, x, Use(weight)), out=out) if out and _suits(
                instruction, known
            ):
                added[name := f"transposed{len(added)}"] = known[str(weight)].T
                args: tuple[Any, ...] = x, Use(name), bias[0] if bias else None, "none", [], ""
                yield replace(
                    instruction, op=ONEDNN_LINEAR, args=args, kwargs={}, results=(Result((), out.name),), out=None
                )
                instruction = Conform(out, "the result of a product")
        yield instruction

    instructions = tuple(new for each in program.instructions for new in changed(each))
    return replace(program, instructions=instructions, constants={**program.constants, **added})


def _are_numbers(*sizes: Any) -> bool:
    return all(each is not None and all(isinstance(size, int) for size in each) for each in sizes)


def _suits(product: Call, known: Mapping[Any, torch.Tensor]) -> bool:
    """It is a linear layer: a dense weight that never changes, at most a bias for each column, and no factors."""
    *bias, _, weight = (known.get(each.formula) for each in product.args)
    if weight is None or weight.dtype != torch.float32 or weight.numel() < LEAST_WEIGHT or len(product.kwargs) > 1:
        return False
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()
    return is_dense and all(
        each is not None and each.shape == weight.shape[1:] and each.is_contiguous() for each in bias
    )
