"""Compile one of Dynamo's graphs: have AOTAutograd trace it, and take over at each stage that it hands back."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fuser.assembly.launches import Examples, codes_to_build
from fuser.frontend import overlap, regions, replay, returned_views, wrappers
from fuser.frontend.cache.programs import Place
from fuser.frontend.collector import collector_paused
from fuser.frontend.decompositions import DECOMPOSED
from fuser.frontend.importer import Importer
from fuser.frontend.joint_graph import import_joint, phase_of
from fuser.frontend.overlapping_writes import refuse_overlaps
from fuser.frontend.repeats import stamping
from fuser.frontend.rewrites import attention, losses
from fuser.frontend.sources import is_weight, users_name
from fuser.frontend.stand_ins import stand_ins
from fuser.frontend.torch_private import aot_autograd, state
from fuser.graph.ir import Graph, Phase
from fuser.options import DEVICES, Options
from fuser.partition.halves import Halves, partition
from fuser.pipeline import Compilation, compiling
from runtime.torch_private import as_traced
from runtime.wrapping import Runner, TracedPrograms, Wrapping, hiding_views, refuse_double_backward, wrapped

REWRITES = attention.written_out, attention.with_repeated_heads, losses.linear_cross_entropy
MakeRunner = Callable[[Compilation, bool], Runner]  # told whether it is a backward graph


def compile_traced(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    make_runner: MakeRunner,
    place: Place | None = None,
    for_report: bool = False,
) -> Callable[..., Any]:
    """A graph with a `place` in the cache is kept there, and runs without PyTorch's wrappers, unless it needs them.

    `for_report`, backward is compiled at once, and graphs keep their ATen nodes.
    """
    refuse_overlaps(module)
    stages, rewritten = _Stages(module, inputs, options, make_runner, place, for_report), _rewritten(module, options)

    def trace(graph: fx.GraphModule) -> Callable[..., Any]:
        with state.restored_on_failure():
            return aot_autograd.trace_to_aten(
                graph, inputs, stages.forward, stages.backward, stages.partition, DECOMPOSED
            )

    if options.eager_random:
        with aot_autograd.keeping_unused_draws():
            compiled = trace(rewritten)
    else:
        try:
            with stamping.stamped(rewritten) as shortened:
                compiled = trace(shortened)
        except stamping.Misfit:
            compiled = trace(rewritten)
    if stages.halves and for_report:
        stages.run_backward = stages.runner(stages.halves.backward, is_backward=True)
    if place and stages.wrapping and stages.run_forward and place.note_guards():
        stages.keep_if_whole()
        backward = stages.lazy_runner(stages.halves.backward) if stages.halves else None
        compiled = wrapped(stages.wrapping, stages.run_forward, backward)
    compiled = replay.on_failure(compiled, module, inputs, stages.written)
    return overlap.guarded(compiled, module, inputs, stages.written, stages.has_merged_inputs)


def _rewritten(module: fx.GraphModule, options: Options) -> fx.GraphModule:
    if options.eager_rounding or state.is_transformed(module.graph):
        return module
    found = (match(node) for node in module.graph.nodes for match in REWRITES)
    return regions.replaced(module, list(filter(None, found)))


class _Stages:
    """What AOTAutograd calls back as it traces one of Dynamo's graphs."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        options: Options,
        make_runner: MakeRunner,
        place: Place | None,
        for_report: bool,
    ) -> None:
        self.options, self.make_runner, self.place, self.for_report = options, make_runner, place, for_report
        placeholders = module.graph.find_nodes(op="placeholder")
        self.labels = list(map(users_name, placeholders))
        self.weights = {i for i, pair in enumerate(zip(placeholders, inputs)) if options.freeze and is_weight(*pair)}
        self.written: set[int] = set()  # the positions of inputs
        self.has_merged_inputs = False  # into one base, from which the graph takes each at its traced offset
        self.halves: Halves | None = None
        self.examples: Examples = {}
        self.wrapping: Wrapping | None = None
        self.run_forward: Runner | None = None
        self.run_backward: Runner | None = None
        self.compilations: list[Compilation] = []  # until they are in the cache

    def importer(self, aten: fx.GraphModule, is_backward: bool = False) -> Importer:
        count = sum(phase_of(node) is not Phase.BACKWARD for node in aten.graph.find_nodes(op="placeholder"))
        labels = self.labels if count == len(self.labels) and not is_backward else ()
        stamping.expand(aten)
        returned_views.reroot(aten)
        importer = Importer(aten, DEVICES, labels, self.options)
        self.examples = importer.b.examples
        return importer

    def runner(self, graph: Graph, is_backward: bool) -> Runner:
        with compiling(graph, self.options, self.examples, exact_inputs=not is_backward) as compilation:
            results = self.halves.results if self.halves and not is_backward else None
            runner = self.make_runner(replace(compilation, results=results), is_backward)
        self.compilations += [compilation] * bool(self.place and self.wrapping)
        return runner

    def lazy_runner(self, graph: Graph) -> Runner:
        """A backward graph is compiled when first called, which it may never be."""
        lock = threading.Lock()

        def run(args: list[Any]) -> list[Any]:
            if not self.run_backward:
                with lock, collector_paused():
                    self.run_backward = self.run_backward or self.runner(graph, is_backward=True)
                    self.keep_if_whole()
            return self.run_backward(args)

        return run

    def keep_if_whole(self) -> None:
        if self.place and self.wrapping and len(self.compilations) == 1 + bool(self.halves):
            made, self.compilations = self.compilations, []
            traced = TracedPrograms(self.wrapping, made[0].program, made[1].program if self.halves else None)
            codes = [code.name for each in made for code in codes_to_build(each.launches, self.options)]
            self.place.keep(traced, [len(each.kernels) for each in made], codes)

    def partition(
        self, joint: fx.GraphModule, results: int, mutated: Sequence[int], differentiable: Sequence[int]
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        importer = self.importer(joint)
        imported = import_joint(importer, results, mutated, differentiable)
        if self.for_report:
            importer.keep_traced()
        self.halves = partition(imported)
        return stand_ins(importer, self.halves, results)

    def forward(self, aten: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        self.has_merged_inputs = len(examples) != len(self.labels)
        if mutated := aot_autograd.mutated_inputs():
            self.written.update(range(len(self.labels)) if self.has_merged_inputs else mutated)
        if self.halves:
            graph = self.halves.forward
            if self.weights:
                warnings.warn("fuser freezes no weights where gradients are needed; use torch.no_grad()", stacklevel=1)
        else:
            importer = self.importer(aten)
            importer.frozen = () if self.has_merged_inputs else self.weights - self.written
            graph = importer.run()
            if self.for_report:
                importer.keep_traced()
        views = wrappers.sole_views(graph, aot_autograd.take_over_sole_views())
        if not self.has_merged_inputs and (found := aot_autograd.plain_wrapping()):
            self.wrapping = wrappers.completed(replace(found[0], sole_views=views), found[1], graph, self.halves)
        self.run_forward = self.runner(graph, is_backward=False)
        return aot_autograd.takes_a_list(hiding_views(self.run_forward, views))

    def backward(self, aten: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        run = self.lazy_runner(self.halves.backward if self.halves else self.importer(aten, is_backward=True).run())

        def once_differentiable(args: list[Any]) -> list[Any]:
            if torch.is_grad_enabled():  # Where nothing saved needs a gradient, PyTorch would say nothing.
                refuse_double_backward()
            return as_traced(run, args)

        return aot_autograd.takes_a_list(once_differentiable)
