"""Run the user's function several times from one state, and leave that state as it was."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuser.graph.ir import leaves
from fuser.runtime.errors import UsageError
from fuser.tools.verifying.objects import reachable, restorer
from fuser.torch_private.context import set_version
from fuser.torch_private.running import is_batched, version_of


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _memory_of(tensor: Tensor) -> torch.UntypedStorage | None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    return tensor.untyped_storage() if is_plain and not is_batched(tensor) else None


def _random_states() -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


class _Kept(NamedTuple):
    alias: Tensor  # with its layout
    version: int | None
    requires_grad: bool
    grad: Tensor | None


class StateSnapshot(TorchFunctionMode):
    """Used as a mode during the first run, it copies each tensor that existed before, when an op first gets it."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.args, self.kwargs, self.has_drawn = args, kwargs, False
        self._restorers = list(filter(None, map(restorer, reachable([fn, args, kwargs]))))
        self._tensors: dict[Tensor, _Kept] = {}
        self._contents: dict[torch.UntypedStorage, Tensor] = {}
        self._made = weakref.WeakSet[torch.UntypedStorage]()
        self._results = weakref.WeakValueDictionary[int, Tensor]()
        # An argument that has a `grad_fn` is replaced, so that neither backward nor a write reaches the user's graph.
        inner = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and not each.is_leaf)
        self._stand_ins = {id(each): each.detach().requires_grad_() for each in inner}

    @property
    def differentiable(self) -> list[Tensor]:
        return [tensor for tensor, kept in self._tensors.items() if kept.requires_grad]

    def written(self) -> list[Tensor]:
        """The tensors whose contents this run has changed so far."""
        changed = set(self._changed())
        return [each for each in self._tensors if _memory_of(each) in changed]

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        def given(item: Any) -> Any:
            return self._stand_ins[id(item)].clone() if id(item) in self._stand_ins else item

        return list(map(given, self.args)), {name: given(each) for name, each in self.kwargs.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in leaves((args, kwargs or {})):
            if isinstance(each, Tensor) and id(each) not in self._results:
                self._keep(each)
        result = func(*args, **(kwargs or {}))
        for each in leaves(result):
            is_a_grad = (
                args
                and isinstance(args[0], Tensor)
                and args[0] in self._tensors
                and each is self._tensors[args[0]].grad
            )
            if isinstance(each, Tensor) and not is_a_grad:
                self._results[id(each)] = each
                if (memory := _memory_of(each)) is not None and memory not in self._contents:
                    self._made.add(memory)
        return result

    def _keep(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise UsageError("the model has lazy parameters, which a first call would make; call it once before")
        if is_batched(tensor):  # It stands for a tensor that was given to `vmap`, and has been kept.
            return
        if tensor in self._tensors or ((memory := _memory_of(tensor)) is not None and memory in self._made):
            return
        grad, version = tensor.grad if tensor.is_leaf else None, None if tensor.is_inference() else version_of(tensor)
        self._tensors[tensor] = _Kept(tensor.detach(), version, tensor.requires_grad, grad)
        if memory is not None and memory not in self._contents:
            self._contents[memory] = _as_bytes(memory).to("cpu", copy=True)
        if grad is not None:
            self._keep(grad)

    def _changed(self) -> list[torch.UntypedStorage]:
        return [each for each, old in self._contents.items() if not torch.equal(_as_bytes(each)[: len(old)].cpu(), old)]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put everything back when the block ends: tensors, containers and the random state."""
        (on_host, *on_gpus), of_python, of_numpy = _random_states(), random.getstate(), numpy.random.get_state()
        try:
            yield
        finally:
            self.has_drawn |= not all(map(torch.equal, (on_host, *on_gpus), _random_states()))
            torch.set_rng_state(on_host)
            torch.cuda.set_rng_state_all(on_gpus)
            random.setstate(of_python)
            numpy.random.set_state(of_numpy)
            for restore in self._restorers:
                restore()
            for memory in self._changed():  # Only these are written, since the others may be read-only.
                _as_bytes(memory)[: len(self._contents[memory])].copy_(self._contents[memory])
            for tensor, kept in self._tensors.items():
                _restore(tensor, kept)


def _restore(tensor: Tensor, kept: _Kept) -> None:
    if _memory_of(tensor) is not None and not tensor.is_set_to(kept.alias):
        tensor.data = kept.alias
    if kept.version is not None:
        set_version(tensor, kept.version)
    if tensor.is_leaf and (tensor.requires_grad or kept.requires_grad):
        tensor.requires_grad_(kept.requires_grad).grad = kept.grad
