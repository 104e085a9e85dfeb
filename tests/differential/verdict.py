"""Compare a program with eager, and cut down one that differs."""

import contextlib
import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

import torch
from cases.run import whole_storage
from comparison import MISPLACED, first_difference, fresh_memory_is_nan, is_tracers, mismatch, observed, wrong_values
from differential.patterns import rewriting_small_patterns
from differential.programs import copied, names_in, run_lines
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuser

TOLERANCES = {torch.bfloat16: (2e-2, 1e-3), torch.float16: (4e-3, 2e-4), torch.float32: (1e-4, 1e-5)}  # coarsest first
# The ways of compiling, each with `torch.compile`'s argument. The last two are `fuser.compile` and `fuser.export`.
DYNAMIC = {"static": False, "automatic": None, "dynamic": True, "default": None, "export": None}


class Verdict(NamedTuple):
    """The outcome is "ok", "wrong" or "raised". Or it is "tracer", if PyTorch alone raises or mispredicts strides too.

    A wrong value is never excused. "refused" is for an error of ours that names what it does not support.
    """

    outcome: str
    why: str = ""


def _observe(fn, calls):
    """Every call is made before anything is compared, so a result that is overwritten later is caught."""
    return observed(calls, [fn(*call.values()) for call in calls])


def _identical(got, want, signed):
    same = (got == want) & ((got.signbit() == want.signbit()) | (not signed)) | got.isnan() & want.isnan()
    return first_difference(same, got, want)


def _wrong_gradient(program, call, got, want, position):
    """Its terms are rounded to the coarsest type on their way, and may cancel."""
    values = run_lines(program.lines, program.weights | copied(call))
    dtypes = {t.dtype for t in values.values() if t.requires_grad}
    relative, absolute = next((TOLERANCES[each] for each in TOLERANCES if each in dtypes), TOLERANCES[torch.float32])
    greatest = want.abs().nan_to_num(0, 0, 0).max().item() if want.numel() else 0
    tolerance, wide = (relative, absolute + relative * max(greatest, 1) / 4), None
    if wrong_values(got, want, None, tolerance):
        with contextlib.suppress(RuntimeError):
            doubles = {name: t.double() if t.is_floating_point() else t for name, t in copied(call).items()}
            doubles = {name: t.detach().requires_grad_(t.requires_grad) for name, t in doubles.items()}
            wide = _observe(program.function(), [doubles])[0].grads[position]
    return wrong_values(got, want, wide, tolerance)


def _settled(program, call, name, got, want):
    """`want`, with the results of eager's plain forms of its ops where just one of `got` and `want` is NaN.

    Eager has two answers there. Its CPU kernel for attention sometimes gives 0 for a score that is NaN or infinite, and
    oneDNN's convolution of bfloat16 spreads NaN to pixels whose windows do not hold it.
    """
    if not (disputed := got.isnan() != want.isnan()).any():
        return want
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        plain = run_lines(program.lines, program.weights | copied(call))[name]
    return torch.where(disputed, plain, want)


def _values_differ(program, call, got, want, kind, position):
    if kind == "grads":
        return _wrong_gradient(program, call, got, want, position)
    name = program.outputs[position] if kind == "outputs" else list(call)[position]
    if name in program.rounded:  # A float64 result may come from float32 steps.
        want = _settled(program, call, name, got, want)
        return wrong_values(got, want, None, TOLERANCES.get(want.dtype, TOLERANCES[torch.float32]))
    got, want = (whole_storage(t) if kind == "inputs" else t.detach() for t in (got, want))
    return _identical(got, want, name not in program.unsigned)


def _exported(fn, example, options):
    """Every size may change. A call at sizes that the program refuses by name is made in eager."""
    shapes = [{dim: Dim.AUTO for dim, size in enumerate(each.shape) if size > 1} for each in example]
    program, calls = (
        fuser.export(fn, tuple(example), dynamic_shapes=shapes, targets=["cpu"], **options),
        itertools.count(),
    )

    def call(*args):
        is_first = not next(calls)
        try:
            return program(*args)
        except fuser.UsageError:
            if is_first:
                raise
            return fn(*args)

    return call


