"""A plan: a block's instructions in the order that the host issues them, each with all that is done around it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from fuser.runtime.program.records import NO_HINTS, Copy, Hints, Instruction, Tensor
from fuser.runtime.program.values import Device

# The lanes that are not the user's own streams. No name that a user can give has a space.
THIS_THREAD, POOL = "this thread", "thread pool"
COMPUTE, TO_DEVICE, TO_HOST = "compute", "to device", "to host"


class Mode(Enum):
    HOST = "host-synchronous"  # It is done when it returns.
    SYNC = "device-synchronous"  # It puts work on a stream, and the host waits for some of that.
    ASYNC = "device-asynchronous"  # It only puts work on a stream.


@dataclass(frozen=True)
class Enter:
    """A block's first instruction. It stands for all that the caller's stream has been given so far."""

    parameters: tuple[str, ...]
    constants: tuple[str, ...]
    device: Device | None


@dataclass(frozen=True)
class Leave:
    """A block's last instruction. It stands for all that the caller's stream will be given."""

    outputs: tuple[Any, ...]
    device: Device | None


@dataclass(frozen=True)
class Access:
    """What an instruction does to the values of its block."""

    uses: tuple[str, ...] = ()  # every name that it mentions and does not make, sizes included
    defines: tuple[str, ...] = ()  # It writes them, unless they have a `base`.
    reads: tuple[str, ...] = ()  # of `uses`, those whose contents it looks at
    writes: tuple[str, ...] = ()  # and those whose contents it changes
    allocates: tuple[Tensor, ...] = ()  # of `defines`, those whose memory the program itself provides
    base: str = ""  # the value whose memory `defines` share
    keeps: bool = False  # Something may go on holding what it reads.
    ordered: bool = False
    barrier: bool = False
    device: Device | None = None  # None if it touches no tensor's contents
    synchronises: bool = False


@dataclass
class Task:
    number: int  # its place in trace order, by which other tasks refer to it
    instruction: Instruction | Enter | Leave
    access: Access
    after: tuple[int, ...] = ()  # what it depends on
    mode: Mode = Mode.HOST
    lane: str = THIS_THREAD  # or the pool, or a stream
    joins: tuple[int, ...] = ()  # The host first waits until these are done.
    waits: tuple[int, ...] = ()  # Its stream first waits for the events of these.
    shares: tuple[str, ...] = ()  # another stream's memory, which the allocator must hold back for this one
    takes: dict[str, str] = field(default_factory=dict)  # for a result, the dead value whose memory it gets
    records: bool = False  # An event follows it.
    frees: tuple[str, ...] = ()
    blocks: tuple[Plan, ...] = ()

    @property
    def hints(self) -> Hints:
        return getattr(self.instruction, "hints", NO_HINTS)

    @property
    def lingers(self) -> bool:
        """Whether its stream may still be at work on it when the host goes on."""
        return self.mode is Mode.ASYNC or (self.mode is Mode.SYNC and not isinstance(self.instruction, Copy))


@dataclass
class Plan:
    tasks: list[Task]  # from `Enter` to `Leave`
