"""The op `linear_cross_entropy`, a chunk of rows at a time, and its derivative.

The loss is one number, so as soon as a chunk's logits are known, so are its gradients, but for one factor. Forward
therefore computes the gradients too, and the derivative only scales them. No product is done twice.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch

from fuser.aten.rules.losses import NONE, nll_loss
from fuser.aten.rules.norms import log_softmax
from fuser.aten.rules.products import product
from fuser.aten.rules.registry import Unfusible
from fuser.graph.calls import add_call
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.graph.products import with_addend
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import Size


class GradientOf(Enum):
    """An operand of the op, with the shape of its gradient."""

    INPUT = "[rows, width]"
    WEIGHT = "[classes, width]"
    BIAS = "[classes]"


class Operands(NamedTuple):
    x: Value  # a buffer, [rows, width]
    weight: Value  # a buffer, [width, classes]
    bias: Value | None  # a buffer, [classes]
    targets: Value  # [rows]
    is_picked: Value | None  # [rows]: false for the rows that are sliced off before the loss, whose targets are ignored
    ignored: Size  # the target that does not count
    is_mean: bool


@dataclass(frozen=True)
class Loss:
    value: Value
    count: Value  # of the targets that are not ignored
    is_mean: bool
    gradients: dict[GradientOf, Value]  # of the summed loss

    def derivative(self, b: Emitter, part: GradientOf, grad: Value) -> Value:
        """In float32, given the gradient of the loss. With no target counted a mean is NaN, and this is zero."""
        factor = b.div(b.widen(grad), b.maximum(self.count, 1)) if self.is_mean else b.widen(grad)
        return b.mul(b.widen(self.gradients[part]), factor)


def linear_cross_entropy(b: Emitter, given: Operands, chunks: int, wanted: Collection[GradientOf]) -> Loss:
    """`wanted` are the parts that the derivative will be asked for."""
    # Each chunk takes views of these, so that all chunks of one length share a kernel.
    all_targets, all_picked = b.store(given.targets), given.is_picked and b.store(given.is_picked)
    count = b.reduce("sum", b.cast(b.ne(given.targets, given.ignored), torch.float32), [0])
    losses, of_input, of_bias = [], [], []
    of_weight, previous = None, list[Value]()
    for start, length in _pieces(given.x.shape[0], chunks):
        # Waiting for the previous chunk keeps their kernels from fusing, which would need both chunks' logits at once.
        rows, targets = _rows(b, _after(b, given.x, previous), start, length), _rows(b, all_targets, start, length)
        logs = log_softmax(b, _logits(b, rows, given.weight, given.bias), 1)
        losses.append(b.store(nll_loss(b, logs, targets, None, NONE, given.ignored)[0]))
        previous = [losses[-1]]
        if not wanted:
            continue
        slope = _slope(b, logs, targets, given.ignored)
        if all_picked:  # A row that is not picked still goes through the products, as zeros, as it does in eager.
            slope = b.where(b.reshape(_rows(b, all_picked, start, length), [length, 1]), slope, 0.0)
        slope = b.store(b.cast(slope, rows.dtype))
        previous.append(slope)
        if GradientOf.INPUT in wanted:
            of_input.append(_product(b, slope, _transposed(b, given.weight)))
        if GradientOf.WEIGHT in wanted:
            of_weight = _product(b, _transposed(b, slope), rows, added=of_weight)
            if of_weight.op == "store":  # The next chunk's kernel reads it, and would otherwise take this product in.
                previous.append(of_weight)
        if GradientOf.BIAS in wanted:
            of_bias.append(b.store(b.reduce("sum", b.widen(slope), [0])))
            previous.append(of_bias[-1])

    gradients = {GradientOf.WEIGHT: of_weight} if of_weight else {}
    if of_input:
        gradients[GradientOf.INPUT] = b.relabel(b.concat(of_input, 0), given.x.shape)
    if of_bias:
        gradients[GradientOf.BIAS] = functools.reduce(b.add, of_bias)
    total = b.reduce("sum", b.concat(losses, 0), [0])
    return Loss(b.div(total, count) if given.is_mean else total, count, given.is_mean, gradients)


def _pieces(rows: Size, chunks: int) -> Iterator[tuple[Size, Size]]:
    """Each chunk's start and length. The last takes what is left over. With too few rows the others are empty."""
    step = sizes.floordiv(rows, chunks)
    for chunk in range(chunks):
        start = sizes.mul(step, chunk)
        yield start, step if chunk < chunks - 1 else sizes.sub(rows, start)


def _logits(b: Emitter, rows: Value, weight: Value, bias: Value | None) -> Value:
    """In float32. A float32 bias is added by the softmax's kernel, and any other before the product is rounded."""
    if bias and bias.dtype == torch.float32:
        return b.add(_product(b, rows, weight), bias)
    return b.widen(_product(b, rows, weight, added=bias))


def _slope(b: Emitter, logs: Value, targets: Value, ignored: Size) -> Value:
    """The summed loss's gradient by the logits. An ignored row is multiplied by 0, so a NaN stays, as in eager."""
    column = b.reshape(targets, [targets.shape[0], 1])
    narrowest = torch.int32 if b.facts.less(logs.shape[1], 1 << 31) else torch.int64
    is_target = b.eq(b.cast(b.positions(logs, 1), narrowest), b.cast(column, narrowest))
    return b.mul(b.sub(b.exp(logs), b.cast(is_target, logs.dtype)), b.cast(b.ne(column, ignored), logs.dtype))


def _after(b: Emitter, buffer: Value, earlier: Sequence[Value]) -> Value:
    """`buffer` itself, but what reads this runs after the ops that make the `earlier` buffers."""
    if not earlier:
        return buffer
    return b.append("view", [buffer, *earlier], [replace(buffer, base=buffer.memory)], offset=0).output


def _rows(b: Emitter, buffer: Value, start: Size, length: Size) -> Value:
    assert buffer.strides is not None
    view = Value(buffer.dtype, ShapeOrData((length, *buffer.shape[1:])), buffer.device, buffer.strides, buffer.memory)
    return b.append("view", [buffer], [view], offset=sizes.mul(start, buffer.strides[0])).output


def _transposed(b: Emitter, matrix: Value) -> Value:
    assert matrix.strides is not None
    view = Value(matrix.dtype, ShapeOrData(matrix.shape[::-1]), matrix.device, matrix.strides[::-1], matrix.memory)
    return b.append("view", [matrix], [view], offset=0).output


def _product(b: Emitter, left: Value, right: Value, added: Value | None = None) -> Value:
    """A buffer, which a kernel or a library fills."""
    origin = b.origin
    try:
        total = product(b, left, right, rounds_late=added is not None)
        return b.store(with_addend(b, total, added) if added else total)
    except Unfusible as reason:
        shape = left.shape[0], right.shape[1]
        result = Value(left.dtype, ShapeOrData(shape), left.device, sizes.contiguous_strides(shape))
        op, operands = (torch.ops.aten.addmm, [added, left, right]) if added else (torch.ops.aten.mm, [left, right])
        add_call(b, op.default, operands, {}, [((), result)], str(reason))
        return result
    finally:
        b.origin = origin
