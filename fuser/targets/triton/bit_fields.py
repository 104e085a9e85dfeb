"""Print a `BitField` as a Triton function."""

from __future__ import annotations

import torch

from fuser.graph.primitives.dtypes import SPELLINGS, short_name
from fuser.loops.expressions import BitField

_BIAS_BITS = {torch.float32: 0x4B000000, torch.float16: 0x6400, torch.bfloat16: 0x4300}
_IN_EACH_BYTE = 0x01010101


def function_for(field: BitField, in_assembly: bool) -> tuple[str, str]:
    """Its name and its source. Triton would take the bytes apart before it masks them, where PTX can take four."""
    name = (
        f"field_{short_name(field.dtype)}_{field.flipped}_{field.shift}_{field.mask}{'' if in_assembly else '_plain'}"
    )
    result = _in_assembly(field) if in_assembly else _in_triton(field)
    return name, f"@triton.jit\ndef {name}(byte):\n    return {result}\n"


def _in_triton(field: BitField) -> str:
    bits = f"(byte.to(tl.int32) ^ {field.flipped}) >> {field.shift} & {field.mask} | {_BIAS_BITS[field.dtype]:#x}"
    return f"({bits}).to(tl.int{8 * field.dtype.itemsize}).to({SPELLINGS[field.dtype].triton}, bitcast=True)"


def _in_assembly(field: BitField) -> str:
    """`prmt` picks four bytes from its two operands, one for each hexadecimal digit of its selector."""
    selectors = (0x7650, 0x7651, 0x7652, 0x7653) if field.dtype == torch.float32 else (0x5150, 0x5352)
    lines = [".reg .b32 t", f"mov.b32 t, ${len(selectors)}"]
    if field.flipped:
        lines.append(f"xor.b32 t, t, {field.flipped * _IN_EACH_BYTE:#x}")
    if field.shift:
        lines.append(f"shr.u32 t, t, {field.shift}")
    if field.mask != 0xFF:
        lines.append(f"and.b32 t, t, {field.mask * _IN_EACH_BYTE:#x}")
    lines += [f"prmt.b32 ${at}, t, {_BIAS_BITS[field.dtype]:#x}, {each:#x}" for at, each in enumerate(selectors)]
    assembly, constraints = f"{{ {'; '.join(lines)}; }}", "=r," * len(selectors) + "r"
    return f'tl.inline_asm_elementwise("{assembly}", "{constraints}", [byte], {SPELLINGS[field.dtype].triton}, True, 4)'
