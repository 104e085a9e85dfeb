"""Replay a program from CUDA graphs. A graph is captured the second time that a set of sizes is seen.

A graph has the addresses of its tensors built in, which decides how values get in and out:

- An input that keeps its address between calls, such as a weight or a static cache, is read in place. Its address is
  checked at each call. Any other input is copied into a buffer that belongs to the graph.
- Results are always copied out, since the next replay overwrites them.
- Tensors that are only saved for backward are *lent*: they stay in the graph's memory, where backward reads them. That
  graph is not replayed until they have all been freed. Calls that come meanwhile use a second graph, which copies them.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fuser.runtime.plan.accesses import written
from fuser.runtime.plan.tasks import Plan
from fuser.runtime.python.gpu.devices import Cuda
from fuser.runtime.python.gpu.obstacles import warn_no_graphs
from fuser.runtime.python.support.conversions import memory_spanned
from fuser.torch_private.running import has_saved_tensor_hooks, has_static_address

MOST_GRAPHS = 16  # of one program; the least recently used goes first
# An input is copied with all the gaps between its elements, and may span at most this many times its own size. That
# allows for the query in a joined QKV product, which spans three times its size.
MOST_GAPS = 4
Run = Callable[[list[Any]], list[Any]]

_lent: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # by any graph


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory and strides alone give its values."""
    is_lazy = tensor.is_neg() or tensor.is_conj()
    return tensor.layout == torch.strided and not (is_lazy or tensor.is_quantized or tensor.is_nested)


def _over(storage: torch.UntypedStorage, offset: int, like: torch.Tensor) -> torch.Tensor:
    """A tensor with the type and layout of `like`, in the given storage."""
    return like.new_empty(0).set_(storage, offset, like.shape, like.stride())


def _view(base: torch.Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """The view shares the version counter of `base`, so that autograd notices a write to either."""
    if dtype == base.dtype:
        return base.as_strided(shape, strides, offset).detach()
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)


@dataclass
class _Alias:
    """A result that is an input, or a view of one."""

    position: int
    is_whole: bool
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int  # in bytes, from the input's first element

    def of(self, given: torch.Tensor) -> torch.Tensor:
        if self.is_whole:
            return given
        offset = (given.storage_offset() * given.itemsize + self.offset) // self.dtype.itemsize
        return _view(given, int(offset), self.dtype, self.shape, self.strides)


@dataclass
class _Entry:
    """One graph, or the record of a first call that may become one."""

    addresses: dict[int, int]  # by position, for the inputs whose addresses have not changed so far
    copies: dict[int, torch.Tensor] = field(default_factory=dict)  # the graph's own buffers for the others
    replay: Callable[[], None] | None = None
    outputs: list[Any] = field(default_factory=list)
    loans: list[weakref.ref[torch.UntypedStorage]] = field(default_factory=list)  # from the last replay
    is_refused: bool = False

    def is_on_loan(self) -> bool:
        return any(loan() is not None for loan in self.loans)

    def refuse(self, reason: str) -> None:
        self.is_refused, self.copies, self.outputs = True, {}, []
        warn_no_graphs(reason)


