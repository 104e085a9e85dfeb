"""`fuser.compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fuser.frontend import torch_private
from fuser.frontend.backend import backend
from fuser.options import Options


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
    return compile_with(backend, model, dynamic, fullgraph, options)


def compile_with(
    backend: Callable[..., Any],
    model: Callable[..., Any],
    dynamic: bool | None,
    fullgraph: bool,
    options: dict[str, Any],
) -> Any:
    compiled: Any = torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=fullgraph, options=options or None)
    if not isinstance(compiled, torch.nn.Module):
        return _prepared(compiled, mark=dynamic is None)
    compiled.forward = _prepared(compiled.forward, mark=dynamic is None)
    return compiled


def _prepared(compiled: Callable[..., Any], mark: bool) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # An outer torch.compile is tracing through this one.
            return compiled(*args, **kwargs)
        given = torch_private.tree_leaves((args, kwargs)) if mark else ()
        with torch_private.sizes_dynamic([each for each in given if type(each) is torch.Tensor]):
            return compiled(*args, **kwargs)

    return call
