"""Find small integers for a group's symbols, at which its ops make sense."""

import functools
import math
import random

from fuser.graph.formulas import to_formula
from fuser.runtime.program import formula
from fuser.symbolic import sizes

TRIES = 150
POOLS = [
    (2, 3, 4, 5, 7),
    (2, 3, 4, 6, 8, 9, 12),
    (1, 2, 3, 4, 8, 12, 16, 24),
    (16, 32, 48),
    (2, 3, 4, 16, 32, 64, 96, 128),
]


@functools.lru_cache(maxsize=1 << 14)
def _code(size):
    return compile(formula.to_python(to_formula(size)), "<size>", "eval")


class Sizes:
    """Called with a scalar, or a tuple of them, it gives the numbers."""

    def __init__(self, values):
        self.values, self.known = values, {}

    def __call__(self, size):
        if isinstance(size, tuple):
            return tuple(map(self, size))
        if not sizes.is_symbolic(size):
            return size
        if size not in self.known:
            self.known[size] = eval(_code(size), formula.NAMESPACE | self.values)
        return self.known[size]

    def __repr__(self):
        return str(self.values)


def _draw(rng, symbol, facts, pool):
    if not symbol.is_integer:
        return 0.3
    (low, high), divisor = facts.interval(symbol), facts.divisor_of(symbol)
    value = rng.choice(pool) * divisor
    return int(
        min(
            value if value >= low else -(-low // divisor) * divisor + value,
            high // divisor * divisor if high < math.inf else high,
        )
    )


def _fits(op, shape, sources, attrs):
    if op == "reshape":
        return math.prod(shape) == math.prod(sources[0])
    if op == "broadcast":
        return all(old == (new if step else 1) for old, new, step in zip(sources[0], shape, attrs["steps"]))
    if op == "slice":
        axis = attrs["axis"]
        ends = attrs["start"], attrs["start"] + (shape[axis] - 1) * attrs["step"]
        return not shape[axis] or all(0 <= end < sources[0][axis] for end in ends)
    if op == "window":
        axis = attrs["axis"]
        return (shape[axis] - 1) * attrs["step"] + (shape[-1] - 1) * attrs["dilation"] < sources[0][axis]
    if op == "gather":
        # No index into an empty table is good, and the kernel then fails.
        follows = zip(attrs["axes"], sources[0])
        return 0 in shape or all((1 if axis is None else shape[axis]) <= size for axis, size in follows)
    return True


def _overlaps_itself(shape, strides):
    span = 1
    for stride, size in sorted((stride, size) for size, stride in zip(shape, strides) if size > 1):
        if stride < span:
            return True
        span = stride * size
    return False


def _are_legal(group, at):
    ranges = ((*group.facts.interval(each), at(each)) for each in group.symbol_sources if each.is_integer)
    if not all(low <= value <= high for low, high, value in ranges):
        return False
    shapes = [at(group.shape(value)) for value in range(len(group.dtypes))]
    if any(size < 0 for shape in shapes for size in shape):
        return False
    written = {op.inputs[0] if op.op == "assign" else op.result for op in group.ops if op.op in ("store", "assign")}
    if any(_overlaps_itself(shapes[each.value], at(each.strides)) for each in group.arguments if each.value in written):
        return False
    steps = [(op.op, shapes[op.result], [shapes[each] for each in op.inputs], op.attrs) for op in group.ops]
    for route in (op.attrs.get("route", ()) for op in group.ops):
        steps += [(name, at(shape), [at(source)], dict(attrs)) for name, shape, source, attrs in route]
    return all(_fits(op, shape, sources, {k: at(v) for k, v in attrs.items()}) for op, shape, sources, attrs in steps)


def _equal_sizes(group):
    """Symbols that tracing has found equal to other sizes, each with that size."""
    for op in (op for op in group.ops if op.op == "broadcast"):
        for old, new, step in zip(group.shape(op.inputs[0]), group.shape(op.result), op.attrs["steps"]):
            if step == 1 and old != new:
                yield from [pair for pair in ((old, new), (new, old)) if pair[0] in group.symbol_sources][:1]


def legal_sizes(group, accepts=lambda at: True):
    """Each at most once. Those at which nothing is empty come first."""
    rng, seen, empty = random.Random(group.text), [], []
    for attempt in range(TRIES if group.symbol_sources else 1):
        pool = POOLS[attempt % len(POOLS)]
        values = {sizes.show(symbol): _draw(rng, symbol, group.facts, pool) for symbol in group.symbol_sources}
        try:
            for symbol, size in _equal_sizes(group) if attempt % 2 else ():
                values[sizes.show(symbol)] = Sizes(values)(size)
            is_legal = values not in seen and accepts(at := Sizes(values)) and _are_legal(group, at)
        except (ArithmeticError, ValueError):
            continue
        seen.append(values)
        if is_legal and 0 in at(group.loop_ranges):
            empty.append(at)
        elif is_legal:
            yield at
    yield from empty
