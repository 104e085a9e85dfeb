"""The kernel by which a GPU's library copies a tensor that has other strides than the model's kernels rely on.

It moves single bytes, so that one kernel serves every type and alignment. `include/gpu_calls.c` launches it.
"""

from __future__ import annotations

from fuser.runtime.program.code import Code, Parameter

LOOPS, BLOCK = 6, 1024

_START = """import triton
import triton.language as tl


@triton.jit
def strided_copy({parameters}):
    place = tl.program_id(0).to(tl.int64) * {block} + tl.arange(0, {block})
    inside = place < total
"""
_LOOP = """    target += place % count{0} * target_step{0}
    source += place % count{0} * source_step{0}
    place //= count{0}
"""
_END = "    tl.store(target, tl.load(source, inside), inside)\n"


def strided_copy(target: str) -> Code:
    """After its two addresses and the number of bytes come its loops, from the innermost."""
    numbers = ["total", *(f"{word}{loop}" for loop in range(LOOPS) for word in ("count", "target_step", "source_step"))]
    parameters = Parameter("target", "*u8"), Parameter("source", "*u8"), *(Parameter(each, "i64") for each in numbers)
    start = _START.format(parameters=", ".join(each.name for each in parameters), block=BLOCK)
    return Code("strided_copy", target, "".join([start, *map(_LOOP.format, range(LOOPS)), _END]), parameters, warps=4)
