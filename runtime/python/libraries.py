"""Choose the CPU library for each product with a weight, and pack constant weights as that library wants them.

PyTorch sends float32 products to MKL, which is slow on AMD's processors. oneDNN, which PyTorch also carries, takes
about half the time on those that have AVX-512. The choice depends on the machine, so it is made when a program is
loaded.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from fuser.runtime.program.records import Call, Conform, Instruction, Launch, Program, Result, Tensor, Use, View
from fuser.runtime.program.values import FLOAT32
from fuser.torch_private import running

# These libraries take 10 microseconds longer to start. A product repays that if it reaches either limit.
LEAST_WEIGHT = 1 << 18  # elements of the weight
LEAST_WORK = 1 << 24  # multiplications


def with_libraries_chosen(program: Program, weights: Collection[str] = ()) -> Program:
    """`weights` names the inputs that are weights. Packing copies a constant, so it is done only under `freeze`."""
    libraries = torch.backends
    if not (libraries.mkl.is_available() and libraries.mkldnn.is_available() and libraries.mkldnn.enabled):
        return program
    chooser = _Chooser(program, weights)
    instructions = tuple(new for each in program.instructions for new in chooser.changed(each))
    return replace(program, instructions=instructions, constants=chooser.constants)


def prefers_onednn() -> bool:
    is_amds = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amds and torch.backends.cpu.get_cpu_capability() == "AVX512"


class _Chooser:
    def __init__(self, program: Program, weights: Collection[str]) -> None:
        self.constants, self.may_pack = dict(program.constants), program.settings.freeze
        self.prefers_onednn = prefers_onednn() and not program.settings.eager_rounding
        self.conformed = {each.tensor.name for each in program.instructions if isinstance(each, Conform)}
        self.tensors = {each.name: each.expected for each in program.inputs if each.expected}
        self.weights = set(weights)  # and their views, once those are seen

    def held(self, tensor: torch.Tensor) -> Use:
        """Add the tensor to the program's constants."""
        self.constants[name := f"packed{len(self.constants)}"] = tensor
        return Use(name)

    def constant(self, argument: Any) -> torch.Tensor | None:
        found = self.constants.get(str(argument.formula)) if isinstance(argument, Use) else None
        return found if isinstance(found, torch.Tensor) and found.is_cpu and found.dtype == torch.float32 else None

    def layout(self, argument: Use) -> tuple[Any, Any]:
        if (constant := self.constant(argument)) is not None:
            return tuple(constant.shape), constant.stride()
        tensor = self.tensors.get(str(argument.formula))
        return (tensor.shape, tensor.strides) if tensor and tensor.dtype == FLOAT32 else ((), None)

    def changed(self, instruction: Instruction) -> Iterator[Instruction]:
        match instruction:
            case Launch(results=made):
                self.tensors |= {each.name: each for each in made}
            case View(tensor, base):
                self.tensors[tensor.name] = tensor
                if base in self.weights:
                    self.weights.add(tensor.name)
            case Conform(tensor) | Call(out=Tensor() as tensor):
                self.tensors[tensor.name] = tensor
        match instruction:
            case Call("aten.mm.out" | "aten.addmm.out", out=out) if out and (found := self.linear(instruction, out)):
                views, op, *args = found
                results = (Result((), out.name, out.weight),)
                yield from views
                yield replace(instruction, op=op, args=tuple(args), kwargs={}, results=results, out=None)
                yield Conform(out, "the result of a product")
            case Call("aten.convolution.default", args, results=(Result(name=name),)) if (
                self.may_pack and name in self.conformed and (found := self.convolution(*args))
            ):
                yield replace(instruction, op=running.ONEDNN_CONVOLUTION, args=found)
            case _:
                yield instruction

    def linear(self, product: Call, out: Tensor) -> tuple[Any, ...] | None:
        """Replace `x @ weight`, with or without a bias for each column, by a library's linear op.

        Returns the views to make first, the op, and then its arguments. None if the product is better left alone.
        """
        *biases, x, given = product.args
        (shape, strides), constant, bias = self.layout(given), self.constant(given), biases[0] if biases else None
        fits = (
            (out.device.type, out.dtype, len(product.kwargs)) == ("cpu", FLOAT32, 1)
            and (constant is not None or given.formula in self.weights)
            and [type(each) for each in shape] == [int, int]
            and (not bias or self.layout(bias) == (shape[1:], (1,)))
        )
        if not fits or (shape[0] * shape[1] < LEAST_WEIGHT and shape[0] * out.weight // 4 < LEAST_WORK):
            return None
        # oneDNN would copy an operand that is not dense.
        is_dense = strides in ((shape[1], 1), (1, shape[0])) and self.layout(x)[1] == (shape[0], 1)
        if self.prefers_onednn and is_dense:
            if constant is not None:
                return (), running.ONEDNN_LINEAR, x, self.held(constant.T), bias, "none", [], ""
            turned = Tensor(f"turned{out.name}", out.dtype, shape[::-1], strides[::-1], out.device)
            view = View(turned, given.formula, 0)
            return (view,), running.ONEDNN_LINEAR, x, Use(turned.name), bias, "none", [], ""
        if self.may_pack and constant is not None and isinstance(rows := out.shape[0], int) and rows > 1:
            made = running.packed_for_mkl(constant.T.contiguous(), rows)  # MKL packs for one number of rows.
            return (), running.MKL_LINEAR, x, self.held(made), self.held(constant.T), bias, rows
        return None

    def convolution(self, x: Use, given: Any, bias: Any, *rest: Any) -> tuple[Any, ...] | None:
        """The arguments for oneDNN's convolution, or None.

        Its result is always channels-last, so the caller makes sure that a `Conform` follows.
        """
        (stride, padding, dilation, transposed, _, groups), weight = rest, self.constant(given)
        shape, _ = self.layout(x)
        if weight is None or transposed or len(shape) != 4 or not all(isinstance(each, int) for each in shape):
            return None
        geometry = *(list(each) * (2 // len(each)) for each in (padding, stride, dilation)), groups
        made = running.packed_for_onednn(weight, *geometry, list(shape))
        return x, self.held(made), bias, *geometry, "none", [], ""
