"""Write Triton: the positions in a tile, a kernel's ops at those positions, and the function around them."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from fuser.graph.formulas import folded, to_formula
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.graph.primitives.elementwise import ELEMENTWISE, pick
from fuser.kernel import sweeps, traffic
from fuser.kernel.ir import Assert, Load, Op, Part, Ref, Scatter, Store
from fuser.kernel.traffic import Footprints
from fuser.runtime.program.code import Code
from fuser.runtime.program.records import Step
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, Indirect, Quotient
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.printer import NAME, Printer, failures_of, unique_name
from fuser.targets.triton.schedule import Dimension, Schedule

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
ATOMICS = {"sum": "add", "max": "max", "min": "min"}
DIVIDE = """@triton.jit
def divide{bits}(n, multiplier, shift):
    n = n.to(tl.uint{bits})
    return ((tl.umulhi(n, multiplier.to(tl.uint{bits})) + n) >> shift.to(tl.uint{bits})).to(tl.int{bits})
"""


class TritonWriter(Printer):
    def __init__(self, schedule: Schedule, target: str) -> None:
        super().__init__(schedule.kernel)
        self.schedule, self.target = schedule, target
        self.index_type = "i64" if schedule.wide else "i32"
        self.parallel = [d for d in schedule.dimensions if not d.reduced]
        self.reduced = [d for d in schedule.dimensions if d.reduced and d.name != "lane"]
        self.tile = [d for d in schedule.dimensions if d.block > 1]  # The others are scalars.
        self.masks: dict[Axis, str] = {}
        self.helpers: dict[str, None] = {}
        self.shares = ceildiv(self.r.axis.extent, schedule.share) if schedule.share else 1
        self.grid: list[Size] = [1, 1]
        self.temporaries = 0
        self.loaded: Counter[Load] = Counter()

    def step(self, comment: str, label: str, footprints: Footprints) -> Step:
        parameters, arguments = self.signature()
        head = f"@triton.jit\ndef {NAME}({', '.join(each.name for each in parameters)}):"
        source = "\n\n".join([IMPORTS, *self.helpers, "\n".join([head, *self.lines, ""])])
        name = unique_name(self.kernel, label, source, parameters, self.schedule.warps)
        source = f"{textwrap.indent(comment, '# ')}\n{source.replace(NAME, name)}"
        code = Code(name, self.target, source, parameters, self.schedule.warps, asserts="tl.device_assert" in source)
        grid, chip = tuple(map(to_formula, self.grid)), self.schedule.chip
        again = traffic.total(
            {op.buffer: None for op, count in self.loaded.items() if count > 1}, self.with_own(footprints)
        )
        resident = chip.resident_programs(self.schedule.warps, self.schedule.registers)
        missed = traffic.missed(again, folded("*", *grid), resident, chip.l2_bytes)
        return Step(code, grid, arguments, failures_of(self.kernel), folded("+", self.bytes_moved(footprints), missed))

    # Positions in the tile

    @property
    def r(self) -> Dimension:
        return next(d for d in self.schedule.dimensions if d.name == "r")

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
        starts = dict.fromkeys((d for d in self.parallel if not d.walked), "")
        gridded = [(d, n) for d in starts if (n := ceildiv(d.axis.extent, d.block)) != 1]
        self.grid[0] = sizes.product(count for _, count in gridded)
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
        zero = (
            "tl.full((), 0, tl.int32)" if not start or start.endswith("_start") else ""
        )  # A loop's counter is no tensor.
        self.line(f"{name} = {' + '.join(filter(None, [start, within or zero]))}")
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

    # Ops

    def effects(self, refs: Sequence[Ref]) -> None:
        """Every load comes first. Threads that hold copies of an element must all have read it before one writes."""
        self.emit(refs)
        if any(sweeps.overwrites(self.kernel, ref) for ref in refs):
            self.line("tl.debug_barrier()")
        for ref in sorted(refs, key=lambda ref: isinstance(self.kernel.body[ref], Store)):
            op, axes = self.kernel.body[ref], self.kernel.varies[ref]
            value = self.names[op.args[0]]
            if isinstance(op, Store):
                value = f"{value}.to(tl.uint8)" if op.dtype == torch.bool else value
                mask = self.mask_argument(axes, *(self.names[each] for each in op.args[1:2]))
                if isinstance(op, Scatter) and op.kind:
                    self.moved[op.buffer, False] = None
                    self.line(f'tl.atomic_{ATOMICS[op.kind]}({self.address(op, axes)}, {value}{mask}, sem="relaxed")')
                else:
                    self.line(f"tl.store({self.address(op, axes)}, {value}{mask})")
            elif isinstance(op, Assert):
                ok = f"{value} | (({mask}) == 0)" if (mask := self.mask(axes)) else value
                self.line(f"tl.device_assert({ok}, {op.failure.message!r})")

    def address(self, op: Load | Store, axes: frozenset[Axis]) -> str:
        pointer = self.pointer(op.buffer, op.buffer.name, isinstance(op, Store), op.buffer in self.schedule.aligned)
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
        self.loaded[op] += 1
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
        numerator, bits = self.index(atom.numerator), self.index_type[1:]
        if isinstance(atom.divisor, int) and atom.divisor < 1 << 31:  # Unsigned, it needs no correction for a sign.
            return self.temporary("q", f"(({numerator}).to(tl.uint{bits}) // {atom.divisor}).to(tl.int{bits})")
        self.helpers[DIVIDE.format(bits=bits)] = None
        return self.temporary("q", f"divide{bits}({numerator}, {self.reciprocal(atom.divisor)})")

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

    def bitcast(self, value: str, target: torch.dtype) -> str:
        return f"{value}.to({SPELLINGS[target].triton}, bitcast=True)"

    def compute(self, name: str, args: list[str], dtype: torch.dtype, rough: bool = False) -> str:
        op = ELEMENTWISE[name]
        self.helpers |= dict.fromkeys(filter(None, [op.triton_helper]))
        cheaper = op.rough_triton if rough and dtype == torch.float32 else None
        return (cheaper or pick(op.triton, dtype)).format(*args)
