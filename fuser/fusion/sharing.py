"""Let groups that differ only in where their slices start share a kernel, which takes the starts as arguments.

The steps of a Python loop over `x[:, t]` are such groups. This comes after fusion, which needs to see each offset.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fuser.fusion.plan import Fused, FusionPlan
from fuser.graph.ir import Graph
from fuser.groups.group import GroupOp, OpLoweringGroup
from fuser.kernel.ir import Load
from fuser.kernel.leaves import kernel_of
from fuser.symbolic import sizes

FEWEST_SHARING = 3  # For fewer, checking that they may share takes about as long as building one more.


def share_kernels(plan: FusionPlan, graph: Graph) -> FusionPlan:
    """The values of the new arguments are added to `graph.floats`."""
    groups = {step.group.text: step.group for step in plan.steps if isinstance(step, Fused)}
    families: dict[Hashable, list[OpLoweringGroup]] = {}
    for group in groups.values():
        if any(map(_has_a_start, group.ops)) and not group.is_attention:
            families.setdefault(_without_starts(group), []).append(group)
    shared: dict[str, OpLoweringGroup] = {}
    for family in families.values():
        if len(set(map(_starts, family))) >= FEWEST_SHARING:
            shared |= _generalised(family, graph.floats)
    steps = [
        replace(step, group=shared[step.group.text]) if isinstance(step, Fused) and step.group.text in shared else step
        for step in plan.steps
    ]
    return replace(plan, steps=steps)


def _has_a_start(op: GroupOp) -> bool:
    return op.op == "slice" and isinstance(op.attrs["start"], int)


def _starts(group: OpLoweringGroup) -> tuple[int, ...]:
    return tuple(op.attrs["start"] for op in group.ops if _has_a_start(op))


def _without_starts(group: OpLoweringGroup) -> Hashable:
    """Each step may have floats of its own, which are arguments already."""
    names: dict[str, int] = {}
    text = re.sub(r"(?<=start=)\d+,", ",", group.text)
    return re.sub(r"(?:float|own) \d+", lambda found: f"#{names.setdefault(found[0], len(names))}", text)


def _generalised(family: Sequence[OpLoweringGroup], values: dict[Any, float]) -> Mapping[str, OpLoweringGroup]:
    """By each group's text, the group to use in its place. It is empty if knowing the starts makes a better kernel.

    A start becomes `least + step * symbol`, so the kernel still knows its alignment. Starts that move together, as
    those of `x[t]` and `x[t + 1]` do, share a symbol.
    """
    columns = list(zip(*map(_starts, family)))
    leasts = list(map(min, columns))
    steps = [math.gcd(*(each - least for each in column)) for column, least in zip(columns, leasts)]
    counts = [
        tuple((it - least) // (step or 1) for it in column) for column, least, step in zip(columns, leasts, steps)
    ]
    found: dict[str, OpLoweringGroup] = {}
    for row, group in enumerate(family):
        moving = dict.fromkeys(each for each in counts if any(each))
        symbols = {each: sizes.symbol(f"start {len(values) + number:06}") for number, each in enumerate(moving)}
        facts = group.facts
        for each, symbol in symbols.items():
            facts = facts.with_range(symbol, 0, max(each))
        starts = (
            sizes.add(least, sizes.mul(symbols.get(it, 0), step)) for it, least, step in zip(counts, leasts, steps)
        )
        ops = tuple(
            op._replace(attrs={**op.attrs, "start": next(starts)}) if _has_a_start(op) else op for op in group.ops
        )
        found[group.text] = replace(group, ops=ops, facts=facts)
        if row == 0 and any(_work(found[group.text]) != _work(each) for each in (group, family[-1])):
            return {}
        values.update((symbol, each[row]) for each, symbol in symbols.items())
    return found


def _work(group: OpLoweringGroup) -> Hashable:
    """A known start can settle which piece of a concatenation is read, or remove a division. That would show here."""
    kernel = kernel_of(group)
    indices = [op.index.terms for op in kernel.body if isinstance(op, Load)]
    return len(kernel.body), kernel.axes, tuple(indices)
