"""What printing a kernel takes on any target: lines, scopes, parameters, indices and the order of ops."""

from __future__ import annotations

import hashlib
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from fuser.graph.formulas import folded, to_formula
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.groups.buffer import Buffer
from fuser.kernel import traffic
from fuser.kernel.ir import (
    Apply,
    Assert,
    Below,
    Bitcast,
    Cast,
    Constant,
    KernelIR,
    Load,
    Op,
    Position,
    Ref,
    Scan,
    Store,
)
from fuser.kernel.sweeps import RowSweep, in_loop
from fuser.kernel.traffic import Footprints
from fuser.loops.buckets import Questions
from fuser.runtime.errors import CompilerError
from fuser.runtime.program.code import Parameter
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Failure, Step
from fuser.symbolic import sizes
from fuser.symbolic.index import Atom, Axis, Index, Indirect, Quotient, flatten
from fuser.symbolic.sizes import Size

NAME = "KERNEL_NAME"  # stands in until the source is whole, since the name ends in its digest


def failures_of(kernel: KernelIR) -> tuple[Failure, ...]:
    return tuple(dict.fromkeys(op.failure for op in kernel.body if isinstance(op, Assert)))


def unique_name(kernel: KernelIR, variant: str, *content: object) -> str:
    return f"{kernel.name}_{variant}_{hashlib.sha256(repr(content).encode()).hexdigest()[:8]}"


