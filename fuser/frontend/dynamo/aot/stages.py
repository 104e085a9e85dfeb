"""Compile one of Dynamo's graphs: have AOTAutograd trace it, and take over at each stage that it hands back."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fuser.assembly.launches import Examples, codes_to_build
from fuser.aten.importer.importer import Importer
from fuser.aten.importer.joint_graph import import_joint, phase_of, sums_of_gradients
from fuser.aten.importer.sources import is_weight, users_name
from fuser.aten.importer.traced_sizes import guard_ones
from fuser.frontend.dynamo.aot import adapted_function, returned_views, wrappers
from fuser.frontend.dynamo.aot.stand_ins import stand_ins
from fuser.frontend.dynamo.cache.programs import Place
from fuser.frontend.dynamo.calling import overlap, partial_gradients, replay
from fuser.frontend.dynamo.calling.lazy_backward import compiled_once
from fuser.frontend.dynamo.calling.repeated_results import drop_repeats
from fuser.frontend.dynamo.corrections import seeded_blocks
from fuser.frontend.dynamo.corrections.first import correct
from fuser.frontend.dynamo.corrections.refused_writes import refuse_writes
from fuser.frontend.dynamo.derivatives.asking import HigherDerivatives, NoHigherDerivatives
from fuser.frontend.dynamo.derivatives.names import input_name, named_values, results_read
from fuser.frontend.dynamo.derivatives.subject import Interface, Subject
from fuser.frontend.dynamo.describing.graphs import is_plain
from fuser.frontend.dynamo.repeats import stamping
from fuser.frontend.dynamo.to_aten import corrected, trace_to_aten
from fuser.graph.ir import Graph, Phase
from fuser.options import DEVICES, Options
from fuser.passes.partition.halves import Halves
from fuser.passes.partition.independence import independence
from fuser.passes.partition.recall import Recall, recall_of
from fuser.passes.partition.requests import BackwardGraph
from fuser.pipeline import Compilation, compiling, split_joint
from fuser.runtime.errors import UnsupportedError
from fuser.runtime.python.autograd.gradients import Backward, Gradients, Higher, Request, Runner
from fuser.runtime.python.autograd.wrapping import TracedPrograms, Wrapping, hiding_views, without_subclasses, wrapped
from fuser.runtime.python.executor import Executor
from fuser.torch_private import aot_autograd, autograd_function, context, forward_metadata, patches, state

MakeRunner = Callable[[Compilation, bool], Runner]  # The flag says whether it is a backward graph.


def compile_traced(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    make_runner: MakeRunner,
    place: Place | None = None,
    for_report: bool = False,
    backend: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Trace Dynamo's graph to ATen ops, compile it, and return what to call in its place.

    Given a `place` in the cache, the programs are stored there and called directly, unless they need AOTAutograd's
    wrappers. With `for_report`, backward is compiled at once, and graphs keep their ATen nodes. `backend`
    compiles any higher derivatives.
    """
    refuse_writes(module)
    backend = backend or functools.partial(_with_no_cache, options)
    stages = _Stages(module, inputs, options, make_runner, place, for_report, backend)

    def trace(graph: fx.GraphModule) -> Callable[..., Any]:
        with (
            state.restored_on_failure(module),
            context.new_sizes_guardable(),
            patches.autograd_function_adapted(stages.adapt_function),
        ):
            return trace_to_aten(graph, inputs, stages.forward, stages.backward, stages.partition)

    try:
        compiled = _traced(corrected(module, options), trace, options)
    except UnsupportedError as error:  # FX adds a dump of the node that it was at.
        error.args = (str(error).partition("\n\nWhile executing")[0],)
        raise
    except RuntimeError as error:
        if not aot_autograd.has_no_common_base(error) or overlap.can_retrace():
            raise
        return overlap.unfused(module)
    if stages.whole and stages.run_backward and for_report:
        stages.run_backward(stages.whole.everything)
    if place and stages.wrapping and stages.run_forward and place.note_guards():
        stages.keep_if_whole()
        compiled = wrapped(stages.wrapping, stages.run_forward, stages.run_backward, stages.higher)
    compiled = partial_gradients.guarded(compiled, module, stages.has_subclasses)
    compiled = replay.on_failure(compiled, module, inputs, stages.written)
    return overlap.guarded(compiled, module, inputs, stages.written, stages.has_merged_inputs)


def _traced(
    module: fx.GraphModule, trace: Callable[[fx.GraphModule], Callable[..., Any]], options: Options
) -> Callable[..., Any]:
    """With each repeated block traced once, unless the order of eager's random draws is to be kept."""
    if options.eager_random:
        with patches.unused_draws_kept():
            return trace(module)
    try:
        with stamping.stamped(module) as shortened:
            return trace(shortened)
    except stamping.Misfit:
        return trace(module)


