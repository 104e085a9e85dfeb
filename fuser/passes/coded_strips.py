"""Lay out a narrow weight as a CPU's microkernel decodes it, whatever the format in which the model keeps it.

A weight is narrow if it has half precision, or is `(codes - zeros) * scales`, where the codes are whole numbers of up
to 8 bits and the other two are constant along groups of terms. It may then be rounded. It is split into those parts by
the ops that compute it and by the ranges of their types, never by its values. Each part is then stored in strips of 16
columns, once, and the product reads a weight that is computed from those. Every element of that is the very number that
it was.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Node, Value
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.movement import MOVEMENT
from fuser.graph.views import unmoved
from fuser.kernel.ranges import Range, of_primitive, of_type
from fuser.runtime.plan.folding import MOST_GROWTH
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Axis, Index, Quotient

WIDTH, STEP = 16, 8  # columns of a strip, and codes of a word. See targets/c/include/coded.h.
LONGEST_DECODING = 24  # ops. Further back, only a value's type is looked at.
NIBBLE, BYTE = Range(-8, 7), Range(-128, 127)


class Parts(NamedTuple):
    """Each is [term, column], and has the weight's shape."""

    codes: Value
    bits: int
    scales: Value | None = None
    zeros: Value | None = None
    group: int = 0
    offset: int = 0  # Taken from both the codes and the zeros, it makes them signed.


def parts_of(b: Emitter, weight: Value) -> Parts | None:
    """It may leave dead nodes."""
    depth, columns = weight.shape
    if not (isinstance(depth, int) and isinstance(columns, int)) or depth % STEP or columns < WIDTH:
        return None
    source = _source_of(weight)
    if source.is_buffer and source.dtype in dtypes.HALVES and weight.dtype in (source.dtype, torch.float32):
        return Parts(b.cast(weight, source.dtype), 16) if weight.numel <= source.numel else None
    if weight.dtype not in (torch.float32, *dtypes.HALVES):
        return None
    factors = _factors(b, weight)
    ways = [(weight, None), *([factors, factors[::-1]] if factors else [])]
    parts = next(filter(None, (_as_parts(b, whole, scales) for whole, scales in ways)), None)
    # The microkernel rounds once, which is eager's result if float32 holds the product exactly.
    rounds_twice = parts and parts.scales and weight.dtype.itemsize < _type_of_scales(parts.scales).itemsize
    return None if rounds_twice else parts


def _factors(b: Emitter, weight: Value) -> tuple[Value, Value] | None:
    """Two values whose product, rounded to the weight's type, is the weight."""

    def unrounded(value: Value) -> Value:
        node = value.node
        if node and node.op in MOVEMENT and not value.is_buffer:
            return b.pure(node.op, [unrounded(node.inputs[0])], value.shape, **node.attrs)
        is_rounded = node and node.op in ("cast", "narrow") and node.inputs[0].dtype == torch.float32
        return node.inputs[0] if node and is_rounded else value

    return _operands(b, weight if weight.dtype == torch.float32 else unrounded(weight), "mul")


def _as_parts(b: Emitter, whole: Value, scales: Value | None) -> Parts | None:
    group = _group_of(scales, b.facts) if scales else int(whole.shape[0])
    ways: list[tuple[Value, Value | None]] = [(whole, None)]
    if (difference := _operands(b, whole, "sub")) and _group_of(difference[1], b.facts) % max(group, 1) == 0:
        ways.append(difference)
    for (bits, room), (codes, zeros) in ((size, way) for size in ((4, NIBBLE), (8, BYTE)) for way in ways):
        known, of_zeros = _range_of(codes), _range_of(zeros) if zeros else Range(0, 0)
        if not known or not of_zeros or group % STEP:
            continue
        offset = known.low - room.low if zeros else 0
        fit = Range(known.low - offset, known.high - offset).within(room)
        if fit and Range(of_zeros.low - offset, of_zeros.high - offset).within(BYTE):
            parts = Parts(codes, bits, scales, zeros, group, offset)
            return parts if _takes_no_more_room(parts) else None
    return None


def _source_of(value: Value) -> Value:
    """The value whose elements it only rearranges, and perhaps widens from half precision."""
    value = unmoved(value)
    narrow = value.node.inputs[0] if value.node and value.op == "cast" and value.dtype == torch.float32 else None
    return unmoved(narrow) if narrow and narrow.dtype in dtypes.HALVES else value


def _operands(b: Emitter, value: Value, op: str) -> tuple[Value, Value] | None:
    """If `value` rearranges such an op's result, or converts it exactly: the op's operands, rearranged alike."""
    if not (node := value.node) or value.is_buffer:
        return None
    if node.op == op:
        is_plain = op == "mul" and value.dtype.is_floating_point and value.dtype.itemsize <= 4
        return (node.inputs[0], node.inputs[1]) if is_plain or _is_exact(node) else None
    is_widened = node.op == "cast" and _range_of(value) is not None and _range_of(value) == _range_of(node.inputs[0])
    if not (node.op in MOVEMENT or is_widened) or not (inner := _operands(b, node.inputs[0], op)):
        return None
    first, second = (each if is_widened else b.pure(node.op, [each], value.shape, **node.attrs) for each in inner)
    return first, second


def _is_exact(node: Node) -> bool:
    """Whether it works on whole numbers, and neither wraps nor rounds."""
    known = [each for value in node.inputs if (each := _range_of(value))]
    return len(known) == len(node.inputs) and of_primitive(node.op, known) == (_range_of(node.output) or ())


