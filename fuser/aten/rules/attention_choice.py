"""Whether `scaled_dot_product_attention` is generated or left to a library. The reason is what `explain` shows."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch

from fuser.aten.rules.product_choice import LEAST_WORK, has_matrix_units
from fuser.aten.rules.registry import Unfusible
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.graph.products import FEW_ROWS, allows_tf32
from fuser.passes.attention.derive import WIDEST
from fuser.symbolic import sizes

WIDEST_FOR_FLASH = 256
_PREFER_CUDNN = (9, 10)  # the generations of GPU on which PyTorch gives attention with a mask to cuDNN


class Library(enum.Enum):
    CPU = "PyTorch's kernel"
    FLASH = "FlashAttention"
    CUDNN = "cuDNN"
    EFFICIENT = "PyTorch's memory-efficient kernel"


class AttentionCall(NamedTuple):
    q: Value
    k: Value
    v: Value
    mask: Value | None


def likely_library(b: Emitter, call: AttentionCall) -> Library:
    """For a graph in which PyTorch has not picked one."""
    if b.for_c:
        return Library.CPU
    q = call.q
    if q.dtype not in dtypes.HALVES or q.rank != 4 or b.likely(q.shape[-1]) > WIDEST_FOR_FLASH:
        return Library.EFFICIENT
    if call.mask is None:
        return Library.FLASH
    if b.target.startswith("sm_"):
        generation = int(b.target[3:-1])
    else:
        generation = torch.cuda.get_device_capability(q.device)[0] if q.device.type == "cuda" else 0
    return Library.CUDNN if generation in _PREFER_CUDNN else Library.EFFICIENT


def check_operands(b: Emitter, call: AttentionCall) -> None:
    """Raises `Unfusible` if the options or the operands rule out a kernel."""
    if b.eager_rounding:
        raise Unfusible("eager_rounding asks for eager's very sums, which only the library gives")
    if b.products == "library":
        raise Unfusible("the options ask for the library's products")
    q, k, v, mask = call
    if any((x.dtype, x.device) != (q.dtype, q.device) for x in (k, v)) or not q.dtype.is_floating_point:
        raise Unfusible("its operands are not floats of one type on one device")
    if mask is not None and (mask.dtype not in (torch.bool, torch.float32, q.dtype) or mask.device != q.device):
        raise Unfusible("eager refuses its mask's type or device")
    if q.dtype in dtypes.QUARTERS or any(x.rank < 2 for x in (q, k, v)):
        raise Unfusible("its operands are not matrices of at least 16 bits")


def reason_to_generate(b: Emitter, call: AttentionCall, library: Library) -> str:
    """Raises `Unfusible` with the reason not to, if that is the choice."""
    check_operands(b, call)
    q, k, v, _ = call
    if any(0 in x.shape for x in (q, k, v)):
        raise Unfusible("it has no elements")
    if b.standalone:  # Heads that no attention kernel takes stay two products and a softmax.
        return "the program is to run with no PyTorch"
    if b.keeps_attention:
        raise Unfusible("sdpa_kernel chooses the library's kernel")
    if not all(1 < b.likely(x.shape[-1]) <= WIDEST for x in (q, v)):
        raise Unfusible(f"kernels take heads of 2 to {WIDEST} features")
    if b.products == "generated":
        return "the options ask for generated products"
    if isinstance(work := sizes.mul(q.numel, k.shape[-2]), int) and work < LEAST_WORK:
        raise Unfusible("it is too small to be worth a kernel")
    if library is Library.CPU:
        if b.likely(q.shape[-2]) > FEW_ROWS and has_matrix_units(q.dtype):
            raise Unfusible("the library has the processor's matrix units for this type")
        return "a kernel is faster than the library's attention, and takes in the work around it"
    if library is not Library.EFFICIENT:
        raise Unfusible(f"{library.value} serves it")
    if q.dtype not in dtypes.HALVES and not allows_tf32(q.dtype):
        raise Unfusible("a kernel has no tensor cores at this precision, and the library does")
    return f"it would go to {library.value}, which reads the whole mask and skips nothing that it hides"
