"""Shorter ways to turn bytes into floats, on which the speed of a quantised weight depends.

A GPU converts an integer to a float at an eighth of the rate at which it adds. So a byte's bits are instead put into
the fraction of a float, four bytes at a time, and a constant is subtracted. For example, `((codes >> 4) - 8) * scales`
in bfloat16 takes under 3 instructions for an element, where the kernel's own ops take 8 and that conversion.

Every shortcut gives the very number that the kernel's own ops do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from fuser.graph.primitives import dtypes
from fuser.kernel import float8
from fuser.kernel.body import Body
from fuser.kernel.ir import Apply, Cast, Constant, KernelIR, Ref, Store
from fuser.loops.expressions import BitField, Convert, Expr, Primitive, converted
from fuser.symbolic import sizes

_BYTES = (torch.uint8, torch.int8)
_EXACT = 256  # Both half-precision types hold every whole number up to this.


class Shortcut(NamedTuple):
    uses: tuple[Ref, ...]
    expression: Callable[[Mapping[Ref, Expr]], Expr]  # given the values of those


class _SmallInteger(NamedTuple):
    """`((byte ^ flipped) >> shift & mask) + offset`, with the byte taken as unsigned."""

    byte: Ref
    flipped: int = 0
    shift: int = 0
    mask: int = 0xFF
    offset: int = 0

    def fits(self, dtype: torch.dtype) -> bool:
        low, high = (-_EXACT, _EXACT) if dtype.is_floating_point else (dtypes.lowest(dtype), dtypes.highest(dtype))
        return dtype != torch.bool and low <= self.offset and self.offset + self.mask <= high

    def as_float(self, dtype: torch.dtype) -> Shortcut:
        def expression(known: Mapping[Ref, Expr]) -> Expr:
            bias = BitField.bias_in(dtype)
            # The fraction must hold the field, and the type must hold the constant.
            is_direct = self.mask < bias and dtypes.convert(bias - self.offset, dtype) == bias - self.offset
            field = BitField(
                known[self.byte], self.flipped, self.shift, self.mask, dtype if is_direct else torch.float32
            )
            return converted(field - float(BitField.bias_in(field.dtype) - self.offset), dtype)

        return Shortcut((self.byte,), expression)


def shortcuts_of(kernel: KernelIR, converts_float8: bool) -> dict[Ref, Shortcut]:
    """For each op that has one."""
    if not any(op.dtype.itemsize == 1 and op.dtype != torch.bool for op in kernel.body):
        return {}
    finder = _FieldFinder(kernel)
    found = {ref: shortcut for ref in range(len(kernel.body)) if (shortcut := finder.shortcut(ref))}
    return found | (_float8_conversions(kernel) if converts_float8 else {})


class _FieldFinder:
    def __init__(self, kernel: KernelIR) -> None:
        self.body = kernel.body
        self.small_integer = functools.cache(self._small_integer)

    def shortcut(self, ref: Ref) -> Shortcut | None:
        op = self.body[ref]
        if op.dtype not in (torch.float32, *dtypes.HALVES):
            return None
        if small := self.small_integer(ref):
            return small.as_float(op.dtype)
        source = self.body[op.args[0]] if isinstance(op, Cast) and op.dtype in dtypes.HALVES else None
        if not (isinstance(source, Apply) and source.name == "mul" and any(map(self.small_integer, source.args))):
            return None
        # Float32 holds the product of two half-precision numbers, so rounding it is one half-precision multiplication.
        left, right = (self._in_half(arg, op.dtype) for arg in source.args)
        if left is None or right is None:
            return None
        return Shortcut(
            (*left.uses, *right.uses), lambda known: Primitive("mul", (left.expression(known), right.expression(known)))
        )

    def _in_half(self, ref: Ref, dtype: torch.dtype) -> Shortcut | None:
        """A float32 value as a number of `dtype`, if it is known to be one."""
        op = self.body[ref]
        if small := self.small_integer(ref):
            return small.as_float(dtype)
        if isinstance(op, Cast) and self.body[op.args[0]].dtype == dtype:
            return Shortcut(op.args, lambda known: known[op.args[0]])
        return None

    def _small_integer(self, ref: Ref) -> _SmallInteger | None:
        """An op as a bit field of a byte, plus a constant."""
        op, found = self.body[ref], None
        if isinstance(op, Cast):
            found = self.small_integer(op.args[0])
        elif isinstance(op, Apply) and len(op.args) == 2 and (operand := self.small_integer(op.args[0])):
            found = _applied(op.name, operand, self.body[op.args[1]])
        if found and found.fits(op.dtype):
            return found
        if op.dtype in _BYTES:  # With its sign bit flipped, a signed byte is an unsigned one less 128.
            return _SmallInteger(ref, flipped=0x80, offset=-128) if op.dtype == torch.int8 else _SmallInteger(ref)
        return None


def _applied(name: str, small: _SmallInteger, other: object) -> _SmallInteger | None:
    if not isinstance(other, Constant) or sizes.is_symbolic(other.value) or not math.isfinite(other.value):
        return None
    if (number := int(other.value)) != other.value:
        return None
    if name in ("add", "sub"):
        return small._replace(offset=small.offset + (number if name == "add" else -number))
    if name == "shift_right" and 0 <= number < 8 - small.shift and small.offset % (1 << number) == 0:
        return small._replace(shift=small.shift + number, mask=small.mask >> number, offset=small.offset >> number)
    if name == "and" and number >= 0 and small.offset % (1 << number.bit_length()) == 0:
        return small._replace(mask=small.mask & number, offset=0)
    return None


def _float8_conversions(kernel: KernelIR) -> dict[Ref, Shortcut]:
    """A kernel decodes an 8-bit float with integer ops. Write them again, to see which of its ops is their result."""
    body, moved = Body(kernel.facts), dict[Ref, Ref]()
    encoded = [ref for ref, op in enumerate(kernel.body) if op.dtype in dtypes.QUARTERS]
    for ref, op in enumerate(kernel.body if encoded else ()):
        moved[ref] = body.copy(op, moved)
    decoded = {float8.decode(body, moved[ref]): ref for ref in encoded if not isinstance(kernel.body[ref], Store)}

    def by_hardware(source: Ref) -> Shortcut:
        return Shortcut((source,), lambda known: Convert(Convert(known[source], torch.float16), torch.float32))

    return {ref: by_hardware(decoded[new]) for ref, new in moved.items() if new in decoded}
