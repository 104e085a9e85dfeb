"""Run a program whose frozen weights are still passed at each call. It is bound again if one has changed."""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fuser.runtime.program.records import Program
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.freezing.folding import Folder
from fuser.runtime.toolchain import Toolchain
from fuser.torch_private.running import borrowed, version_of

# A write through `.data` does not change a tensor's version. Comparing this many bytes at each end of a weight on the
# CPU catches most such writes.
BYTES_COMPARED = 64
# A fused optimizer's step does not change versions either, so those steps are counted. The key is the weight's storage,
# since `swap_tensors` refuses a tensor that has a weak reference.
_fused_steps = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()


def _count_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    groups = () if torch.compiler.is_compiling() else optimizer.param_groups
    for weight in (each for group in groups if group.get("fused") for each in group["params"]):
        if weight.grad is not None and type(weight) in (torch.Tensor, torch.nn.Parameter):
            memory = weight.untyped_storage()
            _fused_steps[memory] = _fused_steps.get(memory, 0) + 1


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def _state(weight: torch.Tensor) -> tuple[Any, ...]:
    """A cheap fingerprint, which changes when the weight is moved or written."""
    address, ends = weight.data_ptr(), b""
    if weight.is_cpu and address:
        storage = weight.untyped_storage()
        size = min(weight.nbytes, storage.data_ptr() + storage.nbytes() - address)
        length = min(size, BYTES_COMPARED)
        ends = ctypes.string_at(address, length) + ctypes.string_at(address + size - length, length)
    return address, version_of(weight), ends, _fused_steps.get(weight.untyped_storage(), 0) if len(_fused_steps) else 0


class FrozenRunner:
    def __init__(self, program: Program) -> None:
        _watch_optimizers()
        self.program, self.lock = program, threading.Lock()
        self.frozen = [position for position, each in enumerate(program.inputs) if each.is_frozen]
        self.others = [position for position, each in enumerate(program.inputs) if not each.is_frozen]
        # One graph serves every module of a class, so there may be several sets of weights.
        self.bound: dict[tuple[int, ...], tuple[list[Any], Executor, list[Any]]] = {}

    def __call__(self, args: list[Any]) -> list[Any]:
        weights, others = [args[each] for each in self.frozen], [args[each] for each in self.others]
        args.clear()
        key, state = tuple(map(id, weights)), list(map(_state, weights))
        with self.lock:
            if (found := self.bound.get(key)) is None or found[0] != state:
                watches = [weakref.ref(w.untyped_storage(), lambda _: self.bound.pop(key, None)) for w in weights]
                found = self.bound[key] = state, self.bind(weights), watches
        return found[1].consume(others)

    def bind(self, weights: list[torch.Tensor]) -> Executor:
        """The executor does not keep the weights alive. It is dropped as soon as the memory of one is freed."""
        given = {position: borrowed(each) for position, each in zip(self.frozen, weights)}
        return Executor(Folder(Toolchain()).bound(self.program, given), trust_inputs=True)
