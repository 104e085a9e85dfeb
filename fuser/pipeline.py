"""From a graph to a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import sympy

from fuser import reuse
from fuser.assemble import assemble
from fuser.fusion.anchors import place_anchors, read_before_writing
from fuser.fusion.group import OpLoweringGroup
from fuser.fusion.plan import Fused, Plan, plan_fusion
from fuser.graph.ir import Graph
from fuser.graph.passes import pass_floats_as_arguments, remove_dead_nodes, unify_sizes
from fuser.options import Options
from fuser.statistics import count_graph
from fuser.targets import Target, generate, target_for
from runtime import formula
from runtime.code import Code
from runtime.errors import CompilerError
from runtime.program import Choice, Kernel, Program, Variant, variants_of
from runtime.toolchain import BuildError, Toolchain, run_parallel
from symbolic import sizes
from symbolic.sizes import Scalar

PASSES = (
    remove_dead_nodes,
    unify_sizes,
    pass_floats_as_arguments,
    read_before_writing,
    place_anchors,
    remove_dead_nodes,
)
Examples = Mapping[sympy.Symbol, Scalar]


@dataclass(frozen=True)
class Compilation:
    graph: Graph
    plan: Plan
    kernels: Mapping[Fused, Kernel]
    program: Program


def compile_graph(
    graph: Graph, options: Options, examples: Examples | None = None, exact_inputs: bool = True
) -> Compilation:
    """`examples` come with a traced graph. The variants that they choose are built now, others when first launched."""
    for run_pass in PASSES:
        run_pass(graph)
    plan = plan_fusion(graph)
    examples = None if examples is None else {**examples, **graph.floats}
    kernels = _compile_groups([step for step in plan.steps if isinstance(step, Fused)], options, examples)
    count_graph(groups=len(kernels))
    return Compilation(graph, plan, kernels, assemble(graph, plan, kernels, exact_inputs))


def _compile_groups(launches: list[Fused], options: Options, examples: Examples | None) -> dict[Fused, Kernel]:
    """Distinct groups are lowered and built side by side."""
    alike: dict[str, list[Fused]] = {}
    for launch in launches:
        alike.setdefault(launch.group.text, []).append(launch)
    distinct: dict[str, tuple[OpLoweringGroup, list[Fused]]] = {}
    for each in alike.values():
        group = each[0].group.canonical()
        distinct.setdefault(group.text, (group, []))[1].extend(each)

    has_gpu = any(launch.group.device.type == "cuda" for launch in launches)
    jobs = []
    for group, users in distinct.values():
        target = target_for(options.target, group.device, has_gpu)
        jobs.append(_Job(group, target, [] if examples is None else reuse.candidates(group, target), users[0].line))
    kernels = run_parallel([job.lower for job in jobs], options.workers, "fuser: lowering groups")

    builds: dict[Code, _Job] = {}
    for job, kernel, (group, users) in zip(jobs, kernels, distinct.values()):
        reuse.remember(group, job.target, kernel)
        known = {tuple(map((examples or {}).get, user.group.symbol_sources)): None for user in users}
        chosen = (_chosen(kernel, group, scalars) for scalars in known if None not in scalars)
        wanted = variants_of(kernel.buckets) if options.precompile else chosen
        builds |= {step.code: job for variant in wanted for step in variant.steps}
    run_parallel([partial(job.build, code) for code, job in builds.items()], options.workers, "fuser: building kernels")
    return {launch: kernel for kernel, (_, users) in zip(kernels, distinct.values()) for launch in users}


@dataclass(frozen=True)
class _Job:
    """All that a worker reads."""

    group: OpLoweringGroup
    target: Target
    earlier: Sequence[reuse.Earlier]
    line: str

    @property
    def described(self) -> str:
        return f"{self.group.name}, from {self.line or 'an unknown line'}"

    def lower(self) -> Kernel:
        try:
            return reuse.reused(self.group, self.earlier) or generate(self.group, self.target)
        except Exception as error:
            raise CompilerError(f"cannot lower {self.described}: {error!r}\n{self.group.text}") from error

    def build(self, code: Code) -> None:
        try:
            Toolchain().build(code)
        except BuildError as error:
            message = f"cannot build {self.described}. Its source is in {error.path}\n{error.message}"
            raise CompilerError(message) from error


def _chosen(kernel: Kernel, group: OpLoweringGroup, scalars: tuple[Scalar, ...]) -> Variant:
    """The variant for these scalars, and for tensors that are aligned."""
    values: dict[str, object] = dict.fromkeys(kernel.parameters, SimpleNamespace(data_ptr=lambda: 0))
    values |= zip(map(sizes.show, group.symbol_sources), scalars)
    tree = kernel.buckets
    while isinstance(tree, Choice):
        tree = tree.then if formula.evaluate(tree.condition, values) else tree.otherwise
    return tree