class Replayer:
    def __init__(
        self, run: Run, plan: Plan, inputs: Sequence[str], results: int | None, device: torch.device, accelerator: Cuda
    ) -> None:
        """The outputs after the first `results` go only to backward."""
        self.run, self.results, self.device, self.accelerator = run, results, device, accelerator
        changed = written(task.access for task in sorted(plan.tasks, key=lambda task: task.number))
        self.changed = {position for position, name in enumerate(inputs) if name in changed}
        self.entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self.lock = threading.Lock()  # A graph's memory serves one call at a time.

    def __call__(self, args: list[Any]) -> list[Any]:
        with self.accelerator.on(self.device):
            if self.accelerator.is_capturing() or (key := self.key(args)) is None:
                return self.run(args)
            with self.lock:
                lender = self.entries.get((key, True))
                # A hook may copy a saved tensor on another stream, and drop it before that copy has finished.
                lends = not (self.results is None or has_saved_tensor_hooks() or (lender and lender.is_on_loan()))
                return self.serve((key, lends), args, lends)

    def key(self, args: Sequence[Any]) -> Hashable | None:
        """Everything about a call that a graph has built in. None if no graph can take the call."""
        targets = (args[position] for position in self.changed)
        changed = {each.untyped_storage() for each in targets if isinstance(each, torch.Tensor) and _is_plain(each)}
        if None in (keys := [self.key_of(each, changed) for each in args]):
            return None
        return self.accelerator.current_stream(), torch.is_inference_mode_enabled(), *keys

    def key_of(self, given: Any, changed: Collection[torch.UntypedStorage]) -> Hashable | None:
        """One argument's part of the key. An argument in `changed` memory is never copied: it would miss the write."""
        if not isinstance(given, torch.Tensor):
            return repr(given) if given is None or isinstance(given, int | float) else None
        if given.device != self.device:
            return (given.dtype, repr(given.item())) if given.is_cpu and not given.dim() else None
        if not _is_plain(given):
            return None
        stays = has_static_address(given) or (storage := given.untyped_storage()) in changed or storage in _lent
        if not stays and given.data_ptr() % 16:  # A copy would be aligned, and need kernels that are not loaded yet.
            return None
        return given.dtype, given.shape, given.stride(), stays and given.data_ptr()

    def serve(self, key: Hashable, args: list[Any], lends: bool) -> list[Any]:
        tensors = {
            i: each for i, each in enumerate(args) if isinstance(each, torch.Tensor) and each.device == self.device
        }
        if (entry := self.entries.get(key)) is None:  # A plain run loads the kernels, and warms the libraries.
            entry = _Entry({position: each.data_ptr() for position, each in tensors.items()})
            outputs = self.run(args)
            self.entries[key] = entry
            if len(self.entries) > MOST_GRAPHS:
                self.entries.popitem(last=False)
            if not all(_is_plain(each) for each in outputs if isinstance(each, torch.Tensor)):
                entry.refuse("a result is sparse, quantised, or lazily conjugated or negated")
            return outputs

        self.entries.move_to_end(key)
        if not entry.is_refused:
            self.prepare(entry, args, tensors)
        if entry.is_refused or entry.replay is None:
            return self.run(args)
        entry.replay()
        outputs = self.handed_out(entry, args, lends)
        args.clear()
        return outputs

    def prepare(self, entry: _Entry, args: list[Any], tensors: dict[int, torch.Tensor]) -> None:
        """Copy the inputs whose addresses have changed. If one has changed for the first time, capture again."""
        for position in [each for each, address in entry.addresses.items() if tensors[each].data_ptr() != address]:
            if (span := memory_spanned(tensors[position])).numel() > MOST_GAPS * tensors[position].numel():
                return entry.refuse(
                    "an argument is a small slice of a larger tensor and has a new address at each call, so the "
                    "larger tensor would be copied each time; pass it with .contiguous()"
                )
            del entry.addresses[position]
            entry.copies[position], entry.replay = torch.empty_like(span), None
        for position, copy in entry.copies.items():
            copy.copy_(memory_spanned(tensors[position]).detach())
        try:
            if entry.replay is None:
                self.record(entry, args, tensors)
        except RuntimeError as error:  # Some ops wait for the device and do not say so, as `linalg.eigh` does.
            entry.refuse(f"it could not be captured: {str(error).strip().partition(chr(10))[0]}")

    def record(self, entry: _Entry, args: list[Any], tensors: dict[int, torch.Tensor]) -> None:
        given = tensors | {i: _over(copy.untyped_storage(), 0, tensors[i]) for i, copy in entry.copies.items()}
        owner = {each.untyped_storage(): position for position, each in given.items()}
        positions = {id(each): position for position, each in given.items()}

        def kept(output: Any) -> Any:
            if not isinstance(output, torch.Tensor) or (position := owner.get(output.untyped_storage())) is None:
                return output
            base = given[position := positions.get(id(output), position)]
            offset = output.storage_offset() * output.itemsize - base.storage_offset() * base.itemsize
            return _Alias(position, output is base, output.dtype, output.shape, output.stride(), int(offset))

        entry.outputs = []
        entry.replay, outputs = self.accelerator.capture(
            lambda: self.run([given.get(*each) for each in enumerate(args)])
        )
        entry.outputs = list(map(kept, outputs))

    def handed_out(self, entry: _Entry, args: Sequence[Any], lends: bool) -> list[Any]:
        """The outputs for the caller, copied or lent. Outputs that shared memory in the graph still share it."""
        first: dict[torch.UntypedStorage, torch.Tensor] = {}
        lent_from, entry.loans = self.results if lends and self.results is not None else len(entry.outputs), []

        def hand_out(position: int, output: Any) -> Any:
            if isinstance(output, _Alias):
                return output.of(args[output.position])
            if not isinstance(output, torch.Tensor):
                return output
            storage, offset = output.untyped_storage(), int(output.storage_offset())
            if storage in first:
                return _view(first[storage], offset, output.dtype, output.shape, output.stride())
            if position >= lent_from:
                memory = storage[:]  # a new object for the same bytes, which is freed with its last tensor
                _lent.add(memory)
                entry.loans.append(weakref.ref(memory))
            else:
                memory = output.new_empty(0, dtype=torch.uint8).set_(storage).clone().untyped_storage()
            first[storage] = _over(memory, offset, output)
            return first[storage]

        return [hand_out(*each) for each in enumerate(entry.outputs)]
