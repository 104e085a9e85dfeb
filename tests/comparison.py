"""Observe a call, its gradients included, and say how it differs from eager's. The two sweeps share this."""

import contextlib
import ctypes
import platform

import torch
from cases.run import Result, aliases, layout, tensors
from torch import Tensor
from torch.utils._pytree import tree_leaves

MISPLACED = "the layout of "
TOLERANCES = {  # (relative, absolute)
    torch.float64: (1e-9, 1e-10),
    torch.float32: (1e-5, 1e-5),
    torch.float16: (2e-3, 1e-4),
    torch.bfloat16: (1.6e-2, 1e-4),
    torch.complex32: (2e-3, 1e-4),
    torch.complex64: (1e-5, 1e-5),
    torch.complex128: (1e-9, 1e-10),
}


def describe(t):
    strides = t.stride() if t.layout == torch.strided else t.layout
    return f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}{strides}{' grad' * t.requires_grad}"


def on_target(simulated):
    """A context, inside which the option `target` may be "triton" if `simulated`."""
    if not simulated:
        return contextlib.nullcontext()
    import ptxsim

    return ptxsim.device(arch=90, races=True)


@contextlib.contextmanager
def fresh_memory_is_nan():
    """So that a read of memory which nothing has written shows. It is glibc's `M_PERTURB`, which sets every bit."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    ctypes.CDLL(None).mallopt(-6, 0x100)
    try:
        yield
    finally:
        ctypes.CDLL(None).mallopt(-6, 0)


def observed(calls, returned):
    """A result for each call, with the gradients for seeded cotangents."""
    results, roots = [Result(tensors(call), tree_leaves(each), [], []) for call, each in zip(calls, returned)], []
    for result in results:
        generator, own = torch.Generator().manual_seed(1), [t for t in tensors(result.outputs) if t.requires_grad]
        # Values that every float type holds, so that a run in float64 has the same.
        result.cotangents = [(torch.randint(-32, 33, t.shape, generator=generator) / 16).to(t.dtype) for t in own]
        roots += own
    torch.autograd.backward(roots, [each for result in results for each in result.cotangents])
    for result in results:
        result.grads = [t.grad for t in result.inputs]
    return results


def first_difference(same, got, want):
    if same.all():
        return None
    at = tuple((~same).nonzero()[0].tolist())
    return f"{(~same).sum()} of {same.numel()} differ, first at {list(at)}: {got[at].item()}, eager {want[at].item()}"


def wrong_values(got, want, wide=None, tolerance=None):
    """A float may be close to eager's, or at least as close to `wide`, the float64 result, as eager's worst is."""
    got, want = got.detach().to_dense(), want.detach().to_dense()
    if want.dtype not in TOLERANCES or not want.numel():
        return first_difference(got == want, got, want)
    relative, absolute = tolerance or TOLERANCES[want.dtype]
    widest = torch.cdouble if want.is_complex() else torch.double
    same = torch.isclose(got.to(widest), want.to(widest), relative, absolute, equal_nan=True)
    if isinstance(wide, Tensor) and wide.shape == want.shape:
        wide = wide.detach().to_dense().to(want.dtype).to(widest)
        absolute += (want.to(widest) - wide).abs().nan_to_num(0, 0, 0).max().item()
        same |= torch.isclose(got.to(widest), wide, relative, absolute, equal_nan=True)
    return first_difference(same, got, want)


def mismatch(got, want, values_differ):
    """The first thing wrong, or None. `values_differ` is given two tensors, their kind and their position.

    Strides and aliasing come last.
    """
    is_strided, misplaced = all(t.layout == torch.strided for t in tensors([want.inputs, want.outputs])), None
    for kind in ("outputs", "inputs", "grads"):
        ours, theirs = getattr(got, kind), getattr(want, kind)
        if len(ours) != len(theirs):
            return f"{len(ours)} {kind}, eager {len(theirs)}"
        for i, (g, w) in enumerate(zip(ours, theirs)):
            if kind == "grads" and w is None and g is not None:  # A graph has one gradient for all that it is given.
                w = torch.zeros_like(g)
            if not (isinstance(g, Tensor) and isinstance(w, Tensor)):
                problem = repr(g) != repr(w) and f"{g!r}, eager {w!r}"
            elif any(getattr(g, each) != getattr(w, each) for each in ("dtype", "shape", "layout", "requires_grad")):
                problem = f"{describe(g)}, eager {describe(w)}"
            else:
                problem = values_differ(g, w, kind, i)
                if kind != "grads" and is_strided and not misplaced:
                    pair = aliases(g, got), aliases(w, want)
                    if layout(g) != layout(w):
                        misplaced = f"{MISPLACED}{kind}[{i}]: strides {g.stride()}, eager {w.stride()}"
                    elif pair[0] != pair[1]:
                        misplaced = f"{MISPLACED}{kind}[{i}]: aliases {pair[0]}, eager {pair[1]}"
            if problem:
                return f"{kind}[{i}]: {problem}"
    return misplaced


def is_tracers(ours, theirs):
    """Each is an outcome with its particulars. A layout that `aot_eager` gets wrong too excuses no wrong value."""
    return ours[0] == theirs[0] and ours[1].startswith(MISPLACED) >= theirs[1].startswith(MISPLACED)
