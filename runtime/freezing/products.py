"""Choose the CPU's library for each product with a constant weight, and pack the weight as that library wants it.

PyTorch sends float32 products to MKL, which is slow on AMD's processors. oneDNN, which PyTorch also carries, takes
about half the time on those that have AVX-512.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from runtime import torch_private
from runtime.program import Call, Conform, Instruction, Launch, Program, Result, Use

LEAST_WEIGHT = 1 << 18  # elements. These calls take 10 microseconds more to start, which a smaller one does not repay.


def packed(program: Program) -> Program:
    """Packing makes a second copy of a weight, and so is done only with the setting `freeze`."""
    libraries = torch.backends
    if not (libraries.mkl.is_available() and libraries.mkldnn.is_available() and libraries.mkldnn.enabled):
        return program
    chooser = _Chooser(program)
    instructions = tuple(new for each in program.instructions for new in chooser.changed(each))
    return replace(program, instructions=instructions, constants=chooser.constants)


def prefers_onednn() -> bool:
    is_amds = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amds and torch.backends.cpu.get_cpu_capability() == "AVX512"


class _Chooser:
    def __init__(self, program: Program) -> None:
        self.constants, self.may_pack = dict(program.constants), program.settings.freeze
        self.prefers_onednn = prefers_onednn()
        self.conformed = {each.tensor.name: each.tensor for each in program.instructions if isinstance(each, Conform)}
        made = (result for each in program.instructions if isinstance(each, Launch) for result in each.results)
        self.shapes = {each.name: each.shape for each in (*self.conformed.values(), *made)}

    def held(self, tensor: torch.Tensor) -> Use:
        self.constants[name := f"packed{len(self.constants)}"] = tensor
        return Use(name)

    def weight(self, argument: Any) -> torch.Tensor | None:
        found = self.constants.get(str(argument.formula)) if isinstance(argument, Use) else None
        return found if isinstance(found, torch.Tensor) and found.is_cpu and found.dtype == torch.float32 else None

    def changed(self, instruction: Instruction) -> Iterator[Instruction]:
        match instruction:
            case Call("aten.mm.out" | "aten.addmm.out", out=out) if out and (
                found := self.linear(instruction, out.shape[0])
            ):
                results = (Result((), out.name, out.weight),)
                yield replace(instruction, op=found[0], args=found[1:], kwargs={}, results=results, out=None)
                yield Conform(out, "the result of a product")
            case Call("aten.convolution.default", args, results=(Result(name=name),)) if (
                self.may_pack and name in self.conformed and (found := self.convolution(*args))
            ):
                yield replace(instruction, op=torch_private.ONEDNN_CONVOLUTION, args=found)
            case _:
                yield instruction

    def linear(self, product: Call, rows: Any) -> tuple[Any, ...] | None:
        """An op and its arguments, for a dense weight with at most a bias for each column, and no factors."""
        *biases, x, given = product.args
        if (weight := self.weight(given)) is None or weight.numel() < LEAST_WEIGHT or len(product.kwargs) > 1:
            return None
        for each in map(self.weight, biases):
            if each is None or each.shape != weight.shape[1:] or not each.is_contiguous():
                return None
        bias = biases[0] if biases else None
        if self.prefers_onednn and (weight.is_contiguous() or weight.T.is_contiguous()):
            return torch_private.ONEDNN_LINEAR, x, self.held(weight.T), bias, "none", [], ""
        if self.may_pack and isinstance(rows, int) and rows > 1:  # MKL packs for one number of rows.
            made = torch_private.packed_for_mkl(weight.T.contiguous(), rows)
            return torch_private.MKL_LINEAR, x, self.held(made), self.held(weight.T), bias, rows
        return None

    def convolution(self, x: Use, given: Any, bias: Any, *rest: Any) -> tuple[Any, ...] | None:
        """oneDNN's result is channels-last, so a `Conform` must follow, in case another layout is expected."""
        (stride, padding, dilation, transposed, _, groups), weight = rest, self.weight(given)
        shape = self.shapes.get(str(x.formula), ())
        if weight is None or transposed or len(shape) != 4 or not all(isinstance(each, int) for each in shape):
            return None
        geometry = *(list(each) * (2 // len(each)) for each in (padding, stride, dilation)), groups
        made = torch_private.packed_for_onednn(weight, *geometry, list(shape))
        return x, self.held(made), bias, *geometry, "none", [], ""
