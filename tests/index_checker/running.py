"""Run a kernel's IR over a grid of its axes, with indices as narrow as a target's."""

import math

import numpy as np

from fuser.kernel import ir
from fuser.symbolic.index import Axis, Indirect
from index_checker import numbers

MOST_POINTS = 1 << 12  # Past this, only some positions of the longest axes are tried: the ends, and a few between.
MOST_IN_ROWS = 1 << 15  # Rows are kept whole up to this, since a reduction needs all of one.


def _positions(kernel, extents):
    rng, chosen = np.random.default_rng(0), dict(extents)
    rows = kernel.reduced | kernel.crossed | kernel.contracted
    while (
        kernel.contracts and math.prod(chosen.values()) > MOST_IN_ROWS
    ):  # A product's sums are kept whole if they can be.
        if chosen[longest := max(set(extents) - rows or rows, key=lambda a: (chosen[a], a.number))] <= 3:
            break
        chosen[longest] = max(chosen[longest] // 4, 3)
    for axes, most in (set(extents) - rows, MOST_POINTS), (set(extents), MOST_IN_ROWS):
        while math.prod(chosen.values()) > most and (
            longest := max(axes, key=lambda a: (chosen[a], a.number), default=None)
        ):
            if chosen[longest] <= 3:
                break
            chosen[longest] = max(chosen[longest] // 4, 3)
    return {
        axis: np.arange(extent)
        if chosen[axis] == extent
        else np.unique([0, extent - 1, *rng.integers(extent, size=chosen[axis] - 2)])
        for axis, extent in extents.items()
    }


class Run:
    """`values` has an array for each op, or None where the check cannot tell: after a workspace or a row's sample."""

    def __init__(self, kernel, at, bits=64, trusts_indices=False):
        self.kernel, self.at, self.bits, self.trusts_indices = kernel, at, bits, trusts_indices
        self.extents = {axis: at(axis.extent) for axis in kernel.axes}
        self.dims = {axis: dim for dim, axis in enumerate(kernel.axes)}
        positions = _positions(kernel, self.extents)
        self.sampled = {axis for axis, each in positions.items() if len(each) < self.extents[axis]}
        self.shape = tuple(len(each) for each in positions.values())
        self.atoms = dict(zip(positions, np.ix_(*positions.values())))
        self.values = []
        for op in kernel.body:
            is_known = all(self.values[ref] is not None for ref in op.uses[: 1 if type(op) is ir.Scan else None])
            self.values.append(self.evaluate(op) if is_known else None)

    def wrapped(self, number):
        return np.asarray(number).astype(f"int{self.bits}").astype(np.int64)

    def size(self, size):
        number = self.at(size)
        assert abs(number) < 1 << (self.bits - 1), f"{size} is {number}, which does not fit {self.bits} bits"
        return np.int64(number)

    def index(self, index):
        return self.wrapped(sum((self.atom(atom) * self.size(w) for atom, w in index.terms), self.size(index.constant)))

    def atom(self, atom):
        if isinstance(atom, Indirect):
            place = self.values[atom.value]
            if self.trusts_indices:  # Made-up data is not in range as promised, so read what the reference reads.
                return np.where((place >= 0) & (place < self.at(atom.extent)), place, 0)
            return place
        if not isinstance(atom, Axis) and atom not in self.atoms:  # Targets divide with no sign.
            numerator = self.index(atom.numerator).astype(f"uint{self.bits}")
            self.atoms[atom] = (numerator // max(self.at(atom.divisor), 1)).astype(np.int64)
        return self.atoms[atom]

    def evaluate(self, op):
        args = [self.values[ref] for ref in op.args]
        match op:
            case ir.Constant():
                return numbers.constant(self.at(op.value))
            case ir.Position():
                return self.index(op.index)
            case ir.Below():
                return (self.index(op.index) < self.size(op.limit)).astype(np.int64)
            case ir.Load() if not op.buffer.workspace:
                return np.where(args[0] if args else True, numbers.element(op.buffer, self.index(op.index)), -12345)
            case ir.Cast():
                return numbers.cast(args[0], op.dtype)
            case ir.Apply():
                return numbers.compute(op.name, args, op.dtype)
            case ir.Reduce() if op.kind in numbers.FOLDS and self.sampled.isdisjoint(op.axes):
                dims, terms = tuple(self.dims[axis] for axis in op.axes), np.broadcast_to(args[0], self.shape)
                return numbers.FOLDS[op.kind].reduce(terms, dims, keepdims=True, initial=numbers.IDENTITIES[op.kind])
            case ir.Contract() if self.sampled.isdisjoint(op.axes):
                terms = sum(left * right for left, right in zip(args[::2], args[1::2]))
                dims = tuple(self.dims[axis] for axis in op.axes)
                shape = [self.shape[dim] if dim in dims else 1 for dim in range(len(self.shape))]
                return (terms + np.zeros(shape, np.int64)).sum(dims, keepdims=True)
            case ir.UserScan() if self.sampled.isdisjoint(self.kernel.reduced):
                return self.along_rows(numbers.scanned, args)
            case ir.Sort() if self.sampled.isdisjoint(self.kernel.reduced):
                return self.along_rows(lambda rows: numbers.ordered(*rows), args)
            case ir.Scan() if self.sampled.isdisjoint(self.kernel.reduced):
                return self.along_rows(lambda rows: [numbers.FOLDS[op.kind].accumulate(*rows, -1)], args[:1])[0]
            case ir.Part() if isinstance(self.kernel.body[op.args[0]], ir.Scan):
                return args[0][op.position]
            case ir.Store():
                return args[0]
        return None

    def along_rows(self, function, operands):
        """In the order of the kernel's axes, as a target walks them."""
        dims = sorted(self.dims[axis] for axis in self.kernel.reduced)
        last = range(-len(dims), 0)
        moved = [np.moveaxis(np.broadcast_to(each, self.shape), dims, last) for each in operands]
        shape = moved[0].shape
        flat = [each.reshape(*shape[: -len(dims)], math.prod(shape[-len(dims) :])) for each in moved]
        return [np.moveaxis(each.reshape(shape), last, dims) for each in function(flat)]
