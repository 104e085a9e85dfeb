"""How many registers a thread needs, judged from the kernel IR."""

from __future__ import annotations

from fuser.kernel import sweeps
from fuser.kernel.ir import Apply, KernelIR, Load, Partial

FIXED = 24  # for addresses, masks and the values in passing
BUDGET = 120  # With 128, a multiprocessor still holds the 16 warps that it takes to keep memory busy.
MOST = 255  # that a thread can have


def _words(itemsize: int) -> int:
    return max(itemsize // 4, 1)


def per_element(kernel: KernelIR, whole_rows: bool, lanes: int) -> float:
    """A thread has all its loads in flight at once. With `whole_rows`, it keeps values between sweeps.

    An element that is not part of a vector takes a whole register, and an address and a mask besides.
    """
    loads = (
        op for ref, op in enumerate(kernel.body) if isinstance(op, Load) and kernel.varies[ref] & {*kernel.axes[-1:]}
    )
    loaded = sum(op.dtype.itemsize / 4 if lanes > 1 else _words(op.dtype.itemsize) + 2 for op in loads)
    kept = sum(_words(kernel.body[ref].dtype.itemsize) for ref in sweeps.carried(kernel)) if whole_rows else 0
    summed = sum(_words(op.dtype.itemsize) for op in kernel.body if isinstance(op, Partial)) if whole_rows else 0
    draws = summed and any(isinstance(op, Apply) and op.name == "philox" for op in kernel.body)
    temporaries = (2 if draws else 0) + (1 if kept > 1 else 0)
    return max(loaded, kept, 1) + summed + temporaries


def most_elements(words: float, limit: int) -> int:
    """How many a thread can take, at `words` registers each: a power of two from 4 to `limit`."""
    return next((count for count in (32, 16, 8) if count <= limit and estimate(words, count) <= BUDGET), 4)


def estimate(words: float, elements: int) -> int:
    return FIXED + round(words * elements)
