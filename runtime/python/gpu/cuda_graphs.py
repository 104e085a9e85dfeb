"""Replay a program from CUDA graphs: one for each set of sizes that comes twice, and only so many.

A graph has its addresses built in. An input that stays where it is, as a weight or a static cache does, is read in
place, and its address is checked at each call. One that moves is copied. Results are always copied out.

What a forward program saves for backward is lent instead: it stays in the graph's memory, where backward's graph reads
it. The graph is not replayed until all of that has been let go. Meanwhile a second graph serves, which copies it out.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fuser.runtime.plan.accesses import written
from fuser.runtime.plan.listing import describe
from fuser.runtime.plan.tasks import Mode, Plan, Task
from fuser.runtime.program.records import Call, Collective, Copy, Depth, If, NewStack, Pop, Print, Push, While
from fuser.runtime.python.gpu.devices import Cuda
from fuser.runtime.python.support.conversions import memory_spanned
from fuser.torch_private.running import has_saved_tensor_hooks, has_static_address

MOST_GRAPHS = 16  # of one program; the least recently used goes first
MOST_GAPS = 4  # The memory that an input spans, over its own. A third of a QKV product is within it.
Run = Callable[[list[Any]], list[Any]]

_lent: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # by any graph


def obstacle(plan: Plan) -> str | None:
    """Why a replay would not do what a run does."""
    for task in plan.tasks[1:-1]:
        if reason := _obstacle(task):
            return f"{describe(task.instruction)} {reason}"
        for reason in filter(None, map(obstacle, task.blocks)):
            return reason
    return None


def _obstacle(task: Task) -> str | None:
    instruction = task.instruction
    if task.mode is Mode.SYNC:
        return "reads data back from the device"
    if isinstance(instruction, Print | NewStack | Push | Pop | Depth | Copy | Collective):
        return "needs the host at each call"
    if isinstance(instruction, Call) and not instruction.op.startswith(("aten.", "prims.", "triton.")):
        return "may need the host at each call"
    reads_a_number = isinstance(instruction, Call) and instruction.op == "aten._local_scalar_dense.default"
    is_scalar = reads_a_number or isinstance(instruction, If | While) or task.access.device is None
    is_assert = isinstance(instruction, Call) and instruction.op == "aten._assert_scalar.default"
    return "runs on the host" if task.mode is Mode.HOST and not (is_scalar or is_assert) else None


def warn_no_graphs(reason: str) -> None:
    warnings.warn(f"fuser runs a program without CUDA graphs, because {reason}", stacklevel=3)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory and strides say all about it."""
    is_lazy = tensor.is_neg() or tensor.is_conj()
    return tensor.layout == torch.strided and not (is_lazy or tensor.is_quantized or tensor.is_nested)


def _over(storage: torch.UntypedStorage, offset: int, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(0).set_(storage, offset, like.shape, like.stride())


def _view(base: torch.Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """It shares the version of `base`, so that autograd notices a write to one if the other has been saved."""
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
    addresses: dict[int, int]  # of the inputs that have not moved so far, by position
    copies: dict[int, torch.Tensor] = field(default_factory=dict)  # where the graph reads the others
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
                # A hook may read what is saved on another stream, and go on doing so after it has let go.
                lends = not (self.results is None or has_saved_tensor_hooks() or (lender and lender.is_on_loan()))
                return self.serve((key, lends), args, lends)

    def key(self, args: Sequence[Any]) -> Hashable | None:
        """All about a call that a graph has built in. None for a call that no graph can take."""
        targets = (args[position] for position in self.changed)
        changed = {each.untyped_storage() for each in targets if isinstance(each, torch.Tensor) and _is_plain(each)}
        if None in (keys := [self.key_of(each, changed) for each in args]):
            return None
        return self.accelerator.current_stream(), torch.is_inference_mode_enabled(), *keys

    def key_of(self, given: Any, changed: Collection[torch.UntypedStorage]) -> Hashable | None:
        """A copy of any part of the `changed` memory would miss the write."""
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
        """Copy in the inputs that move, and capture the graph if there is none that reads those copies."""
        for position in [each for each, address in entry.addresses.items() if tensors[each].data_ptr() != address]:
            if (span := memory_spanned(tensors[position])).numel() > MOST_GAPS * tensors[position].numel():
                return entry.refuse("an argument is a thin view that moves, and all that it spans would be copied")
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
        """Outputs that share memory go on sharing it. So what is saved of a result is in that result's copy."""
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
                _lent.add(memory := storage[:])  # the same bytes, in an object that dies with its last tensor
                entry.loans.append(weakref.ref(memory))
            else:
                memory = output.new_empty(0, dtype=torch.uint8).set_(storage).clone().untyped_storage()
            first[storage] = _over(memory, offset, output)
            return first[storage]

        return [hand_out(*each) for each in enumerate(entry.outputs)]
