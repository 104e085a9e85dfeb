"""What a group means, at given elements. It uses nothing of `fuser.symbolic.index`, nor the group's loops."""

import functools
import math

import numpy as np

from fuser.graph.primitives.reductions import REDUCTIONS
from index_checker import numbers


def ravel(place, shape):
    flat = np.int64(0)
    for coordinate, size in zip(place, shape):
        flat = flat * size + coordinate
    return flat


def unravel(flat, shape):
    place = []
    for size in reversed(shape):
        flat, coordinate = np.divmod(flat, max(size, 1))
        place.insert(0, coordinate)
    return tuple(place)


def with_coordinate(place, axis, coordinate):
    return (*place[:axis], coordinate, *place[axis + 1 :])


class Reference:
    """A place is a tuple with an array for each dimension. The arrays are flat and of one length, or scalars."""

    def __init__(self, group, at):
        self.group, self.at = group, at
        self.producers = {op.result: op for op in group.ops}
        self.arguments = {each.value: each for each in group.arguments}
        self.known = {}

    def shape(self, value):
        return self.at(self.group.shape(value))

    def offset(self, value, place):
        return sum((each * stride for each, stride in zip(place, self.at(self.arguments[value].strides))), np.int64(0))

    def value(self, value, place):
        key = value, *(np.asarray(each).tobytes() for each in place)
        if key not in self.known:
            op = self.producers.get(value)
            self.known[key] = (
                self.evaluate(op, place)
                if op
                else numbers.element(self.arguments[value].buffer, self.offset(value, place))
            )
        return self.known[key]

    def evaluate(self, op, place):
        dtype, first = self.group.dtypes[op.result], op.inputs[0] if op.inputs else None
        match op.op:
            case "full":
                return numbers.cast(numbers.constant(self.at(op.attrs["value"])), dtype)
            case "iota":
                return place[0]
            case "store" | "cast" | "narrow" | "checked":
                return numbers.cast(self.value(first, place), dtype)
            case "assign":
                return self.value(op.inputs[-1], place)
            case "broadcast" | "reshape" | "permute" | "slice" | "window":
                return self.value(first, self.moved(op.op, op.attrs, place, self.shape(op.result), self.shape(first)))
            case "gather":
                source, _ = self.followed(op.attrs["axes"], list(op.inputs[1:]), place, self.shape(first))
                return self.value(first, source)
            case "concat":
                return self.concatenated(op, place)
            case "contract":
                return self.contracted(op, place)
            case "reduce" | "scan":
                return self.folded(op, place)
            case "user_scan" | "sort":
                return self.walked(op, place)
            case "reduce_scans":
                terms = [self.value(first, (*place, np.int64(i))) for i in range(self.shape(first)[-1])]
                first = numbers.constant(REDUCTIONS[op.attrs["kind"]].identity(dtype))
                return functools.reduce(numbers.FOLDS[op.attrs["kind"]], terms, first)
        return numbers.compute(op.op, [self.value(each, place) for each in op.inputs], dtype)

    def moved(self, name, attrs, place, shape, source):
        attrs = {key: self.at(value) for key, value in attrs.items()}
        match name:
            case "broadcast":
                return tuple(np.int64(0) if size == 1 else each for each, size in zip(place, source))
            case "reshape":
                return unravel(ravel(place, shape), source)
            case "permute":
                return tuple(place[dim] for dim in np.argsort(attrs["axes"]))
            case "slice":
                return with_coordinate(place, attrs["axis"], attrs["start"] + place[attrs["axis"]] * attrs["step"])
        inside = place[attrs["axis"]] * attrs["step"] + place[-1] * attrs["dilation"]
        return with_coordinate(place[:-1], attrs["axis"], inside)

    def followed(self, axes, indices, place, source):
        """Where a gather reads, and whether its indices are good. It uses them up."""
        found, are_good = [], np.True_
        for axis, size in zip(axes, source):
            coordinate = self.value(indices.pop(0), place) if axis is None else place[axis]
            is_good = (coordinate >= 0) & (coordinate < size)
            found.append(np.where(is_good, coordinate, 0))
            are_good = are_good & is_good
        return tuple(found), are_good

    def concatenated(self, op, place):
        axis, start, result = op.attrs["axis"], 0, np.int64(0)
        for piece in op.inputs:
            if length := self.shape(piece)[axis]:
                inside = with_coordinate(place, axis, np.clip(place[axis] - start, 0, length - 1))
                result = np.where(place[axis] >= start, self.value(piece, inside), result)
            start += length
        return result

    def contracted(self, op, place):
        (left, right), depth = op.inputs[:2], self.shape(op.inputs[0])[-1]
        count = np.broadcast(*place).size
        *batch, row, column = (np.broadcast_to(each, count).repeat(depth) for each in place)
        k = np.tile(np.arange(depth), count)
        terms = self.value(left, (*batch, row, k)) * self.value(right, (*batch, k, column))
        return np.broadcast_to(terms, count * depth).reshape(count, depth).sum(1)

    def folded(self, op, place):
        """Each distinct row is walked once."""
        source, axes, kind = self.shape(op.inputs[0]), op.attrs["axes"], op.attrs["kind"]
        others = [dim for dim in range(len(source)) if dim not in axes]
        row_shape, other_shape = [source[dim] for dim in axes], [source[dim] for dim in others]
        wanted = ravel([place[dim] for dim in others] if op.op == "scan" else place, other_shape)
        rows, which = np.unique(wanted, return_inverse=True)
        length = math.prod(row_shape)
        coordinates = unravel(rows.repeat(length), other_shape) + unravel(
            np.tile(np.arange(length), len(rows)), row_shape
        )
        every = tuple(coordinates[position] for position in np.argsort([*others, *axes]))
        terms = np.broadcast_to(self.value(op.inputs[0], every), len(rows) * length).reshape(len(rows), length)
        if op.op == "scan":
            return numbers.FOLDS[kind].accumulate(terms, 1)[which, place[axes[0]]]
        return numbers.FOLDS[kind].reduce(terms, 1, initial=numbers.IDENTITIES[kind])[which]

    def walked(self, op, place):
        """A scan with the user's function, or a sort. Each distinct row is walked once."""
        source, (axis,) = self.shape(op.inputs[0]), op.attrs["axes"]
        others, length = with_coordinate(source, axis, 1), source[axis]
        rows, which = np.unique(ravel(with_coordinate(place, axis, 0), others), return_inverse=True)
        every = with_coordinate(unravel(rows.repeat(length), others), axis, np.tile(np.arange(length), len(rows)))
        terms = [np.broadcast_to(self.value(x, every), len(rows) * length).reshape(-1, length) for x in op.inputs]
        parts = numbers.ordered(terms[0]) if op.op == "sort" else numbers.scanned(terms)
        return parts[op.attrs["part"]][which, place[axis]]

    def scattered(self, op, place):
        """For an element of a scatter's source: the offset that it goes to, and whether it is written."""
        indices, is_written = list(op.inputs[1:-1]), np.True_
        for name, shape, source, attrs in op.attrs["route"]:
            if name == "gather":
                place, are_good = self.followed(dict(attrs)["axes"], indices, place, self.at(source))
                is_written = is_written & are_good
            else:
                place = self.moved(name, dict(attrs), place, self.at(shape), self.at(source))
        return self.offset(op.inputs[0], place), is_written