def _range_of(value: Value) -> Range | None:
    """None unless it holds whole numbers that its type has exactly."""

    @functools.cache
    def looking_back(value: Value, steps: int) -> Range | None:
        node = value.node if steps and not value.is_buffer and value.op != "gather" else None
        return _range_from(value, node, [looking_back(each, steps - 1) for each in node.inputs] if node else [])

    return looking_back(value, LONGEST_DECODING)


def _range_from(value: Value, node: Node | None, args: Sequence[Range | None]) -> Range | None:
    found = None
    if node and all(args):
        known = [each for each in args if each]
        if node.op == "full":
            number = node.attrs["value"]
            found = Range(int(number), int(number)) if isinstance(number, int | float) and number % 1 == 0 else None
        elif node.op == "iota" and isinstance(value.shape[0], int):
            found = Range(0, value.shape[0] - 1)
        elif node.op in (*MOVEMENT, "concat", "cast", "narrow"):
            found = Range(min(each.low for each in known), max(each.high for each in known))
        else:
            found = of_primitive(node.op, known)
    if value.dtype.is_floating_point:
        most = round(2 / torch.finfo(value.dtype).eps)
        return found if found and found.within(Range(-most, most)) else None
    return found if found and found.within(of_type(value.dtype)) else of_type(value.dtype)


def _group_of(value: Value, facts: Facts) -> int:
    """A number of terms along which it is constant, in groups that fill the depth."""
    term, column = (Axis(number, size) for number, size in enumerate(value.shape))
    at, depth = tuple(map(Index.of, (term, column))), int(term.extent)
    while value.node and not value.is_buffer and value.op in (*MOVEMENT, "cast"):
        (source,) = value.node.inputs
        if value.op != "cast":
            at = MOVEMENT[value.op](at, value.node.attrs, value.shape, source.shape, facts)
        value = source
    if value.op == "full":
        return depth
    divisors = {int(atom.divisor) for index in at for atom in index.atoms if isinstance(atom, Quotient)}
    for group in sorted((each for each in {depth, *divisors} if depth % each == 0), reverse=True):
        outer, inner = Axis(2, depth // group), Axis(3, group)
        split = Index.of(outer) * group + Index.of(inner)
        if not any(inner in index.replace({term: split}, facts).axes for index in at):
            return group
    return 1


def _bytes_behind(value: Value) -> int:
    pending, seen = [value], {value}
    while pending:
        if not (each := pending.pop()).is_buffer and each.node:
            pending += (new := set(each.node.inputs) - seen)
            seen |= new
    return sum(int(each.numel) * each.dtype.itemsize for each in seen if each.is_buffer)


def _takes_no_more_room(parts: Parts) -> bool:
    """A part that took much more than it is computed from would be computed at every call."""
    depth, columns = map(int, parts.codes.shape)
    elements = depth * (columns + WIDTH)
    needs = [(parts.codes, elements * parts.bits // 8)]
    needs += [(parts.scales, elements // parts.group * _type_of_scales(parts.scales).itemsize)] if parts.scales else []
    needs += [(parts.zeros, elements // parts.group)] if parts.zeros else []
    return all(nbytes <= _bytes_behind(part) + MOST_GROWTH for part, nbytes in needs)


def _type_of_scales(scales: Value) -> torch.dtype:
    return dtype if (dtype := _source_of(scales).dtype) in dtypes.HALVES else torch.float32


def recoded(b: Emitter, parts: Parts, dtype: torch.dtype, through_strips: Callable[[Value], Value]) -> Value:
    """The weight. `through_strips` stores a [term, column] in strips, and reads it back."""
    if parts.bits == 16:
        return b.cast(through_strips(parts.codes), dtype)
    depth, columns = parts.codes.shape

    def signed(whole: Value) -> Value:
        return b.sub(b.cast(whole, torch.int32), parts.offset)

    def for_each_group(part: Value) -> Value:
        count = int(depth) // parts.group
        groups = b.cast(through_strips(b.slice(part, 0, 0, count, parts.group)), torch.float32)
        return b.reshape(b.broadcast(b.reshape(groups, (count, 1, columns)), (count, parts.group, columns)), part.shape)

    if parts.bits == 4:
        fields, count = b.and_(signed(parts.codes), 15), int(depth) // STEP
        placed = (b.shift_left(b.slice(fields, 0, term, count, STEP), 4 * term) for term in range(STEP))
        words = b.reshape(through_strips(functools.reduce(b.or_, placed)), (count, 1, columns))
        spread = b.broadcast(words, (count, STEP, columns))
        shifts = b.sub(28, b.mul(b.cast(b.positions(spread, 1), torch.int32), 4))
        on_top = b.reshape(b.shift_left(spread, shifts), (depth, columns))
        weight = b.cast(b.shift_right(on_top, 28), torch.float32)
    else:
        weight = b.cast(through_strips(b.cast(signed(parts.codes), torch.int8)), torch.float32)
    if parts.zeros:
        weight = b.sub(weight, b.sub(for_each_group(b.cast(b.add(signed(parts.zeros), 128), torch.uint8)), 128))
    if parts.scales:
        weight = b.mul(weight, for_each_group(b.cast(parts.scales, _type_of_scales(parts.scales))))
    return b.cast(weight, dtype)
