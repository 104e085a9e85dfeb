"""How each reduction accumulates in Triton.

A state is a list of tiles. `step` takes in a tile of elements; `fold` reduces a tile of states to one state for each
row, and serves for the partial results of a split too; `finish` turns that state into the results.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.kernel.ir import Op, Partial, Reduce, Scan

if TYPE_CHECKING:
    from fuser.targets.triton.printer import TritonPrinter

State = list[str]


class Accumulator:
    def __init__(self, printer: TritonPrinter, op: Reduce | Scan | Partial) -> None:
        self.printer, self.kind, self.dtype = printer, op.kind, op.dtype
        self.let = printer.temporary
        last = printer.schedule.dimensions[-1]
        is_summed = last.reduced and last.axis not in (op.index.axes if isinstance(op, Partial) else ())
        self.lanes = last.block if is_summed else 1  # that a thread reduces by itself

    @property
    def empty(self) -> State:
        return [self.printer.literal(REDUCTIONS[self.kind].identity(self.dtype), self.dtype)]

    @property
    def padding(self) -> str:
        """An element that changes nothing."""
        return self.empty[0]

    def start(self) -> State:
        axes = [d.axis for d in (self.printer.tile[:-1] if self.lanes > 1 else self.printer.tile)]
        zeros = f"tl.zeros({self.printer.shape(axes)}, {SPELLINGS[self.dtype].triton})"
        return [self.let("acc", f"{zeros} + {value}") for value in self.empty]

    def of_lanes(self, kind: str, tile: str) -> str:
        """Reducing each thread's vector first takes no more arithmetic, and far fewer registers."""
        if self.lanes > 1:
            tile = self.printer.reduce(kind, tile, self.dtype, len(self.printer.tile) - 1, keep=True)
        return self.let("x", tile)

    def step(self, state: State, x: str, mask: str | None) -> None:
        operands = [state[0], self.of_lanes(self.kind, x)]
        combined = self.printer.compute(REDUCTIONS[self.kind].combine, operands, self.dtype)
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
        greatest, total = state
        x = self.let("x", x)
        new = self.let("max", self.printer.compute("maximum", [greatest, self.of_lanes("max", x)], self.dtype))
        if self.lanes > 1:
            added = self.of_lanes("sum", self.exp(f"({x} - {new})"))
            self.printer.line(f"{total} = tl.fma({total}, {self.exp(f'({greatest} - {new})')}, {added})")
        else:  # Whichever of the two is smaller is scaled to the other, which takes one exponential and not two.
            ratio = self.let("ratio", self.exp(f"tl.abs({x} - {greatest}) * -1.0"))
            self.printer.line(f"{total} = tl.where({x} > {greatest}, tl.fma({total}, {ratio}, 1.0), {total} + {ratio})")
        self.printer.line(f"{greatest} = {new}")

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
    """A count, a mean, and the sum of squared distances from it.

    Every sum is of distances from a nearby value, and never of the elements, so that constant data gives exact results.
    """

    @property
    def empty(self) -> State:
        return [self.printer.literal(0.0, self.dtype)] * 3

    def step(self, state: State, x: str, mask: str | None) -> None:
        """A thread's vector is taken in as one sample, of weight `lanes`, with its own spread."""
        count, mean, m2 = state
        x, weight = self.let("x", x), float(self.lanes)
        centre = x
        if self.lanes > 1:
            nothing = self.printer.literal(-0.0, self.dtype)  # Adding it changes no number, so it costs nothing.
            first = self.of_lanes("sum", f"tl.where(lane == 0, {x}, {nothing})")
            offsets = self.let("offset", f"{x} - {first}")
            total = self.of_lanes("sum", offsets)
            centre = self.let("centre", f"tl.fma({total}, {1 / weight}, {first})")
            squares = self.of_lanes("sum", f"{offsets} * {offsets}")
            self.printer.line(f"{m2} += tl.fma({total}, {total} * {-1 / weight}, {squares})")
        pull = self.let("pull", f"({centre} - {mean}) * {weight}")
        pull = self.let("pull", f"tl.where({mask}, {pull}, 0.0)") if mask else pull
        self.printer.line(f"{count} += {f'tl.where({mask}, {weight}, 0.0)' if mask else weight}")
        self.printer.line(f"{mean} += {pull} / tl.maximum({count}, 1.0)")
        self.printer.line(f"{m2} = tl.fma({pull}, {centre} - {mean}, {m2})")

    def fold(self, state: State) -> State:
        counts, means, m2 = state
        count = self.reduce("sum", counts)
        divisor = self.let("count", f"tl.maximum({count}, 1.0)")
        estimate = self.let("mean", f"{self.reduce('sum', f'{counts} * {means}')} / {divisor}")
        mean = self.let("mean", f"{estimate} + {self.reduce('sum', f'{counts} * ({means} - {estimate})')} / {divisor}")
        return [count, mean, self.reduce("sum", f"{m2} + {counts} * ({means} - {mean}) * ({means} - {mean})")]


def accumulator_for(printer: TritonPrinter, op: Op) -> Accumulator:
    assert isinstance(op, Reduce | Scan | Partial)
    return {"softmax": Softmax, "moments": Moments}.get(op.kind, Accumulator)(printer, op)
