"""The `torch.compile` backend."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuser.frontend import overlap, torch_private
from fuser.frontend.decompositions import DECOMPOSED
from fuser.frontend.importer import import_graph
from fuser.options import Options
from fuser.pipeline import Compilation, compile_graph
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
) -> Callable[..., Any]:
    for device in {each.device.type for each in inputs if isinstance(each, torch.Tensor)}.difference(DEVICES):
        _warn_unfused(device)
    labels = [_label(node) for node in module.graph.find_nodes(op="placeholder")]
    written: set[int] = set()

    def compile_aten(is_backward: bool, aten: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        same_inputs = not is_backward and len(examples) == len(labels)
        if not is_backward and (mutated := torch_private.mutated_inputs()):
            written.update(mutated if same_inputs else range(len(inputs)))
        traced = import_graph(aten, DEVICES, labels if same_inputs else ())
        compilation = compile_graph(traced.graph, options, traced.examples, exact_inputs=not is_backward)
        return torch_private.takes_a_list(make_runner(compilation, aten, is_backward))

    forward, backward = (functools.partial(compile_aten, is_backward) for is_backward in (False, True))
    compiled = torch_private.trace_to_aten(module, inputs, forward, backward, DECOMPOSED)
    return overlap.guarded(compiled, module, inputs, written)


def _label(placeholder: fx.Node) -> str | None:
    """`L['self']._modules['fc']._parameters['weight']` is `self.fc.weight` to its author."""
    name = torch_private.source_name(placeholder)
    return name and re.sub(r"(?:^[LG]|\._(?:modules|parameters|buffers))\['([^']*)'\]", r".\1", name).lstrip(".")


@functools.cache
def _warn_unfused(device: str) -> None:
    warnings.warn(f"fuser has no kernels for {device} tensors, so their ops run unfused", stacklevel=2)
