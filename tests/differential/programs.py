"""A program: a few calls' worth of inputs, and straight-line Python that is run on each."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from cases.run import copy_calls
from comparison import describe
from differential import patterns, products, steps

SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 33)
LONG = (64, 130, 768, 1024, 4100, 20000)
FLOATS = (torch.float32,) * 8 + (torch.float64, torch.bfloat16, torch.bfloat16, torch.float16)
DTYPES = (*FLOATS, torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
EXTREMES = (math.nan, math.inf, -math.inf, -0.0)


RULER = "x9"  # an input that is there for its length, which programs use in bounds
SCOPE = {"torch": torch, "F": F, **patterns.HELPERS, **products.HELPERS, **steps.HELPERS}


class Line(NamedTuple):
    name: str
    expression: str
    writes: bool = False


def names_in(expression):
    return re.findall(r"\b[xv]\d+\b", expression)


@dataclass(frozen=True)
class Program:
    calls: list[dict[str, torch.Tensor]]  # Each has other sizes.
    lines: tuple[Line, ...]
    outputs: tuple[str, ...]
    way: str = "static"  # of compiling it: a key of `verdict.DYNAMIC`
    options: dict = field(default_factory=dict)
    rounded: frozenset[str] = frozenset()  # These may differ from eager's by rounding,
    unsigned: frozenset[str] = frozenset()  # and these in the sign of a zero. The others may not differ at all.
    weights: dict[str, torch.nn.Parameter] = field(default_factory=dict)  # constants, which an export freezes

    @property
    def source(self):
        head, body = f"def program({', '.join(self.calls[0])}):", [f"{each[0]} = {each[1]}" for each in self.lines]
        return "\n    ".join([head, *body, f"return {', '.join(self.outputs)},"])

    def function(self):
        exec(self.source, scope := SCOPE | self.weights)
        return scope["program"]

    def arguments(self):
        """Fresh for each call."""
        return [copied(call) for call in self.calls]

    def __str__(self):
        shown = [f"# {self.way}, options={self.options}"]
        shown += [f"# {name}: {describe(weight)}" for name, weight in self.weights.items()]
        for call in self.calls:
            owners = {}
            for name, t in call.items():
                place = f"at {t.storage_offset()} in {owners.setdefault(t.untyped_storage(), name)}"
                values = t.tolist() if t.numel() <= 16 else "" if t.isfinite().all() else "not all finite"
                shown.append(f"# {name}: {describe(t)} {place} {values}")
        return "\n".join([*shown, self.source])


def copied(call):
    return copy_calls([call], "cpu", any(t.requires_grad for t in call.values()))[0]


def run_lines(lines, values):
    for name, expression, _ in lines:
        values[name] = eval(expression, SCOPE | values)
    return values


def _input_maker(rng, rank, differentiable):
    """A function from a shape to small multiples of a quarter: perhaps permuted, with gaps, or off their alignment."""
    order = rng.sample(range(rank), rank) if rng.random() < 0.25 else list(range(rank))
    step, offset, seed = rng.choice((1, 1, 1, 1, 2)), rng.choice((0, 0, 0, 1, 4)), rng.randrange(1000)
    dtype, extremes = rng.choice(FLOATS if differentiable else DTYPES), rng.choice((0, 0, 0, 0, 0, 1, 4))
    repeated = rng.randrange(rank) if rank and rng.random() < 0.05 else None
    scale = 15 if dtype.itemsize == 1 and rng.random() < 0.5 else 1  # So that arithmetic wraps.

    def make(shape):
        generator = torch.Generator().manual_seed(seed)
        data = torch.randint(-8, 9, (math.prod(shape) * step + offset,), generator=generator)
        data = (data / 4 if dtype.is_floating_point else data > 0 if dtype == torch.bool else data * scale).to(dtype)
        if dtype.is_floating_point and data.numel():
            places, kinds = (torch.randint(n, (extremes,), generator=generator) for n in (len(data), len(EXTREMES)))
            data[places] = torch.tensor(EXTREMES, dtype=dtype)[kinds]
        t = data[offset::step].view([shape[d] for d in order]).permute([order.index(d) for d in range(rank)])
        t = t if repeated is None or not t.numel() else t.narrow(repeated, 0, 1).expand(shape)
        return t.requires_grad_(differentiable)

    return make


def make_calls(rng, count, may_train):
    """Inputs that broadcast together. In each later call the sizes above 1 have grown, and not all by as much."""
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    if rng.random() < 0.25:
        shape = shape[-2:]
        shape[rng.randrange(len(shape))] = rng.choice(LONG)
        shape = [min(size, 4) if max(shape) > 4000 > size else size for size in shape]
    if rng.random() < 0.04:
        shape[rng.randrange(len(shape))] = 0
    starts = (rng.choice((0, 0, 0, 1, 1, len(shape))) for _ in range(rng.randint(0, 2)))
    shapes = [shape, *([1 if rng.random() < 0.25 else n for n in shape[start:]] for start in starts)]
    trains, calls = may_train and rng.random() < 0.4, [{} for _ in range(count)]
    amounts = rng.choice(((1, 2, 3), (4, 8), (4,), (1, 12)))
    growths = [[rng.choice(amounts) * number for _ in shape] for number in range(count)]
    for i, each in enumerate(shapes):
        make = _input_maker(rng, len(each), trains and (i == 0 or rng.random() < 0.5))
        for growth, call in zip(growths, calls):
            call[f"x{i}"] = make(
                [n + added if n > 1 else n for n, added in zip(each, growth[len(shape) - len(each) :])]
            )
    if may_train and not trains and rng.random() < 0.06:
        view = rng.choice((lambda t: t[1:], lambda t: t.transpose(0, -1), lambda t: t[..., ::2], lambda t: t))
        for call in calls:
            call[f"x{len(shapes)}"] = view(call["x0"])
    for call, length in zip(calls, rng.sample((2, 3, 4, 5), count)):
        call[RULER] = torch.ones(length)
    return calls
