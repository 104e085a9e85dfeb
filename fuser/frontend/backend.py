"""The `torch.compile` backend."""

from __future__ import annotations

import functools
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx

from fuser.frontend import overlap, returned_views, torch_private
from fuser.frontend.decompositions import DECOMPOSED
from fuser.frontend.importer import Importer
from fuser.frontend.joint_graph import import_joint, phase_of
from fuser.frontend.stand_ins import stand_ins
from fuser.graph.ir import Graph, Phase
from fuser.launches import Examples
from fuser.options import Options
from fuser.partition.halves import Halves, partition
from fuser.pipeline import Compilation, compile_graph
from runtime.errors import UnsupportedError
from runtime.executor import Executor

DEVICES = ("cpu", "cuda")
Runner = Callable[[list[Any]], Sequence[Any]]


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    return compile_traced(module, inputs, Options.read(options, mode), _executor)


def _executor(compilation: Compilation, module: fx.GraphModule, is_backward: bool) -> Runner:
    """Dynamo's guards have checked a forward graph's inputs. Nothing has checked a backward graph's."""
    return Executor(compilation.program, trust_inputs=not is_backward).consume


def compile_traced(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    make_runner: Callable[[Compilation, fx.GraphModule, bool], Runner],
    lazy_backward: bool = True,
) -> Callable[..., Any]:
    for device in {each.device.type for each in inputs if isinstance(each, torch.Tensor)}.difference(DEVICES):
        _warn_unfused(device)
    stages = _Stages(module, options, make_runner)
    with torch_private.keeping_unused_draws() if options.eager_random else nullcontext():
        compiled = torch_private.trace_to_aten(
            module, inputs, stages.forward, stages.backward, stages.partition, DECOMPOSED
        )
    if stages.halves and not lazy_backward:
        stages.runner(stages.halves.backward, module, is_backward=True)
    return overlap.guarded(compiled, module, inputs, stages.written)


class _Stages:
    """What AOTAutograd calls back as it traces one of Dynamo's graphs."""

    def __init__(
        self,
        module: fx.GraphModule,
        options: Options,
        make_runner: Callable[[Compilation, fx.GraphModule, bool], Runner],
    ) -> None:
        self.options, self.make_runner = options, make_runner
        self.labels = [_label(node) for node in module.graph.find_nodes(op="placeholder")]
        self.written: set[int] = set()  # the positions of inputs
        self.halves: Halves | None = None
        self.examples: Examples = {}

    def importer(self, aten: fx.GraphModule, is_backward: bool = False) -> Importer:
        count = sum(phase_of(node) is not Phase.BACKWARD for node in aten.graph.find_nodes(op="placeholder"))
        labels = self.labels if count == len(self.labels) and not is_backward else ()
        returned_views.reroot(aten)
        importer = Importer(aten, DEVICES, labels, self.options)
        self.examples = importer.b.examples
        return importer

    def runner(self, graph: Graph, aten: fx.GraphModule, is_backward: bool) -> Runner:
        compilation = compile_graph(graph, self.options, self.examples, exact_inputs=not is_backward)
        return self.make_runner(compilation, aten, is_backward)

    def partition(
        self, joint: fx.GraphModule, results: int, mutated: Sequence[int], differentiable: Sequence[int]
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        importer = self.importer(joint)
        self.halves = partition(import_joint(importer, results, mutated, differentiable))
        return stand_ins(importer, self.halves, results)

    def forward(self, aten: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        if mutated := torch_private.mutated_inputs():
            self.written.update(mutated if len(examples) == len(self.labels) else range(len(self.labels)))
        graph = self.halves.forward if self.halves else self.importer(aten).run()
        return torch_private.takes_a_list(self.runner(graph, aten, is_backward=False))

    def backward(self, aten: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        """It is compiled when first called, which it may never be."""
        graph = self.halves.backward if self.halves else self.importer(aten, is_backward=True).run()
        runners: list[Runner] = []
        lock = threading.Lock()

        def run(args: list[Any]) -> Sequence[Any]:
            # Where nothing saved needs a gradient, PyTorch would take the gradients for constants and say nothing.
            if torch.is_grad_enabled():
                raise UnsupportedError("fuser does not support double backward (create_graph=True) of compiled code")
            if not runners:
                with lock:
                    runners[:] = runners or [self.runner(graph, aten, is_backward=True)]
            return runners[0](args)

        return torch_private.takes_a_list(run)


def _label(placeholder: fx.Node) -> str | None:
    """`L['self']._modules['fc']._parameters['weight']` is `self.fc.weight` to its author."""
    name = torch_private.source_name(placeholder)
    return name and re.sub(r"(?:^[LG]|\._(?:modules|parameters|buffers))\['([^']*)'\]", r".\1", name).lstrip(".")


@functools.cache
def _warn_unfused(device: str) -> None:
    warnings.warn(f"fuser has no kernels for {device} tensors, so their ops run unfused", stacklevel=2)
