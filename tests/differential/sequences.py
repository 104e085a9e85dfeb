"""Random programs of sorts, scans with a combining function, recurrent layers and grouped products, in float64.

Inputs are multiples of a quarter, so ties abound and most arithmetic is exact. No sort follows a step that rounds.
"""

import torch
from differential.programs import SCOPE, Line, Program, copied

SIZES = (1, 2, 3, 4, 5, 8, 16, 17, 40)
PLAIN = (
    "{x} + {y}", "{x} * 2", "{x}.relu()", "{x}.flip({d})", "{x}.transpose({d}, {e})", "{x} - {x}.amax({d}, True)",
    "{x}.sum({d}, True)", "{x}.cumsum({d})", "torch.cat([{x}, {y}], {d})", "{x}[:, 1:]", "{x}.clamp(-2, 2) * {y}",
    "{x}.flatten(1)[:, None]", "{x} + {x}.sum({d}, True)", "F.pad({x}, (1, 2))", "({x} * {y}).sum({d})[None]",
)  # fmt: skip
SORTS = (
    "{x}.sort(dim={d}, descending={down}, stable=True)[0]", "{x}.sort(dim={d}, stable=True)[1].double()",
    "{y}.gather({d}, {x}.argsort(dim={d}, stable=True, descending={down}))", "{t}.sort({d}, {down})[1] + {x}",
    "{t}.topk({k}, {d}, {down})[0]", "{t}.topk({k}, {d}, {down})[0]", "{y}.gather({d}, {t}.topk({k}, {d}, {down})[1])",
    "sum({t}.topk({k}, {d}, {down}))", "{x}.detach().bfloat16().topk({k}, {d})[0].double()",
)  # fmt: skip
SCANS = (
    "scan(affine, ({y}.sign(), {x}), {d}, {down})[1]", "scan(torch.add, {x}, {d}, {down})",
    "scan(segmented, ({x}, {y} > 1), {d}, {down})[0]",
    "sum(scan(affine, ({x}.sum({e}, True).sign(), {x}), {d}, {down}))",
    "scan(affine, ({y}.detach().long() % 3 - 1, {x}.detach().long()), {d}, {down})[1].double()",
    "(scan(affine, ({x}.sign()[..., None] * w0[0, 0].sign(), {x}[..., None] * w0[0, 1]), {d}, {down})[1]"
    " * w0[1, 0]).sum(-1)",
    "scan(affine, ({y}.sign(), {x}), {d}, {down})[1].amax({e}, True)",
)  # fmt: skip
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _quarters(generator, *shape):
    return torch.randint(-8, 9, shape, generator=generator, dtype=torch.float64) / 4


def generate(rng, for_a_gpu):
    """A GPU orders equal values in its own way, where eager leaves that open."""
    way, generator = rng.choice(("static", "static", "default", "default", "export")), torch.Generator()
    generator.manual_seed(rng.getrandbits(32))
    shape, trains, calls = [rng.choice(SIZES) for _ in range(3)], way != "export" and rng.random() < 0.4, []
    shape[rng.randrange(3)] = rng.choice((*SIZES, 100, 300, 1100))
    shape, order = [min(size, 5) if max(shape) > 200 > size else size for size in shape], rng.sample(range(3), 3)
    for more in (0,) if way == "static" else (0, rng.choice((1, 4))):
        sizes = [size + more * (size > 1) for size in shape]
        laid_out = _quarters(generator, *(sizes[d] for d in order)).permute([order.index(d) for d in range(3)])
        calls.append({"x0": _quarters(generator, *sizes).requires_grad_(trains), "x1": laid_out.requires_grad_(trains)})
    kind, width = rng.choice(list(GATES)), rng.choice((2, 5, 16, 33))
    gates = GATES[kind] * width
    made = [_quarters(generator, rng.choice((2, 5)), rng.choice((4, 32)), rng.choice((4, 16, 36))).float()]
    made += [_quarters(generator, *each) / 16 for each in ((gates, width), (gates, width), (gates,), (gates,))]
    weights = {f"w{number}": torch.nn.Parameter(each, requires_grad=False) for number, each in enumerate(made)}
    lines, values = [], [copied(call) for call in calls]

    def add(template):
        names, d = list(values[0]), rng.randrange(3)
        x, y = names[-1], rng.choice(names)
        tied = f"untied({x}, {d})" if for_a_gpu else x
        fields = {"d": d, "e": rng.randrange(3), "k": rng.choice((1, 2, 3, 9)), "down": rng.random() < 0.4}
        expression = template.format(x=x, y=y, t=tied, **fields)
        try:
            results = [eval(expression, SCOPE | weights | each) for each in values]
        except (RuntimeError, IndexError, ValueError):
            return
        if all(each.dim() == 3 and 0 < each.numel() < 100_000 and each.abs().max() < 1e4 for each in results):
            lines.append(Line(name := f"v{len(lines)}", expression))
            for each, result in zip(values, results):
                each[name] = result

    for _ in range(rng.randint(2, 6)):
        add(rng.choice(rng.choice((PLAIN, PLAIN, PLAIN, SORTS, SORTS, SCANS, SCANS))))
    if (draw := rng.random()) < 0.3:
        add(
            f"recurrent({kind!r}, {{x}}, [w1, w2, w3, w4], {rng.random() < 0.4}, {{down}})"
            if draw < 0.17
            else "experts({x}, w0)"
        )
    if not lines:
        return generate(rng, for_a_gpu)
    names = [line.name for line in lines]
    outputs, rounded = tuple(dict.fromkeys([names[-1], rng.choice(names)])), frozenset(names)
    return Program(calls, tuple(lines), outputs, way, {}, rounded, frozenset(names), weights)
