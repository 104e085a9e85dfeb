"""Two more kinds of random program: ordinary ones that are differentiated twice, and chains of complex arithmetic."""

import torch
from differential import writer
from differential.programs import Line, Program, copied
from differential.verdict import Verdict, compiled

import fuser

COMPLEX_STEPS = """
    {a} * {b}; {a} + {b}; {a} - 0.5j * {b}; {a} / ({b}.abs() + 1); {a} / ({b} * {b}.conj() + 1j); {a}.conj(); {a}.mT.mT;
    ({a} * 0.25j).exp(); ({a}.abs() + 1 + {b}.imag * 1j).log(); ({a} * {a}.conj() + 1j).sqrt(); {a} ** 2; {a}.flip(0);
    {a}.roll(1, -1); {a} - {b}.mean(0); {a}.cumsum(1); {a}.real * {b}; torch.complex({a}.imag, {b}.real); {a}.tril();
    torch.polar({a}.real.exp(), {b}.imag); torch.where({a}.real > 0.1, {a}, {b}); {a} @ {b}.mH @ {a} / 8;
    torch.cat([{a}[:1], {b}[1:]]); torch.view_as_complex(torch.view_as_real({a} * 2).flip(-1)); {a}.sin();
    torch.fft.ifft(torch.fft.fft({a}) * {b}); {a}.clone().mul_({b}); {a}[:, :1].expand_as({b})
"""


def differentiable(rng):
    """One of `writer`'s programs that has gradients."""
    while True:
        program = writer.generate(rng)
        if any(each.requires_grad for each in program.calls[0].values()):
            return program


def of_complex_numbers(rng):
    names, lines, generator = ["x0", "x1"], [], torch.Generator().manual_seed(rng.getrandbits(32))
    for number in range(rng.randint(2, 8)):
        step = rng.choice(COMPLEX_STEPS.split(";")).strip()
        lines.append(Line(f"v{number}", step.format(a=names[-1], b=rng.choice(names))))
        names.append(lines[-1].name)

    def given(rows, columns):
        z = torch.randn(rows, columns, dtype=torch.complex128, generator=generator) / 2
        return (z.T.contiguous().T if rng.random() < 0.3 else z).requires_grad_()

    calls = [{"x0": given(rows, columns), "x1": given(rows, columns)} for rows, columns in ((3, 5), (4, 7))]
    outputs = tuple(dict.fromkeys([names[-1], rng.choice(names[2:])]))
    return Program(calls, tuple(lines), outputs, rng.choice(("static", "default")))


def _derivatives(fn, call, order):
    """The results that need a gradient, and then each order's gradients, for seeded cotangents."""
    call, generator = copied(call), torch.Generator().manual_seed(1)
    inputs = [each for each in call.values() if each.requires_grad]
    found = results = [each for each in fn(*call.values()) if each.requires_grad]
    for level in range(1, order + 1):
        roots = [each for each in results if each.requires_grad]
        given = [(torch.randint(-4, 5, each.shape, generator=generator) / 4).to(each.dtype) for each in roots]
        results = torch.autograd.grad(roots, inputs, given, create_graph=level < order, allow_unused=True)
        results = [torch.zeros_like(x) if each is None else each for each, x in zip(results, inputs)]
        found = [*found, *results]
    return found


def _as_doubles(call):
    """With no NaN or infinity, since eager's own second derivatives multiply those by zeros in arbitrary places."""
    return {
        name: t.detach().double().nan_to_num(1, 2, -2).requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for name, t in call.items()
    }


def check(program, target, order):
    """Only the elements that are finite in eager are compared."""
    calls = [_as_doubles(call) for call in program.calls[:2]]
    try:
        wanted = [_derivatives(program.function(), call, order) for call in calls]
    except Exception as error:
        return Verdict("tracer", f"eager raises {error!r}")
    torch.compiler.reset()
    fast = compiled(program, target)
    try:
        found = [_derivatives(fast, call, order) for call in calls]
    except Exception as error:
        kind = "refused" if isinstance(error, fuser.UnsupportedError) else "raised"
        return Verdict(kind, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
    tolerance = 3e-2 if "16" in program.source or "half" in program.source else 1e-4
    for ours, theirs in zip(found, wanted):
        for position, (got, want) in enumerate(zip(ours, theirs, strict=True)):
            got, want = got[want.isfinite()], want[want.isfinite()]
            if want.numel() and not (got - want).abs().max() <= tolerance * want.abs().max().clamp(min=1):
                return Verdict("wrong", f"tensor {position} of {len(theirs)} differs by {(got - want).abs().max()}")
    return Verdict("ok")
