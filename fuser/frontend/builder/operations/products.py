"""The products that tracing takes apart into `mm` and `bmm`. Each is left whole to a library, or is generated.

Eager has been shown these arguments at trial sizes only, so each function checks the sizes that must agree.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from fuser.aten.rules import Unfusible
from fuser.aten.rules.diagonals import diagonal
from fuser.aten.rules.products import mm
from fuser.aten.rules.registry import LibraryIsFaster, axis_of
from fuser.frontend.builder.operations.composites import composite
from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.graph.calls import add_call
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.graph.products import with_addend
from fuser.runtime.errors import UsageError
from fuser.symbolic import sizes

Label: TypeAlias = str | int  # a letter, or a place in an ellipsis, counted from its end


@composite("matmul", "linalg_matmul")
def matmul(b: Emitter, x: Value, y: Value, rounds_late: bool = False) -> Value:
    rows, columns = x.shape[-2:-1], y.shape[-1:] if y.rank > 1 else ()
    right = y if columns else b.reshape(y, (y.shape[0], 1))
    if right.rank == 2:  # All of x's matrices are one tall matrix.
        tall = b.reshape(x, (sizes.product(x.shape[:-1]), x.shape[-1]))
        return b.reshape(mm(b, tall, right, rounds_late=rounds_late), (*x.shape[:-1], *columns))
    left = x if rows else b.reshape(x, (1, x.shape[0]))
    batch = b.common_shape(left.shape[:-2], right.shape[:-2])
    left, right = (b.broadcast(each, (*batch, *each.shape[-2:])) for each in (left, right))
    return b.reshape(mm(b, left, right), (*batch, *rows, *columns))


@composite("linear")
def linear(b: Emitter, x: Value, weight: Value, bias: Value | None = None) -> Value:
    b.require_equal(x.shape[-1], weight.shape[-1], "the input has {} features, but the weight takes {}")
    if bias and (bias.dtype != x.dtype or bias.rank > 1 or weight.rank != 2):
        raise Unfusible("its bias is not one row, of the input's type")
    total = matmul(b, x, b.permute(weight, range(weight.rank)[::-1]), rounds_late=bias is not None)
    return with_addend(b, total, bias) if bias else total


class _Labelled(NamedTuple):
    """An operand of `einsum`, with a label for each dimension."""

    value: Value
    labels: list[Label]

    def arranged(self, b: Emitter, labels: Sequence[Label]) -> Value:
        return b.permute(self.value, [self.labels.index(label) for label in labels])


@composite("einsum")
def einsum(b: BuiltEmitter, equation: str, tensors: Sequence[Value], *, path: Any = None) -> Value:
    """Multiplies from left to right."""
    if path is not None or len({each.dtype for each in tensors}) != 1 or not tensors[0].dtype.is_floating_point:
        raise Unfusible("it is given a path, or its operands are not floats of one type")
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [_Labelled(x, _labels(text, x.rank)) for x, text in zip(tensors, given.split(","), strict=True)]
    every = [label for term in terms for label in term.labels]
    wanted = (
        wanted if arrow else "..." + "".join(sorted(x for x in every if isinstance(x, str) and every.count(x) == 1))
    )
    in_ellipsis = len({label for label in every if isinstance(label, int)})
    return _multiplied(b, terms, _labels(wanted, len(wanted.replace("...", "")) + in_ellipsis))


@composite("tensordot.default")
def tensordot(b: BuiltEmitter, x: Value, y: Value, x_dims: Sequence[int], y_dims: Sequence[int]) -> Value:
    if x.dtype != y.dtype or not x.dtype.is_floating_point:
        raise Unfusible("its operands are not floats of one type")
    shared = {axis_of(theirs, y.rank): axis_of(ours, x.rank) for ours, theirs in zip(x_dims, y_dims, strict=True)}
    terms = _Labelled(x, [*range(x.rank)]), _Labelled(y, [shared.get(axis, x.rank + axis) for axis in range(y.rank)])
    return _multiplied(b, terms, [label for term in terms for label in term.labels if label not in shared.values()])


@composite("inner")
def inner(b: BuiltEmitter, x: Value, y: Value) -> Value:
    if not (x.rank and y.rank):
        raise Unfusible("it multiplies by a single number")
    b.require_equal(x.shape[-1], y.shape[-1], "cannot multiply rows of {} by rows of {}")
    return tensordot(b, x, y, [-1], [-1])


def _labels(text: str, rank: int) -> list[Label]:
    """For example, "i...j" with four dimensions gives i, -2, -1, j."""
    before, ellipsis, after = text.partition("...")
    letters = before + after
    if not re.fullmatch("[a-zA-Z]*", letters) or len(letters) > rank:
        raise UsageError(f"the subscripts {text!r} do not fit {rank} dimensions")
    return [*before, *range(len(letters) - rank if ellipsis else 0, 0), *after]


def _multiplied(b: BuiltEmitter, terms: Sequence[_Labelled], result: Sequence[Label]) -> Value:
    """The terms' product, summed over the labels that are not in `result`. A size of 1 broadcasts."""
    terms = [_without_repeats(b, term) for term in terms]
    found: dict[Label, list[sizes.Size]] = {}
    for term in terms:
        for label, size in zip(term.labels, term.value.shape, strict=True):
            found.setdefault(label, []).append(size)
    size_of = {label: functools.reduce(b.common_size, each) for label, each in found.items()}
    total, *rest = (_Labelled(b.broadcast(x, [size_of[label] for label in labels]), labels) for x, labels in terms)
    while rest:
        following, *rest = rest
        total = _pair(b, total, following, {*result, *(label for term in rest for label in term.labels)})
    return _summed(b, total, result).arranged(b, result)


