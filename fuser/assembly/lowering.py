"""Generate a kernel for each distinct group of a plan, on several threads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fuser.assembly import reuse
from fuser.fusion.plan import Fused, FusionPlan
from fuser.groups.group import OpLoweringGroup
from fuser.options import Options
from fuser.runtime.errors import CompilerError
from fuser.runtime.program.records import Kernel
from fuser.runtime.toolchain import run_parallel
from fuser.targets.choice import CodeTarget, generate, target_for


def described(fused: Fused, name: str) -> str:
    return f"{name}, from {fused.line or 'an unknown line'}"


def _lower(group: OpLoweringGroup, target: CodeTarget, earlier: Sequence[reuse.Earlier], what: str) -> Kernel:
    """Runs on a worker thread, and so reads nothing but its arguments."""
    try:
        return reuse.reused(group, earlier) or generate(group, target)
    except Exception as error:
        raise CompilerError(f"cannot lower {what}: {error!r}\n{group.text}") from error


def targets_of(groups: Sequence[OpLoweringGroup], options: Options) -> list[CodeTarget]:
    has_gpu = any(group.device.type == "cuda" for group in groups)
    targets = (target_for(options.target, group.device, has_gpu) for group in groups)
    return [replace(each, autotune=options.autotune, uses_library=options.products == "auto") for each in targets]


def lower_groups(plan: FusionPlan, options: Options, is_traced: bool, ahead_of_time: bool) -> dict[Fused, Kernel]:
    launches = [step for step in plan.steps if isinstance(step, Fused)]
    canonical = {text: group.canonical() for text, group in {each.group.text: each.group for each in launches}.items()}
    distinct = {canonical[each.group.text].text: each for each in reversed(launches)}
    groups = [canonical[each.group.text] for each in distinct.values()]
    targets = [replace(each, ahead_of_time=ahead_of_time) for each in targets_of(groups, options)]
    jobs = [
        partial(
            _lower, group, target, reuse.candidates(group, target) if is_traced else [], described(fused, group.name)
        )
        for group, target, fused in zip(groups, targets, distinct.values())
    ]
    kernels = dict(zip(distinct, run_parallel(jobs, options.workers, "fuser: lowering groups")))
    for group, target in zip(groups, targets):
        reuse.remember(group, target, kernels[group.text])
    return {each: kernels[canonical[each.group.text].text] for each in launches}
