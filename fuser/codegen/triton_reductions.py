"""How each reduction accumulates in Triton.

A state is a list of tiles. `step` takes in a tile of elements; `fold` reduces a tile of states to one state for each
row, and serves for the partial results of a split too; `finish` turns that state into the results.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from fuser.kernel.ir import Reduce, Ref
from fuser.ops.dtypes import SPELLINGS
from fuser.ops.reductions import REDUCTIONS

if TYPE_CHECKING:
    from fuser.codegen.triton_printer import TritonPrinter

State = list[str]


class Accumulator:
    def __init__(self, printer: TritonPrinter, op: Reduce) -> None:
        self.printer, self.kind, self.dtype = printer, op.kind, op.dtype
        self.let = printer.temporary

    @property
    def empty(self) -> State:
        return [self.printer.literal(REDUCTIONS[self.kind].identity(self.dtype), self.dtype)]

    @property
    def padding(self) -> str:
        """An element that changes nothing."""
        return self.empty[0]

    def start(self) -> State:
        zeros = f"tl.zeros({self.printer.shape()}, {SPELLINGS[self.dtype].triton})"
        return [self.let("acc", f"{zeros} + {value}") for value in self.empty]

    def step(self, state: State, x: str, mask: str | None) -> None:
        combined = self.printer.compute(REDUCTIONS[self.kind].combine, [state[0], x], self.dtype)
        self.printer.line(f"{state[0]} = {combined}")

    def reduce(self, kind: str, tile: str) -> str:
        return self.let(kind, self.printer.fold(kind, tile, self.dtype))

    def fold(self, state: State) -> State:
        return [self.reduce(self.kind, state[0])]

    def finish(self, state: State) -> State:
        return state


class Softmax(Accumulator):
    """The greatest element so far, and the sum of `exp(x - greatest)`.

    The greatest starts at the least finite float, so that `-inf` less it is `-inf` and not NaN.
    """

    @property
    def empty(self) -> State:
        return [self.printer.literal(value, self.dtype) for value in (torch.finfo(self.dtype).min, 0.0)]

    @property
    def padding(self) -> str:
        return self.printer.literal(-math.inf, self.dtype)

    def exp(self, x: str) -> str:
        return self.printer.compute("exp_nonpositive", [x], self.dtype)

    def step(self, state: State, x: str, mask: str | None) -> None:
        # Whichever of the two is smaller is scaled to the other, which takes one exponential and not two.
        greatest, total = state
        x = self.let("x", x)
        ratio = self.let("ratio", self.exp(f"tl.abs({x} - {greatest}) * -1.0"))
        self.printer.line(f"{total} = tl.where({x} > {greatest}, tl.fma({total}, {ratio}, 1.0), {total} + {ratio})")
        self.printer.line(f"{greatest} = {self.printer.compute('maximum', [greatest, x], self.dtype)}")

    def fold(self, state: State) -> State:
        greatest = self.reduce("max", state[0])
        return [greatest, self.reduce("sum", f"{state[1]} * {self.exp(f'({state[0]} - {greatest})')}")]

    def finish(self, state: State) -> State:
        """A sum of 0 means that every element was `-inf`."""
        greatest, total = state
        return [
            self.let("max", f'tl.where({total} == 0, float("-inf"), {greatest})'),
            self.let("sum", f'tl.where({total} == 0, float("nan"), {total})'),
        ]


class Moments(Accumulator):
    """A count, a mean, and the sum of squared distances from it."""

    @property
    def empty(self) -> State:
        return [self.printer.literal(0.0, self.dtype)] * 3

    def start(self) -> State:
        count = self.let("count", f"tl.zeros({self.printer.shape([self.printer.r.axis])}, tl.float32)")
        return [count, *(self.let("acc", f"tl.zeros({self.printer.shape()}, tl.float32)") for _ in range(2))]

    def step(self, state: State, x: str, mask: str | None) -> None:
        count, mean, m2 = state
        x = self.let("x", x)
        distance = self.let("distance", f"tl.where({mask}, {x} - {mean}, 0.0)" if mask else f"{x} - {mean}")
        self.printer.line(f"{count} += {f'{mask}.to(tl.float32)' if mask else 1.0}")
        self.printer.line(f"{mean} = tl.fma({distance}, 1.0 / tl.maximum({count}, 1.0), {mean})")
        self.printer.line(f"{m2} = tl.fma({distance}, {x} - {mean}, {m2})")

    def fold(self, state: State) -> State:
        counts, means, m2 = state
        counts = self.let("counts", f"tl.broadcast_to({counts}, {means}.shape)")
        count = self.reduce("sum", counts)
        mean = self.let("mean", f"{self.reduce('sum', f'{counts} * {means}')} / tl.maximum({count}, 1.0)")
        return [count, mean, self.reduce("sum", f"{m2} + {counts} * ({means} - {mean}) * ({means} - {mean})")]


def accumulator_for(printer: TritonPrinter, ref: Ref) -> Accumulator:
    op = printer.kernel.body[ref]
    assert isinstance(op, Reduce)
    return {"softmax": Softmax, "moments": Moments}.get(op.kind, Accumulator)(printer, op)
