"""From a graph to a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fuser.assemble import assemble
from fuser.fusion.anchors import place_anchors, read_before_writing
from fuser.fusion.in_place import write_scatters_in_place
from fuser.fusion.plan import Fused, Plan, plan_fusion
from fuser.graph.ir import Graph
from fuser.graph.passes import pass_floats_as_arguments, remove_dead_nodes, unify_sizes
from fuser.launches import Examples, build_kernels, lower_groups, plan_launches
from fuser.options import Options
from fuser.statistics import count_graph
from runtime.program import Kernel, Program

PASSES = (
    remove_dead_nodes,
    unify_sizes,
    pass_floats_as_arguments,
    read_before_writing,
    place_anchors,
    remove_dead_nodes,
    write_scatters_in_place,
)


@dataclass(frozen=True)
class Compilation:
    graph: Graph
    plan: Plan
    kernels: Mapping[Fused, Kernel]
    program: Program


def compile_graph(
    graph: Graph,
    options: Options,
    examples: Examples | None = None,
    exact_inputs: bool = True,
    ahead_of_time: bool = False,
) -> Compilation:
    """`examples` come with a traced graph. The variants that they choose are built now, others when first launched.

    `ahead_of_time`, nothing is built, and no kernel is taken from a graph that this process compiled earlier.
    """
    for run_pass in PASSES:
        run_pass(graph)
    plan = plan_fusion(graph)
    kernels = lower_groups(plan, options, is_traced=examples is not None and not ahead_of_time)
    steps = plan_launches(plan, kernels, {**(examples or {}), **graph.floats})
    if not ahead_of_time:
        build_kernels(steps, options)
    count_graph(groups=len(kernels))
    return Compilation(graph, plan, kernels, assemble(graph, steps, exact_inputs))
