"""Time each instruction while a profile is open. All else, such as counting a kernel's bytes, is left for later."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fuser.runtime.plan.tasks import Task
from fuser.runtime.program.costs import AlignedAddress
from fuser.runtime.program.records import Allocate, Call, Kernel, Launch
from fuser.runtime.program.values import Device
from fuser.runtime.python.observing.watching import Values
from fuser.runtime.python.support.conversions import to_torch

ALIGNMENT = 128  # No variant asks more of an address.
_PRODUCT = re.compile(  # The factors come first, or else after an addend. A linear layer's second one is transposed.
    r"aten\.(b?mm|mv|v?dot|matmul|_int_mm|_scaled_mm|(?P<addend>addb?mm|baddbmm|addmv|_addmm_activation)"
    r"|(?P<transposed>linear|_weight_int8pack_mm|_weight_int4pack_mm_for_cpu))\.\w+"
)


class Sample(NamedTuple):
    task: Task
    thread: int
    start: float  # seconds, on the host's clock
    end: float
    events: tuple[Any, Any] | None  # around work on a GPU
    kernels: Mapping[str, Kernel]
    arguments: tuple[tuple[str, Any], ...]  # of a launch: what its names stood for
    bytes: int  # of an unfused op's operands and results
    flops: int  # of an unfused matrix product


traces: list[list[Sample]] = []  # the open profiles. They are global, since autograd runs on threads of its own.


def _bytes(value: Any) -> int:
    """A broadcast element counts once."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_nested:
        return 0
    return min(value.nbytes, value.untyped_storage().nbytes())


def _flops(call: Call, values: Values) -> int:
    if not (found := _PRODUCT.fullmatch(call.op)):
        return 0
    first = int(found["addend"] is not None)
    left, right = (values[each.formula].shape for each in call.args[first : first + 2])
    columns = 1 if len(right) == 1 else right[0] if found["transposed"] else right[-1]
    return 2 * math.prod((*torch.broadcast_shapes(left[:-2], right[:-2]), *left[-2:], columns))


def _event(device: Device) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(to_torch(device)))
    return event


@contextmanager
def timed(kernels: Mapping[str, Kernel], task: Task, values: Values) -> Iterator[None]:
    instruction, access = task.instruction, task.access
    if access.device is None or isinstance(instruction, Allocate):
        yield
        return
    began, start = _event(access.device) if access.device.type == "cuda" else None, time.perf_counter()
    yield
    end, events = time.perf_counter(), began and (began, _event(access.device))
    given = values.items() if isinstance(instruction, Launch) else ()
    arguments = tuple(
        (name, AlignedAddress(it.data_ptr() % ALIGNMENT) if torch.is_tensor(it) else it) for name, it in given
    )
    touched = (*{*access.reads, *access.defines}, *access.writes) if isinstance(instruction, Call) else ()
    moved = 0 if access.base and not access.writes else sum(_bytes(values[name]) for name in touched)
    flops = _flops(instruction, values) if isinstance(instruction, Call) else 0
    for trace in traces:
        trace.append(Sample(task, threading.get_native_id(), start, end, events, kernels, arguments, moved, flops))