def _with_no_cache(options: Options, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend for the higher derivatives of a report's graph, which are not part of the report."""

    def runner(made: Compilation, is_backward: bool) -> Runner:
        return Executor(made.program, trust_inputs=not is_backward).consume

    repeating = drop_repeats(module)
    return repeating(compile_traced(module, correct(module, inputs), options, runner))


class _Stages:
    """What AOTAutograd calls back as it traces one of Dynamo's graphs.

    With no gradients it calls only `forward`. Otherwise it calls `partition` with the joint graph, then `forward` and
    `adapt_function`, and `backward` when backward first runs. Those two get stand-ins for graphs, unless PyTorch has
    split the joint graph itself.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        options: Options,
        make_runner: MakeRunner,
        place: Place | None,
        for_report: bool,
        backend: Callable[..., Any],
    ) -> None:
        self.options, self.make_runner, self.place, self.for_report = options, make_runner, place, for_report
        placeholders = module.graph.find_nodes(op="placeholder")
        self.labels = list(map(users_name, placeholders))
        self.weights = {i for i, pair in enumerate(zip(placeholders, inputs)) if options.freeze and is_weight(*pair)}
        self.chooses_attention = state.chooses_attention(module) or state.has_chosen_attention()
        self.written: set[int] = set()  # the positions of inputs
        self.has_merged_inputs = False  # The traced graph has other inputs than Dynamo's, so positions do not match.
        self.common_bases: list[int] = []  # the inputs that stand for several arguments that overlap
        self.takes_plain_tensors = all(is_plain(each) for each in inputs if isinstance(each, torch.Tensor))
        self.has_subclasses = False  # AOTAutograd has replaced a tensor subclass by the tensors inside it.
        self.halves: Halves | None = None
        self.whole: BackwardGraph | None = None  # backward for all results, from which each program is cut
        self.widths: list[int] = []  # for each result, how many tensors its gradient has
        self.sources_of_parts: dict[int, int] = {}
        self.plan: Gradients | None = None
        self.examples: Examples = {}
        self.wrapping: Wrapping | None = None
        self.run_forward: Runner | None = None
        self.run_backward: Backward | None = None
        self.recall: Recall | None = None
        self.results_read: set[int] = set()
        self.subject, self.inputs = Subject(module, self.recall_with_examples, options, backend), inputs
        self.higher: Higher = NoHigherDerivatives("PyTorch has split its forward and backward passes itself")
        self.compilations: list[Compilation] = []  # held until they are stored in the cache

    def recall_with_examples(self) -> tuple[Recall, Examples]:
        assert self.recall is not None
        return self.recall, self.examples

    def importer(self, aten: fx.GraphModule, is_backward: bool = False) -> Importer:
        """Completes and checks a graph that AOTAutograd has traced, and returns an importer for it."""
        count = sum(phase_of(node) is not Phase.BACKWARD for node in aten.graph.find_nodes(op="placeholder"))
        labels = self.labels if count == len(self.labels) and not is_backward else ()
        stamping.expand(aten)
        returned_views.reroot(aten)
        for node in (each for each in aten.graph.nodes if is_backward or phase_of(each) is Phase.BACKWARD):
            seeded_blocks.refuse_new_draws(node)
        if not is_backward:
            guard_ones(aten)
            self.common_bases = aot_autograd.common_bases(aten)
        importer = Importer(aten, DEVICES, labels, self.options)
        importer.b.keeps_attention, importer.b.may_guard = self.chooses_attention, not is_backward
        self.examples = importer.b.examples
        return importer

    def runner(self, graph: Graph, is_backward: bool) -> Runner:
        with compiling(graph, self.options, self.examples, exact_inputs=not is_backward) as compilation:
            results = self.halves.results if self.halves and not is_backward else None
            runner = self.make_runner(replace(compilation, results=results), is_backward)
        if self.place and self.wrapping:
            self.compilations.append(compilation)
        return runner

    def lazy_backward(self, whole: BackwardGraph) -> Backward:
        def compile_for(request: Request) -> Runner:
            runner = self.runner(whole.answering(request), is_backward=True)
            self.keep_if_whole(request)
            return runner

        return compiled_once(compile_for)

    def keep_if_whole(self, request: Request | None = None) -> None:
        """Store the programs once forward, and the first backward if there is one, have been compiled.

        If several results have gradients, the backward graph is stored too, so that other programs can be cut from it.
        """
        if self.place and self.wrapping and len(self.compilations) == 1 + bool(self.halves):
            place, made, self.place, self.compilations = self.place, self.compilations, None, []
            traced = TracedPrograms(
                self.wrapping, made[0].program, made[1].program if request else None, (*(request or ()),)
            )
            codes = [code.name for each in made for code in codes_to_build(each.launches, self.options)]
            others = (self.whole, self.examples) if self.whole and len(self.whole.gradients) > 1 else None
            recall = self.recall_with_examples() if self.recall else None
            place.keep(traced, [len(each.kernels) for each in made], codes, others, recall)

    def backward_graph(self, aten: fx.GraphModule, graph: Graph, first_output: int, sums: Any) -> BackwardGraph:
        """`graph` ends with the same inputs as `aten`, whose outputs from `first_output` on are gradients."""
        gradients = autograd_function.gradients_of(aten.graph)
        values = dict(zip(reversed(aten.graph.find_nodes(op="placeholder")), reversed(graph.inputs)))
        self.widths = list(map(len, gradients))
        given: list[Any] = [values[node].value for parts in gradients for node in parts]
        whole = BackwardGraph(graph, given, sums, parts=autograd_function.parts_of_subclasses(aten.graph, first_output))
        self.sources_of_parts = whole.sources_of_parts()
        return whole

    def partition(
        self, joint: fx.GraphModule, results: int, mutated: Sequence[int], differentiable: Sequence[int]
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        importer = self.importer(joint)
        imported = import_joint(importer, results, mutated, differentiable)
        if self.for_report:
            importer.keep_traced()
        self.halves = split_joint(imported, self.options, importer.b.examples)
        self.whole = self.backward_graph(joint, self.halves.backward, results, self.halves.sums)
        self.recall = recall_of(self.halves, named_values(importer))
        self.results_read = results_read(joint.graph, results)
        self.has_subclasses = autograd_function.has_subclasses(joint.graph)
        return stand_ins(importer, self.halves, results)

    def forward(self, aten: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        self.has_merged_inputs = len(examples) != len(self.labels)
        if mutated := forward_metadata.mutated_inputs():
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
        if self.common_bases:
            forward_metadata.rebuild_views_from_strides()
        forward_metadata.rebuild_views_from_their_base()
        views = wrappers.sole_views(graph, forward_metadata.take_over_sole_views())
        self.plan, updates = wrappers.gradients_plan()
        views += wrappers.detached_views(graph, self.plan)
        if self.halves and self.whole:
            if not self.has_subclasses:  # The plan would count their parts, which autograd does not see.
                totals = {position + updates: total for position, total in self.halves.totals.items()}
                by_place = {place: totals[at] for place, at in enumerate(self.plan.of_results) if at in totals}
                self.whole = replace(self.whole, totals=by_place)
                shares, needs = independence(self.whole, len(self.halves.symbols), len(self.halves.tensors))
                self.plan = replace(self.plan, levels=self.whole.levels(), shares=shares, needs=needs)
                read = {position + updates for position in self.results_read}.intersection(self.plan.of_results)
                self.plan = replace(self.plan, read=tuple(sorted(read)))
            self.run_backward = self.lazy_backward(self.whole)
            self.higher = self.higher_derivatives(len(examples) - forward_metadata.tokens())
        self.inputs = ()
        if not self.has_merged_inputs and (found := wrappers.plain_wrapping()):
            self.wrapping = wrappers.completed(replace(found, sole_views=views), self.plan, graph, self.halves)
        self.run_forward = self.runner(graph, is_backward=False)
        run = hiding_views(
            self.run_forward if self.halves else forward_metadata.recording_views(self.run_forward), views
        )
        if self.common_bases:
            run = overlap.checking_bases(run, {position: examples[position] for position in self.common_bases})
        return aot_autograd.takes_a_list(run if self.takes_plain_tensors else without_subclasses(run))

    def higher_derivatives(self, inputs: int) -> Higher:
        """It completes `plan`. `inputs` counts those of the graph's autograd node."""
        assert self.plan and self.recall
        if self.has_subclasses or not self.takes_plain_tensors:
            return NoHigherDerivatives("it has sparse tensors, or subclasses of Tensor")
        if inputs != len(self.inputs):
            return NoHigherDerivatives("it writes to an argument that overlaps another")
        tensors = (i for i, each in enumerate(self.inputs) if isinstance(each, torch.Tensor) and i not in self.written)
        known = set(self.recall.names)
        self.plan = replace(self.plan, unsaved=tuple(i for i in tensors if input_name(i) not in known))
        subject = replace(self.subject, interface=Interface(*forward_metadata.other_outputs()))
        return HigherDerivatives(subject, self.inputs, self.plan)

    def backward(self, aten: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        if not (self.whole and self.run_backward):  # PyTorch has partitioned it.
            importer = self.importer(aten, is_backward=True)
            self.whole = self.backward_graph(aten, importer.run(), 0, sums_of_gradients(importer))
            self.run_backward = self.lazy_backward(self.whole)
        inputs, gradients = [each.value for each in self.whole.graph.inputs], self.whole.gradients
        saved = inputs.index(gradients[0]) if gradients else len(inputs)
        run = adapted_function.taking_every_gradient(self.run_backward, saved, self.widths, self.sources_of_parts)
        return aot_autograd.takes_a_list(run)

    def adapt_function(self, apply: adapted_function.Apply) -> adapted_function.Apply:
        plan = self.plan if self.halves and not self.has_subclasses else None  # Only then is it of autograd's results.
        return adapted_function.adapted(apply, plan, self.run_backward, self.higher)
