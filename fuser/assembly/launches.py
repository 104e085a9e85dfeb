"""Turn kernels into launches. On a GPU, independent neighbours share a launch, which is called a pack."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import sympy

from fuser.assembly.lowering import described
from fuser.fusion.plan import Fused, FusionPlan
from fuser.fusion.siblings import MOST_PARAMETERS, find_siblings
from fuser.graph.freezing import is_frozen
from fuser.graph.ir import Graph, Node
from fuser.graph.primitives.kinds import Kind
from fuser.options import Options
from fuser.passes.rewriting import likely
from fuser.runtime.program.code import Code
from fuser.runtime.program.costs import AlignedAddress, Cost, launched_by, way_through
from fuser.runtime.program.records import Kernel, Variant, variants_of
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size, typical
from fuser.targets.triton.pack import Member, pack, parameters_taken

Examples = Mapping[sympy.Symbol, Scalar]
MOST_RIDING = 1 << 16  # elements. A kernel this small takes less time than a launch.


@dataclass(frozen=True)
class PlannedLaunch:
    kernel: Kernel
    groups: Sequence[Fused]  # several, if the kernel is a pack
    members: Sequence[Kernel]  # each group's own kernel
    usual: Variant | None  # the variant that the example's sizes choose, if they are known
    is_followed: bool = False  # Its last group is chained: it runs once the others have finished.


def costs_of(launch: PlannedLaunch, examples: Examples) -> list[Cost] | None:
    """The grid and bytes of each step, at these values of the symbols. None if a symbol has no value."""
    symbols = (symbol for each in launch.groups for symbol in each.group.symbol_sources if symbol.is_integer)
    if any(examples.get(symbol) is None for symbol in symbols):
        return None
    arguments = [value for each in launch.groups for value in usual_arguments(each, examples)]
    return launched_by(launch.kernel, arguments, {each.name: each for each in launch.members})


def flops_of(node: Node) -> Size:
    """The multiplications and additions of a matrix product, which may have become a plain sum. Other ops count 0."""
    if node.op == "contract":
        return sizes.product([2, node.output.numel, node.inputs[0].shape[-1]])
    if node.op == "recurrence":
        return sizes.product([2, *node.inputs[-1].shape[:2], node.inputs[0].numel])
    if node.op == "grouped_contract":
        return sizes.product([2, node.inputs[0].numel, node.output.shape[-1]])
    return sizes.mul(2, node.inputs[0].numel) if node.op == "reduce" and node.origin.reason else 0


def usual_arguments(fused: Fused, examples: Examples) -> tuple[object, ...]:
    """Stand-ins for a kernel's arguments in the example call: aligned addresses, and each scalar or None."""
    return *[AlignedAddress()] * len(fused.buffers), *map(examples.get, fused.group.symbol_sources)


def _as_usual(kernel: Kernel, arguments: Sequence[object]) -> Member | None:
    """The kernel with the variant that these arguments choose, or None if they do not decide it."""
    way = way_through(kernel, arguments)
    return way and Member(kernel, *way)


