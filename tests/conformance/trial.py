"""Run an operator's samples through fuser, and compare values, dtypes, strides, aliasing and gradients with eager.

The samples of one mode share a compiled graph, which is split only if something goes wrong.
"""

import contextlib
import re
from unittest import mock

import torch
from cases.run import Result, aliases, layout, tensors
from conformance.samples import describe, draw, operators
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from runtime.executor import Executor
from runtime.program import Call

TOLERANCES = {  # (relative, absolute)
    torch.float64: (1e-9, 1e-10),
    torch.float32: (1e-5, 1e-5),
    torch.float16: (2e-3, 1e-4),
    torch.bfloat16: (1.6e-2, 1e-4),
    torch.complex32: (2e-3, 1e-4),
    torch.complex64: (1e-5, 1e-5),
    torch.complex128: (1e-9, 1e-10),
}
UNINITIALISED = re.compile("empty|resize")


def observe(op, calls, compile=lambda fn: fn):
    """A result for each call, with gradients for seeded cotangents."""

    def batch(calls):
        return [op(*args, **kwargs) for args, kwargs in calls]

    torch.manual_seed(0)
    results = [Result(tensors(call), tree_leaves(found), [], []) for call, found in zip(calls, compile(batch)(calls))]
    roots = []
    for result in results:
        generator, own = torch.Generator().manual_seed(1), [t for t in tensors(result.outputs) if t.requires_grad]
        # Values that every float type holds, so that a run in float64 has the same.
        result.cotangents = [(torch.randint(-32, 33, t.shape, generator=generator) / 16).to(t.dtype) for t in own]
        roots += own
    torch.autograd.backward(roots, [each for result in results for each in result.cotangents])
    for result in results:
        result.grads = [t.grad for t in result.inputs]
    return results


def _in_float64(op, sample):
    def widened(leaf):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return leaf.detach().double().requires_grad_(leaf.requires_grad)
        return torch.float64 if leaf is sample.dtype and leaf.is_floating_point else leaf

    with contextlib.suppress(Exception):
        return observe(op, [tree_map(widened, sample.copy())])[0]
    return None


def _wrong_values(got, want, wide=None):
    """A float may be close to eager's, or at least as close to the float64 result as eager's worst is."""
    got, want = got.detach().to_dense(), want.detach().to_dense()
    if want.dtype in TOLERANCES and want.numel():
        (relative, absolute), widest = TOLERANCES[want.dtype], torch.cdouble if want.is_complex() else torch.double
        same = torch.isclose(got.to(widest), want.to(widest), relative, absolute, equal_nan=True)
        if isinstance(wide, Tensor) and wide.shape == want.shape and want.dtype != widest:
            wide = wide.detach().to_dense().to(want.dtype).to(widest)
            absolute += (want.to(widest) - wide).abs().nan_to_num(0, 0, 0).max().item()
            same |= torch.isclose(got.to(widest), wide, relative, absolute, equal_nan=True)
    else:
        same = got == want
    if same.all():
        return None
    at = tuple((~same).nonzero()[0].tolist())
    return f"{(~same).sum()} of {same.numel()} differ, first at {list(at)}: {got[at].item()}, eager {want[at].item()}"


def mismatch(got, want, wide=None, values=True):
    for kind in ("outputs", "inputs", "grads"):
        ours, theirs = getattr(got, kind), getattr(want, kind)
        if len(ours) != len(theirs):
            return f"{len(ours)} {kind}, eager {len(theirs)}"
        for i, (g, w, reference) in enumerate(zip(ours, theirs, getattr(wide or want, kind))):
            if kind == "grads" and w is None and g is not None:  # A graph has one gradient for all that it is given.
                w = reference = torch.zeros_like(g)
            if not (isinstance(g, Tensor) and isinstance(w, Tensor)):
                problem = repr(g) != repr(w) and f"{g!r}, eager {w!r}"
            elif any(getattr(g, each) != getattr(w, each) for each in ("dtype", "shape", "layout", "requires_grad")):
                problem = f"{describe(g)}, eager {describe(w)}"
            else:
                problem = values and _wrong_values(g, w, reference)
                if kind != "grads" and all(t.layout == torch.strided for t in tensors([want.inputs, want.outputs])):
                    problem = problem or (layout(g) != layout(w) and f"strides {g.stride()}, eager {w.stride()}")
                    problem = problem or (aliases(g, got) != aliases(w, want) and f"aliases {aliases(g, got)}")
            if problem:
                return f"{kind}[{i}]: {problem}"
    return None