class Printer:
    """A function takes only the parameters that it uses; each remembers the formula that supplies it."""

    index_type: str
    shares: Size = 1  # how many programs or tasks share a row

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.depth = 1
        self.names: ChainMap[Hashable, str] = ChainMap()  # of ops by ref, and of atoms
        self.workspaces: dict[Buffer, Size] = {}
        self.moved: dict[tuple[Buffer, bool], None] = {}  # the buffers that it reads, and those that it writes
        self.parameters: dict[Hashable, tuple[Parameter, Formula]] = {}

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def scope(self, opening: str, closing: str = "") -> Iterator[None]:
        self.line(opening)
        self.depth, self.names = self.depth + 1, self.names.new_child()
        yield
        self.depth, self.names = self.depth - 1, self.names.parents
        if closing:
            self.line(closing)

    def signature(self) -> tuple[tuple[Parameter, ...], tuple[Formula, ...]]:
        ordered = sorted(self.parameters.values(), key=lambda each: (each[0].type[0] != "*", each[0].name))
        return tuple(each for each, _ in ordered), tuple(formula for _, formula in ordered)

    def scalar(self, formula: Formula, type_: str) -> str:
        name = f"n{sum(each.type[0] != '*' for each, _ in self.parameters.values())}"
        return self.parameters.setdefault((formula, type_), (Parameter(name, type_), formula))[0].name

    def pointer(self, buffer: Buffer, formula: Formula, writes: bool, aligned: bool = False) -> str:
        self.moved[buffer, writes] = None
        if buffer.workspace:
            self.workspaces[buffer] = self.kernel.elements[buffer]
        self.parameters[buffer.name] = Parameter(buffer.name, f"*{SPELLINGS[buffer.dtype].signature}", aligned), formula
        return buffer.name

    def with_own(self, footprints: Footprints) -> Footprints:
        own = {each: folded("*", to_formula(size), each.dtype.itemsize) for each, size in self.workspaces.items()}
        return {**footprints, **own}

    def bytes_moved(self, footprints: Footprints) -> Formula:
        return traffic.total((buffer for buffer, _ in self.moved), self.with_own(footprints))

    def size(self, size: Size) -> str:
        """A constant factor stays in the source, where the target's compiler can see the divisibility."""
        if isinstance(size, int):
            return str(size) if abs(size) < 1 << 31 else self.scalar(size, self.index_type)
        factor = sizes.constant_factor(size)
        name = self.scalar(to_formula(sizes.floordiv(size, factor)), self.index_type)
        return name if factor == 1 else f"({name} * {self.size(factor)})"

    def reciprocal(self, divisor: Size) -> str:
        """The multiplier and the shift that stand in for a division."""
        formulas = ("multiplier", to_formula(divisor), int(self.index_type[1:])), ("shift", to_formula(divisor))
        return ", ".join(self.scalar(each, self.index_type) for each in formulas)

    def atom(self, atom: Atom) -> str:
        if atom not in self.names:
            assert not isinstance(atom, Axis)
            self.names[atom] = self.indirect(atom) if isinstance(atom, Indirect) else self.quotient(atom)
        return self.names[atom]

    def index(self, index: Index) -> str:
        terms = [self.atom(atom) + ("" if step == 1 else f" * {self.size(step)}") for atom, step in index.terms]
        return " + ".join([*terms, self.size(index.constant)] if index.constant != 0 or not terms else terms)

    def emit(self, roots: Iterable[Ref]) -> None:
        """Print the values among `roots`, and all that they or the effects among them need."""
        for ref in self.kernel.needed_for(roots, self.names.__contains__):
            if not isinstance(op := self.kernel.body[ref], Store | Assert):
                self.define(ref, self.expression(op))

    def invariants(self, each: RowSweep) -> list[Ref]:
        """What a pass needs that is the same at all of its elements, and so is printed before its loop."""
        needed = self.kernel.needed_for(each.roots, self.names.__contains__)
        return [ref for ref in needed if not in_loop(self.kernel, ref) and ref not in each.reductions]

    def scans_in(self, each: RowSweep) -> list[Scan]:
        ops = (self.kernel.body[ref] for ref in self.kernel.needed_for(each.roots, self.names.__contains__))
        return [op for op in ops if isinstance(op, Scan)]

    def place_of_partial(self, workspace: Buffer, share: str, parallel: Sequence[Axis]) -> str:
        rows = sizes.product(axis.extent for axis in parallel)
        self.workspaces[workspace] = sizes.mul(self.shares, rows)
        return f"{share} * {self.size(rows)} + {self.index(flatten(parallel))}"

    def expression(self, op: Op) -> str:
        args = [self.names[ref] for ref in op.args]
        match op:
            case Constant() if sizes.is_symbolic(op.value):
                formula = to_formula(op.value)
                converts = op.dtype.is_floating_point and dtypes.of_scalar(op.value) == torch.int64
                return self.scalar(("float", formula) if converts else formula, SPELLINGS[op.dtype].signature)
            case Constant():
                return self.literal(op.value, op.dtype)
            case Position():
                return self.position(op.index)
            case Below():
                return f"{self.index(op.index)} < {self.size(op.limit)}"
            case Load():
                return self.load(op)
            case Cast():
                return self.cast(args[0], self.kernel.body[op.args[0]].dtype, op.dtype)
            case Bitcast():
                return args[0] if op.dtype.itemsize == 1 else self.bitcast(args[0], op.dtype)
            case Scan():
                return self.scan(op)
            case Apply():
                return self.compute(op.name, args, self.kernel.body[op.args[-1]].dtype, op.rough)
        raise CompilerError(f"{self.kernel.name} uses {op} before its pass")

    # What each target spells in its own way

    def closed(self, running: Step, closing: Step) -> list[Step]:
        """The launch that leaves the last partial results, and the one that combines them."""
        return [running, closing]

    def joined(self, first: Step, second: Step, ask: Questions) -> list[Step]:
        """The launches of two kernels, of which the second needs all of the first's results."""
        return [first, second]

    def whole(self) -> None:
        """Print a function that does all the work of its rows."""
        raise NotImplementedError

    def stage(self, finished: Sequence[RowSweep], running: RowSweep | None) -> None:
        """Print one launch of a split kernel. Partial results are combined in a fixed order, by whoever needs them."""
        raise NotImplementedError

    def step(self, comment: str, label: str, footprints: Footprints) -> Step:
        """The finished function, and how to launch it."""
        raise NotImplementedError

    def define(self, ref: Ref, expression: str) -> None:
        raise NotImplementedError

    def indirect(self, atom: Indirect) -> str:
        raise NotImplementedError

    def quotient(self, atom: Quotient) -> str:
        raise NotImplementedError

    def literal(self, value: float, dtype: torch.dtype) -> str:
        raise NotImplementedError

    def position(self, index: Index) -> str:
        raise NotImplementedError

    def load(self, op: Load) -> str:
        raise NotImplementedError

    def cast(self, value: str, source: torch.dtype, target: torch.dtype) -> str:
        raise NotImplementedError

    def bitcast(self, value: str, target: torch.dtype) -> str:
        """Between float32 and int32."""
        raise NotImplementedError

    def scan(self, op: Scan) -> str:
        raise NotImplementedError

    def compute(self, name: str, args: list[str], dtype: torch.dtype, rough: bool = False) -> str:
        raise NotImplementedError
