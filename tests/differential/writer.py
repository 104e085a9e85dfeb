"""Write random programs whose right answer is not a matter of rounding.

Inputs are small multiples of a quarter, so most arithmetic is exact and ties are common. The writer runs each line in
eager, and keeps track of which memory is still exact. An op that jumps, such as a comparison, is given only that.
"""

import re
from enum import Flag, auto

import torch
from differential import products
from differential.programs import RULER, SCOPE, Line, Program, copied, make_calls, names_in, run_lines

MOST_ELEMENTS, MOST_ROWS = 100_000, 300
GRAIN, GREATEST = 256, 2048  # Sums of multiples of 1 / GRAIN that are no greater than this are exact in any order.
HALVES = (torch.float16, torch.bfloat16)


class Doubt(Flag):
    """How a correct result may differ from eager's."""

    NONE = 0
    SIGN = auto()  # of a zero: which of two equal elements an extremum gives is not defined
    ROUNDING = auto()
    HALF = auto()  # Eager has rounded it to 16 bits and a kernel need not have, so nothing more is made of it.
    STEPPED = auto()  # No doubt: eager has rounded it, and so must a kernel.


class Rejected(Exception):
    pass


class Writer:
    """Each method that takes `x` gives an expression about that variable, and the doubt that it adds."""

    def __init__(self, rng, calls, way, products=3):
        """`products` is how likely a line is to be a matrix product, where a view has 6."""
        self.rng, self.calls, self.way, self.products, self.lines = rng, calls, way, products, []
        self.runs = [copied(call) for call in calls]
        self.doubts = {name: Doubt.NONE for name in calls[0] if name != RULER}
        self.trains = any(t.requires_grad for t in calls[0].values())

    def __getitem__(self, name):
        return self.runs[0][name]

    def axis(self, x):
        return self.rng.randrange(-self[x].dim(), self[x].dim()) if self[x].dim() else 0

    def other(self):
        return self.rng.choice(list(self.doubts))

    def without(self, doubt, *names):
        if any(self.doubts[name] & doubt for name in names if name != RULER):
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
            f"{x}.diagonal({factor - 2}, {d}, {e})", f"{x}.movedim({d}, {e})", f"{x}.detach()",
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

    def bound(self, x, d):
        """A sum or a difference of sizes."""
        n, size, other = f"len({RULER})", f"{x}.shape[{d}]", f"{x}.shape[{self.axis(x)}]"
        options = (
            n,
            n,
            f"-{n}",
            f"{n} - 1",
            f"{n} + 1",
            f"{size} - {n}",
            f"{other} - {n}",
            f"2 * {n} - 3",
            f"{n} // 2",
        )
        return self.rng.choice(options)

    def sized(self, x):
        """A view or a copy whose bounds are other sizes."""
        rng, d, n = self.rng, self.axis(x), f"len({RULER})"
        first, last = (f"({self.bound(x, dim)})" for dim in (0, -1))
        options = (
            f"{x}[..., {last}:]", f"{x}[..., :{last}]", f"{x}[{first}:]", f"{x}[:{first}]", f"{x}[..., {last}::2]",
            f"{x}[..., {last} : {self.bound(x, -1)}]", f"{x}.narrow({d}, {n} - 2, {x}.shape[{d}] - {n} + 2)",
            f"F.pad({x}, ({last}, 1))", f"F.pad({x}, (0, 1, {n}, 2 - {n}))", f"{x}.roll({last}, {d})",
            f"{x}.unfold({d}, {n} - 1, 2)", f"{x}.repeat_interleave({n}, {d})", f"{x}[..., ::{n}]",
            f"torch.cat([{x}[..., {last}:], {x}[..., :{n}]], -1)", f"{x}.tril({last})",
            f"F.pad({x}.flatten(), (0, -{x}.numel() % {n})).view(-1, {n})",
        )  # fmt: skip
        then = rng.choice(("", "", ".flatten()", ".flatten()", ".flatten(-2)", ".mT.flatten()", ".flip(-1).flatten()"))
        return rng.choice(options) + then, Doubt.NONE

    def chain(self, x):
        """Many reshapes, each of what the last has reordered."""
        rng, text = self.rng, f"{x}.flatten()"
        shapes = [
            f"{x}.shape[{self.axis(x)}], -1",
            f"-1, {x}.shape[{self.axis(x)}]",
            *["2, -1"] * (self[x].numel() % 2 == 0),
        ]
        for _ in range(rng.choice((2, 3, 4, 8))):
            step = rng.choice((".T", ".T", ".flip(1)", ".roll(1, 1)", ".T.neg()", ".flip(0).T"))
            text += f".reshape({rng.choice(shapes)}){step}.flatten()"
        return text, Doubt.NONE

    def from_data(self, x):
        """Sizes and numbers that only running it tells."""
        rng, y = self.rng, self.exactly(self.other(), x)
        least = rng.choice(("0", "1.5", "1.8", "9"))  # so that many are picked, or one, or none
        hits, count = f"({x}.flatten(1).amin(1) > {least} - 3)", f"({y} > {least}).sum().item()"
        options = (
            f"{x}[{x} > {least}]", f"({x} > {least}).nonzero()", f"{x}[{hits}]", f"{x}[{hits}.nonzero().squeeze()]",
            f"{x}[: {count}]", f"{x}[..., {count} :]", f"{x} * {y}.detach().flatten()[0].item()", f"{x} + {count} % 3",
            f"{x}[{x} > {least}].sum() + {x}", f"{x}[{x} == {x}.amax()][:1] + {x}[{x} > {least}]",
            f"({x} + 1 if (s := {y}.detach().sum().item()) != s or s > 1 else {x} - 1)",
            f"{x}.repeat_interleave(indices([len({x})], 3, 3), 0)", f"{x}.detach().nan_to_num(0, 0, 0).unique()",
        )  # fmt: skip
        if self.way == "export":
            raise Rejected
        return rng.choice(options), Doubt.SIGN

    def accumulate(self, x):
        """Steps in place that each round to 16 bits. So the result is eager's very number, though it is not exact."""
        rng, half = self.rng, self.rng.choice(HALVES)
        if self.trains or not self[self.exactly(x)].is_floating_point():
            raise Rejected
        like = f"{x}.to({half})"
        steps = (".mul_(1.0234375)", f".add_({like})", f".mul_({like})", f".sub_({like})", ".add_(48)", ".mul_(3)")
        return f"{like}.clone()" + "".join(rng.choices(steps, k=rng.randint(2, 5))), Doubt.STEPPED

    def pattern(self, x):
        """What the compiler rewrites."""
        rng, y = self.rng, self.exactly(self.other(), x)
        options = (
            *(f"attention({x}, {rng.choice((x, y))}, {hiding!r})" for hiding in ("", "added", "filled")),
            f"repeated_heads({x}, {rng.choice((1, 3))})", f"biased({x})", f"one_row({x}, {y})", f"convolutions({x})",
            f"head_loss({x}, {rng.choice(('mean', 'sum'))!r})",
        )  # fmt: skip
        if not self[x].is_floating_point() or not 2 <= self[x].dim() <= 4 or max(self[x].shape) > 200:
            raise Rejected
        return rng.choice(options), Doubt.ROUNDING | Doubt.SIGN

    def transform(self, x):
        rng = self.rng
        body, doubt = rng.choice((self.pattern, self.smooth, self.arithmetic, self.sized, self.reduce))(x)
        function = f"lambda {x}: {body}"
        options = (
            f"torch.vmap({function})(torch.stack([{x}, {x} / 2]))",
            f"torch.func.jvp({function}, ({x} * 1,), ({x} / 2,))[1]",
            f"torch.func.grad(lambda {x}: ({body}).square().sum() / 8)({x})",
        )  # fmt: skip
        if self[self.exactly(*names_in(body))].dtype in HALVES or self[x].dtype in HALVES or self.way == "export":
            raise Rejected
        return rng.choice(options), doubt | Doubt.SIGN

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
        is_small = self[x].dim() > 1 and self[x].shape[-2] <= MOST_ROWS
        return self.rng.choice(options if is_small else options[:1]), Doubt.SIGN

    def factors(self, x):
        """Two expressions of one float dtype, with at least two dimensions, whose rows most likely have one length."""
        rng, y = self.rng, self.exactly(self.other(), x)
        if not self[x].dim():
            raise Rejected
        dtype = self[x].dtype if self[x].is_floating_point() else rng.choice((torch.float32, *HALVES))
        fits = self[y].shape[-1:] == self[x].shape[-1:]
        y, change = (y, "") if fits else (x, rng.choice(("", "", ".flip(-1)", ".abs()", "[..., ::2, :]")))
        is_turned = rng.random() < 0.3 and self[x].shape[-2:] == self[y].shape[-2:] and self[x].dim() > 1
        found = []
        for name in x, y:
            t = self[name].mT if is_turned else self[name]
            if t.shape[:-1].numel() > MOST_ROWS:
                raise Rejected
            steps = "[None]" * (t.dim() == 1), ".mT" * is_turned, f".to({dtype})" * (t.dtype != dtype)
            found.append(name + "".join(steps))
        return found[0], found[1] + change

    def product(self, x):
        rng, (a, b) = self.rng, self.factors(x)
        m, w, batch = f"{a}.flatten(0, -2)", f"{b}.flatten(0, -2)", f"{a}[None].flatten(0, -3)"
        scales = f"beta={rng.choice((1, 0, 0.5, -1))}, alpha={rng.choice((1, 1, 0.25, -2))}"
        addend = rng.choice((f"{w}[:, 0]", f"{m}[:, :1]", f"{m}[0, 0]"))
        plain = (
            f"{a} @ {b}.mT", f"{m} @ {w}.T", f"F.linear({a}, {w})", f"F.linear({a}, {w}, {w}[:, -1])",
            f"torch.addmm({addend}, {m}, {w}.T, {scales})", f"torch.bmm({batch}, {batch}.mT)",
            f"torch.baddbmm({batch}[..., :1], {batch}, {batch}.mT, {scales})", f"{m}[:1] @ {w}.T", f"{a} @ {w}[0]",
            f"torch.addmv({m}[:, 0], {m}, {w}[-1], {scales})", f"{m}[0] @ {w}[-1]", f"{m}[:, :0] @ {w}[:, :0].T",
            f"torch.einsum('...ik,jk->j...i', {a}, {w})", f"torch.einsum('...k,...k->...', {a}, {b})",
            f"F.pad({m}, (1, 2)) @ F.pad({w}, (1, 2)).T", f"({m} + 1) @ ({w} * {w}[:1]).T",
        )  # fmt: skip
        fused = [f"{helper}({m}, {w})" for helper in products.HELPERS]
        return rng.choice([*plain, *fused]), Doubt.SIGN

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
        kinds += [self.sized] * 4 + [self.pattern] * 2 + [self.chain, self.from_data, self.accumulate, self.transform]
        kinds += [self.product] * self.products
        write = self.rng.choice([*kinds, self.gather, self.scan, self.extreme, self.divide, self.library])
        x = self.rng.choice([*self.doubts, *list(self.doubts)[-2:] * 3])
        try:
            expression, doubt = write(x)
            self.without(Doubt.HALF, *names_in(expression))
            line = Line(f"v{len(self.lines)}", expression, write == self.mutate)
            runs = [self.extended(call, run, line) for call, run in zip(self.calls, self.runs)]
            is_stepped, doubt = doubt is Doubt.STEPPED, doubt & ~Doubt.STEPPED
            for name in names_in(expression):
                doubt |= self.doubts.get(name, Doubt.NONE)
            for before, after in () if is_stepped else zip(self.runs, runs):
                doubt |= _rounding(expression, before, after[line.name], doubt)
        except (Rejected, RuntimeError, ValueError, IndexError, TypeError, AssertionError, ZeroDivisionError):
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
    widened = re.sub(r"\.to\(torch\.b?float\d+\)", r"\g<0>.double()", expression)  # What follows a cast rounds too.
    truth, value = eval(widened, SCOPE | wide).double(), value.detach()
    error, size = (truth - value).nan_to_num(0, 1, 1).abs(), truth.abs().nan_to_num(0, 0, 0)
    if not (doubt & Doubt.ROUNDING or error.any() or (size * GRAIN).frac().any() or (size > GREATEST).any()):
        return Doubt.NONE
    is_half = value.dtype in HALVES
    # Later lines would magnify a large value's error. Eager's own error shows where an op is ill-conditioned.
    if (size > 30).any() or (
        error > (1e-4 + torch.finfo(value.dtype).eps * size if is_half else 1e-6 + 1e-5 * size)
    ).any():
        raise Rejected
    return Doubt.ROUNDING | Doubt.SIGN | (Doubt.HALF if is_half else Doubt.NONE)


def generate(rng, mostly_products=False):
    way = rng.choice(("default",) * 10 + ("automatic",) * 4 + ("static",) * 3 + ("dynamic",) * 2 + ("export",))
    calls = make_calls(rng, 2 if way == "static" else 3, may_train=way != "export")
    writer = Writer(rng, calls, way, 40 if mostly_products else 3)
    for _ in range(rng.randint(3, 13)):
        writer.add_line()
    names, used = list(writer.doubts), {name for line in writer.lines for name in names_in(line.expression)}
    outputs = dict.fromkeys([*[name for name in names if name not in used][-4:], names[-1], rng.choice(names)])
    rounded, unsigned = (
        frozenset(name for name in names if writer.doubts[name] & each) for each in (Doubt.ROUNDING, Doubt.SIGN)
    )
    options = {"eager_rounding": True} if rng.random() < 0.1 else {}
    if mostly_products or rng.random() < 0.5:  # By default, products as small as these go to a library.
        options["products"] = "generated"
    return Program(writer.calls, tuple(writer.lines), tuple(outputs), way, options, rounded, unsigned)
