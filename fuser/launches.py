"""From groups to launches: lower the distinct ones side by side, pack siblings, and build what will be used."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import sympy

from fuser import reuse
from fuser.codegen.triton_pack import Member, pack, parameters_taken
from fuser.fusion.group import OpLoweringGroup
from fuser.fusion.plan import Fused, Plan
from fuser.fusion.siblings import find_siblings
from fuser.graph.ir import Node
from fuser.ops.kinds import Kind
from fuser.options import Options
from fuser.targets import Target, generate, target_for
from runtime import formula
from runtime.code import Code
from runtime.errors import CompilerError
from runtime.formula import Formula
from runtime.program import Choice, Kernel, Variant, variants_of
from runtime.toolchain import BuildError, Toolchain, batches, run_parallel
from symbolic.sizes import Scalar

Examples = Mapping[sympy.Symbol, Scalar]


@dataclass(frozen=True)
class PlannedLaunch:
    kernel: Kernel
    groups: Sequence[Fused]  # several, if the kernel is a pack
    members: Sequence[Kernel]  # each group's own kernel
    usual: Variant | None  # what the example's sizes choose, if they are known


def _described(fused: Fused, name: str) -> str:
    return f"{name}, from {fused.line or 'an unknown line'}"


def _lower(group: OpLoweringGroup, target: Target, earlier: Sequence[reuse.Earlier], described: str) -> Kernel:
    """A worker reads nothing but its arguments."""
    try:
        return reuse.reused(group, earlier) or generate(group, target)
    except Exception as error:
        raise CompilerError(f"cannot lower {described}: {error!r}\n{group.text}") from error


def lower_groups(plan: Plan, options: Options, is_traced: bool) -> dict[Fused, Kernel]:
    launches = [step for step in plan.steps if isinstance(step, Fused)]
    canonical = {text: group.canonical() for text, group in {each.group.text: each.group for each in launches}.items()}
    distinct = {canonical[each.group.text].text: each for each in reversed(launches)}
    has_gpu = any(each.group.device.type == "cuda" for each in launches)
    groups = [canonical[each.group.text] for each in distinct.values()]
    targets = [target_for(options.target, group.device, has_gpu) for group in groups]
    jobs = [
        partial(
            _lower, group, target, reuse.candidates(group, target) if is_traced else [], _described(fused, group.name)
        )
        for group, target, fused in zip(groups, targets, distinct.values())
    ]
    kernels = dict(zip(distinct, run_parallel(jobs, options.workers, "fuser: lowering groups")))
    for group, target in zip(groups, targets):
        reuse.remember(group, target, kernels[group.text])
    return {each: kernels[canonical[each.group.text].text] for each in launches}


def _as_usual(kernel: Kernel, scalars: Sequence[Scalar | None]) -> Member | None:
    """The way through a kernel's buckets for these scalars, and for tensors that are aligned."""
    values: dict[str, object] = dict.fromkeys(kernel.parameters, SimpleNamespace(data_ptr=lambda: 0))
    values |= zip(reversed(kernel.parameters), reversed(scalars))
    conditions: list[Formula] = []
    tree = kernel.buckets
    while isinstance(tree, Choice):
        if any(values[name] is None for name in formula.names_in(tree.condition)):
            return None
        holds = formula.evaluate(tree.condition, values)
        conditions.append(tree.condition if holds else ("not", tree.condition))
        tree = tree.then if holds else tree.otherwise
    return Member(kernel, tuple(conditions), tree)


def plan_launches(plan: Plan, kernels: Mapping[Fused, Kernel], examples: Examples) -> list[PlannedLaunch | Node]:
    keys = {fused: (kernel.name, *map(examples.get, fused.group.symbol_sources)) for fused, kernel in kernels.items()}
    ways = {
        key: _as_usual(kernels[fused], key[1:]) for key, fused in {key: fused for fused, key in keys.items()}.items()
    }
    usual = {fused: way for fused, key in keys.items() if (way := ways[key])}

    def kind_of(fused: Fused) -> Hashable | None:
        """A pack has the most warps and registers of any member, so its members should be much alike."""
        steps = usual[fused].variant.steps if fused in usual else ()
        if not steps or steps[0].code.target == "cpu":  # A call on the CPU costs too little to be worth it.
            return None
        is_light = fused.group.kind < Kind.REDUCTION and steps[0].code.warps <= 4
        return fused.group.device, fused.hints, None if is_light else fused.group.label

    def launch(siblings: list[Fused]) -> PlannedLaunch:
        members = [kernels[each] for each in siblings]
        if len(siblings) == 1:
            return PlannedLaunch(
                members[0], siblings, members, usual[siblings[0]].variant if siblings[0] in usual else None
            )
        kernel = pack([usual[each] for each in siblings])
        return PlannedLaunch(kernel, siblings, members, next(variants_of(kernel.buckets)))

    steps = find_siblings(plan.steps, kind_of, lambda fused: parameters_taken(usual[fused]) if kind_of(fused) else 0)
    return [step if isinstance(step, Node) else launch(step) for step in steps]


def _build(batch: Sequence[Code], described: Mapping[Code, str]) -> None:
    try:
        Toolchain().build_batch(batch)
    except BuildError as error:
        what = next(described[code] for code in batch if code.name == error.name)
        raise CompilerError(f"cannot build {what}. Its source is in {error.path}\n{error.message}") from error


def build_kernels(steps: Sequence[PlannedLaunch | Node], options: Options) -> None:
    wanted: dict[Code, str] = {}
    for launch in (step for step in steps if isinstance(step, PlannedLaunch)):
        every = (variant for kernel in (launch.kernel, *launch.members) for variant in variants_of(kernel.buckets))
        for variant in every if options.precompile else filter(None, [launch.usual]):
            for step in variant.steps:
                wanted.setdefault(step.code, _described(launch.groups[0], launch.kernel.name))
    jobs = [partial(_build, batch, wanted) for batch in batches(wanted, options.workers)]
    run_parallel(jobs, options.workers, "fuser: building kernels")
