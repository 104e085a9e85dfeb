"""Run the user's function several times from one state, and leave that state as it was."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuser.graph.ir import leaves


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _memory_of(tensor: Tensor) -> list[torch.UntypedStorage]:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return [tensor.untyped_storage()] if is_plain else []


class State(TorchFunctionMode):
    """As a mode, it finds the tensors that were there before, and keeps a copy of each on the host."""

    def __init__(self, fn: Callable[..., Any], arguments: Any) -> None:
        super().__init__()
        owner = getattr(fn, "__self__", fn)
        self.arguments = arguments
        self.modules = list(owner.modules()) if isinstance(owner, torch.nn.Module) else []
        self.contents: dict[torch.UntypedStorage, Tensor] = {}
        self.differentiable: dict[Tensor, Tensor | None] = {}  # with each one's `grad`
        self._made = weakref.WeakSet[torch.UntypedStorage]()
        self._results = weakref.WeakValueDictionary[int, Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in leaves((args, kwargs or {})):
            if isinstance(each, Tensor) and id(each) not in self._results:
                self._keep(each)
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") != "__get__":  # such as `grad`, which was there before
            for each in (each for each in leaves(result) if isinstance(each, Tensor)):
                self._results[id(each)] = each
                self._made.update(storage for storage in _memory_of(each) if storage not in self.contents)
        return result

    def _keep(self, tensor: Tensor) -> None:
        old = [storage for storage in _memory_of(tensor) if storage not in self._made]
        self.contents |= {each: _as_bytes(each).to("cpu", copy=True) for each in old if each not in self.contents}
        if tensor.requires_grad and (old or not _memory_of(tensor)) and tensor not in self.differentiable:
            self.differentiable[tensor] = grad = tensor.grad if tensor.is_leaf else None
            if grad is not None:
                self._keep(grad)

    @contextmanager
    def borrowed(self) -> Iterator[Any]:
        """Gives the arguments: the same tensors, in new containers, since a call may append to a cache."""
        with _SharingTensors():
            arguments = copy.deepcopy(self.arguments, _not_copied(self.arguments))
        attributes = [(it, dict(it)) for each in self.modules for it in (vars(each), *_tables(each))]
        try:
            with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()):
                yield arguments
        finally:
            for table, items in attributes:
                table.clear()
                table.update(items)
            for storage, content in self.contents.items():
                if not torch.equal((memory := _as_bytes(storage)).cpu(), content):  # It may be mapped read-only.
                    memory.copy_(content)
            for tensor, grad in self.differentiable.items():
                if tensor.is_leaf:
                    tensor.grad = grad


def _tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Such as that of its buffers."""
    return [each for each in vars(module).values() if type(each) is dict]


def _not_copied(arguments: Any) -> dict[int, Any]:
    return {id(each): each for each in leaves(arguments) if isinstance(each, Tensor | torch.nn.Module)}
