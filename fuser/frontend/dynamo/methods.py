"""Make a compiled module's other methods, such as `generate`, use the compiled `forward`.

PyTorch's wrapper hands those to the model inside it, whose calls of itself then run in eager.
"""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fuser.torch_private.dynamo import uncompiled
from fuser.torch_private.exported_programs import pytree


def methods_of(model: nn.Module, compile_forward: Callable[[Any], Any]) -> dict[str, Callable[..., Any]]:
    """What stands for each public method that the model's class adds to a module's."""
    loan = _ForwardLoan(model, compile_forward)
    names = (name for name in dir(type(model)) if not name.startswith("_") and not hasattr(nn.Module, name))
    return {name: _method(loan, name) for name in names if inspect.isfunction(inspect.getattr_static(model, name))}


def _method(loan: _ForwardLoan, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(loan.model, name))
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return getattr(loan.model, name)(*args, **kwargs)
        with loan.made():
            calls, result = loan.calls, getattr(loan.model, name)(*args, **kwargs)
        computes = result is not None and any(map(torch.is_tensor, pytree.tree_leaves((args, kwargs))))
        if computes and loan.calls == calls:
            warnings.warn(
                f"`{name}` did not call the model's `forward`, so it ran in eager; to compile it, write "
                f"`model.{name} = fuser.compile(model.{name})`",
                stacklevel=2,
            )
        return result

    return call


class _ForwardLoan:
    """While any thread is in one of the methods, the model has the compiled `forward` in place of its own."""

    def __init__(self, model: nn.Module, compile_forward: Callable[[Any], Any]) -> None:
        self.model, self.calls = model, 0
        self._compile_forward, self._lock, self._borrowers = compile_forward, threading.Lock(), 0
        self._own: dict[str, Any] = {}  # a `forward` that is the model's, and not its class's
        self._lent: Any = None

    @contextmanager
    def made(self) -> Iterator[None]:
        attributes = vars(self.model)
        with self._lock:
            if not self._borrowers:
                self._own = {name: attributes[name] for name in attributes.keys() & {"forward"}}
                if getattr(self._lent, "__wrapped__", None) != self.model.forward:
                    self._lent = self._counted(self.model.forward)
                attributes["forward"] = self._lent
            self._borrowers += 1
        try:
            yield
        finally:
            with self._lock:
                self._borrowers -= 1
                if not self._borrowers and attributes.get("forward") is self._lent:
                    del attributes["forward"]
                    attributes.update(self._own)

    def _counted(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        compiled = self._compile_forward(forward) if uncompiled(forward) is forward else forward

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            self.calls += 1
            return compiled(*args, **kwargs)

        return call
