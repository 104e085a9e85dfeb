"""How each kind of reduction accumulates, on any target.

A state is what is known of some elements: a sum, say, or for a softmax the greatest element and a sum of exponentials.
Each lane of a tile has a state of its own.

    state = start()                      no elements
    for each tile of elements x:
        step(state, x)
    state = fold(state, over lanes)      one state for the row; `merged` joins two, such as those of a split's shares
    results = finish(state)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import SCALAR, Expr, Lane, Literal, Primitive, Tile, converted, where

RunningState: TypeAlias = Sequence[Expr]


class Accumulator:
    """For a sum, a product, a maximum or a minimum, whose state is just the result so far."""

    def __init__(self, build: NestBuilder, kind: str, dtype: torch.dtype) -> None:
        self.build, self.kind, self.dtype = build, kind, dtype

    def number(self, value: float) -> Expr:
        return Literal(value, self.dtype)

    @property
    def empty(self) -> RunningState:
        return [self.number(REDUCTIONS[self.kind].identity(self.dtype))]

    def start(self, tile: Tile = SCALAR, alike: Tile = SCALAR, name: str = "acc") -> RunningState:
        """Variables with the lanes of both tiles. Lanes along `alike` always take in the same number of elements."""
        return [self.build.variable(name, value, tile | alike) for value in self.empty]

    def combine(self, a: Expr, b: Expr) -> Expr:
        return Primitive(REDUCTIONS[self.kind].combine, (a, converted(b, self.dtype)), carried=True)

    def step(self, state: RunningState, x: Expr, mask: Expr | None = None, vector: Tile = SCALAR) -> None:
        """Take in the elements where `mask` is true.

        The state has no lanes along `vector`, the axis that one thread holds. Reducing that first takes no more
        arithmetic, and far fewer registers. The mask is the same all along it.
        """
        self.merge(state, self.fold(self.padded([x], mask), vector))

    def take(
        self, state: RunningState, operands: Sequence[Expr], mask: Expr | None = None, vector: Tile = SCALAR
    ) -> None:
        """Take in a reduction's operands: one tile of elements, or the parts of states that were found earlier."""
        if len(operands) == 1:
            self.step(state, operands[0], mask, vector)
        else:
            self.merge(state, self.fold(self.padded(operands, mask), vector))

    def state_of(self, operands: Sequence[Expr], mask: Expr | None) -> RunningState:
        """Each lane's state, if it took in nothing but a reduction's operands."""
        return self.padded(self.single(operands[0]) if len(operands) == 1 else operands, mask)

    def single(self, x: Expr) -> RunningState:
        """The state of one element."""
        return [x]

    def padded(self, state: RunningState, mask: Expr | None) -> RunningState:
        """The empty state where `mask` is false."""
        return [where(mask, part, empty) for part, empty in zip(state, self.empty)]

    def merged(self, a: RunningState, b: RunningState) -> RunningState:
        return [self.combine(self.build.let("term", a[0]), self.build.let("term", b[0]))]

    def merge(self, state: RunningState, other: RunningState) -> None:
        self.overwrite(state, self.merged(state, other))

    def overwrite(self, state: RunningState, values: RunningState) -> None:
        for variable, value in zip(state, values):
            self.build.assign(variable, value)

    def fold(self, state: RunningState, over: Tile) -> RunningState:
        return [self.build.fold(self.kind, state[0], over)]

    def finish(self, state: RunningState) -> RunningState:
        return state


def _exp(x: Expr) -> Expr:
    return Primitive("exp_nonpositive", (x,))


def _fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return Primitive("fma", (a, b, c))


def _maximum(a: Expr, b: Expr) -> Expr:
    return Primitive("maximum", (a, b), carried=True)


