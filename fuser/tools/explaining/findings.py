"""What a report says, as plain data for both the text and the page. Every list has its costliest row first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy

from fuser.assembly.launches import PlannedLaunch, costs_of
from fuser.frontend.dynamo.aside import Cause
from fuser.fusion.plan import Fused
from fuser.graph.ir import Node
from fuser.graph.primitives.dtypes import short_name
from fuser.pipeline import Compilation
from fuser.runtime.program.code import Code
from fuser.runtime.program.formula import to_python
from fuser.runtime.program.records import Choice, Variant
from fuser.runtime.toolchain import Toolchain, resources
from fuser.symbolic import sizes
from fuser.tools.explaining import traffic


class Bucket(NamedTuple):
    conditions: tuple[str, ...]
    variant: Variant


@dataclass
class KernelRow:
    """All the launches of one kernel. `before` and `after` are the bytes moved without and with fusion.

    They are at the example's sizes, and are None where the sizes depend on data.
    """

    launch: PlannedLaunch  # the first
    compilation: Compilation
    count: int = 0
    before: int | None = 0
    after: int | None = 0
    lines: dict[str, None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.launch.kernel.name

    @property
    def buckets(self) -> list[Bucket]:
        """The kernel's buckets. For a pack they are followed by those of its members, which run at other sizes."""
        kernels = {each.name: each for each in (self.launch.kernel, *self.launch.members)}
        every = (each for kernel in kernels.values() for each in _buckets(kernel.buckets, ()))
        return [each for each in every if each.variant.steps or each.variant.products]

    @property
    def library(self) -> str:
        """When the library does its products. Empty if it never does."""
        if not any(each.variant.products for each in self.buckets):
            return ""
        if not (self.launch.usual and self.launch.usual.products):
            return "calls the library with more rows"
        return "timed beside the library" if self.launch.usual.rivals else "calls the library at these sizes"

    @property
    def codes(self) -> list[Code]:
        """The functions that the example launches."""
        variants = [self.launch.usual] if self.launch.usual else [each.variant for each in self.buckets[:1]]
        return [step.code for each in variants for step in each.steps]

    @property
    def loops(self) -> str:
        group = self.launch.groups[0].group.canonical()
        extents = (
            f"{'reduce ' if axis in group.space.reduced else ''}{sizes.show(axis.extent)}" for axis in group.space.axes
        )
        return f"[{', '.join(extents)}]"

    @property
    def shapes(self) -> list[str]:
        """For each distinct group, its arguments' shapes and then what their symbols stand for."""
        distinct = {kernel.name: fused for kernel, fused in zip(self.launch.members, self.launch.groups)}
        return ["; ".join(_shapes(fused, self.compilation)) for fused in distinct.values()]

    def resources(self, code: Code) -> str:
        """The grid, warps and registers of a GPU kernel. Empty for C."""
        grids = {cost.code: cost.grid for cost in costs_of(self.launch, self.compilation.examples) or ()}
        if not code.target.startswith("sm_"):
            return ""
        registers, spills = resources(Toolchain().build(code))
        grid = f"grid {' x '.join(map(str, grids[code]))} of " if code in grids else ""
        spilled = f", {spills} bytes spilled" if spills else ""
        return f"{grid}{code.warps} warps, {registers} registers{spilled}"


@dataclass
class Row:
    """All the findings that have the same reason and the same source line."""

    what: str
    reason: str
    line: str
    count: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Findings:
    counts: dict[str, int]
    kernels: list[KernelRow]
    tables: dict[str, list[Row]]  # by title

    @property
    def bytes(self) -> tuple[int, int]:
        """Before and after fusion, of the kernels for which both are known."""
        known = [(each.before, each.after) for each in self.kernels if each.before and each.after]
        return sum(before for before, _ in known), sum(after for _, after in known)


def _buckets(tree: Choice | Variant, conditions: tuple[str, ...]) -> Iterator[Bucket]:
    if isinstance(tree, Variant):
        yield Bucket(conditions, tree)
    else:
        condition = to_python(tree.condition)
        yield from _buckets(tree.then, (*conditions, condition))
        yield from _buckets(
            tree.otherwise, (*conditions, condition[5:-1] if condition.startswith("(not ") else f"not {condition}")
        )


