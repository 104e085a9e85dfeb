"""An asynchronous device made of the CPU, for testing streams and graphs where there is no GPU.

Work is queued, and done only when the host waits for it, in a random order among those that the events allow. Memory is
handed out as by CUDA's caching allocator: what is freed goes straight back to its stream, unless another was named.
"""

import contextlib
import ctypes
import random
import weakref
from collections import defaultdict, deque
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fuser.runtime.python.executor import Executor
from fuser.runtime.python.gpu.devices import Cuda
from fuser.runtime.toolchain import Toolchain

aten = torch.ops.aten


class Event:
    def __init__(self, device):
        self.device, self.done = device, False

    def __call__(self):
        self.done = True

    def synchronize(self):
        self.device.work_until(self)


class Stream:
    def __init__(self, device):
        self.device, self.queue = device, deque()  # of an event to wait for, or None, and then something to do
        self.speed = device.random.choice([1, 30, 1000])

    def record_event(self):
        self.queue.append((None, event := Event(self.device)))
        return event

    def wait_event(self, event):
        self.queue.append((event, Event(self.device)))

    def wait_stream(self, other):
        self.wait_event(other.record_event())


def _over(address, size, dtype):
    """A tensor on memory that it does not keep alive."""
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)


def _unowned(tensor):
    storage = tensor.untyped_storage()
    whole = _over(storage.data_ptr(), storage.nbytes(), tensor.dtype) if storage.nbytes() else tensor
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class FakeDevice(Cuda, Toolchain, TorchDispatchMode):
    device_type = "cpu"

    def __init__(self, seed=0):
        Toolchain.__init__(self)
        TorchDispatchMode.__init__(self)
        self.random = random.Random(seed)
        self.stream = self.caller = Stream(self)
        self.streams = {"caller": self.caller}
        self.memory, self.free, self.sharers = [], defaultdict(list), defaultdict(set)
        self.recording, self.is_inside = None, False
        self.synchronisations = self.captures = self.launches = 0

    def executor(self, program, **how):
        with mock.patch("fuser.runtime.python.printing.source.allocator", lambda device: self.allocate):
            return Executor(program, self, accelerator=self, **how)

    def call(self, executor, *args):
        """Only the caller's stream is waited for, and then nothing may be left to do."""
        with self:
            results = executor(*args)
        self.work_until(self.caller.record_event())
        assert self.stream is self.caller
        assert all(isinstance(work, Event) for each in self.streams.values() for _, work in each.queue)
        return results

    @contextlib.contextmanager
    def inside(self):
        outer, self.is_inside = self.is_inside, True
        try:
            yield
        finally:
            self.is_inside = outer

    def enqueue(self, work):
        self.stream.queue.append((None, work)) if self.recording is None else self.recording.append(work)

    def work_until(self, event):
        assert self.recording is None, "a capture may not wait for the device"
        with self.inside():
            while not event.done:
                ready = [s for s in self.streams.values() if s.queue and (not s.queue[0][0] or s.queue[0][0].done)]
                self.random.choices(ready, [each.speed for each in ready])[0].queue.popleft()[1]()

    # Memory

    def allocate(self, shape, strides, dtype):
        size = dtype.itemsize * (1 + max(sum((n - 1) * stride for n, stride in zip(shape, strides)), 0))
        free = self.free[self.stream, size, id(self.recording)]
        found = next((each for each in free if all(event.done for event in each[1])), None)
        with self.inside():
            if found:
                free.remove(found)
            else:
                self.memory.append(torch.full((size,), 255, dtype=torch.uint8))
            address = found[0] if found else self.memory[-1].data_ptr()
            tensor = _over(address, size, dtype).as_strided(shape, strides).detach()

        def release():
            free.append((address, [each.record_event() for each in self.sharers.pop(address, ())]))

        weakref.finalize(tensor.untyped_storage(), release)
        return tensor

    # Kernels and ops

    def load(self, code):
        launch = super().load(code)

        def enqueue(*args):
            self.launches += 1
            self.enqueue(lambda: launch(*args))

        return enqueue

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.is_inside or op.is_view or op.overloadpacket in (aten.set_, aten.new_empty):
            return op(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            self.synchronisations += 1
            self.work_until(self.stream.record_event())
            return op(*args, **kwargs)
        later_args, later_kwargs = tree_map_only(torch.Tensor, _unowned, (args, kwargs))
        if op._schema.is_mutable:
            self.enqueue(lambda: op(*later_args, **later_kwargs))
            return kwargs["out"] if "out" in kwargs else args[0]
        now = op(*args, **kwargs)  # for its layout, and for a random op, whose numbers are settled when it is issued
        result = self.allocate(now.shape, now.stride(), now.dtype)
        memory, is_random = _unowned(result), torch.Tag.nondeterministic_seeded in op.tags
        self.enqueue(lambda: memory.copy_(now if is_random else op(*later_args, **later_kwargs)))
        return result

    # What the executor asks of a device

    def on(self, device):
        return contextlib.nullcontext()

    def current_stream(self):
        return self.stream

    def side_stream(self, caller, name, priority):
        return self.streams.setdefault((name, priority), Stream(self))

    def use(self, stream):
        self.stream = stream

    def share(self, tensor, stream):
        self.sharers[tensor.untyped_storage().data_ptr()].add(stream)

    def is_capturing(self):
        return self.recording is not None

    def capture(self, work):
        self.captures += 1
        self.memory.append(recorded := [])  # Its identity names the graph's own pool.
        self.recording = recorded
        try:
            result = work()
        finally:
            self.recording = None
        return lambda: self.enqueue(lambda: [each() for each in recorded]), result
