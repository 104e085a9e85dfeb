"""Random programs that mix views, mutation, broadcasting, reductions and types, and their comparison with eager.

Inputs are small multiples of a quarter, so that most arithmetic is exact and ties are common. An op that jumps, such
as a comparison, is given only values that are still exact; any difference from eager beyond rounding is then a fault.
"""

import math
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from cases.run import TOLERANCE, copy_calls, mismatches, observe

SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 33)
LONG = (64, 130, 768, 1024, 4100, 20000)
DTYPES = (torch.float32,) * 6 + (torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool)
MOST_ELEMENTS = 100_000
HALVES = (torch.float16, torch.bfloat16)


@dataclass
class Program:
    source: str
    inputs: tuple
    dynamic: bool

    def __str__(self):
        layouts = [f"{t.dtype} {list(t.shape)} strides {t.stride()} at {t.storage_offset()}" for t in self.inputs]
        return "\n".join(
            [f"# dynamic={self.dynamic}", *(f"# x{i}: {each}" for i, each in enumerate(layouts)), self.source]
        )


def make_input(rng, shape):
    """Perhaps transposed, with gaps, or off its alignment."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.25 else list(range(len(shape)))
    step, offset = rng.choice((1, 1, 1, 1, 2)), rng.choice((0, 0, 0, 1, 4))
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    data = torch.randint(-8, 9, (math.prod(shape) * step + offset,), generator=generator)
    dtype = rng.choice(DTYPES)
    data = (data / 4 if dtype.is_floating_point else data > 0 if dtype == torch.bool else data).to(dtype)
    if dtype.is_floating_point and data.numel() and rng.random() < 0.1:
        data[rng.randrange(data.numel())] = rng.choice((math.nan, math.inf, -math.inf, -0.0))
    return data[offset::step].view([shape[d] for d in order]).permute([order.index(d) for d in range(len(shape))])


class Writer:
    """Each method writes one expression about the variable `x`, and says whether it keeps exact values exact."""

    def __init__(self, rng, inputs):
        self.rng = rng
        self.scope = {"torch": torch, "F": F}
        self.values = {f"x{i}": t for i, t in enumerate(copy_calls([inputs], "cpu", False)[0])}
        self.inexact = set()
        self.lines = []

    def axis(self, x):
        return self.rng.randrange(-self.values[x].dim(), self.values[x].dim())

    def other(self):
        return self.rng.choice(list(self.values))

    def exactly(self, *names):
        if self.inexact.intersection(names):
            raise ValueError("not exact")
        return names[0]

    def view(self, x):
        rng, t, d = self.rng, self.values[x], self.axis(x)
        factor = rng.choice([k for k in (1, 2, 3, 4) if t.shape[d] % k == 0])
        bounds = ":".join(str(rng.choice(("", "", 1, 2, -1, -3, 4))) for _ in range(2)) + rng.choice(("", "", ":2"))
        options = (
            f"{x}.transpose({d}, {self.axis(x)})", f"{x}.unsqueeze({d})", f"{x}.flatten({d})", f"{x}.reshape(-1)",
            f"{x}.unflatten({d}, ({factor}, -1))", f"{x}.unflatten({d}, (-1, {factor}))", f"{x}.reshape({factor}, -1)",
            f"{x}[..., {bounds}]", f"{x}[{bounds}]", f"{x}.select({d}, {rng.choice((0, -1))})",
            f"{x}.chunk(2, {d})[-1]", f"{x}.unsqueeze(0).expand(3, *{x}.shape)", f"{x}.unfold({d}, 2, {factor})",
        )  # fmt: skip
        return rng.choice(options), True

    def move(self, x):
        rng, d, y = self.rng, self.axis(x), self.other()
        options = (
            f"{x}.flip({d})", f"{x}.roll({rng.choice((1, -2, 4))}, {d})", f"{x}.contiguous()", f"{x}.clone()",
            f"torch.cat([{x}, {y}], {d})", f"torch.cat([{x} * 2, {x}], {d})", f"torch.stack([{x}, {x} + 1], {d})",
            f"torch.cat({x}.chunk(2, {d})[::-1], {d})", f"{x}.repeat_interleave(2, {d})", f"{x}.tril()",
            f"F.pad({x}, ({rng.randrange(-1, 4)}, {rng.choice((0, 1, 8))}), value=1)", f"F.pad({x}, (0, 0, 1, 2))",
            f"{x}.index_select({d}, torch.arange(5) * 3 % {x}.shape[{d}])", f"F.max_pool2d({x}, 3, 2, 1)",
            f"{x}.gather({d}, {self.exactly(x) if rng.random() < 0.3 else f'torch.zeros_like({x})'}.argmax({d}, True))",
        )  # fmt: skip
        return rng.choice(options), True

    def arithmetic(self, x):
        y = self.rng.choice([self.other(), self.other(), "2", "0.5"])
        return self.rng.choice((f"{x} + {y}", f"{x} - {y}", f"{x} * {y}", f"{x}.abs()", f"-{x}", f"{x}.relu()")), True

    def smooth(self, x):
        d = self.axis(x)
        options = (
            f"{x}.tanh()", f"F.silu({x})", f"{x}.softmax({d})", f"{x}.log_softmax({d})", f"{x}.mean({d}, True)",
            f"F.layer_norm({x}, {x}.shape[-1:], eps=0.5)", f"{x}.var({d}, correction=0)", f"{x}.logsumexp({d})",
            f"{x} - {x}.mean({d}, True)", f"F.avg_pool2d({x}, 2)",
        )  # fmt: skip
        return self.rng.choice(options), False

    def jump(self, x):
        y, d = self.other(), self.axis(self.exactly(x))
        options = (
            f"torch.where({x} > 0, {x}, {y})", f"{x} == {self.exactly(y)}", f"{x}.argmin({d})", f"{x}.argmax()",
            f"{x}.float()", f"{x}.double()", f"{x}.bool()", f"{x}.any({d})", f"{x}.max({d}, True)[1]",
        )  # fmt: skip
        return self.rng.choice(options), True

    def reduce(self, x):
        rank = self.values[x].dim()
        axes = self.rng.sample(range(rank), self.rng.randint(1, rank))
        sums = () if x in self.inexact else ("sum", "sum")  # Rounding errors may add up where the values cancel.
        return f"{x}.{self.rng.choice((*sums, 'amax', 'amin'))}({axes}, {self.rng.random() < 0.7})", True

    def library(self, x):
        return self.rng.choice((f"{x}.cumsum({self.axis(x)})", f"{x}.sort({self.axis(x)})[0]")), True

    def mutate(self, x):
        t, y = self.values[x], self.exactly(self.other(), x)
        needed = sorted((stride, size) for size, stride in zip(t.shape, t.stride()) if size > 1)
        if any(b[0] < a[0] * a[1] for a, b in zip([(1, 1), *needed], needed)):
            raise ValueError("it overlaps itself")
        options = (f"{x}.add_(1)", f"{x}.copy_({y}.clone())", f"{x}.copy_({x}.flip({self.axis(x)}))", f"{x}.neg_()")
        expression = self.rng.choice(options)
        if ".copy_" in expression and y in expression and self.values[y].dtype != t.dtype:
            raise ValueError("the conversion may be undefined")
        return expression, True

    def add_line(self):
        kinds = [self.view] * 4 + [self.arithmetic] * 4 + [self.move, self.reduce, self.smooth] * 2
        write = self.rng.choice([*kinds, self.jump, self.library, self.mutate])
        x = self.rng.choice([*self.values, *list(self.values)[-2:] * 3])
        try:
            expression, keeps_exact = write(x)
            value = eval(expression, self.scope, self.values)
        except (RuntimeError, ValueError, IndexError, TypeError):
            return
        used = {name for name in self.values if name in expression}
        exact = keeps_exact and not used & self.inexact
        if value.numel() > MOST_ELEMENTS and write != self.mutate:
            return
        if value.is_floating_point() and write != self.mutate:
            # Eager rounds after each op where a kernel need not, so halves are kept only while they are exact.
            wide = {name: t.double() if t.is_floating_point() else t for name, t in self.values.items()}
            error = (eval(expression, self.scope, wide).double() - value).nan_to_num(0, 0, 0).abs()
            exact = exact and not error.any()
            if (not exact and value.dtype in HALVES) or (error > 1e-6 + 1e-5 * value.abs()).any():
                return
            if not exact and (value.abs().nan_to_num(0, 0, 0) > 30).any():
                return
        name = f"v{len(self.lines):02}"
        self.values[name] = value
        self.inexact |= set() if exact else {name}
        self.lines.append(f"{name} = {expression}")


def generate(rng):
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    if rng.random() < 0.25:
        shape = shape[-2:]
        shape[rng.randrange(len(shape))] = rng.choice(LONG)
        shape = [min(size, 4) if max(shape) > 4000 > size else size for size in shape]
    if rng.random() < 0.03:
        shape[rng.randrange(len(shape))] = 0
    shapes = [shape] + [
        [1 if rng.random() < 0.25 else n for n in shape[rng.randint(0, 1) :]] for _ in range(rng.randint(0, 2))
    ]
    inputs = tuple(make_input(rng, each) for each in shapes)
    writer = Writer(rng, inputs)
    for _ in range(rng.randint(2, 24)):
        writer.add_line()
    names = list(writer.values)
    unused = [name for name in names if sum(name in line for line in writer.lines) < 2]
    outputs = dict.fromkeys([*unused[-4:], names[-1], rng.choice(names)])
    head = f"def program({', '.join(names[: len(inputs)])}):"
    return Program("\n    ".join([head, *writer.lines, f"return {', '.join(outputs)},"]), inputs, rng.random() < 0.3)


def first_difference(program, **compile_arguments):
    scope = {"torch": torch, "F": F}
    exec(program.source, scope)
    ours, theirs = (copy_calls([program.inputs], "cpu", False)[0] for _ in range(2))
    torch.compiler.reset()
    compiled = torch.compile(scope["program"], dynamic=program.dynamic, fullgraph=True, **compile_arguments)
    got, want = observe(compiled, ours, False), observe(scope["program"], theirs, False)
    # A float64 result may come from float32 steps.
    with mock.patch.dict(TOLERANCE, {torch.float64: TOLERANCE[torch.float32]}):
        return next(mismatches(got, want, exact=False), None)


def check(program, target):
    """What is wrong, or None. A program that PyTorch's own tracer gets wrong says nothing about us."""

    def attempt(**compile_arguments):
        try:
            return first_difference(program, **compile_arguments)
        except Exception as error:
            return f"{type(error).__name__}: {str(error)[:1500]}"

    problem = attempt(backend="fuser", options={"target": target})
    return problem if problem and not attempt(backend="aot_eager") else None