def _without_repeats(b: Emitter, term: _Labelled) -> _Labelled:
    """A label that comes twice takes a diagonal."""
    x, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        plane = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        b.require_equal(x.shape[plane[0]], x.shape[plane[1]], "a repeated subscript has sizes {} and {}")
        x = diagonal(b, x, 0, *plane)
        labels = [*(label for axis, label in enumerate(labels) if axis not in plane), repeated[0]]
    return _Labelled(x, labels)


def _summed(b: Emitter, term: _Labelled, kept: Collection[Label]) -> _Labelled:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Labelled(b.reduce("sum", term.value, axes), [x for x in term.labels if x in kept]) if axes else term


def _matrix_product(b: BuiltEmitter, left: Value, right: Value) -> Value:
    """Where a library is faster it gets only the product, which may yet turn out to be part of attention."""
    try:
        return mm(b, left, right)
    except LibraryIsFaster as refusal:
        result = b.new_buffer(left.dtype, (*left.shape[:-1], right.shape[-1]))
        operands = b.in_memory(left), b.in_memory(right)
        call = add_call(b, torch.ops.aten.matmul.default, operands, {}, [((), result)], str(refusal))
        call.attrs = {**call.attrs, "by_choice": True}
        return result


def _pair(b: BuiltEmitter, left: _Labelled, right: _Labelled, kept: set[Label]) -> _Labelled:
    left, right = _summed(b, left, {*kept, *right.labels}), _summed(b, right, {*kept, *left.labels})
    batch = [label for label in left.labels if label in right.labels and label in kept]
    depth = [label for label in left.labels if label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    size_of = dict(zip((*left.labels, *right.labels), (*left.value.shape, *right.value.shape)))

    def matrices(term: _Labelled, down: list[Label], across: list[Label]) -> Value:
        sides = (sizes.product(map(size_of.__getitem__, side)) for side in (down, across))
        return b.reshape(term.arranged(b, [*batch, *down, *across]), (*map(size_of.__getitem__, batch), *sides))

    factors = matrices(left, rows, depth), matrices(right, depth, columns)
    labels = [*batch, *rows, *columns]
    return _Labelled(
        b.reshape(_matrix_product(b, *factors) if depth else b.mul(*factors), [size_of[x] for x in labels]), labels
    )
