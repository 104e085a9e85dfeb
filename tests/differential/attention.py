"""Random programs that are one attention each, in any spelling, with hostile values and strides.

They have a verdict of their own, for the one difference that is allowed: NaN or infinity in a hidden key or value
reaches eager's results as 0 times NaN, and a kernel that skips its tile leaves it out.
"""

import functools
import math
from dataclasses import replace

import torch
from comparison import MISPLACED, first_difference, fresh_memory_is_nan, mismatch, observed
from differential.programs import Line, Program
from differential.verdict import Verdict, compiled
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

LENGTHS, WIDTHS = (0, 1, 1, 2, 7, 16, 33, 33, 64, 70, 70, 130, 130, 200, 300), (1, 3, 8, 16, 16, 24, 32, 40, 64, 64)
DTYPES = (torch.float32,) * 6 + (torch.float64, torch.bfloat16, torch.bfloat16, torch.float16)
TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}

# Each is true where a key is hidden. `i` and `j` are positions, and the other names are inputs.
MASKS = (
    "j > i", "j >= i", "j > i + (k.shape[2] - q.shape[2])", "(j > i) | (i - j >= 20)", "(i - j).abs() > 9",
    "torch.ones(q.shape[2], k.shape[2]).tril() == 0", "torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)",
    "j >= lengths", "(j > i) | (j >= lengths)", "padding", "padding | (j > i)", "i // 24 != j // 24", "scattered",
)  # fmt: skip
FILLS = ("-torch.inf",) * 3 + ("{least}",) * 2 + ("-1e4", "-30.0")
HIDINGS = (
    "s.masked_fill(hidden, {0})",
    "torch.where(~hidden, s, {0})",
    "s + torch.zeros_like(hidden, dtype=s.dtype).masked_fill(hidden, {0})",
    "s + added",
)
SCORES = (
    "q @ k.mT * 0.25",
    "(q * q.shape[-1] ** -0.5) @ k.mT",
    "(k @ q.mT).mT / 4",
    "torch.einsum('bhqd,bhkd->bhqk', q, k) / 4",
    "torch.einsum('bhqd,bhkd->kbqh', q, k).permute(1, 3, 2, 0) / 4",
    "torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2]) / 4",
    "torch.baddbmm(q.new_zeros(()), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=0.25).unflatten(0, q.shape[:2])",
)
CHANGES = (
    "3 * (s / 3).tanh()", "s - table[0, :, None, None] * (i - j).abs() / 16", "s * table[1, :, None, None]",
    "s + F.embedding((i - j).clamp(-4, 3) + 4, table).permute(2, 0, 1)", "s + bias", "s + bias[:, :1]",
)  # fmt: skip
SOFTMAXES = (
    "s.softmax(-1)", "s.softmax(-1)", "F.softmax(s, -1, dtype=torch.float32).to(v.dtype)", "s.mT.softmax(-2).mT",
    "(s - s.amax(-1, keepdim=True).detach()).exp(); s / s.sum(-1, keepdim=True)",
    "(s - s.amax(-1, keepdim=True)).softmax(-1)", "(s - s.logsumexp(-1, keepdim=True)).exp()",
    "s.log_softmax(-1).exp()",
    "torch.cat([s, table[2, :, None, None].expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1]",
    "s.softmax(-1) * (j % 5 != 1) * 1.25", "s.sigmoid() / 8", "s.relu().square() / 64",
)  # fmt: skip
MIXES = (
    "s @ v", "s @ v", "(v.mT @ s.mT).mT", "torch.einsum('bhqk,bhkd->bqhd', s, v)", "(s @ v).transpose(1, 2).flatten(2)",
    "torch.bmm(s.flatten(0, 1), v.flatten(0, 1))",
)  # fmt: skip
REPEATS = (
    "{0}.repeat_interleave({1}, 1)",
    "{0}[:, :, None].expand(-1, -1, {1}, -1, -1).flatten(1, 2)",
    "{0}.repeat(1, {1}, 1, 1)",
)
FLEX_SCORES = (
    "None", "lambda s, b, h, i, j: 3 * (s / 3).tanh()", "lambda s, b, h, i, j: s + bias[h, i, j]",
    "lambda s, b, h, i, j: s + table[(i - j).clamp(-4, 3), h]",
)  # fmt: skip
FLEX_MASKS = ("j <= i", "(j < i) & (i - j < 20)", "~padding[b, 0, 0, j]", "i // 24 == j // 24")


