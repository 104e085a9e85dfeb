"""Walk a rectangle of a product's rows, columns or depth, each of which may be several axes flattened into one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import KernelIR, Load, Scatter, Store
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Divide, Expr, Extent, Tile, TileAxis, greatest, least
from fuser.loops.ir import LoopKind
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis
from fuser.symbolic.sizes import Size
from fuser.targets.c.blocks import only_gathers
from fuser.targets.c.schedule import own_terms
from fuser.targets.c.scope import LaneScope


class Span(NamedTuple):
    """Some neighbouring points of `axes`, counted with the last axis fastest."""

    axes: tuple[Axis, ...]
    start: Expr
    length: Expr
    most: int  # a bound on `length`
    unit: Size = 1  # `start` is a multiple of it, and so is `length`, unless the span reaches the end.

    def part(self, build: NestBuilder, skipped: Expr, most: int) -> Span:
        start = build.let("first", self.start + skipped)
        return Span(self.axes, start, build.let("length", least(self.length - skipped, most)), most)


class BlockScope(LaneScope):
    """Some of its kernel's buffers are scratch memory, which holds only the elements from some origin on."""

    origins: Mapping[Buffer, Expr] = {}

    def load(self, op: Load) -> Expr:
        if op.buffer in self.origins:
            return self.build.read(op.buffer, self.index(op.index) - self.origins[op.buffer])
        return super().load(op)

    def store(self, op: Store, value: Expr, mask: Expr | None, tile: Tile) -> None:
        if op.buffer in self.origins:
            self.build.write(op.buffer, self.index(op.index) - self.origins[op.buffer], value, mask, tile=tile)
        else:
            super().store(op, value, mask, tile)


ScopeT = TypeVar("ScopeT", bound=BlockScope)


@contextmanager
def each_position(scope: ScopeT, span: Span) -> Iterator[tuple[ScopeT, Expr]]:
    """Gives a scope in which the span's axes have positions, and the point's number within the span."""
    build, inner = scope.build, scope.inner()
    if len(span.axes) < 2:
        with build.loop("line", 0, span.length) as number:
            for axis in span.axes:
                inner.bind(axis, build.let(str(axis), span.start + number))
            yield inner, number
        return
    counts = {axis: (str(axis), axis.extent) for axis in span.axes}
    with build.each_point("line", counts, span=(span.start, span.start + span.length)) as (point, digits):
        for axis, digit in digits.items():
            inner.bind(axis, digit)
        yield inner, point - span.start


def at_position(scope: ScopeT, axes: Sequence[Axis], position: Expr) -> ScopeT:
    """An inner scope, in which `axes` are at one of their points."""
    inner, rest = scope.inner(), position
    for axis in reversed(axes[1:]):
        quotient = scope.build.let("rest", Divide(rest, axis.extent))
        inner.bind(axis, scope.build.let(str(axis), rest - quotient * axis.extent))
        rest = quotient
    for axis in axes[:1]:
        inner.bind(axis, rest)
    return inner


@contextmanager
def each_run(scope: ScopeT, span: Span) -> Iterator[tuple[ScopeT, Expr, Expr]]:
    """Cut a span where its innermost axis starts again. Gives each run's scope, start on that axis, and length."""
    build, (*outer, innermost) = scope.build, span.axes
    if not outer:
        yield scope, span.start, span.length
        return
    length, end = innermost.extent, span.start + span.length
    first = build.let("first_run", Divide(span.start, length))
    if span.most == span.unit == length:  # Given a loop that runs once, gcc keeps the inner one's pointers in memory.
        with build.when(Extent(0) < span.length):
            yield at_position(scope, outer, first), Extent(0), Extent(length)
        return
    runs = build.let("runs", Divide(end + sizes.sub(length, 1), length) - first)
    with each_position(scope, Span(tuple(outer), first, runs, span.most)) as (run, number):
        if sizes.exact_quotient(span.unit, length) is not None:
            yield run, Extent(0), Extent(length)
            return
        before = build.let("before", (first + number) * length)
        start = build.let("run_start", greatest(span.start - before, 0))
        yield run, start, build.let("run_length", least(end - before, length) - start)


def write_rectangle(
    task: BlockScope, kernel: KernelIR, outer: Span, inner: Span, origins: Mapping[Buffer, Expr]
) -> None:
    """Do the effects of a pointwise `kernel`, with vectors along `inner`. `task` places its other axes."""
    inner = inner._replace(axes=inner.axes or (Axis(-1, 1),))
    innermost = inner.axes[-1]
    scope = task.for_kernel(replace(kernel, axes=(*(axis for axis in kernel.axes if axis != innermost), innermost)))
    scope.origins, effects = origins, kernel.effects
    may_collide = any(isinstance(op, Scatter) and innermost not in own_terms(op.index) for op in kernel.body)
    scope.hoist(effects, out_of=(*outer.axes, *inner.axes))
    with each_position(scope, outer) as (line, _):
        line.hoist(effects, out_of=inner.axes)
        with each_run(line, inner) as (run, start, length):
            run.hoist(effects, out_of=[innermost])
            is_serial = may_collide or only_gathers(kernel, run.missing(effects), innermost)
            kind = LoopKind.SERIAL if is_serial else LoopKind.VECTOR
            with task.build.each_lane(TileAxis(str(innermost), inner.most), 0, length, kind) as lane:
                element = run.inner()
                element.bind(innermost, start + lane)
                element.perform(effects)