def plan_launches(
    graph: Graph, plan: FusionPlan, kernels: Mapping[Fused, Kernel], examples: Examples
) -> list[PlannedLaunch | Node]:
    keys = {fused: (kernel.name, *usual_arguments(fused, examples)) for fused, kernel in kernels.items()}
    ways = {
        key: _as_usual(kernels[fused], key[1:]) for key, fused in {key: fused for fused, key in keys.items()}.items()
    }
    usual = {fused: way for fused, key in keys.items() if (way := ways[key])}

    def kind_of(fused: Fused) -> Hashable | None:
        """Groups may share a pack only if this is equal, and never if it is None.

        A pack takes the most warps and registers of any member, so its members should be much alike.
        """
        steps = usual[fused].variant.steps if fused in usual else ()
        if not steps or steps[0].code.target == "cpu":  # A call on the CPU costs too little to be worth it.
            return None
        if usual[fused].variant.calls_a_library:
            return None
        if graph.frozen and all(is_frozen(graph, each) for each in fused.buffers):  # It will be run only once.
            return None
        is_light = fused.group.kind < Kind.REDUCTION and steps[0].code.warps <= 4
        if any(node.op == "contract" for node in fused.nodes):  # Those with equal warps fit a multiprocessor alike.
            return fused.group.device, fused.hints, "product", steps[0].code.warps
        if fused.group.is_attention:
            return fused.group.device, fused.hints, "attention", steps[0].code.warps
        return fused.group.device, fused.hints, None if is_light else fused.group.label

    of_attention = {each.memory for fused in kernels if fused.group.is_attention for each in fused.buffers}

    def may_ride(rider: Fused, host: Fused) -> bool:
        """Attention comes with tiny kernels, such as the zeros of a table's gradient. They share a launch near it."""
        return (
            not of_attention.isdisjoint(host.results)
            and rider.group.kind < Kind.REDUCTION
            and all(typical(each.numel) <= MOST_RIDING for each in rider.buffers)
            and (rider.group.device, rider.hints) == (host.group.device, host.hints)
            and usual[rider].variant.steps[0].code.warps <= usual[host].variant.steps[0].code.warps
        )

    def depth(fused: Fused) -> int:
        return sum(likely(node.inputs[0].shape[-1], examples) for node in fused.nodes if node.op == "contract")

    def launch(siblings: list[Fused]) -> PlannedLaunch:
        siblings = sorted(siblings, key=depth, reverse=True)  # Programs that take longest must not start last.
        members = [kernels[each] for each in siblings]
        if len(siblings) == 1:
            return PlannedLaunch(
                members[0], siblings, members, usual[siblings[0]].variant if siblings[0] in usual else None
            )
        kernel = pack([usual[each] for each in siblings])
        return PlannedLaunch(kernel, siblings, members, next(variants_of(kernel.buckets)))

    steps = find_siblings(
        plan.steps, kind_of, lambda fused: parameters_taken(usual[fused]) if kind_of(fused) else 0, may_ride
    )
    launches: list[PlannedLaunch | Node] = []
    for step in steps:
        if isinstance(step, Node):
            launches.append(step)
        elif not _follow(launches, step, usual, examples):
            launches.append(launch(step))
    return launches


def _follow(
    launches: list[PlannedLaunch | Node], groups: Sequence[Fused], usual: Mapping[Fused, Member], examples: Examples
) -> bool:
    """Try to chain a small reduction to the previous launch, and return whether that was done.

    The previous launch must be a reduction or a product. For example, the mean of a loss is chained to the rows'
    losses, and in decoding a norm is chained to the product before it.
    """
    before = launches[-1] if launches else None
    if not isinstance(before, PlannedLaunch) or before.is_followed or len(groups) > 1:
        return False
    every = [*before.groups, *groups]
    if not all(
        each in usual and usual[each].variant.steps and not usual[each].variant.calls_a_library for each in every
    ):
        return False
    if groups[0].group.kind != Kind.REDUCTION or not all(_can_lead(each, usual[each]) for each in before.groups):
        return False
    *members, follower = (usual[each] for each in every)
    last, *more = follower.variant.steps
    if (
        more
        or last.counters
        or last.code.target == "cpu"
        or sum(map(parameters_taken, [*members, follower])) > MOST_PARAMETERS
    ):
        return False
    if len({(each.group.device, each.hints) for each in every}) > 1:
        return False
    kernel = pack(members, follower)
    way = _as_usual(kernel, [value for each in every for value in usual_arguments(each, examples)])
    if way is None or not way.variant.steps:
        return False
    launches[-1] = PlannedLaunch(kernel, every, [each.kernel for each in (*members, follower)], way.variant, True)
    return True


def _can_lead(fused: Fused, usual: Member) -> bool:
    """A chain has no rivals, and autotuning a product matters more than a launch."""
    is_a_product = any(node.op == "contract" for node in fused.nodes) and not fused.group.is_attention
    return not usual.variant.rivals if is_a_product else fused.group.kind == Kind.REDUCTION


def codes_to_build(launches: Sequence[PlannedLaunch], options: Options) -> dict[Code, str]:
    """What to build before the first call, each with a description for error messages."""
    wanted: dict[Code, str] = {}
    for launch in launches:
        every = (variant for kernel in (launch.kernel, *launch.members) for variant in variants_of(kernel.buckets))
        for variant in every if options.precompile else filter(None, [launch.usual]):
            for code in variant.codes:
                wanted.setdefault(code, described(launch.groups[0], launch.kernel.name))
    return wanted