def _meaning(symbol: sympy.Symbol, compilation: Compilation) -> str:
    shapes = ((each.label, getattr(each.value, "shape", ())) for each in compilation.graph.inputs)
    source = next((f", size {shape.index(symbol)} of {label}" for label, shape in shapes if symbol in shape), "")
    return f"{compilation.examples.get(symbol, 'known only from data')}{source}"


def legend(compilation: Compilation) -> str:
    """What each symbol in the inputs' shapes stands for."""
    symbols = sizes.symbols_of([getattr(each.value, "shape", ()) for each in compilation.graph.inputs])
    return "; ".join(sorted(f"{sizes.show(each)} = {_meaning(each, compilation)}" for each in symbols))


def _shapes(fused: Fused, compilation: Compilation) -> Iterator[str]:
    group = fused.group.canonical()
    for value, buffer, _ in group.arguments:
        yield f"{buffer.name}: {short_name(buffer.dtype)}[{', '.join(map(sizes.show, group.shape(value)))}]"
    for name, symbol in zip(group.symbol_sources, fused.group.symbol_sources):
        yield f"{sizes.show(name)} = {_meaning(symbol, compilation)}"


def unfused_in(compilation: Compilation) -> list[Node]:
    """The calls that move data."""
    return [each for each in compilation.plan.steps if isinstance(each, Node) and each.attrs.get("reason")]


def products_in(compilation: Compilation) -> list[Node]:
    """One node for each generated product. A product with very few terms or results is a `mul` and a sum."""
    nodes = (node for fused in compilation.kernels for node in fused.nodes if node.op in ("contract", "mul"))
    firsts: dict[int, Node] = {}
    for node in (node for node in nodes if node.origin.reason):
        firsts.setdefault(id(node.origin), node)  # Each product has an origin of its own, though two may be equal.
    return list(firsts.values())


def _kernel_rows(compilations: Sequence[Compilation]) -> list[KernelRow]:
    rows: dict[str, KernelRow] = {}
    counted: set[object] = set()
    for compilation in compilations:
        before = traffic.before_fusion(compilation, counted)
        for launch in compilation.launches:
            row = rows.setdefault(launch.kernel.name, KernelRow(launch, compilation))
            costs = costs_of(launch, compilation.examples)
            row.count += 1
            row.after = None if costs is None or row.after is None else row.after + sum(each.bytes for each in costs)
            is_known = before and row.before is not None and row.after is not None
            row.before = (row.before or 0) + sum(before[each] for each in launch.groups) if is_known else None
            row.lines |= dict.fromkeys(n.origin.line for each in launch.groups for n in each.nodes if n.origin.line)
    return sorted(rows.values(), key=lambda row: -(row.after or 0))


def _rows(items: Iterable[tuple[str, str, str, int]]) -> list[Row]:
    rows: dict[tuple[str, str, str], Row] = {}
    for what, reason, line, moved in items:
        row = rows.setdefault((what, reason, line), Row(what, reason, line))
        row.count, row.bytes = row.count + 1, row.bytes + moved
    return sorted(rows.values(), key=lambda row: -row.bytes)


def gather(compilations: Sequence[Compilation], breaks: Sequence[Cause], recompilations: Sequence[Cause]) -> Findings:
    kernels = _kernel_rows(compilations)
    unfused = _rows(
        (node.attrs["op"], node.attrs["reason"], node.origin.line, traffic.of_call(node, each))
        for each in compilations
        for node in unfused_in(each)
    )
    generated = _rows(
        (node.origin.op, node.origin.reason, node.origin.line, 0) for each in compilations for node in products_in(each)
    )
    apart = _rows(
        (
            f"{it.first.origin.op} and {it.second.origin.op}",
            it.reason,
            it.second.origin.line,
            traffic.of_result(it.first, each),
        )
        for each in compilations
        for it in each.plan.refusals
    )
    counts = {
        "graphs": len(compilations),
        "groups": sum(len(each.kernels) for each in compilations),
        "kernels": len(kernels),
        "launches": sum(each.count for each in kernels),
        "unfused ops": sum(each.count for each in unfused),
    }
    tables = {
        "Graph breaks": _rows(("", *each, 0) for each in breaks),
        "Recompilations": _rows(("", *each, 0) for each in recompilations),
        "Unfused": unfused,
        "Generated products": generated,
        "Left apart": apart,
    }
    return Findings(counts, kernels, tables)
