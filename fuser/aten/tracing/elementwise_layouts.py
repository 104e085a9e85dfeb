"""Give the result of an elementwise op the strides that it has in eager.

Eager sorts a result's dimensions by the operands' strides, including those of dimensions of size 1. The tracer takes
short cuts that give another order for some broadcast operands, and other strides to dimensions of size 1, which then
mislead the next op. For example, `a - b` has the strides (1, 1, 33) if `a` is [1, 1, 33] with strides (1, 33, 1) and
`b` is [33, 1]. The tracer predicts a contiguous result.

The order is worked out from the example's sizes. It holds at other sizes because it depends only on which sizes are 1
and on how strides compare, and the tracer guards on both.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from fuser.torch_private import fakes, operators, patches

# These are marked as elementwise, but eager computes them in several steps or into memory that it has laid out first.
_NOT_ONE_LOOP = (
    "clone", "_conj_physical", "deg2rad", "equal", "hardshrink", "hardtanh", "isinf", "ldexp", "masked_fill",
    "mvlgamma", "nan_to_num", "rad2deg", "softshrink",
)  # fmt: skip
# These are one loop in eager, but are not marked as elementwise.
_UNMARKED = "floor_divide", "heaviside", "rsub"
_REVERSED = "rsub", "threshold_backward"  # Their loops take the second operand first.
_OPERANDS = "self", "other", "x", "n"  # A number with another name, such as `alpha`, is a parameter of the loop.
_CHANNELS_LAST = (1, 3, 2, 0)


class SizesAndStrides(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def is_dense_in(self, order: Sequence[int]) -> bool:
        """`order` lists the dimensions, innermost first, as everywhere in this module."""
        dense = dense_strides(self.shape, order)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense))

    def is_dense(self) -> bool:
        return self.is_dense_in(sorted(range(len(self.shape)), key=self.strides.__getitem__))

    def copied(self) -> SizesAndStrides:
        """That of `x.to(dtype)`."""
        order = _sorted_dimensions(self.shape, [self])
        return self if self.is_dense() else SizesAndStrides(self.shape, dense_strides(self.shape, order))

    def broadcast_to(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The strides, with 0 for each dimension that is added or stretched."""
        added = len(shape) - len(self.shape)
        own = zip(self.shape, self.strides, shape[added:])
        return (0,) * added + tuple(stride if size == wanted else 0 for size, stride, wanted in own)


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _sorted_dimensions(shape: tuple[int, ...], operands: Sequence[SizesAndStrides]) -> list[int]:
    """The comparison is not transitive, so the result depends on this being an insertion sort, as eager's is."""
    all_strides = [operand.broadcast_to(shape) for operand in operands]

    def is_outside(a: int, b: int) -> bool | None:
        """The first operand that can tell decides. None if none can."""
        for strides in all_strides:
            if strides[a] and strides[b]:
                if strides[a] != strides[b]:
                    return strides[a] > strides[b]
                if shape[a] > shape[b]:
                    return True
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        place = start
        for earlier in reversed(range(start)):
            answer = is_outside(order[earlier], order[place])
            if answer:
                order[earlier], order[place] = order[place], order[earlier]
                place = earlier
            elif answer is not None:
                break
    return order


def result_order(shape: tuple[int, ...], operands: Sequence[SizesAndStrides]) -> Sequence[int] | None:
    """The order of the result's dimensions. None if the result has the very strides that all operands have."""
    if all(operand.shape == shape for operand in operands):
        for order in [range(len(shape))[::-1], *([_CHANNELS_LAST] if len(shape) == 4 else [])]:
            if all(operand.is_dense_in(order) for operand in operands):
                return order
        if len(set(operands)) == 1 and operands[0].is_dense():
            return None
    return _sorted_dimensions(shape, operands)


@functools.cache
def operand_positions(op: Any) -> tuple[int, ...]:
    """The arguments that eager loops over, in its order. Empty if the op is not one such loop.

    A number in the place of an operand counts, since eager makes a 0-d tensor of it.
    """
    if not isinstance(op, fakes.OpOverload) or op.namespace != "aten":
        return ()
    name, schema = operators.names_of(op)[0], operators.schema_of(op)
    if torch.Tag.pointwise not in op.tags and name not in _UNMARKED:
        return ()
    if name in _NOT_ONE_LOOP or op is torch.ops.aten.pow.Scalar or operators.has_aliases(op):
        return ()
    positions = tuple(
        position
        for position, argument in enumerate(schema.arguments)
        if "Tensor" in str(argument.type) or (str(argument.type) == "number" and argument.name in _OPERANDS)
    )
    return positions[::-1] if name in _REVERSED else positions


def _layout_of(x: Any) -> SizesAndStrides | None:
    """In the example. None for a tensor that has no strides, no elements, or sizes that come from data."""
    if not isinstance(x, torch.Tensor):
        return SizesAndStrides((), ())
    if x.layout != torch.strided or x.is_nested:
        return None
    shape, strides = (tuple(map(fakes.example_number, numbers)) for numbers in (x.shape, x.stride()))
    return None if None in shape or None in strides or 0 in shape else SizesAndStrides(shape, strides)


def _are_converted(op: Any, operands: Sequence[Any], result: torch.Tensor) -> list[bool]:
    """Whether eager first copies each operand to the dtype that it computes in. A GPU converts as it reads."""
    is_where = op is torch.ops.aten.where.self
    if not (result.is_cpu or is_where) or (result.dtype == torch.bool and len(operands) == 1):
        return [False] * len(operands)
    is_comparison = result.dtype == torch.bool and len(operands) == 2
    common = torch.result_type(*operands) if is_comparison else result.dtype
    differs = [isinstance(x, torch.Tensor) and x.dtype != common for x in operands]
    return [False, *differs[1:]] if is_where else differs


def _eager_strides(op: Any, args: Sequence[Any], result: torch.Tensor) -> Sequence[Any] | None:
    """None if the tracer's are right, or if nothing better is known."""
    positions = operand_positions(op)
    if not positions or result.dim() < 2:
        return None
    operands = [args[position] for position in positions if position < len(args) and args[position] is not None]
    predicted, layouts = _layout_of(result), [layout for layout in map(_layout_of, operands) if layout]
    if predicted is None or len(layouts) < len(operands):
        return None
    if any(size == 1 and not isinstance(traced, int) for size, traced in zip(predicted.shape, result.shape)):
        return None  # An export's symbol may be 1 in the example and more in other calls.
    if not all(layout.is_dense() for layout in layouts):
        converted = _are_converted(op, operands, result)
        layouts = [layout.copied() if is_copied else layout for layout, is_copied in zip(layouts, converted)]
    order = result_order(predicted.shape, layouts)
    if order is not None:
        is_right = dense_strides(predicted.shape, order) == predicted.strides
        return None if is_right else dense_strides(result.shape, order)
    if layouts[0] == predicted:
        return None
    if layouts[0] == _layout_of(operands[0]):
        return operands[0].stride()
    return dense_strides(result.shape, _sorted_dimensions(predicted.shape, layouts[:1]))  # those of its copy


def laid_out_as_in_eager() -> AbstractContextManager[None]:
    return patches.strides_corrected(_eager_strides)
