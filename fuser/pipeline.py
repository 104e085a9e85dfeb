"""From a graph to a program."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fuser.assembly.assemble import MadeFrom, assemble
from fuser.assembly.building import building
from fuser.assembly.dumps import Dump
from fuser.assembly.launches import Examples, PlannedLaunch, codes_to_build, plan_launches
from fuser.assembly.lowering import lower_groups
from fuser.assembly.statistics import count_graph
from fuser.aten.convolutions import generate_convolutions
from fuser.fusion.plan import Fused, FusionPlan, plan_fusion
from fuser.fusion.sharing import share_kernels
from fuser.graph.blocks import Subgraph, with_blocks
from fuser.graph.ir import Graph
from fuser.graph.uses import remove_dead_nodes
from fuser.graph.verify import verify
from fuser.options import Options
from fuser.passes.anchors import place_anchors, read_before_writing
from fuser.passes.attention.derive import derive_attention
from fuser.passes.attention.outline import outline_attention
from fuser.passes.cleanup import pass_floats_as_arguments, unify_sizes
from fuser.passes.concatenations import write_into_concatenations
from fuser.passes.convolutions import fold_batch_norms, run_channels_last
from fuser.passes.in_place import write_scatters_in_place
from fuser.passes.index_bounds import bound_indices
from fuser.passes.nesting import nest_sums
from fuser.passes.partition.halves import Halves, partition
from fuser.passes.partition.joint import Joint
from fuser.passes.pieces import join_pieces
from fuser.passes.prices import prices_for
from fuser.passes.scanned_sums import sink_scans
from fuser.passes.scatter_sums import add_into_scatters, widen_touched_rows
from fuser.passes.sinking import sink_products
from fuser.passes.strips import lay_out_weights
from fuser.passes.top_rows import pad_readers_of_tops
from fuser.runtime.program.records import Kernel, Program

_log = logging.getLogger("fuser.compiler")


@dataclass(frozen=True)
class Compilation:
    graph: Graph
    plan: FusionPlan  # of its blocks too
    kernels: Mapping[Fused, Kernel]
    program: Program
    launches: Sequence[PlannedLaunch]
    examples: Examples
    made_from: MadeFrom
    results: int | None = None  # In training, forward's outputs after this many are saved for backward.


def compile_graph(
    graph: Graph, options: Options, examples: Examples | None = None, ahead_of_time: bool = False
) -> Compilation:
    with compiling(graph, options, examples, ahead_of_time=ahead_of_time) as compilation:
        return compilation


@contextmanager
def compiling(
    graph: Graph, options: Options, examples: Examples | None, exact_inputs: bool = True, ahead_of_time: bool = False
) -> Iterator[Compilation]:
    """A traced graph comes with `examples` of its sizes. The variants for those are built while the `with` body runs.

    With `ahead_of_time`, nothing is built, and no kernel is taken from a graph that this process compiled earlier.
    """
    options = replace(options, autotune=options.autotune and not ahead_of_time)
    dump, start = Dump(options.dump), time.perf_counter()
    graphs: dict[Subgraph | None, Graph] = {}
    for block, block_graph in with_blocks(graph):
        run_passes(block_graph, options, examples or {}, dump, ahead_of_time)
        graphs[block] = block_graph
    plans = {block: share_kernels(plan_fusion(block_graph), block_graph) for block, block_graph in graphs.items()}
    plan = FusionPlan(
        [step for part in plans.values() for step in part.steps],
        [refusal for part in plans.values() for refusal in part.refusals],
    )
    kernels = lower_groups(plan, options, examples is not None and not ahead_of_time, ahead_of_time)
    steps = {}
    for block, block_graph in graphs.items():
        its_kernels = {step: kernels[step] for step in plans[block].steps if isinstance(step, Fused)}
        steps[block] = plan_launches(block_graph, plans[block], its_kernels, {**(examples or {}), **block_graph.floats})
    launches = [step for part in steps.values() for step in part if isinstance(step, PlannedLaunch)]
    with building({} if ahead_of_time else codes_to_build(launches, options), options.workers):
        program, made_from = assemble(graphs, steps, exact_inputs, options.settings)
        dump.rest(plan, program, options)
        yield Compilation(graph, plan, kernels, program, launches, {**(examples or {}), **graph.floats}, made_from)
    count_graph(groups=len(kernels))
    seconds = time.perf_counter() - start
    _log.info("compiled %d groups to %d kernels in %.2f s", len(kernels), len(program.kernels), seconds)


def split_joint(joint: Joint, options: Options, examples: Examples) -> Halves:
    """The passes that must see forward and backward together. Each half is then compiled like any other graph."""
    with joint.keeping_sums():
        derive_attention(joint.graph, examples)
    if not options.eager_rounding:
        copies = run_channels_last(joint.graph, has_gradients=True)
        joint.watched = [copies.get(value, value) for value in joint.watched]  # The caller holds the copy.
    return partition(joint, prices_for(joint.graph, options.target))


def run_passes(graph: Graph, options: Options, examples: Examples, dump: Dump, ahead_of_time: bool = False) -> None:
    """Rewrite `graph` in place until it is ready for `plan_fusion`."""

    def run(graph_pass: Callable[..., object], *arguments: object) -> None:
        graph_pass(graph, *arguments)
        after_stage(graph_pass.__name__, graph, dump)

    prices = prices_for(graph, options.target)
    after_stage("given", graph, dump)
    run(derive_attention, examples)
    run(generate_convolutions, options, examples)
    if not options.eager_rounding:
        run(fold_batch_norms)
        run(run_channels_last, ahead_of_time)
    run(remove_dead_nodes)
    run(unify_sizes)
    run(pass_floats_as_arguments)
    run(outline_attention)
    run(join_pieces)
    if ahead_of_time and options.target == "cpu":  # A frozen model, unlike a file, would keep the originals too.
        run(lay_out_weights)
        run(remove_dead_nodes)
    run(nest_sums)
    run(add_into_scatters)
    run(remove_dead_nodes)
    run(widen_touched_rows, prices, examples)
    run(remove_dead_nodes)
    run(read_before_writing)
    run(place_anchors, prices, examples)
    run(remove_dead_nodes)
    run(bound_indices)
    run(write_scatters_in_place)
    run(sink_products)
    run(sink_scans, examples)
    run(write_into_concatenations)
    run(pad_readers_of_tops, examples)


def after_stage(stage: str, graph: Graph, dump: Dump) -> None:
    """With the option `dump`, write the graph and verify it. The tests wrap this, to verify every graph."""
    if dump.folder:
        dump.graph(stage, graph)
        verify(graph, stage)
