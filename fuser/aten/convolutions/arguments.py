"""A convolution's arguments in one form, however its call spells them, and what eager demands of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fuser.graph.calls import arguments_of
from fuser.graph.ir import Node, Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

_OPS = re.compile(r"aten\.(convolution|conv\dd|conv_transpose\dd)\.(default|input|padding)")


class Dimension(NamedTuple):
    """One of those that windows slide along."""

    given: Size  # the image's size
    made: Size  # the result's
    taps: Size  # the weight's
    stride: Size
    dilation: Size
    before: Size  # padding. A transposed convolution takes it off its result.
    after: Size
    extra: Size  # a transposed convolution's `output_padding`

    @property
    def span(self) -> Size:
        """From a window's first element to its last."""
        return sizes.add(sizes.mul(sizes.sub(self.taps, 1), self.dilation), 1)


class Demand(NamedTuple):
    """That `low <= high`. The message has a `{}` for each."""

    low: Size
    high: Size
    message: str


@dataclass(frozen=True)
class Convolution:
    image: Value  # [batch, channels, ...], or with no batch
    weight: Value  # [results' channels, a group's channels, ...], or the other way round if it is transposed
    bias: Value | None
    result: Value
    dimensions: tuple[Dimension, ...]
    groups: Size
    is_transposed: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.image.dtype

    @property
    def batch(self) -> Size:
        return self.image.shape[0] if self.image.rank == self.weight.rank else 1

    @property
    def inputs(self) -> Size:
        """The channels that one group reads."""
        return self._of_a_group(0) if self.is_transposed else self.weight.shape[1]

    @property
    def outputs(self) -> Size:
        """The channels that one group makes."""
        return self.weight.shape[1] if self.is_transposed else self._of_a_group(0)

    def _of_a_group(self, dim: int) -> Size:
        return sizes.floordiv(self.weight.shape[dim], self.groups)

    @property
    def taps(self) -> Size:
        return sizes.product(self.weight.shape[2:])

    @property
    def is_padded(self) -> bool:
        return any((each.before, each.after) != (0, 0) for each in self.dimensions)

    def demands(self) -> Iterator[Demand]:
        """Tracing lets some of these pass."""
        channels = self.image.shape[-len(self.dimensions) - 1]
        whole_groups = sizes.mul(self._of_a_group(0), self.groups)
        yield from _equal(whole_groups, self.weight.shape[0], "the groups hold {} channels, and the weight has {}")
        yield from _equal(channels, sizes.mul(self.inputs, self.groups), "the channels given and taken are {} and {}")
        if self.bias:
            made = sizes.mul(self.outputs, self.groups)
            yield from _equal(self.bias.numel, made, "the bias and the result have {} and {} channels")
        for each in self.dimensions:
            for size in (each.given, each.made, each.taps, each.stride, each.dilation, self.inputs, self.outputs):
                yield Demand(1, size, "a convolution's sizes and steps must be at least {}, but one is {}")
            for size in (each.before, each.after, each.extra):
                yield Demand(0, size, "a convolution's padding must be at least {}, but is {}")
            most = sizes.sub(sizes.maximum(each.stride, each.dilation), 1)
            yield Demand(each.extra, most, "the output padding is {}, and may be at most {}")


def _equal(a: Size, b: Size, message: str) -> tuple[Demand, Demand]:
    return Demand(a, b, message), Demand(b, a, message)


def is_convolution(node: Node) -> bool:
    return node.op == "call" and bool(_OPS.fullmatch(node.attrs["op"]))


def convolution_of(call: Node) -> Convolution | None:
    """None if its arguments do not have the ranks and lengths of a convolution's."""
    name, (image, weight, bias, stride, padding, *rest) = call.attrs["op"].split(".")[1], arguments_of(call)
    extra: Any = [0]
    if name == "convolution":
        dilation, is_transposed, extra, groups = rest
    elif is_transposed := "transpose" in name:
        extra, groups, dilation = rest
    else:
        dilation, groups = rest
    rank = weight.rank - 2
    lists = stride, dilation, [0] if isinstance(padding, str) else padding, extra
    ranks = (weight.rank,) if name == "convolution" else (weight.rank, weight.rank - 1)
    if not 1 <= rank <= 3 or image.rank not in ranks or any(len(each) not in (1, rank) for each in lists):
        return None
    if (bias and bias.rank != 1) or (isinstance(groups, int) and groups < 1):
        return None
    settings: Sequence[Sequence[Size]] = [list(each) * (rank // len(each)) for each in lists]
    dimensions = []
    for given, made, taps, step, gap, before, more in zip(
        image.shape[-rank:], call.output.shape[-rank:], weight.shape[2:], *settings
    ):
        after = before
        if padding == "same":
            before = sizes.floordiv(total := sizes.mul(sizes.sub(taps, 1), gap), 2)
            after = sizes.sub(total, before)
        dimensions.append(Dimension(given, made, taps, step, gap, before, after, more))
    return Convolution(image, weight, bias, call.output, tuple(dimensions), groups, is_transposed)