class AttentionProgram(Program):
    def function(self):
        function = super().function()
        function.__globals__.update(flex_attention=flex_attention, create_block_mask=create_block_mask)
        return function


def _written_out(rng, group, hidden, fill):
    repeat = rng.choice(REPEATS)
    lines = [(name, repeat.format(name, group)) for name in "kv" if group > 1]
    steps = [rng.choice(SCORES), *rng.sample(CHANGES, rng.choice((0, 0, 1, 1, 2)))]
    steps += [rng.choice(HIDINGS).format(fill)] * hidden + rng.choice(SOFTMAXES).split("; ") + [rng.choice(MIXES)]
    return lines + [("s", step) for step in steps]


def _library(rng, group, hidden):
    mask = rng.choice(("~hidden", "added")) if hidden else rng.choice(("None", "is_causal=True", "bias"))
    how = f"{mask}, scale={rng.choice((None, 0.25))}, enable_gqa={group > 1}"
    return [("s", f"F.scaled_dot_product_attention(q, k, v, {how})")]


def _flex(rng, group):
    sizes = f"q.shape[0], None, q.shape[2], k.shape[2], 'cpu', {rng.choice((16, 128))}"
    mask = rng.choice(("None", f"create_block_mask(lambda b, h, i, j: {rng.choice(FLEX_MASKS)}, {sizes})"))
    return [("s", f"flex_attention(q, k, v, {rng.choice(FLEX_SCORES)}, {mask}, enable_gqa={group > 1})")]


def _layout(rng):
    """A function that lays a tensor out: perhaps permuted, with gaps, or off its alignment."""
    order = rng.choice(((0, 1, 2, 3), (0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)))
    step, gap, offset = rng.choice((1,) * 7 + (2,)), rng.choice((0, 0, 0, 3, 16)), rng.choice((0, 0, 0, 1))

    def laid_out(x):
        *outer, inner = x.permute(order).shape
        memory = x.new_full((math.prod(outer) * (inner * step + gap) + offset,), math.nan)[offset:]
        view = memory.view(*outer, inner * step + gap)[..., : inner * step : step]
        return view.permute([order.index(dim) for dim in range(4)]).copy_(x)

    return laid_out


