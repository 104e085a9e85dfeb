"""Random programs that are a few convolutions, with the work that models put between them.

All numbers are small and whole, and most weights are 0. So every sum is exact in any order and in every type.
"""

import math
import random

import torch
from differential.programs import SCOPE, Line, Program, copied

CHANNELS = (1, 2, 3, 4, 8, 16, 24, 32, 32, 48, 64, 72, 130)
SIDES = {1: (1, 5, 16, 37, 400), 2: (1, 2, 4, 7, 8, 13, 24), 3: (1, 3, 4, 6)}
DTYPES = (torch.float32,) * 7 + (torch.float64, torch.bfloat16, torch.float16)
AFTERWARDS = (
    "{y}.relu()", "{y} + {x}", "torch.cat([{y}, {x}], 1)", "{y}.flip(-1)", "{y}[:, 1:]", "{y}.transpose(-1, 2)",
    "F.max_pool{n}d({y}, 2, ceil_mode=True)", "{y} * {y}.amax(tuple(range(2, {n} + 2)), True)", "F.pad({y}, (1, 2))",
    "F.pixel_shuffle({y}, 2)", "F.pixel_unshuffle({y}, 2)", "{y}.chunk(2, 1)[0] * {y}.chunk(2, 1)[1]",
    "torch.cat({y}.chunk(2, 1)[::-1], 1) - {y}", "F.channel_shuffle({y}, 2)", "{y}.contiguous()", "{y}.sort().values",
    "F.pad({y}, (2, 0, 1, -1))", "F.pad({y}, (0, 1) * {n})", "F.pad({y}, (1, 1), value=1)", "{y}", "{y}",
)  # fmt: skip


def _numbers(rng, shape, dtype, share=1.0):
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    is_kept = torch.rand(shape, generator=generator) < share
    x = (torch.randint(-1, 2, shape, generator=generator) * is_kept).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if len(shape) > 2 and rng.random() < 0.3 else x


def _image(rng, shape, dtype, has_faults):
    """It may be part of a larger tensor. Its faults are a few infinities and NaN."""
    step, margin = rng.choice(((1, 0), (1, 0), (1, 0), (1, 1), (2, 0)))
    x = _numbers(rng, [shape[0], shape[1] + margin, *shape[2:-1], shape[-1] * step + margin], dtype)
    x = x[:, margin:, ..., margin::step]
    for _ in range(2 * (has_faults and x.numel() > 0)):
        x[tuple(map(rng.randrange, x.shape))] = rng.choice((math.inf, -math.inf, math.nan))
    return x


def _convolution(rng, name, x, weights):
    """An expression that convolves `x`. Its weights are added to `weights`."""
    rank, channels, is_transposed = x.dim() - 2, x.shape[1], rng.random() < 0.2
    groups = rng.choice([1, 1, 1, 1, channels, math.gcd(channels, 4)])
    made = rng.choice((1, 1, 2, 5)) * groups if groups == channels else rng.choice((channels, *CHANNELS))
    made = max(made // groups, 1) * groups

    def each(*choices):
        return [rng.choice(choices)] * rank if rng.random() < 0.7 else [rng.choice(choices) for _ in range(rank)]

    taps, settings = each(3), {"padding": each(0, 1, 1, 2), "groups": groups}
    if rng.random() < 0.6:
        taps, settings = each(1, 1, 2, 3, 4, 5), settings | {"stride": each(1, 1, 2, 3), "dilation": each(1, 1, 1, 2)}
    if is_transposed:
        settings["output_padding"] = [rng.randrange(step) for step in settings.get("stride", [1] * rank)]
    shape = [channels, made // groups] if is_transposed else [made, channels // groups]
    terms, names = channels // groups * math.prod(taps), [f"w{len(weights)}", f"b{len(weights)}"]
    found = _numbers(rng, shape + taps, x.dtype, 8 / terms), _numbers(rng, [made], x.dtype)
    weights |= {name: torch.nn.Parameter(each, requires_grad=False) for name, each in zip(names, found)}
    arguments = [name, *names[: rng.choice((1, 2))], *(f"{key}={value}" for key, value in settings.items())]
    return f"F.conv{'_transpose' * is_transposed}{rank}d({', '.join(arguments)})"


def generate(rng):
    rank, dtype, trains = rng.choice((1, 2, 2, 2, 2, 3)), rng.choice(DTYPES), rng.random() < 0.15
    way = rng.choice(("static", "static", "default", "dynamic", "export"))
    batch, channels = rng.choice((1, 1, 2, 3) * 5 + (0,)), rng.choice(CHANNELS)
    plane = [rng.choice(SIDES[rank]) for _ in range(rank)]
    trains, calls = trains and way != "export" and dtype.itemsize > 2, []
    has_faults, seed = not trains and rng.random() < 0.25, rng.random()  # An export keeps to its example's layout.
    for more in (0,) if way == "static" else (0, rng.choice((1, 4))):
        shape = [size + more * (size > 1) for size in (batch, *plane)]
        image = _image(random.Random(seed), [shape[0], channels, *shape[1:]], dtype, has_faults)
        calls.append({"x0": image.requires_grad_(trains)})
    weights, lines, values = {}, [], [copied(call) for call in calls]

    def add(expression):
        """Returns the new line's name, or None if eager refuses it or it comes to nothing."""
        try:
            results = [eval(expression, SCOPE | weights | each) for each in values]
        except (RuntimeError, IndexError):
            return None
        if batch == 0 and "pixel_" in expression:  # Eager's pixel_unshuffle then returns its operand's shape.
            return None
        if not all(math.prod(each.shape[1:]) > 0 and each.numel() < 200_000 for each in results):
            return None
        lines.append(Line(name := f"v{len(lines)}", expression))
        for each, result in zip(values, results):
            each[name] = result
        return name

    x = "x0"
    for _ in range(rng.randint(1, 3)):
        branches = [_convolution(rng, x, values[0][x], weights) for _ in range(rng.choice((1, 1, 2)))]
        if y := add(" + ".join(branches)) or add(branches[0]):
            y = add(f"{y}.clamp(-2, 2)") if rng.random() < 0.7 or dtype.itemsize == 2 or len(lines) > 2 else y
            x = add(rng.choice(AFTERWARDS).format(y=y, x=x, n=rank)) or y
    if not lines:
        return generate(rng)
    names = [line.name for line in lines]
    options = {"products": "generated", **({"freeze": True} if not trains and rng.random() < 0.5 else {})}
    outputs = tuple(dict.fromkeys([x, rng.choice([x, x, *names])]))
    return Program(calls, tuple(lines), outputs, way, options, unsigned=frozenset(names), weights=weights)
