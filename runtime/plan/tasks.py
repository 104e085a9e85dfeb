"""A plan is a block's instructions in the order in which the host issues them, each wrapped in a `Task`.

A task runs on a *lane*: the calling thread, the thread pool, or a CUDA stream. It also lists what the host does around
the instruction: waiting for other lanes, recording an event, and freeing values.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from fuser.runtime.program.records import NO_HINTS, Copy, Hints, Instruction, Tensor
from fuser.runtime.program.values import Device

# The built-in lanes. A user's stream cannot clash with one, since its name has no space. "compute" is the caller's.
THIS_THREAD, POOL = "this thread", "thread pool"
COMPUTE, TO_DEVICE, TO_HOST = "compute", "to device", "to host"


class Mode(Enum):
    HOST = "host-synchronous"  # It is done when it returns.
    SYNC = "device-synchronous"  # It puts work on a stream, and the host waits for some of that.
    ASYNC = "device-asynchronous"  # It only puts work on a stream.


@dataclass(frozen=True)
class Enter:
    """A block's first task. It defines the parameters, and stands for all earlier work on the caller's stream."""

    parameters: tuple[str, ...]
    constants: tuple[str, ...]
    device: Device | None


@dataclass(frozen=True)
class Leave:
    """A block's last task. It uses the outputs, and stands for all later work on the caller's stream."""

    outputs: tuple[Any, ...]
    device: Device | None


@dataclass(frozen=True)
class Access:
    """What an instruction does to the values of its block."""

    uses: tuple[str, ...] = ()  # every name that it mentions and does not make, sizes included
    defines: tuple[str, ...] = ()  # the names that it makes. It writes their contents, unless they have a `base`.
    reads: tuple[str, ...] = ()  # of `uses`, those whose contents it looks at
    writes: tuple[str, ...] = ()  # and those whose contents it changes
    allocates: tuple[Tensor, ...] = ()  # of `defines`, those whose memory the program itself provides
    base: str = ""  # the value whose memory `defines` share
    keeps: bool = False  # It may keep a reference to what it reads, as a stack or an unknown op does.
    ordered: bool = False  # This, `barrier` and `synchronises` are as in `Call`.
    barrier: bool = False
    device: Device | None = None  # None if it touches no tensor's contents
    synchronises: bool = False


@dataclass
class Task:
    number: int  # its place in trace order, by which other tasks refer to it
    instruction: Instruction | Enter | Leave
    access: Access
    after: tuple[int, ...] = ()  # the tasks that it depends on
    mode: Mode = Mode.HOST
    lane: str = THIS_THREAD  # or the pool, or a stream
    joins: tuple[int, ...] = ()  # the tasks that the host waits for, before it issues this one
    waits: tuple[int, ...] = ()  # the tasks whose events its stream waits for, before it runs this one
    shares: tuple[str, ...] = ()  # operands that were allocated on another stream, and so need `record_stream`
    takes: dict[str, str] = field(default_factory=dict)  # for a result, the dead value whose memory it gets
    records: bool = False  # An event is recorded after it.
    frees: tuple[str, ...] = ()
    blocks: tuple[Plan, ...] = ()

    @property
    def hints(self) -> Hints:
        return getattr(self.instruction, "hints", NO_HINTS)

    @property
    def lingers(self) -> bool:
        """Whether its work may still be running on its stream after the host has gone on to the next task."""
        return self.mode is Mode.ASYNC or (self.mode is Mode.SYNC and not isinstance(self.instruction, Copy))


@dataclass
class Plan:
    tasks: list[Task]  # from `Enter` to `Leave`