def compiled(program, target):
    """With no target, by PyTorch's tracer alone."""
    fn, dynamic = program.function(), DYNAMIC[program.way]
    if target is None:
        return torch.compile(fn, backend="aot_eager", dynamic=program.way in ("default", "export") or dynamic)
    options = {"target": target, "workers": 1, **program.options}
    if program.way == "export" and target == "cpu":
        return _exported(fn, program.arguments()[0].values(), program.options)
    if program.way in ("default", "export"):
        return fuser.compile(fn, **options)
    return torch.compile(fn, backend="fuser", dynamic=dynamic, options=options)


def _is_a_refusal(program, error):
    return isinstance(error, fuser.UnsupportedError) or (
        program.way == "export" and isinstance(error, fuser.UsageError)
    )


def _attempt(program, target):
    wanted = _observe(program.function(), program.arguments())
    torch.compiler.reset()
    with rewriting_small_patterns(), fresh_memory_is_nan():  # A fault in these must not pass for the tracer's.
        try:
            found = _observe(compiled(program, target), program.arguments())
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            why = f"{type(cause).__name__}: {' '.join(str(cause).split())[:600]}"
            return Verdict("refused" if _is_a_refusal(program, cause) else "raised", why)
    problems = [
        mismatch(got, want, functools.partial(_values_differ, program, call))
        for call, got, want in zip(program.calls, found, wanted)
    ]
    worst = min(filter(None, problems), key=lambda problem: problem.startswith(MISPLACED), default=None)
    return Verdict("wrong", worst) if worst else Verdict("ok")


def check(program, target):
    ours = _attempt(program, target)
    may_be_excused = ours.outcome == "raised" or ours.why.startswith(MISPLACED)
    if may_be_excused and is_tracers(ours, theirs := _attempt(program, None)):
        has_one_cause = ours.outcome == "wrong" or ours.why.partition(":")[0] == theirs.why.partition(":")[0]
        return Verdict("tracer", ours.why) if has_one_cause else ours
    return ours


def _pruned(program):
    """Without the lines and inputs that nothing needs."""
    needed, lines = set(program.outputs), []
    for line in reversed(program.lines):
        if line.writes or line.name in needed:
            needed.update(names_in(line.expression))
            lines.insert(0, line)
    calls = [{name: t for name, t in call.items() if name in needed} for call in program.calls]
    return replace(program, lines=tuple(lines), calls=calls)


def _with_input(program, position):
    """With the value of one line passed in."""
    name, calls = program.lines[position].name, []
    for call in program.calls:
        value = run_lines(program.lines[: position + 1], copied(call))[name]
        calls.append(call | {name: value.detach().requires_grad_(value.requires_grad)})
    return replace(program, calls=calls, lines=program.lines[:position] + program.lines[position + 1 :])


def _simpler(program):
    """The boldest first."""
    yield from (replace(program, outputs=(name,)) for name in program.outputs if len(program.outputs) > 1)
    yield from (replace(program, way="static", calls=[call]) for call in program.calls)
    yield from (replace(program, way="default", calls=[call]) for call in program.calls)
    yield replace(program, calls=program.calls[:2])
    yield replace(program, calls=[{name: t.detach() for name, t in call.items()} for call in program.calls])
    for dropped in program.options:
        yield replace(program, options={name: value for name, value in program.options.items() if name != dropped})
    for position in reversed(range(len(program.lines))):
        yield _with_input(program, position)
    for dropped in program.outputs if len(program.outputs) > 2 else ():
        yield replace(program, outputs=tuple(name for name in program.outputs if name != dropped))
    for line in program.lines:
        if line.name not in program.outputs:
            yield replace(program, outputs=(line.name,))


def shrink(program, target, verdict):
    """A small program that has the same outcome, and its verdict."""
    tried = {str(program)}
    while True:
        for candidate in map(_pruned, _simpler(program)):
            if str(candidate) not in tried:
                tried.add(str(candidate))
                with contextlib.suppress(RuntimeError, IndexError):  # Eager refuses it.
                    if (found := check(candidate, target)).outcome == verdict.outcome:
                        program, verdict = candidate, found
                        break
        else:
            return program, verdict
