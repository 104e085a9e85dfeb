"""`fuser.compile`."""

from __future__ import annotations

import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from types import CodeType
from typing import Any

import torch

from fuser.aten import recurrent
from fuser.aten.tracing import associative_scans
from fuser.frontend.dynamo import generation
from fuser.frontend.dynamo.backend import backend as fusers_backend
from fuser.frontend.dynamo.calling import overlap
from fuser.frontend.dynamo.corrections import from_data
from fuser.frontend.dynamo.derivatives.transformed import CannotTransform
from fuser.frontend.dynamo.methods import methods_of
from fuser.frontend.process import collector_paused
from fuser.options import MODES, Options
from fuser.runtime.errors import FuserError, UsageError
from fuser.runtime.interrupts import interrupted_safely
from fuser.torch_private import fakes, frames, patches
from fuser.torch_private.batching import is_only_mapping
from fuser.torch_private.running import has_dual_level


def compile(
    model: Callable[..., Any] | None = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    **options: Any,
) -> Any:
    """`torch.compile` with fuser as its backend, and with the sizes of the inputs dynamic from the first call.

    It takes a module or a function, and works as a decorator with or without arguments. `dynamic=True` also makes
    weights and floats symbolic, and traces several times as slowly; `dynamic=False` compiles for each size.
    """
    Options.read(options, mode)  # A mistake is reported here, and not at the first call.
    if model is None:
        return functools.partial(compile, dynamic=dynamic, fullgraph=fullgraph, mode=mode, **options)
    compiled = compile_with(fusers_backend, model, dynamic, fullgraph, MODES[mode or "default"] | options)
    if isinstance(model, torch.nn.Module):
        compile_forward = functools.partial(compile, dynamic=dynamic, fullgraph=fullgraph, mode=mode, **options)
        frames.add_methods(compiled, functools.partial(methods_of, compile_forward=compile_forward))
    elif dynamic is None and generation.is_a_generator(getattr(model, "__self__", None)):
        return frames.in_place_of_compiled(compiled, functools.partial(generation.call_forward, model, compiled))
    return compiled


def compile_with(
    backend: Callable[..., Any],
    model: Callable[..., Any],
    dynamic: bool | None,
    fullgraph: bool,
    options: dict[str, Any],
    around: frames.AroundTracing | None = None,
) -> Any:
    """As `compile`, with any backend. `around` takes the place of `trace_frame`."""
    if not callable(model):
        raise UsageError(f"cannot compile a {type(model).__name__}; expected a module or a function")
    if not isinstance(dynamic, bool | None):
        raise UsageError(f"the argument 'dynamic' is {dynamic!r}; expected True, False or None")
    around = around or functools.partial(trace_frame, dynamic)
    on_frame = functools.partial(
        _on_frame, around, fullgraph, backend is fusers_backend
    )  # A report's own backend does not.
    with interrupted_safely():
        return frames.compile_frames(model, backend, options, dynamic, fullgraph, on_frame)


def _on_frame(
    around: frames.AroundTracing,
    fullgraph: bool,
    serves_transforms: bool,
    code: CodeType,
    arguments: list[Any],
    trace: Callable[[], Any],
) -> Any:
    with interrupted_safely(), collector_paused(), recurrent.traced_as_loops(not fullgraph):
        traced = functools.partial(around, code, arguments, functools.partial(_with_own_errors, trace))
        if serves_transforms and (is_only_mapping() or has_dual_level()):
            with suppress(CannotTransform), patches.transformed_frames_traced(is_only_mapping()):
                return traced()
        return associative_scans.for_every_length(traced)


def _with_own_errors(trace: Callable[[], Any]) -> Any:
    """Dynamo wraps whatever a backend raises. Our errors come out as themselves, so that a caller can catch them."""
    try:
        return trace()
    except frames.BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, FuserError):
            raise
        ours = error.inner_exception
    raise ours


def trace_frame(dynamic: bool | None, code: CodeType, arguments: list[Any], trace: Callable[[], Any]) -> Any:
    """Trace with the arguments' sizes dynamic. Three kinds of frame fail so, and are traced with constant sizes:

    - one with a loop or a branch whose sizes agree only as numbers, as those of `h` and `h @ w` do for a square `w`;
    - one with an op that takes no symbolic size;
    - one with an argument that is a view, whose base PyTorch cannot guard or rebuild.
    """
    tensors = list(_tensors_in([arguments, [*generation.growing_tensors(arguments)]], set())) if dynamic is None else []
    try:
        with overlap.retrace_allowed(not dynamic):
            return _trace_through_data(tensors, trace)
    except (frames.UncapturedHigherOrderOpError, frames.TorchRuntimeError) as error:
        if not tensors:
            raise
        is_an_op = isinstance(error, frames.TorchRuntimeError)
    except (AssertionError, IndexError, frames.TorchDynamoException) as error:
        if dynamic or not frames.needs_static_views(error):
            raise
        with patches.changed_sizes_static(), frames.sizes_unmarked(_tensors_in(arguments, set())):
            return _trace_through_data([], trace)
    with patches.changed_sizes_static() if is_an_op else nullcontext():
        return _trace_through_data([], trace)


def _trace_through_data(dynamic: list[torch.Tensor], trace: Callable[[], Any]) -> Any:
    """Keep in the graph the ops whose results' sizes come from data, such as `nonzero`, if the frame allows it.

    Dynamo fails, or gives up on the frame, if it goes on to branch on such a size, and the backend rejects a graph that
    assumes something of one. The frame is then traced again with a graph break at each of those ops, so that the code
    around them still compiles.
    """
    with frames.sizes_dynamic(dynamic):
        try:
            with patches.capturing_sizes_from_data(), from_data.breaks_allowed():
                if frames.has_compiled(traced := trace()):
                    return traced
        except from_data.NeedsABreak:
            pass
        except FuserError:
            raise
        except Exception:  # A branch on data raises many kinds of error. Any other error comes again below.
            pass
        return trace()


def _tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    """The tensors in an argument and its containers. Modules and parameters are left out: a weight keeps its size."""
    if id(value) in seen:
        return
    seen.add(id(value))
    items: Iterable[Any] = ()
    if type(value) in (torch.Tensor, fakes.FakeTensor) and not isinstance(value, torch.nn.Parameter):
        yield value
    elif isinstance(value, list | tuple):
        items = value
    elif isinstance(value, dict):
        items = dict.values(value)
    elif isinstance(value, UserDict) or (dataclasses.is_dataclass(value) and not isinstance(value, torch.nn.Module)):
        items = getattr(value, "__dict__", {}).values()
    for item in items:
        yield from _tensors_in(item, seen)
