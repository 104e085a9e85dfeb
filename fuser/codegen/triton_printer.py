"""Print a scheduled kernel as Triton."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch

from fuser.codegen.printer import NAME, Printer, failures_of, unique_name
from fuser.codegen.triton_reductions import accumulator_for
from fuser.codegen.triton_schedule import Dimension, Schedule
from fuser.formulas import to_formula
from fuser.kernel import passes
from fuser.kernel.ir import Buffer, Check, Load, Op, Part, Ref, Store
from fuser.kernel.passes import Pass
from fuser.ops import dtypes
from fuser.ops.dtypes import SPELLINGS
from fuser.ops.elementwise import ELEMENTWISE, pick
from fuser.ops.reductions import REDUCTIONS
from runtime.code import Code
from runtime.program import Step, Tensor, Variant
from symbolic import sizes
from symbolic.index import Axis, Index, Indirect, Quotient, flatten
from symbolic.sizes import Size, ceildiv

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"


def triton_variant(schedule: Schedule | None, target: str, device: torch.device, comment: str) -> Variant:
    if schedule is None:
        return Variant(())
    if schedule.share is None:
        printer = TritonPrinter(schedule)
        printer.whole()
        return Variant((printer.step(target, comment, schedule.label),))
    steps, workspaces = [], {}
    for number, (finished, running) in enumerate(passes.stages_of(schedule.kernel)):
        printer = TritonPrinter(schedule)
        printer.stage(finished, running)
        steps.append(printer.step(target, comment, f"{schedule.label}_stage{number}"))
        size = to_formula(sizes.mul(printer.shares, sizes.product(d.axis.extent for d in printer.parallel)))
        workspaces |= {each: Tensor(each.name, each.dtype, (size,), (1,), device) for each in printer.workspaces}
    return Variant(tuple(steps), tuple(workspaces.values()))


class TritonPrinter(Printer):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.kernel)
        self.schedule = schedule
        self.index_type = "i64" if schedule.wide else "i32"
        self.parallel = [d for d in schedule.dimensions if not d.reduced]
        self.tile = [d for d in schedule.dimensions if d.block > 1]  # The others are scalars.
        self.masks: dict[Axis, str] = {}
        self.helpers: dict[str, None] = {}
        self.workspaces: list[Buffer] = []
        self.grid: list[Size] = [1, 1]
        self.temporaries = 0

    def step(self, target: str, comment: str, label: str) -> Step:
        parameters, arguments = self.signature()
        head = f"@triton.jit\ndef {NAME}({', '.join(each.name for each in parameters)}):"
        source = "\n\n".join([IMPORTS, *self.helpers, "\n".join([head, *self.lines, ""])])
        name = unique_name(self.kernel, label, source, parameters, self.schedule.warps)
        source = f"{textwrap.indent(comment, '# ')}\n{source.replace(NAME, name)}"
        code = Code(name, target, source, parameters, self.schedule.warps, asserts="tl.device_assert" in source)
        return Step(code, tuple(map(to_formula, self.grid)), arguments, failures_of(self.kernel))

    # The two kinds of function

    def whole(self) -> None:
        """Each program does all the work of its rows."""
        self.open_program()
        if not self.schedule.looped and self.kernel.reduced:
            self.open_dimension(self.r, "")
        for each in passes.passes_of(self.kernel):
            if self.schedule.looped:
                self.finish_reductions(self.loop(each, "0", self.size(self.r.axis.extent)))
            else:
                self.emit(arg for ref in each.reductions for arg in self.kernel.body[ref].args)
                self.finish_reductions({ref: [self.reduction_operand(ref)] for ref in each.reductions})
                self.effects(each.effects)
        self.effects(passes.closing_effects(self.kernel))

    def stage(self, finished: Sequence[Pass], running: Pass | None) -> None:
        """One launch of a split kernel. Partial results are combined in a fixed order, by whoever needs them."""
        self.open_program()
        self.combine_partials([ref for each in finished for ref in each.reductions])
        if running:
            self.grid[1], share = self.shares, self.size(self.schedule.share)
            self.line(f"share = {self.widened('tl.program_id(1)')}")
            end = f"tl.minimum((share + 1) * {share}, {self.size(self.r.axis.extent)})"
            for ref, state in self.loop(running, f"share * {share}", end).items():
                parts = accumulator_for(self, ref).fold(state)
                for pointer, part in zip(self.partials(ref, len(parts), "share"), parts):
                    self.line(f"tl.store({pointer}, {part}{self.mask_argument(self.parallel_axes)})")
        if (not running or not running.reductions) and (closing := passes.closing_effects(self.kernel)):
            with self.scope("if share == 0:") if running else nullcontext():
                self.effects(closing)

    # Positions in the tile

    @property
    def r(self) -> Dimension:
        return next(d for d in self.schedule.dimensions if d.name == "r")

    @property
    def shares(self) -> Size:
        return ceildiv(self.r.axis.extent, self.schedule.share)

    @property
    def parallel_axes(self) -> list[Axis]:
        return [d.axis for d in self.parallel]

    def widened(self, integer: str) -> str:
        return f"{integer}.to(tl.int64)" if self.schedule.wide else integer

    def spread(self, value: str, over: Sequence[Dimension]) -> str:
        """Give a value, which has the tile's dimensions `over`, all of them."""
        if not over or len(over) == len(self.tile):
            return value
        return f"{value}[{', '.join(':' if d in over else 'None' for d in self.tile)}]"

    def open_program(self) -> None:
        gridded = [(d, n) for d in self.parallel if (n := ceildiv(d.axis.extent, d.block)) != 1]
        self.grid[0] = sizes.product(count for _, count in gridded)
        starts = dict.fromkeys(self.parallel, "")
        if gridded:
            self.line(f"program = {self.widened('tl.program_id(0)')}")
        for position, (dimension, count) in reversed(list(enumerate(gridded))):
            starts[dimension] = f"{dimension.name}_block" if position else "program"
            if position:
                self.line(f"{dimension.name}_block = program % {self.size(count)}")
                self.line(f"program = program // {self.size(count)}")
        for dimension, start in starts.items():
            self.open_dimension(
                dimension, start and (start if dimension.block == 1 else f"{start} * {dimension.block}")
            )
        for dimension in self.schedule.dimensions:
            if dimension.reduced and dimension.name == "lane":
                self.open_dimension(dimension, "")

    def open_dimension(self, dimension: Dimension, start: str) -> None:
        name, axis, block = dimension.name, dimension.axis, dimension.block
        if axis.extent == 1 and block == 1:
            return
        within = self.spread(self.widened(f"tl.arange(0, {block})"), [dimension]) if block > 1 else ""
        self.line(f"{name} = {' + '.join(filter(None, [start, within])) or 'tl.full((), 0, tl.int32)'}")
        self.names[axis] = name
        is_whole = sizes.exact_quotient(axis.extent, block) is not None
        if not (is_whole and (start or axis.extent == block)):
            self.masks[axis] = f"{name}_mask"
            self.line(f"{name}_mask = {name} < {self.size(axis.extent)}")

    def mask(self, axes: Iterable[Axis], *more: str) -> str:
        return " & ".join([*(mask for axis, mask in self.masks.items() if axis in axes), *more])

    def mask_argument(self, axes: Iterable[Axis], *more: str) -> str:
        return f", {mask}" if (mask := self.mask(axes, *more)) else ""

    def shape(self, axes: Iterable[Axis] | None = None) -> str:
        return f"[{', '.join(str(d.block if axes is None or d.axis in axes else 1) for d in self.tile)}]"

    def temporary(self, prefix: str, expression: str) -> str:
        self.temporaries += 1
        self.line(f"{prefix}{self.temporaries} = {expression}")
        return f"{prefix}{self.temporaries}"

    # Reductions

    def fold(self, kind: str, value: str, dtype: torch.dtype) -> str:
        """Reduce a whole tile over its reduced dimensions, the innermost first since a thread holds those."""
        for position, dimension in reversed(list(enumerate(self.tile))):
            if dimension.reduced and kind == "sum":
                value = f"tl.sum({value}, {position})"
            elif dimension.reduced:
                combine = f"{kind}_{dtypes.short_name(dtype)}"
                result = self.compute(REDUCTIONS[kind].combine, ["a", "b"], dtype)
                self.helpers[f"@triton.jit\ndef {combine}(a, b):\n    return {result}\n"] = None
                value = f"tl.reduce({value}, {position}, {combine})"
        return self.spread(value, [d for d in self.tile if not d.reduced])

    def reduction_operand(self, ref: Ref) -> str:
        """As a whole tile, with no trace of the lanes past the end."""
        (operand,) = self.kernel.body[ref].args
        value, axes = self.names[operand], self.kernel.varies[operand]
        if any(d.axis not in axes for d in self.tile):
            value = f"tl.broadcast_to({value}, {self.shape()})"
        mask = self.masks.get(self.r.axis)
        return f"tl.where({mask}, {value}, {accumulator_for(self, ref).padding})" if mask else value

    def loop(self, each: Pass, start: str, end: str) -> dict[Ref, list[str]]:
        """Returns each reduction's accumulators."""
        self.emit(self.invariants(each))
        states = {ref: accumulator_for(self, ref).start() for ref in each.reductions}
        with self.scope(f"for r_start in range({start}, {end}, {self.r.block}):"):
            self.open_dimension(self.r, "r_start")
            self.emit(arg for ref in each.reductions for arg in self.kernel.body[ref].args)
            for ref, state in states.items():
                accumulator_for(self, ref).step(state, self.reduction_operand(ref), self.masks.get(self.r.axis))
            self.effects(each.effects)
        self.masks.pop(self.r.axis, None)
        return states

    def finish_reductions(self, states: dict[Ref, list[str]]) -> None:
        for ref, state in states.items():
            accumulator = accumulator_for(self, ref)
            parts = accumulator.finish(accumulator.fold(state))
            self.names[ref] = parts[0]
            self.names.update({(ref, position): part for position, part in enumerate(parts)})

    def partials(self, ref: Ref, count: int, share: str) -> list[str]:
        buffers = [Buffer(f"partial{ref}{position}", self.kernel.body[ref].dtype) for position in range(count)]
        self.workspaces += buffers
        row = self.size(sizes.product(axis.extent for axis in self.parallel_axes))
        offset = f"{share} * {row} + {self.index(flatten(self.parallel_axes))}"
        return [f"{self.pointer(each, each.name, aligned=True)} + ({offset})" for each in buffers]

    def combine_partials(self, reductions: Sequence[Ref]) -> None:
        if not reductions:
            return
        self.line(f"shares = {self.spread(f'tl.arange(0, {self.schedule.most_shares})', [self.r])}")
        self.line(f"shares_mask = shares < {self.size(self.shares)}")
        states = {}
        for ref in reductions:
            empty = accumulator_for(self, ref).empty
            mask = self.mask(self.parallel_axes, "shares_mask")
            pointers = self.partials(ref, len(empty), "shares")
            states[ref] = [
                self.temporary("part", f"tl.load({p}, {mask}, {other})") for p, other in zip(pointers, empty)
            ]
        self.finish_reductions(states)

    # Ops

    def effects(self, refs: Sequence[Ref]) -> None:
        """Every load comes first. Threads that hold copies of an element must all have read it before one writes."""
        self.emit(refs)
        if any(passes.overwrites(self.kernel, ref) for ref in refs):
            self.line("tl.debug_barrier()")
        for ref in sorted(refs, key=lambda ref: isinstance(self.kernel.body[ref], Store)):
            op, axes = self.kernel.body[ref], self.kernel.varies[ref]
            value = self.names[op.args[0]]
            if isinstance(op, Store):
                value = f"{value}.to(tl.uint8)" if op.dtype == torch.bool else value
                self.line(f"tl.store({self.address(op, axes)}, {value}{self.mask_argument(axes)})")
            elif isinstance(op, Check):
                ok = f"{value} | (({mask}) == 0)" if (mask := self.mask(axes)) else value
                self.line(f"tl.device_assert({ok}, {op.failure.message!r})")

    def address(self, op: Load | Store, axes: frozenset[Axis]) -> str:
        pointer = self.pointer(op.buffer, op.buffer.name, op.buffer in self.schedule.aligned)
        pointer = pointer if op.index == Index() else f"{pointer} + ({self.index(op.index)})"
        missing = axes - self.kernel.along(op.index)
        return (
            f"tl.broadcast_to({pointer}, {self.shape(axes)})" if any(d.axis in missing for d in self.tile) else pointer
        )

    def load(self, op: Load) -> str:
        if op.buffer.by_value:
            passed = dtypes.wide(op.dtype) if op.dtype.is_floating_point else torch.int64
            return self.cast(self.scalar(("item", op.buffer.name), SPELLINGS[passed].signature), passed, op.dtype)
        axes = self.kernel.along(op.index).union(*(self.kernel.varies[ref] for ref in op.args))
        loaded = f"tl.load({self.address(op, axes)}{self.mask_argument(axes, *(self.names[ref] for ref in op.args))})"
        return f"{loaded} != 0" if op.dtype == torch.bool else loaded

    def expression(self, op: Op) -> str:
        return self.names[op.args[0], op.position] if isinstance(op, Part) else super().expression(op)

    def define(self, ref: Ref, expression: str) -> None:
        self.line(f"v{ref} = {expression}")
        self.names[ref] = f"v{ref}"

    def indirect(self, atom: Indirect) -> str:
        value = self.names[atom.value]
        return value if self.schedule.wide else self.temporary("j", f"{value}.to(tl.int32)")

    def quotient(self, atom: Quotient) -> str:
        numerator = f"({self.index(atom.numerator)})"
        if self.schedule.wide:
            return self.temporary("q", f"{numerator} // {self.size(sizes.maximum(atom.divisor, 1))}")
        if isinstance(atom.divisor, int):
            return self.temporary("q", f"({numerator}.to(tl.uint32) // {atom.divisor}).to(tl.int32)")
        multiplier, shift = (self.scalar((part, to_formula(atom.divisor)), "i32") for part in ("multiplier", "shift"))
        self.helpers[DIVIDE] = None
        return self.temporary("q", f"divide({numerator}, {multiplier}, {shift})")

    def literal(self, value: float, dtype: torch.dtype) -> str:
        if value == 0 and math.copysign(1, value) < 0:  # Triton reads -0.0 as 0.0.
            return f"tl.full((), -{1 << 31}, tl.int32).to(tl.float32, bitcast=True).to({SPELLINGS[dtype].triton})"
        number = repr(int(value) if dtype == torch.bool else value) if math.isfinite(value) else f'float("{value}")'
        if dtype in dtypes.HALVES:
            return f"tl.full((), {number}, tl.float32).to({SPELLINGS[dtype].triton})"
        return f"tl.full((), {number}, {SPELLINGS[dtype].triton})"

    def position(self, index: Index) -> str:
        return f"({self.index(index)}).to(tl.int64)"

    def cast(self, value: str, source: torch.dtype, target: torch.dtype) -> str:
        return f"{value} != 0" if target == torch.bool else f"{value}.to({SPELLINGS[target].triton})"

    def compute(self, name: str, args: list[str], dtype: torch.dtype, rough: bool = False) -> str:
        op = ELEMENTWISE[name]
        use_rough = rough and op.rough_triton and dtype == torch.float32
        return (op.rough_triton if use_rough else pick(op.triton, dtype)).format(*args)  # type: ignore[union-attr]


DIVIDE = """@triton.jit
def divide(n, multiplier, shift):
    n = n.to(tl.uint32)
    return ((tl.umulhi(n, multiplier.to(tl.uint32)) + n) >> shift.to(tl.uint32)).to(tl.int32)
"""
