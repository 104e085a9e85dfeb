"""Pack the constant weights of convolutions on the CPU as oneDNN wants them, which it would otherwise do at each call.

The packed form depends on the machine, so it is made when a program is bound to its weights, and is never saved.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fuser.runtime.program.records import Call, Conform, Instruction, Launch, Program, Result, Tensor, Use, View
from fuser.runtime.program.values import FLOAT32
from fuser.torch_private import running


def with_packed_convolutions(program: Program) -> Program:
    """Packing copies a constant, so it is done only under `freeze`."""
    backends = torch.backends
    has_onednn = backends.mkl.is_available() and backends.mkldnn.is_available() and backends.mkldnn.enabled
    if not (has_onednn and program.settings.freeze):
        return program
    packer = _Packer(program)
    instructions = tuple(map(packer.changed, program.instructions))
    return replace(program, instructions=instructions, constants=packer.constants)


class _Packer:
    def __init__(self, program: Program) -> None:
        self.constants = dict(program.constants)
        self.conformed = {each.tensor.name for each in program.instructions if isinstance(each, Conform)}
        self.tensors = {each.name: each.expected for each in program.inputs if each.expected}

    def held(self, tensor: torch.Tensor) -> Use:
        """Add the tensor to the program's constants."""
        self.constants[name := f"packed{len(self.constants)}"] = tensor
        return Use(name)

    def constant(self, argument: Any) -> torch.Tensor | None:
        found = self.constants.get(str(argument.formula)) if isinstance(argument, Use) else None
        return found if isinstance(found, torch.Tensor) and found.is_cpu and found.dtype == torch.float32 else None

    def shape(self, argument: Use) -> tuple[Any, ...]:
        if (constant := self.constant(argument)) is not None:
            return tuple(constant.shape)
        tensor = self.tensors.get(str(argument.formula))
        return tensor.shape if tensor and tensor.dtype == FLOAT32 else ()

    def changed(self, instruction: Instruction) -> Instruction:
        match instruction:
            case Launch(results=made):
                self.tensors |= {each.name: each for each in made}
            case View(tensor) | Conform(tensor) | Call(out=Tensor() as tensor):
                self.tensors[tensor.name] = tensor
            case Call("aten.convolution.default", args, results=(Result(name=name),)) if name in self.conformed and (
                found := self.convolution(*args)
            ):
                return replace(instruction, op=running.ONEDNN_CONVOLUTION, args=found)
        return instruction

    def convolution(self, x: Use, given: Any, bias: Any, *rest: Any) -> tuple[Any, ...] | None:
        """The arguments for oneDNN's convolution, or None.

        Its result is always channels-last, so the caller makes sure that a `Conform` follows.
        """
        (stride, padding, dilation, transposed, _, groups), weight, shape = rest, self.constant(given), self.shape(x)
        if weight is None or transposed or len(shape) != 4 or not all(isinstance(each, int) for each in shape):
            return None
        geometry = *(list(each) * (2 // len(each)) for each in (padding, stride, dilation)), groups
        made = running.packed_for_onednn(weight, *geometry, list(shape))
        return x, self.held(made), bias, *geometry, "none", [], ""
