"""A report for a terminal. It fits a screen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fuser.tools.explaining.findings import Findings, KernelRow, Row
from fuser.tools.terminal import clipped, in_bytes, short_line

HEIGHT = 40
KERNEL_LINES, ROW_LINES = 3, 2


def traffic_of(before: int | None, after: int | None) -> str:
    if after is None:
        return "bytes known only from data"
    return f"{in_bytes(before)} -> {in_bytes(after)}" if before else in_bytes(after)


def _kernel(row: KernelRow) -> Iterator[str]:
    buckets, others = len(row.buckets), len(row.lines) - 1
    details = [
        f"over {row.loops}",
        f"{buckets} bucket{'' if buckets == 1 else 's'}",
        row.library,
        *map(row.resources, row.codes[:1]),
    ]
    yield f"{row.count:5} x {row.name}: {traffic_of(row.before, row.after)}"
    yield f"        {', '.join(filter(None, details))}"
    if row.lines:
        more = f"  (and {others} more)" if others else ""
        yield f"        {short_line(row.launch.groups[0].line)}{more}"


def _row(row: Row) -> Iterator[str]:
    what = ": ".join(filter(None, (row.what, row.reason)))
    moved = f" ({in_bytes(row.bytes)})" if row.bytes else ""
    yield f"{row.count:5} x {what}{moved}"
    if row.line:
        yield f"        {short_line(row.line)}"


def _shares(counts: Sequence[int], heights: Sequence[int], room: int) -> list[int]:
    """How many rows of each section to show. The sections take one row each in turn, until the screen is full."""
    shown = [0] * len(counts)
    for _ in range(HEIGHT):
        for section, (count, height) in enumerate(zip(counts, heights)):
            if shown[section] < count and height <= room:
                shown[section], room = shown[section] + 1, room - height
    return shown


def render(found: Findings) -> str:
    before, after = found.bytes
    kernels = "Kernels"
    if before:
        kernels += f", which move {in_bytes(after)} where eager's ops move {in_bytes(before)}"
    sections: dict[str, Sequence[KernelRow | Row]] = {kernels: found.kernels, **found.tables}
    sections = {title: rows for title, rows in sections.items() if rows}
    heights = [KERNEL_LINES if title == kernels else ROW_LINES for title in sections]
    shares = _shares(list(map(len, sections.values())), heights, HEIGHT - 3 - 2 * len(sections))
    lines = [", ".join(f"{what}: {count}" for what, count in found.counts.items())]
    for (title, rows), shown in zip(sections.items(), shares):
        lines += ["", f"{title} (the first {shown} of {len(rows)})" if shown < len(rows) else title]
        lines += (line for row in rows[:shown] for line in (_row(row) if isinstance(row, Row) else _kernel(row)))
    if not found.counts["graphs"]:
        lines += ["", "Nothing was compiled: Dynamo found no tensor op that it could trace."]
    elif sum(shares) < sum(map(len, sections.values())):
        lines += ["", "The HTML form has every row, and each kernel's shapes, buckets and source."]
    return clipped(lines)
