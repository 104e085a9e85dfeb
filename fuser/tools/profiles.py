"""`fuser.profile`: the time, bytes and arithmetic of each instruction, as a table and as a trace."""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fuser.runtime.archive import files
from fuser.runtime.program.costs import launched_by
from fuser.runtime.program.formula import evaluate
from fuser.runtime.program.records import Call, If, Launch, While
from fuser.runtime.python.observing import profiling
from fuser.runtime.python.observing.profiling import Sample
from fuser.runtime.python.support.conversions import to_torch
from fuser.tools.terminal import clipped, in_bytes, short_line

ROWS_SHOWN = 16
COPIED = {"cpu": 1 << 26, "cuda": 1 << 28}  # the bytes copied to measure bandwidth: more than a cache holds


class _Span(NamedTuple):
    name: str
    kind: str
    line: str
    device: torch.device
    track: str
    start: float  # seconds
    seconds: float
    bytes: int
    flops: int  # of matrix products only


@functools.cache
def _copy_bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written."""
    source = torch.ones(COPIED[device.type], dtype=torch.uint8, device=device).view(torch.float32)
    target, wait, times = source.clone(), getattr(torch, device.type).synchronize, []
    for _ in range(3):
        wait(device)
        start = time.perf_counter()
        target.copy_(source)
        wait(device)
        times.append(time.perf_counter() - start)
    return 2 * source.nbytes / min(times)


def _share_of_a_copy(moved: int, seconds: float, device: torch.device) -> float | None:
    """Its bandwidth, as a fraction of that of a plain copy on the device."""
    return moved / seconds / _copy_bandwidth(device) if moved and seconds and device.type in COPIED else None


def _spans(samples: Sequence[Sample]) -> Iterator[_Span]:
    firsts: dict[torch.device, Sample] = {}
    moved: dict[Any, int] = {}
    for each in sorted(samples, key=lambda sample: sample.start):
        assert each.task.access.device is not None
        instruction, device = each.task.instruction, to_torch(each.task.access.device)
        key = id(each.task), each.arguments
        kind = name = type(instruction).__name__.lower()
        flops = each.flops
        if isinstance(instruction, Launch):
            kind, name, flops = "kernel", instruction.kernel, evaluate(instruction.flops, dict(each.arguments))
            if key not in moved:
                arguments = [evaluate(argument, dict(each.arguments)) for argument in instruction.arguments]
                moved[key] = sum(cost.bytes for cost in launched_by(each.kernels[name], arguments, each.kernels))
        elif isinstance(instruction, Call):
            kind, name = "unfused", instruction.op
        elif isinstance(instruction, If | While):
            kind = "block"
        track, start, seconds = f"thread {each.thread}", each.start, each.end - each.start
        if each.events:
            first, (began, ended) = firsts.setdefault(device, each), each.events
            assert first.events
            ended.synchronize()
            track, seconds = f"{device}, {each.task.lane}", began.elapsed_time(ended) / 1e3
            start = first.start + first.events[0].elapsed_time(began) / 1e3
        line = getattr(instruction, "line", "")
        yield _Span(name, kind, line, device, track, start, seconds, moved.get(key, each.bytes), flops)


class Trace:
    """What `fuser.profile` recorded. Print it for a table, or save it for a timeline."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples

    def __str__(self) -> str:
        alike: dict[tuple[str, str], list[_Span]] = {}
        for span in _spans(self._samples):
            if span.kind != "block":  # Its instructions have rows of their own.
                alike.setdefault((span.name, span.line), []).append(span)
        if not alike:
            return "No compiled code ran."
        rows = sorted(((sum(s.seconds for s in spans), spans) for spans in alike.values()), key=lambda row: -row[0])
        total, in_kernels = sum(row[0] for row in rows), sum(row[0] for row in rows if row[1][0].kind == "kernel")
        count = sum(map(len, alike.values()))
        lines = [
            f"{total * 1e3:.3f} ms in {count} instructions, {in_kernels * 1e3:.3f} ms of it in kernels",
            "",
            "       ms  share  calls     bytes  of a copy   GFLOP/s",
        ]
        for seconds, spans in rows[:ROWS_SHOWN]:
            first, moved = spans[0], sum(each.bytes for each in spans)
            share = _share_of_a_copy(moved, seconds, first.device)
            figures = f"{seconds * 1e3:9.3f} {seconds / total:6.0%} {len(spans):6} {in_bytes(moved):>9}"
            flops = sum(each.flops for each in spans)
            rate = f"{flops / seconds / 1e9:,.1f}" if flops and seconds else ""
            lines.append(f"{figures} {'' if share is None else f'{share:.0%}':>10} {rate:>9}  {first.name}")
            if first.line:
                lines.append(f"{'':58}{short_line(first.line)}")
        if rest := rows[ROWS_SHOWN:]:
            lines.append(f"{sum(row[0] for row in rest) * 1e3:9.3f} in {len(rest)} more")
        return clipped(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """In the trace event format, which Perfetto opens."""
        spans, process = list(_spans(self._samples)), os.getpid()
        tracks = {name: number for number, name in enumerate(dict.fromkeys(each.track for each in spans), 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": process, "tid": number, "args": {"name": name}}
            for name, number in tracks.items()
        ]
        for each in spans:
            share = _share_of_a_copy(each.bytes, each.seconds, each.device)
            where = {"pid": process, "tid": tracks[each.track], "cat": each.kind}
            when = {"ts": (each.start - spans[0].start) * 1e6, "dur": each.seconds * 1e6}
            details = {"line": each.line, "bytes": each.bytes, "share of a copy's bandwidth": share}
            if each.flops:
                details |= {"FLOP": each.flops, "FLOP/s": each.flops / each.seconds if each.seconds else None}
            events.append({"ph": "X", "name": each.name, **where, **when, "args": details})
        with files.replacing(path) as file:
            file.write(json.dumps({"traceEvents": events}).encode())


@contextmanager
def profile() -> Iterator[Trace]:
    """Time every instruction of fuser's programs that runs inside, on any thread. Nothing is compiled again for it."""
    samples: list[Sample] = []
    profiling.traces = [*profiling.traces, samples]
    try:
        yield Trace(samples)
    finally:
        profiling.traces = [each for each in profiling.traces if each is not samples]
