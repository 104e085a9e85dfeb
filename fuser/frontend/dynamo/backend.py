"""The `torch.compile` backend. For a graph that is in the cache it does not even import the compiler."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuser.assembly.building import building
from fuser.frontend.dynamo.cache.programs import Found, place_of
from fuser.frontend.dynamo.calling import overlap, repeated_results, replay
from fuser.frontend.dynamo.calling.lazy_backward import compiled_once
from fuser.frontend.dynamo.corrections.first import correct
from fuser.frontend.dynamo.derivatives.asking import HigherDerivatives
from fuser.frontend.dynamo.derivatives.subject import Subject
from fuser.frontend.dynamo.derivatives.transformed import TransformedGraph
from fuser.frontend.process import set_for_compiling
from fuser.options import DEVICES, Options
from fuser.runtime.program.records import Program
from fuser.runtime.python.autograd.gradients import Backward, Request, Runner, refuse_tangents
from fuser.runtime.python.autograd.wrapping import wrapped
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.freezing.runner import FrozenRunner
from fuser.torch_private import patches
from fuser.torch_private.batching import innermost_transform, is_only_mapping
from fuser.torch_private.running import has_dual_level

patches.add_shape_rule_for_encoder_layers()
patches.add_shape_rule_for_grouped_products()


@set_for_compiling()
def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    refuse_tangents([each.meta.get("example_value") for each in module.graph.output_node().all_input_nodes])
    again = functools.partial(_derived_backend, mode, options)
    transformed = TransformedGraph(module, again)
    transformed.check(inputs)
    if is_only_mapping():
        return transformed
    repeating = repeated_results.drop_repeats(module)
    compiled = transformed.plain = _compiled(module, inputs, Options.read(options, mode), again)

    def call(*inputs: Any) -> Any:
        return (transformed if has_dual_level() or innermost_transform() else compiled)(*inputs)

    return repeating(call)


def _derived_backend(mode: str | None, options: Any, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """What is derived from a graph has no weights of its own to freeze."""
    return backend(module, inputs, mode=mode, options={**(options or {}), "freeze": False})


def _compiled(
    module: fx.GraphModule, inputs: Sequence[Any], settings: Options, again: Callable[..., Any]
) -> Callable[..., Any]:
    for device in {each.device.type for each in inputs if isinstance(each, torch.Tensor)}.difference(DEVICES):
        _warn_unfused(device)
    inputs = correct(module, inputs)
    place = place_of(module, inputs, settings)
    if place and (found := place.find()):
        traced = found.traced
        with building(found.codes, settings.workers):
            backward = _cached_backward(found, traced.backward, settings) if traced.backward else None
            plan = traced.wrapping.gradients
            higher = HigherDerivatives(Subject(module, found.recall, settings, again), inputs, plan) if plan else None
            forward = _executor(traced.forward, False, plan.results if plan else None)
            compiled = wrapped(traced.wrapping, forward, backward, higher)
        compiled = replay.on_failure(compiled, module, inputs, traced.wrapping.written)
        return overlap.guarded(compiled, module, inputs, traced.wrapping.written)

    from fuser.frontend.dynamo.aot.stages import compile_traced

    return compile_traced(
        module,
        inputs,
        settings,
        lambda made, is_backward: _executor(made.program, is_backward, made.results),
        place,
        backend=again,
    )


def _cached_backward(found: Found, program: Program, settings: Options) -> Backward:
    """The cache has one backward program. Any other is compiled from the cached backward graph when it is needed."""

    def compile_for(request: Request) -> Runner:
        from fuser.pipeline import compiling

        whole, examples = found.backward_graph()
        with compiling(whole.answering(request), settings, examples, exact_inputs=False) as made:
            return _executor(found.relocated(made.program), is_backward=True)

    return compiled_once(compile_for, {Request(*found.traced.request): _executor(program, is_backward=True)})


def _executor(program: Program, is_backward: bool, results: int | None = None) -> Runner:
    """Dynamo's guards have checked a forward graph's inputs. Nothing has checked a backward graph's."""
    if any(each.is_frozen for each in program.inputs):
        return FrozenRunner(program)
    return Executor(program, trust_inputs=not is_backward, results=results).consume


@functools.cache
def _warn_unfused(device: str) -> None:
    warnings.warn(f"fuser has no kernels for {device} tensors, so their ops run unfused", stacklevel=2)
