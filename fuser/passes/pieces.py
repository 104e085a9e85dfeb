"""Make one concatenation of a tensor that a loop builds a slice at a time.

Each `out[t] = h` is a select over the whole of `out`, and the gradient of each `x[t]` is a sum over the whole of `x`.
Left so, every element would take a step for each of the loop's, and the kernels would be as long.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuser.graph.emitter import replaced
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.uses import remove_dead_nodes, users_of
from fuser.passes.rewriting import Rewriter
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

FEWEST_PIECES = 8  # Fewer cost less in the kernel that reads them than a pass through memory does.
MOST_JOINED, MOST_UNEQUAL_JOINED = 32, 8  # in one kernel. Only equal pieces are copied with no masks.


class _Slice(NamedTuple):
    axis: int
    start: int
    length: int
    value: Value


class _Step(NamedTuple):
    """A value is `before`, with `piece` added to it or written over it."""

    before: Value
    piece: _Slice


def join_pieces(graph: Graph) -> None:
    """The graph must have no dead nodes."""
    steps = {node.output: step for node in graph.nodes if (step := _step_of(node))}
    if len(steps) < FEWEST_PIECES:
        return
    for node in (node for node in graph.nodes if node.op == "slice"):
        _read_past_writes(node, steps)
    remove_dead_nodes(graph)
    users, b = users_of(graph), Rewriter(graph)

    def continues(value: Value) -> bool:
        """Whether its only use is as the `before` of a step like its own."""
        (user, *others), own = users[value], steps[value]
        after = steps.get(user.output) if user.op == value.op and not others else None
        return after is not None and after.before is value and after.piece.axis == own.piece.axis

    for node in graph.nodes:
        if node.op in ("add", "select") and node.output in steps and not continues(node.output):
            chain = [steps[node.output]]
            while chain[-1].before in steps and continues(chain[-1].before):
                chain.append(steps[chain[-1].before])
            b.origin, pieces = node.origin, [step.piece for step in reversed(chain)]
            if whole := (_summed if node.op == "add" else _overwritten)(b, chain[-1].before, pieces):
                assert whole.node is not None
                node.op, node.inputs, node.attrs = whole.op, whole.node.inputs, whole.node.attrs
        b.keep(node)
    graph.nodes = b.graph.nodes
    remove_dead_nodes(graph)


def _is_zeros(value: Value) -> bool:
    return value.node is not None and value.op == "full" and repr(value.node.attrs["value"]) in ("0", "0.0", "False")


def _piece_at(joined: Node, position: int) -> _Slice | None:
    axis, value = joined.attrs["axis"], joined.inputs[position]
    start, length = sizes.total(each.shape[axis] for each in joined.inputs[:position]), value.shape[axis]
    return _Slice(axis, start, length, value) if isinstance(start, int) and isinstance(length, int) else None


def _only_piece(value: Value) -> _Slice | None:
    """What it holds, if it is a concatenation of one piece and zeros."""
    if value.node is None or value.op != "concat":
        return None
    positions = [position for position, each in enumerate(value.node.inputs) if not _is_zeros(each)]
    return _piece_at(value.node, positions[0]) if len(positions) == 1 else None


def _step_of(node: Node) -> _Step | None:
    if node.op == "add":
        pairs = (node.inputs, node.inputs[::-1])
        return next((_Step(before, piece) for before, term in pairs if (piece := _only_piece(term))), None)
    if node.op != "select" or not (place := _only_piece(node.inputs[0])):
        return None
    mask, (_, source, before) = place.value.node, node.inputs
    if not (mask and mask.op == "full" and mask.attrs["value"] is True and source.node and source.op == "concat"):
        return None
    pieces = (_piece_at(source.node, position) for position in range(len(source.node.inputs)))
    return next((_Step(before, each) for each in pieces if each and each[:3] == place[:3]), None)


def _read_past_writes(node: Node, steps: dict[Value, _Step]) -> None:
    """Have a slice read what was last written there, and so not need the writes that came later."""
    (source,), axis, start = node.inputs, node.attrs["axis"], node.attrs["start"]
    length = node.output.shape[axis]
    if not (isinstance(start, int) and isinstance(length, int) and node.attrs["step"] == 1):
        return
    while source.op == "select" and source in steps and (piece := steps[source].piece).axis == axis:
        if piece.start <= start and start + length <= piece.start + piece.length:
            source, start = piece.value, start - piece.start
        elif start + length <= piece.start or piece.start + piece.length <= start:
            source = steps[source].before
        else:
            break
    node.inputs, node.attrs = (source,), {**node.attrs, "start": start}


def _are_aligned(pieces: Sequence[_Slice]) -> bool:
    """Whether any two have either the same place or no element in common."""
    return len({(each.length, each.start % each.length) for each in pieces}) == 1


def _summed(b: Rewriter, first: Value, pieces: Sequence[_Slice]) -> Value | None:
    """Each element's terms are added in the order in which they were."""
    own = _only_piece(first)
    starts_with_a_piece = own is not None and _are_aligned([own, *pieces]) and own.axis == pieces[0].axis
    pieces = [own, *pieces] if own and starts_with_a_piece else pieces
    counts, rounds = Counter[int](), dict[int, list[_Slice]]()
    for piece in pieces:
        rounds.setdefault(counts[piece.start], []).append(piece)
        counts[piece.start] += 1
    if not _are_aligned(pieces) or len(pieces) < FEWEST_PIECES * len(rounds):
        return None
    axis = pieces[0].axis

    def zeros(start: Size, length: Size) -> Value:
        return b.full(replaced(first.shape, axis, length), 0, first.dtype, first.device)

    terms = [_joined(b, each, first.shape[axis], zeros, is_stored=True) for each in rounds.values()]
    total = functools.reduce(b.add, terms if starts_with_a_piece else [first, *terms])
    return b.add(total, zeros(0, first.shape[axis]))  # Each element had a 0.0 added to it, and so is not -0.0.


def _overwritten(b: Rewriter, first: Value, pieces: Sequence[_Slice]) -> Value | None:
    axis, latest = pieces[0].axis, list({each.start: each for each in pieces}.values())
    if not _are_aligned(pieces) or len(latest) < FEWEST_PIECES:
        return None
    return _joined(b, latest, first.shape[axis], functools.partial(b.slice, first, axis), is_stored=False)


def _joined(
    b: Rewriter, pieces: Sequence[_Slice], size: Size, gap: Callable[[Size, Size], Value], is_stored: bool
) -> Value:
    """`gap` takes a start and a length, and gives what lies where no piece does."""
    pieces = sorted(pieces, key=lambda each: each.start)
    axis, end = pieces[0].axis, pieces[0].start
    values: list[Value] = []
    for piece in pieces:
        values += [gap(end, piece.start - end), piece.value] if piece.start > end else [piece.value]
        end = piece.start + piece.length
    most = MOST_JOINED if len({each.shape for each in values}) == 1 else MOST_UNEQUAL_JOINED
    outside = [(0, pieces[0].start), (end, sizes.sub(size, end))]
    before, after = ([gap(start, length)] if length != 0 else [] for start, length in outside)
    if is_stored or before or after or len(values) > most:
        while len(values := _stored_in_groups(b, values, axis, most)) > MOST_UNEQUAL_JOINED:
            most = MOST_UNEQUAL_JOINED
    return b.concat([*before, *values, *after], axis)


def _stored_in_groups(b: Rewriter, values: Sequence[Value], axis: int, most: int) -> list[Value]:
    return [b.store(b.concat(values[first : first + most], axis)) for first in range(0, len(values), most)]