def generate(rng):
    kind = rng.choice(("written out",) * 7 + ("library",) * 2 + ("flex",))
    way = rng.choice(("static",) * 5 + ("default",) * 4 + ("dynamic",)) if kind != "flex" else "static"
    trains, dtype = kind != "flex" and rng.random() < 0.4, rng.choice(DTYPES)
    batch, shared, group = rng.choice((1, 2, 3)), rng.choice((1, 2, 3)), rng.choice((1, 1, 1, 2, 4))
    queries, width = rng.choice(LENGTHS[kind == "flex" :]), rng.choice(WIDTHS)
    keys, wide = rng.choice((queries, rng.choice(LENGTHS[1:]))), rng.choice((width, width, rng.choice(WIDTHS)))
    is_hidden, fill = rng.random() < 0.75, rng.choice(FILLS).format(least=torch.finfo(dtype).min)

    positions = [("i", "torch.arange(q.shape[2])[:, None]"), ("j", "torch.arange(k.shape[2])")]
    positions.append(("hidden", rng.choice(MASKS)))
    if kind == "written out":
        body = _written_out(rng, group, is_hidden, fill)
    else:
        body = _library(rng, group, is_hidden) if kind == "library" else _flex(rng, group)
    lines = tuple(Line(*each) for each in (*positions, *body))

    layouts, generator = [_layout(rng) for _ in "qkv"], torch.Generator().manual_seed(rng.randrange(1000))
    victim, poison = rng.choice("qkkvv----"), rng.choice((math.nan, math.inf, -math.inf, 2e4))
    frozen = rng.choice(("", "", "", "q", "k", "v"))

    def call(queries, keys):
        def numbers(*shape):
            return (torch.randint(-8, 9, shape, generator=generator) / 8).to(dtype)

        heads = shared * group
        shapes = (batch, heads, queries, width), (batch, shared, keys, width), (batch, shared, keys, wide)
        found = {name: layout(numbers(*shape)) for name, layout, shape in zip("qkv", layouts, shapes)}
        if victim in found and found[victim].numel():
            found[victim][0, -1, rng.choice((-1, -1, found[victim].shape[2] // 2)), 0] = poison
        found |= {"table": numbers(8, heads), "bias": numbers(heads, queries, keys)}
        for name, each in found.items():
            each.requires_grad_(trains and name != frozen)
        lengths = torch.randint(keys + 1, (batch, 1, 1, 1), generator=generator)
        found |= {"lengths": lengths, "padding": torch.arange(keys) >= lengths}
        found["scattered"] = torch.rand(batch, 1, queries, keys, generator=generator) < 0.9
        scope = {"torch": torch, **found}
        for name, expression in positions:
            scope[name] = eval(expression, scope)
        hidden = scope["hidden"].expand(batch, 1, queries, keys)
        return found | {"added": torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, eval(fill))}

    grown = [size + 37 if size > 1 else size for size in (queries, keys)]
    calls = [call(queries, keys), call(*grown)] if way != "static" else [call(queries, keys)]
    program = AttentionProgram(calls, lines, ("s",), way, {"products": "generated"})
    try:
        _observed(program.function(), program)
    except (RuntimeError, IndexError):  # Eager refuses it, as it does a maximum of nothing.
        return generate(rng)
    return program


def _observed(function, program):
    calls = program.arguments()
    return observed(calls, [function(*call.values()) for call in calls])


def _changed(program, change, names):
    """What eager gives if `change` is applied to these inputs."""

    def changed(name, x):
        return change(x.detach()).requires_grad_(x.requires_grad) if name in names and x.is_floating_point() else x

    calls = [{name: changed(name, x) for name, x in call.items()} for call in program.calls]
    return _observed(program.function(), replace(program, calls=calls))


def _wrong_values(got, want, wide, cleaned):
    """`wide` is eager's in float64. `cleaned` are two more of eager's, with numbers in place of NaN and infinity.

    Where those two agree, the keys and values that were replaced are hidden.
    """
    if not want.is_floating_point() or not want.numel():
        return first_difference(got == want, got, want)
    tolerance = TOLERANCES[want.dtype]
    got, want, wide, first, second = (each.detach().double() for each in (got, want, wide, *cleaned))
    room = tolerance * max(first.abs().nan_to_num(0, 0, 0).max(), want.abs().nan_to_num(0, 0, 0).max(), 1) / 4
    room += 2 * (want - wide).abs().nan_to_num(0, 0, 0).max()

    def near(a, b):
        return (a - b).abs() <= room + tolerance * b.abs()

    skipped = ~want.isfinite() & (first == second) & near(got, first)
    return first_difference(
        near(got, want) | near(got, wide) | ~(got.isfinite() | want.isfinite()) | skipped, got, want
    )


def check(program, target):
    wanted, wide = _observed(program.function(), program), _changed(program, torch.Tensor.double, program.calls[0])
    cleaned = [_changed(program, lambda x, fill=fill: x.nan_to_num(fill, fill, fill), ("k", "v")) for fill in (0, 1)]
    torch.compiler.reset()
    try:
        with fresh_memory_is_nan():
            found = _observed(compiled(program, target), program)
    except Exception as error:
        return Verdict("raised", f"{type(error).__name__}: {' '.join(str(error).split())[:600]}")
    for got, want, *others in zip(found, wanted, wide, *cleaned):
        if problem := mismatch(got, want, functools.partial(_values_differ, others)):
            is_tracers = problem.startswith(MISPLACED) and _is_mispredicted(program)
            return Verdict("tracer" if is_tracers else "wrong", problem)
    return Verdict("ok")


def _values_differ(others, got, want, kind, position):
    """An input that the program does not use has no gradient in eager."""
    wide, *cleaned = (want if (its := getattr(each, kind)[position]) is None else its for each in others)
    return _wrong_values(got, want, wide, cleaned)


def _is_mispredicted(program):
    """Whether PyTorch's tracer alone gives other strides than eager."""
    torch.compiler.reset()
    pairs = zip(_observed(compiled(program, None), program), _observed(program.function(), program))
    return any(mismatch(got, want, lambda *_: None) for got, want in pairs)