class SoftmaxAccumulator(Accumulator):
    """Online softmax. The state is the greatest element so far, `top`, and the sum of `exp(x - top)`.

    `top` starts at the least finite float, so that `-inf - top` is `-inf` and not NaN.
    """

    @property
    def empty(self) -> RunningState:
        return [self.number(torch.finfo(self.dtype).min), self.number(0.0)]

    def single(self, x: Expr) -> RunningState:
        top = self.build.let("top", _maximum(self.empty[0], x))
        return [top, _exp(x - top)]

    def step(self, state: RunningState, x: Expr, mask: Expr | None = None, vector: Tile = SCALAR) -> None:
        (top, total), let = state, self.build.let
        x = let("element", where(mask, x, self.number(-math.inf)))
        new_top = let("top", _maximum(top, self.build.fold("max", x, vector)))
        if vector:
            new_total = _fma(total, _exp(top - new_top), self.build.fold("sum", _exp(x - new_top), vector))
        else:  # The smaller of `x` and `top` is scaled to the other, which takes one exponential and not two.
            ratio = let("ratio", _exp(Primitive("abs", (x - top,)) * -1.0))
            new_total = where(top < x, _fma(total, ratio, self.number(1.0)), total + ratio)
        self.overwrite([total, top], [new_total, new_top])

    def merged(self, a: RunningState, b: RunningState) -> RunningState:
        let = self.build.let
        (a_top, a_total), (b_top, b_total) = ([let("part", part) for part in state] for state in (a, b))
        top = let("top", _maximum(a_top, b_top))
        return [top, let("total", _fma(a_total, _exp(a_top - top), b_total * _exp(b_top - top)))]

    def fold(self, state: RunningState, over: Tile) -> RunningState:
        if not over:
            return state
        top = self.build.fold("max", state[0], over)
        return [top, self.build.fold("sum", state[1] * _exp(state[0] - top), over)]

    def finish(self, state: RunningState) -> RunningState:
        """A sum of 0 means that every element was `-inf`."""
        top, total = state
        is_empty = self.build.let("is_empty", total.equals(0.0))
        return [where(is_empty, self.number(-math.inf), top), where(is_empty, self.number(math.nan), total)]


class MomentsAccumulator(Accumulator):
    """Welford's method. The state is a count, a mean, and the sum of squared distances from that mean.

    Every sum is of distances from a nearby value, and never of the elements, so that constant data gives exact results.
    """

    @property
    def empty(self) -> RunningState:
        return [self.number(0.0)] * 3

    def single(self, x: Expr) -> RunningState:
        return [self.number(1.0), x, self.number(0.0)]

    def start(self, tile: Tile = SCALAR, alike: Tile = SCALAR, name: str = "acc") -> RunningState:
        """Lanes that have the same count share it, and its reciprocal too."""
        return [self.build.variable(name, self.number(0.0), each) for each in (tile, tile | alike, tile | alike)]

    def _over(self, value: Expr, count: Expr) -> Expr:
        return Primitive("div", (value, _maximum(count, self.number(1.0))), rough=True)

    def step(self, state: RunningState, x: Expr, mask: Expr | None = None, vector: Tile = SCALAR) -> None:
        """A thread's vector is taken in as one sample, with a weight and a spread of its own."""
        (count, mean, squares), build, zero = state, self.build, self.number(0.0)
        weight, centre = float(math.prod(axis.width for axis in vector)), x
        if vector:
            (axis,) = vector
            x = build.let("element", where(mask, x, zero))
            # Adding -0.0 changes no number, so this sum costs nothing.
            first = build.fold("sum", where(Lane(axis).equals(0), x, self.number(-0.0)), vector)
            offsets = build.let("offset", x - first)
            total = build.fold("sum", offsets, vector)
            centre = build.let("centre", _fma(total, self.number(1 / weight), first))
            spread = _fma(total, total * (-1 / weight), build.fold("sum", offsets * offsets, vector))
            build.assign(squares, squares + spread)
        elif mask is not None:
            centre = build.let("centre", where(mask, x, mean))
        pull = (centre - mean) * weight if vector else centre - mean
        pull = build.let("pull", where(mask if vector else None, pull, zero))
        build.assign(count, count + where(mask, self.number(weight), zero))
        build.assign(mean, _fma(pull, build.let("share_of_one", self._over(self.number(1.0), count)), mean))
        build.assign(squares, _fma(pull, centre - mean, squares))

    def merged(self, a: RunningState, b: RunningState) -> RunningState:
        let = self.build.let
        (a_count, a_mean, a_squares), (b_count, b_mean, b_squares) = ([let("part", p) for p in s] for s in (a, b))
        count, gap = let("count", a_count + b_count), let("gap", b_mean - a_mean)
        pull = let("pull", gap * self._over(b_count, count))
        mean = let("mean", where(a_count.equals(0.0), b_mean, a_mean + pull))
        return [count, mean, let("squares", _fma(pull * a_count, gap, a_squares + b_squares))]

    def fold(self, state: RunningState, over: Tile) -> RunningState:
        if not over:
            return state
        let = self.build.let
        counts, means, squares = (let("part", part) for part in state)

        def total(value: Expr) -> Expr:
            return self.build.fold("sum", value, over)

        count = total(counts)
        estimate = let("estimate", self._over(total(counts * means), count))
        mean = let("mean", estimate + self._over(total(counts * (means - estimate)), count))
        return [count, mean, total(squares + counts * (means - mean) * (means - mean))]


_SPECIAL = {"softmax": SoftmaxAccumulator, "moments": MomentsAccumulator}


def accumulator_for(build: NestBuilder, kind: str, dtype: torch.dtype) -> Accumulator:
    return _SPECIAL.get(kind, Accumulator)(build, kind, dtype)
