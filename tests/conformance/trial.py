"""Run an operator's samples through fuser, and compare values, dtypes, strides, aliasing and gradients with eager.

The samples of one mode share a compiled graph, which is split only if something goes wrong.
"""

import contextlib
import functools
import re
from unittest import mock

import torch
from comparison import is_tracers, mismatch, observed, on_target, wrong_values
from conformance.samples import draw, operators
from torch import Tensor
from torch.utils._pytree import tree_map

from fuser.frontend.dynamo.aot import stages
from fuser.tools.explaining.report import Report

UNINITIALISED = re.compile("empty|resize")


def observe(op, calls, compile=lambda fn: fn):
    def batch(calls):
        return [op(*args, **kwargs) for args, kwargs in calls]

    torch.manual_seed(0)
    return observed(calls, compile(batch)(calls))


def _in_float64(op, sample):
    def widened(leaf):
        if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
            wide = torch.complex128 if leaf.is_complex() else torch.float64
            return leaf.detach().to(wide).requires_grad_(leaf.requires_grad)
        return torch.float64 if leaf is sample.dtype and leaf.is_floating_point else leaf

    with contextlib.suppress(Exception):
        observe(op, [sample.copy()])
        state, wide = torch.get_rng_state(), observe(op, [tree_map(widened, sample.copy())])[0]
        return wide if torch.equal(state, torch.get_rng_state()) else None  # A dropout's mask is the same in any type.
    return None


def _values_differ(op, sample, got, want, kind, position):
    if not (problem := wrong_values(got, want)) or not (wide := _in_float64(op, sample)):
        return problem
    return wrong_values(got, want, getattr(wide, kind)[position])


def _with_ties_in_order(info, samples):
    """A GPU may put equal values in any order. Our kernels keep their own, which eager's CPU does only if asked."""

    def topk(x, k, dim=-1, largest=True, sorted=True):
        return tuple(each.narrow(dim, 0, k).contiguous() for each in x.sort(dim=dim, descending=largest, stable=True))

    has_ties = info.name == "topk" and all(each.mode.simulated for each in samples)
    return (lambda x, *args: topk(x, *args) if x.dim() else info.op(x, *args)) if has_ties else info.op


def _attempt(info, samples, **how):
    """For each sample, None or a pair: "wrong" or "raised", and the particulars."""

    def compile(fn):
        return torch.compile(fn, fullgraph=True, dynamic=samples[0].mode.dynamic, **how)

    wanted = observe(_with_ties_in_order(info, samples), [each.copy() for each in samples])
    torch.compiler.reset()
    try:
        with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
            found = observe(info.op, [each.copy() for each in samples], compile)
    except Exception as error:
        return [("raised", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")] * len(samples)
    same_draws = how["backend"] != "fuser" or how["options"].get("eager_random")
    problems = []
    for sample, got, want in zip(samples, found, wanted):
        is_known = not UNINITIALISED.search(info.name) and (same_draws or not sample.is_random)
        problem = mismatch(
            got, want, functools.partial(_values_differ, info.op, sample) if is_known else lambda *_: None
        )
        problems.append(problem and ("wrong", problem))
    return problems


@contextlib.contextmanager
def _noting_unfused(noted):
    """The ops that `fuser.explain` would list."""
    report, compiling = Report(), stages.compiling

    @contextlib.contextmanager
    def spy(*args, **kwargs):
        with compiling(*args, **kwargs) as compilation:
            report.compilations.append(compilation)
            yield compilation

    with mock.patch.object(stages, "compiling", spy), torch.compiler.config.patch(force_disable_caches=True):
        yield
    noted.update(node.attrs["op"] for node in report.unfused)


def _outcomes(info, samples, options, unfused):
    """For each sample: "ok", "wrong", "raised" or "tracer", and the particulars."""
    with _noting_unfused(unfused):
        problems = _attempt(info, samples, backend="fuser", options=options)
    if len(samples) == 1:
        # The fault is the tracer's only if the same kind of thing goes wrong with no fuser in the way.
        (problem,) = problems
        alone = problem and _attempt(info, samples, backend="aot_eager")[0]
        return [("tracer", alone[1]) if alone and is_tracers(problem, alone) else problem or ("ok", "")]
    found = [
        _outcomes(info, [sample], options, unfused)[0] if problem else ("ok", "")
        for sample, problem in zip(samples, problems)
    ]
    if all(kind == "ok" for kind, _ in found) and any(problems):
        theirs = _attempt(info, samples, backend="aot_eager")
        return [
            (problem[0], f"only in one graph with the others: {problem[1]}") if problem and not other else ("ok", "")
            for problem, other in zip(problems, theirs)
        ]
    return found


def run(name, seed=0, vary=False, simulate=True, of_complex=False):
    """An operator's record, as plain data."""
    info, records, unfused = operators()[name], [], set()
    drawn = draw(info, seed, vary, [torch.complex64]) if of_complex else draw(info, seed, vary)
    samples = [each for each in drawn if simulate or not each.mode.simulated]
    for mode in sorted({each.mode for each in samples}):
        group = [each for each in samples if each.mode == mode]
        options = {"target": "triton" if mode.simulated else "cpu", "workers": 1, "products": "generated"}
        with on_target(mode.simulated):
            found = _outcomes(info, group, options, unfused)
            if any(each.is_random for each in group):
                again = _outcomes(info, group, options | {"eager_random": True}, set())
                found = [second if first[0] == "ok" else first for first, second in zip(found, again)]
        for sample, (outcome, why) in zip(group, found):
            record = {"outcome": outcome, "dtype": str(sample.dtype).removeprefix("torch."), "mode": str(mode)}
            record |= {"gradient": sample.needs_gradient} | ({"sample": str(sample), "why": why} if why else {})
            records.append(record)
    return {"op": name, "samples": records, "unfused": sorted(unfused)}