def _attempt(info, samples, **how):
    """For each sample, None or a pair: "wrong" or "raised", and the particulars."""

    def compile(fn):
        return torch.compile(fn, fullgraph=True, dynamic=samples[0].mode.dynamic, **how)

    wanted = observe(info.op, [each.copy() for each in samples])
    torch.compiler.reset()
    try:
        with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
            found = observe(info.op, [each.copy() for each in samples], compile)
    except Exception as error:
        return [("raised", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")] * len(samples)
    same_draws = how["backend"] != "fuser" or how["options"].get("eager_random")
    problems = []
    for sample, got, want in zip(samples, found, wanted):
        values = not UNINITIALISED.search(info.name) and (same_draws or not sample.is_random)
        problem = mismatch(got, want, None, values)
        if problem and not sample.is_random:
            problem = mismatch(got, want, _in_float64(info.op, sample), values)
        problems.append(problem and ("wrong", problem))
    return problems


@contextlib.contextmanager
def _noting_calls(noted, dynamic):
    """Allocating moves no data, and nor does reading the tensor in which Dynamo passes a changing float."""
    free = {"aten.empty_strided.default", *["aten._local_scalar_dense.default"] * dynamic}
    start = Executor.__init__

    def spy(self, program, *args, **kwargs):
        noted.update({each.op for each in program.instructions if isinstance(each, Call)} - free)
        start(self, program, *args, **kwargs)

    with mock.patch.object(Executor, "__init__", spy):
        yield


def _outcomes(info, samples, options, unfused):
    """For each sample: "ok", "wrong", "raised" or "tracer", and the particulars."""
    with _noting_calls(unfused, samples[0].mode.dynamic):
        problems = _attempt(info, samples, backend="fuser", options=options)
    if len(samples) == 1:
        # The fault is the tracer's only if the same kind of thing goes wrong with no fuser in the way.
        (problem,) = problems
        alone = problem and _attempt(info, samples, backend="aot_eager")[0]
        return [("tracer", alone[1]) if alone and alone[0] == problem[0] else problem or ("ok", "")]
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


def run(name, seed=0, vary=False, simulate=True):
    """An operator's record, as plain data."""
    info, records, unfused = operators()[name], [], set()
    samples = [each for each in draw(info, seed, vary) if simulate or not each.mode.simulated]
    for mode in sorted({each.mode for each in samples}):
        group = [each for each in samples if each.mode == mode]
        options = {"target": "triton" if mode.simulated else "cpu", "workers": 1}
        with contextlib.ExitStack() as stack:
            if mode.simulated:
                import ptxsim

                stack.enter_context(ptxsim.device(arch=90))
            found = _outcomes(info, group, options, unfused)
            if any(each.is_random for each in group):
                again = _outcomes(info, group, options | {"eager_random": True}, set())
                found = [second if first[0] == "ok" else first for first, second in zip(found, again)]
        for sample, (outcome, why) in zip(group, found):
            record = {"outcome": outcome, "dtype": str(sample.dtype).removeprefix("torch."), "mode": str(mode)}
            record |= {"gradient": sample.needs_gradient} | ({"sample": str(sample), "why": why} if why else {})
            records.append(record)
    return {"op": name, "samples": records, "unfused": sorted(unfused)}
