"""Lay out a graph's groups and unfused ops as boxes, from the top down. Repeated layers are drawn once."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuser.fusion.plan import Fused
from fuser.graph.ir import Node, Value
from fuser.graph.primitives.movement import MOVEMENT
from fuser.graph.printing import typed
from fuser.pipeline import Compilation

BOX_WIDTH, BOX_HEIGHT, GAP, ROW_GAP, LANE, PADDING = 190, 44, 14, 26, 7, 12  # pixels
COLUMNS, LANES = 3, 8
PERIODS_TRIED = 24


@dataclass(eq=False)
class Box:
    kernel: str  # the launch that does its work; none for an unfused op
    title: str
    shape: str
    note: str
    kind: Hashable
    operands: list[int]  # earlier boxes
    x: float = 0
    y: float = 0


class Frame(NamedTuple):
    top: float
    bottom: float
    times: int


@dataclass
class Drawing:
    boxes: list[Box] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)  # around what repeats
    paths: list[str] = field(default_factory=list)
    left: int = LANE * LANES + PADDING
    width: int = left + COLUMNS * (BOX_WIDTH + GAP) + 2 * PADDING
    height: float = PADDING


def _boxes(compilation: Compilation) -> list[Box]:
    launched = {fused: launch.kernel.name for launch in compilation.launches for fused in launch.groups}
    boxes: list[Box] = []
    makers: dict[Value, list[int]] = {}
    for step in compilation.plan.steps:
        operands = step.buffers if isinstance(step, Fused) else step.inputs
        sources = list(dict.fromkeys(number for each in operands for number in makers.get(each, ())))
        if isinstance(step, Fused):
            made = [node.output for node in step.nodes if node.op == "assign"] + step.results
            ops = dict.fromkeys(n.origin.op.strip("_") for n in step.nodes if n.op not in (*MOVEMENT, "full", "store"))
            title, kind = ", ".join(ops) or "copy", compilation.kernels[step].name
            boxes.append(Box(launched[step], title, typed(made[-1]) if made else "", step.line, kind, sources))
        elif step.attrs.get("reason"):
            made, shape = list(step.outputs), typed(step.outputs[0]) if step.outputs else ""
            note = f"{step.attrs['reason']}\n{step.origin.line}"
            boxes.append(Box("", _short(step), shape, note, (step.attrs["op"], shape), sources))
        else:
            makers |= dict.fromkeys(step.outputs, sources)
            continue
        makers |= {each: [len(boxes) - 1] for each in made}
    return boxes


def _short(call: Node) -> str:
    return call.attrs["op"].removeprefix("aten.").removesuffix(".default").strip("_")


def runs_in(kinds: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Split the sequence into runs, each as (start, period, count): `period` items that are repeated `count` times.

    For example, "xabcabcy" gives (0, 1, 1), (1, 3, 2) and (7, 1, 1).
    """
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(each, len(numbers)) for each in kinds]
    places: dict[int, list[int]] = {}
    for place, token in enumerate(tokens):
        places.setdefault(token, []).append(place)

    def count(start: int, period: int) -> int:
        block = tokens[start : start + period]
        return next(n for n in itertools.count(1) if tokens[start + n * period : start + (n + 1) * period] != block)

    plain = start = 0
    while start < len(tokens):
        later = places[tokens[start]][bisect.bisect(places[tokens[start]], start) :][:PERIODS_TRIED]
        found = ((each - start, count(start, each - start)) for each in later)
        period, times = max(found, key=lambda run: run[0] * (run[1] - 1), default=(1, 1))
        if period * (times - 1) < COLUMNS:  # Queries, keys and values are better drawn side by side.
            start += 1
            continue
        if start > plain:
            yield plain, start - plain, 1
        yield start, period, times
        plain = start = start + period * times
    if start > plain:
        yield plain, start - plain, 1


def _rows(boxes: Sequence[Box], numbers: range) -> list[list[Box]]:
    """Each box goes in the first row that has room and is below all of its operands."""
    rows: list[list[Box]] = []
    row_of: dict[int, int] = {}
    for number in numbers:
        row = max(
            (row_of[each] + 1 for each in boxes[number].operands if each in row_of), default=max(len(rows) - 1, 0)
        )
        row = row_of[number] = next((each for each in range(row, len(rows)) if len(rows[each]) < COLUMNS), len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(boxes[number])
    return rows


def _paths(edges: Sequence[tuple[Box, Box]], left: float) -> Iterator[str]:
    """SVG paths. An edge that skips a row goes round the left side, in a lane that only its source uses."""
    ends = {source: target.y for source, target in sorted(edges, key=lambda edge: edge[1].y)}
    free_from, lane_of = [0.0] * LANES, dict[Box, int]()
    for source, target in sorted(edges, key=lambda edge: edge[0].y):
        x0, y0, x1, y1 = source.x + BOX_WIDTH / 2, source.y + BOX_HEIGHT, target.x + BOX_WIDTH / 2, target.y
        if y1 - y0 < BOX_HEIGHT + 2 * ROW_GAP:
            yield f"M{x0:g} {y0:g} C{x0:g} {y1:g} {x1:g} {y0:g} {x1:g} {y1:g}"
            continue
        if source not in lane_of:
            lane_of[source] = min(range(LANES), key=lambda lane: max(free_from[lane], y0))
            free_from[lane_of[source]] = ends[source]
        x, x0, x1 = left - PADDING - LANE * lane_of[source], source.x + GAP, target.x + GAP
        yield f"M{x0:g} {y0:g} v7 H{x:g} V{y1 - 11:g} H{x1:g} V{y1:g}"


def draw(compilation: Compilation) -> Drawing:
    boxes, drawing = _boxes(compilation), Drawing()
    shown_as: dict[int, Box] = {}
    for start, period, count in runs_in([each.kind for each in boxes]):
        top = drawing.height
        if count > 1:
            drawing.height += PADDING
        for row in _rows(boxes, range(start, start + period)):
            for column, box in enumerate(row):
                box.x, box.y = drawing.left + (column + (COLUMNS - len(row)) / 2) * (BOX_WIDTH + GAP), drawing.height
            drawing.boxes += row
            drawing.height += BOX_HEIGHT + ROW_GAP
        if count > 1:
            drawing.frames.append(Frame(top, drawing.height - ROW_GAP + PADDING, count))
            drawing.height += PADDING
        shown_as |= {
            number: boxes[start + (number - start) % period] for number in range(start, start + period * count)
        }
    edges = dict.fromkeys((shown_as[each], box) for box in drawing.boxes for each in box.operands)
    drawing.paths = list(_paths(list(edges), drawing.left))
    return drawing
