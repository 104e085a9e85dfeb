"""Write random programs whose right answer is not a matter of rounding.

Inputs are small multiples of a quarter, so most arithmetic is exact and ties are common. The writer runs each line in
eager, and keeps track of which memory is still exact. An op that jumps, such as a comparison, is given only that.
"""

from enum import Flag, auto

import torch
from differential.programs import SCOPE, Line, Program, copied, make_calls, names_in, run_lines

MOST_ELEMENTS = 100_000
GRAIN, GREATEST = 256, 2048  # Sums of multiples of 1 / GRAIN that are no greater than this are exact in any order.
HALVES = (torch.float16, torch.bfloat16)


class Doubt(Flag):
    """How a correct result may differ from eager's."""

    NONE = 0
    SIGN = auto()  # of a zero: which of two equal elements an extremum gives is not defined
    ROUNDING = auto()
    HALF = auto()  # Eager has rounded it to 16 bits and a kernel need not have, so nothing more is made of it.


class Rejected(Exception):
    pass


class Writer:
    """Each method that takes `x` gives an expression about that variable, and the doubt that it adds."""

    def __init__(self, rng, calls):
        self.rng, self.calls, self.lines = rng, calls, []
        self.runs = [copied(call) for call in calls]
        self.doubts = dict.fromkeys(calls[0], Doubt.NONE)
        self.trains = any(t.requires_grad for t in calls[0].values())

    def __getitem__(self, name):
        return self.runs[0][name]

    def axis(self, x):
        return self.rng.randrange(-self[x].dim(), self[x].dim()) if self[x].dim() else 0

    def other(self):
        return self.rng.choice(list(self.doubts))

    def without(self, doubt, *names):
        if any(self.doubts[name] & doubt for name in names):
            raise Rejected
        return names[0]

    def exactly(self, *names):
        return self.without(Doubt.ROUNDING, *names)

    def kinked(self, x):
        """For an op that is continuous, but whose gradient is not."""
        return self.exactly(x) if self.trains else x

    def places(self, x, d, shape):
        return f"indices({shape}, {x}.shape[{d}], {self.rng.choice((1, 3, 7))})"

    def view(self, x):
        rng, d, e = self.rng, self.axis(x), self.axis(x)
        factor = rng.choice([k for k in (1, 2, 3, 4) if self[x].shape[d] % k == 0])
        bounds = ":".join(str(rng.choice(("", "", 1, 2, -1, -3, 4))) for _ in range(2)) + rng.choice(("", "", ":2"))
        options = (
            f"{x}.transpose({d}, {e})", f"{x}.unsqueeze({d})", f"{x}.flatten({d})", f"{x}.reshape(-1)",
            f"{x}.unflatten({d}, ({factor}, -1))", f"{x}.unflatten({d}, (-1, {factor}))", f"{x}.reshape({factor}, -1)",
            f"{x}[..., {bounds}]", f"{x}[{bounds}]", f"{x}.select({d}, {rng.choice((0, -1))})", f"{x}.squeeze({d})",
            f"{x}.chunk(2, {d})[-1]", f"{x}.unsqueeze(0).expand(3, *{x}.shape)", f"{x}.unfold({d}, 2, {factor})",
            f"{x}.diagonal({factor - 2}, {d}, {e})", f"{x}.movedim({d}, {e})",
        )  # fmt: skip
        return rng.choice(options), Doubt.NONE

    def move(self, x):
        rng, d, y = self.rng, self.axis(x), self.other()
        options = (
            f"{x}.flip({d})", f"{x}.roll({rng.choice((1, -2, 4))}, {d})", f"{x}.contiguous()", f"{x}.clone()",
            f"torch.cat([{x}, {y}], {d})", f"torch.cat([{x} * 2, {x}], {d})", f"torch.stack([{x}, {x} + 1], {d})",
            f"torch.cat({x}.chunk(2, {d})[::-1], {d})", f"{x}.repeat_interleave(2, {d})", f"{x}.tril()",
            f"F.pad({x}, ({rng.randrange(-1, 4)}, {rng.choice((0, 1, 8))}), value=1)", f"F.pad({x}, (0, 0, 1, 2))",
            f"F.pad({x}, (1, 2), '{rng.choice(('reflect', 'replicate', 'circular'))}')",
            f"F.interpolate({x}, scale_factor={rng.choice((2, 3, 0.5))})",
        )  # fmt: skip
        return rng.choice(options), Doubt.NONE

    def gather(self, x):
        d = self.axis(x)
        options = (
            f"{x}.index_select({d}, {self.places(x, d, [5])})", f"{x}.gather({d}, {self.places(x, d, f'{x}.shape')})",
            f"{x}[{self.places(x, 0, [2, 3])} - 1]", f"{x}[..., {self.places(x, -1, [4])}]",
            f"{x}.gather({d}, {self.exactly(x)}.argmax({d}, True))", f"F.embedding({self.places(x, 0, [3, 2])}, {x})",
        )  # fmt: skip
        return self.rng.choice(options), Doubt.NONE

    def scatter(self, x):
        """Where places repeat, the order of writing does not matter."""
        rng, d, y = self.rng, self.axis(x), self.exactly(self.other(), x)
        source = rng.choice((x, f"{y}.expand_as({x})", f"{x}.flip({d})"))
        each, line = self.places(x, d, f"{x}.shape"), self.places(x, d, f"[{x}.shape[{d}]]")
        rows, reduction = self.places(x, 0, f"[len({x})]"), rng.choice(("sum", "amax", "amin"))
        options = (
            f"{x}.scatter_add({d}, {each}, {source})", f"{x}.index_add({d}, {line}, {source})",
            f"{x}.scatter({d}, {each}, 1)", f"{x}.index_fill({d}, {line}, 1)", f"{x}.index_put([{rows}], {y}, True)",
            f"{x}.scatter_reduce({d}, {each}, {source}, '{reduction}', include_self={rng.random() < 0.5})",
            f"{x}.index_copy({d}, torch.arange({x}.shape[{d}]).roll(1), {source})",
            f"torch.zeros_like({x}).scatter({d}, {x}.argmin({d}, True), {source})",
        )  # fmt: skip
        return rng.choice(options), Doubt.SIGN

    def scan(self, x):
        d = self.axis(self.exactly(x))
        options = (
            f"{x}.cumsum({d})", f"{x}.cumsum({d})", f"{x}.sign().cumprod({d})", f"{x}.cummax({d})[0]",
            f"{x}.cummin({d})[1]", f"{x}.flip({d}).cumsum({d}).flip({d})",
        )  # fmt: skip
        return self.rng.choice(options), Doubt.SIGN

    def arithmetic(self, x):
        y = self.rng.choice([self.other(), self.other(), self.rng.choice(("0", "1", "2", "0.5", "-1", "0.0"))])
        options = (f"{x} + {y}", f"{x} - {y}", f"{x} * {y}", f"{x} * {y}", f"{y} - {x}", f"-{x}", f"{x} / 4")
        return self.rng.choice(options), Doubt.NONE

    def extreme(self, x):
        y = self.kinked(self.other())
        options = (
            f"{self.kinked(x)}.abs()", f"{x}.relu()", f"{x}.clamp(-1, 1)", f"torch.maximum({x}, {y})",
            f"F.max_pool2d({x}, 3, 2, 1)", f"{x}.nan_to_num(1, 2, -2)",
        )  # fmt: skip
        return self.rng.choice(options), Doubt.SIGN

    def smooth(self, x):
        d = self.axis(x)
        options = (
            f"{x}.tanh()", f"F.silu({x})", f"{x}.softmax({d})", f"{x}.log_softmax({d})", f"{x}.mean({d}, True)",
            f"F.layer_norm({x}, {x}.shape[-1:], eps=0.5)", f"{x}.var({d}, correction=0)", f"{x}.logsumexp({d})",
            f"{x} - {x}.mean({d}, True)", f"F.avg_pool2d({x}, 2)", f"{x}.sigmoid()", f"{x}.logcumsumexp({d})",
            f"F.rms_norm({x}, {x}.shape[-1:], eps=0.5)", f"F.adaptive_avg_pool1d({x}, 3)",
        )  # fmt: skip
        return self.rng.choice(options), Doubt.ROUNDING | Doubt.SIGN

    def jump(self, x):
        y, d = self.exactly(self.other(), x), self.axis(x)
        options = (
            f"torch.where({x} > 0, {x}, {y})", f"{x} == {y}", f"{x}.argmin({d})", f"{x}.argmax()", f"{x}.float()",
            f"{x}.double()", f"{x}.bool()", f"{x}.any({d})", f"{x}.max({d}, True)[1]", f"{x}.bfloat16()",
            f"{x}.masked_fill({y} < 0, 1)", f"{x}.floor()", f"{x} == {x}.amax({d}, True)",
            f"{x}.detach().nan_to_num(0, 0, 0).long().to(torch.{self.rng.choice(('int8', 'uint8', 'int32'))})",
        )  # fmt: skip
        return self.rng.choice(options), Doubt.NONE

    def divide(self, x):
        """These show a zero's sign."""
        y = self.without(~Doubt.NONE, self.other(), x)
        signed = f"{x}.masked_fill({x}.isnan(), 1)"  # Eager's own loops disagree on the sign of a NaN.
        quotient = f"{x}.detach() // {y}.detach()"
        options = (quotient, f"{x} % 3", f"{signed}.signbit()", f"{y}.copysign({signed})", f"1 / {x} > 0")
        return self.rng.choice(options), Doubt.NONE

    def reduce(self, x):
        rank, kind = self[x].dim(), self.rng.choice(("sum", "sum", "amax", "amin"))
        # Rounding errors may add up where the values cancel.
        axes = self.rng.sample(range(rank), self.rng.randint(min(rank, 1), rank))
        operand = self.exactly(x) if kind == "sum" else self.kinked(x)
        return f"{operand}.{kind}({axes}, {self.rng.random() < 0.7})", Doubt.NONE if kind == "sum" else Doubt.SIGN

    def cross(self, x):
        """Reductions along two axes, which may share a kernel."""
        d, e, kind = self.axis(self.exactly(x)), self.axis(x), self.rng.choice(("sum", "amax"))
        first = self.rng.choice((f"{x}.sum({d}, True)", f"({x} - {x}.amax({d}, True))"))
        return f"{first} + {x}.{kind}({e}, True)", Doubt.SIGN

    def library(self, x):
        options = (f"{self.exactly(x)}.sort(dim={self.axis(x)}, stable=True)[0]", f"{x} @ {x}.mT")
        return self.rng.choice(options), Doubt.SIGN

    def mutate(self, x):
        t, y, d = self[x], self.exactly(self.other(), x), self.axis(x)
        needed = sorted((stride, size) for size, stride in zip(t.shape, t.stride()) if size > 1)
        if any(b[0] < a[0] * a[1] for a, b in zip([(1, 1), *needed], needed)):
            raise Rejected  # It overlaps itself.
        source = f"{y}.clone()" if self[y].untyped_storage() is t.untyped_storage() else y
        options = (
            f"{x}.add_(1)", f"{x}.copy_({source})", f"{x}.copy_({x}.flip({d}))", f"{x}.neg_()", f"{x}.mul_({source})",
            f"{x}.masked_fill_({y} > 0, 1)", f"{x}.sub_({x}.sum({d}, True))", f"{x}.copy_({x}.roll(1, {d}))",
            f"{x}.index_add_({d}, {self.places(x, d, f'[{x}.shape[{d}]]')}, {x}.abs() + 1)", f"{x}.cumsum_({d})",
            f"{x}.index_put_([torch.arange(len({x})).flip(0)], {x}.clone())", f"{x}.zero_()",
        )  # fmt: skip
        expression = self.rng.choice(options)
        if f".copy_({source})" in expression and self[y].dtype != t.dtype:
            raise Rejected  # The conversion may be undefined.
        return expression, Doubt.SIGN if "cumsum" in expression else Doubt.NONE

    def add_line(self):
        kinds = [self.view] * 6 + [self.arithmetic] * 4 + [self.move, self.reduce, self.mutate] * 3
        kinds += [self.smooth, self.jump, self.scatter] * 2 + [self.cross]
        write = self.rng.choice([*kinds, self.gather, self.scan, self.extreme, self.divide, self.library])
        x = self.rng.choice([*self.doubts, *list(self.doubts)[-2:] * 3])
        try:
            expression, doubt = write(x)
            self.without(Doubt.HALF, *names_in(expression))
            line = Line(f"v{len(self.lines)}", expression, write == self.mutate)
            runs = [self.extended(call, run, line) for call, run in zip(self.calls, self.runs)]
            for name in names_in(expression):
                doubt |= self.doubts[name]
            for before, after in zip(self.runs, runs):
                doubt |= _rounding(expression, before, after[line.name], doubt)
        except (Rejected, RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            return
        if not (line.writes and doubt & Doubt.ROUNDING):
            self.runs, self.lines = runs, [*self.lines, line]
            memory = self[line.name].untyped_storage()
            for name in (name for name in self.runs[0] if self[name].untyped_storage() is memory):
                self.doubts[name] = self.doubts.get(name, Doubt.NONE) | doubt

    def extended(self, call, run, line):
        """A write is tried on a new run, as it cannot be undone, and must leave every gradient computable."""
        run = run_lines([*self.lines, line], copied(call)) if line.writes else run_lines([line], dict(run))
        roots = [t for name, t in run.items() if t.requires_grad and (line.writes or name == line.name)]
        torch.autograd.backward(roots, [torch.ones_like(t) for t in roots], retain_graph=True)
        return run


def _rounding(expression, operands, value, doubt):
    if value.numel() > MOST_ELEMENTS:
        raise Rejected
    if not value.is_floating_point():
        return Doubt.NONE
    wide = {name: operands[name].detach() for name in names_in(expression)}
    wide = {name: t.double().clone() if t.is_floating_point() else t.clone() for name, t in wide.items()}
    truth, value = eval(expression, dict(SCOPE), wide).double(), value.detach()
    error, size = (truth - value).nan_to_num(0, 1, 1).abs(), truth.abs().nan_to_num(0, 0, 0)
    if not (doubt & Doubt.ROUNDING or error.any() or (size * GRAIN).frac().any() or (size > GREATEST).any()):
        return Doubt.NONE
    is_half = value.dtype in HALVES
    # Later lines would magnify a large value's error. Eager's own error shows where an op is ill-conditioned.
    if (size > 30).any() or (error > (1e-4 + 8e-3 * size if is_half else 1e-6 + 1e-5 * size)).any():
        raise Rejected
    return Doubt.ROUNDING | Doubt.SIGN | (Doubt.HALF if is_half else Doubt.NONE)


def generate(rng):
    dynamic = rng.random() < 0.25
    writer = Writer(rng, make_calls(rng, 2 if dynamic and rng.random() < 0.5 else 1))
    for _ in range(rng.randint(3, 16)):
        writer.add_line()
    names, used = list(writer.doubts), {name for line in writer.lines for name in names_in(line.expression)}
    outputs = dict.fromkeys([*[name for name in names if name not in used][-4:], names[-1], rng.choice(names)])
    rounded, unsigned = (
        frozenset(name for name in names if writer.doubts[name] & each) for each in (Doubt.ROUNDING, Doubt.SIGN)
    )
    options = {"eager_rounding": True} if rng.random() < 0.1 else {}
    return Program(writer.calls, tuple(writer.lines), tuple(outputs), dynamic, options, rounded, unsigned)
