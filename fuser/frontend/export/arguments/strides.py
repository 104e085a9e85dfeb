"""The layouts that arguments are traced in.

A program takes any strides, and copies an argument that is not as it was traced. That is wrong only for a model that
can tell: `x.contiguous().add_(1)` writes `x` or a copy of it. Such a model is traced in several layouts.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fuser.graph.formulas import folded
from fuser.runtime.program.formula import Formula
from fuser.torch_private import operators
from fuser.torch_private.fakes import OpOverload

MAY_COPY = "contiguous", "reshape", "reshape_as", "flatten", "ravel"  # or give a view, if the strides allow


def order_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its dimensions, from the outermost in memory. Eager's results keep that order, even if the tensor has gaps.

    A dimension that repeats one element has no place in memory, and stays where it is.
    """
    dims, strides = range(tensor.dim()), tensor.stride()
    steps = [stride for size, stride in zip(tensor.shape, strides) if size > 1 and stride]
    if tensor.is_contiguous() or steps == sorted(steps, reverse=True):
        return tuple(dims)
    placed = iter(sorted((dim for dim in dims if strides[dim]), key=lambda dim: -strides[dim]))
    return tuple(next(placed) if strides[dim] else dim for dim in dims)


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...]  # the dimensions, from the outermost in memory
    gaps: tuple[int | None, ...]  # by dimension: its stride less the span of those inside it, or None if expanded

    @classmethod
    def dense_like(cls, tensor: torch.Tensor) -> Layout:
        return cls(order_of(tensor), (0,) * tensor.dim())

    @classmethod
    def contiguous(cls, rank: int, step: int = 1) -> Layout:
        """With a `step` of 2, the layout of `x[..., ::2]`."""
        return cls(tuple(range(rank)), tuple(step - 1 if dim == rank - 1 else 0 for dim in range(rank)))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        if tensor.permute(order_of(tensor)).is_contiguous():
            return cls.dense_like(tensor)
        order = tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]))
        gaps, span = dict[int, int | None](), 1
        for dim in reversed(order):
            stride = tensor.stride(dim)
            gaps[dim], span = (stride - span, stride * tensor.shape[dim]) if stride else (None, span)
        return cls(order, tuple(gaps[dim] for dim in range(tensor.dim())))

    def strides(self, shape: Sequence[Any]) -> list[Any]:
        strides, span = [0] * len(shape), 1
        for dim in reversed(self.order):
            if (gap := self.gaps[dim]) is not None:
                strides[dim] = span + gap if gap else span
                span = strides[dim] * shape[dim]
        return strides

    def condition(self, tensor: str) -> Formula:
        """Whether the tensor of that name has this layout."""
        each_fits: list[Formula] = []
        span: Formula = 1
        for dim in reversed(self.order):
            size, gap = ("size", tensor, dim), self.gaps[dim]
            stride = 0 if gap is None else folded("+", span, gap)
            each_fits.append(("or", ("<", size, 2), ("==", ("stride", tensor, dim), stride)))
            span = span if gap is None else folded("*", stride, size)
        return folded("and", *each_fits)


def layouts_for(example: torch.Tensor, name: str, only_contiguity: bool) -> list[tuple[Layout, Formula]]:
    """The layouts to trace an argument in, each with the condition under which a call uses it.

    If the model can tell only whether the argument is contiguous, one trace with gaps serves every other layout.
    """
    contiguous, own = Layout.contiguous(example.dim()), Layout.of(example)
    found = {own: own.condition(name), contiguous: contiguous.condition(name)}
    if only_contiguity and example.dim():
        other = Layout.contiguous(example.dim(), step=2)
        return [(contiguous, found[contiguous]), (other, ("not", found[contiguous]))]
    return sorted(found.items(), key=lambda each: each[0] != contiguous)


def source_of(node: Any) -> Any:
    """The node at the start of the chain of views, or possible views, that leads to this one."""
    while isinstance(op := getattr(node, "target", None), OpOverload) and node.args:
        if not any(each.alias_info for each in operators.schema_of(op).returns):
            break
        node = node.args[0]
    return source_of(node.args[0]) if op is operator.getitem and source_of(node.args[0]) is not node.args[0] else node


def seen_in(graph: fx.Graph) -> Iterator[fx.Node]:
    """The tensors that are written after an op has made either a view or a copy of them, as their strides allow."""
    viewed = set()
    for node in (each for each in graph.nodes if isinstance(each.target, OpOverload) and each.args):
        if operators.names_of(node.target)[0] in MAY_COPY:
            viewed.add(source_of(node))
        elif operators.schema_of(node.target).is_mutable and isinstance(node.args[0], fx.Node):
            yield from viewed & {source_of(node.args[0])}


def placed_in(graph: fx.Graph) -> Iterator[fx.Node]:
    """The tensors that some op counts in from the start of their storage, as `as_strided` does if given an offset."""
    for node in (each for each in graph.nodes if isinstance(each.target, OpOverload) and each.args):
        names = (each.name for each in operators.schema_of(node.target).arguments)
        given = dict(zip(names, node.args)) | node.kwargs
        if given.get("storage_offset") is not None or operators.names_of(node.target)[0] == "sym_storage_offset":
            yield source_of(node.args[0])
