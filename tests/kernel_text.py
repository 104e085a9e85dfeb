"""From a few lines of graph text to the kernel that they make, and to the schedules that a target gives it."""

import torch
from graph_text import graph_of

from fuser.assembly.dumps import Dump
from fuser.fusion.plan import Fused, plan_fusion
from fuser.kernel import leaves
from fuser.loops.buckets import Questions
from fuser.options import Options
from fuser.pipeline import run_passes
from fuser.targets.choice import CodeTarget, generator_for


def kernel(signature, *statements, **options):
    graph = graph_of(signature, *statements, **options)
    run_passes(graph, Options(**options), {}, Dump(""))
    (group,) = (step.group for step in plan_fusion(graph).steps if isinstance(step, Fused))
    return leaves.kernel_of(group.canonical())


class Aligned(Questions):
    """For kernels with static sizes, whose only open question is where their tensors lie."""

    def aligned(self, buffers):
        return True


def scheduled(target, *text, **options):
    """The schedules, and all of their nests."""
    lowered = kernel(*text, **options)
    generator = generator_for(CodeTarget(target, torch.device("cpu")), lowered, "")
    schedules = generator.choose(Aligned(lowered.facts, {}))
    return schedules, [nest for schedule in schedules for nest in generator.nests(schedule)]


def labels(target, *text, **options):
    return [schedule.label for schedule in scheduled(target, *text, **options)[0]]
