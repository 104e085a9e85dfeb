"""What the tests of attention share: a comparison that includes gradients, and a look at what is in memory."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from fuser.fusion.plan import Fused
from fuser.symbolic import sizes

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def outcome(fn, args):
    """The results, and the gradients for seeded cotangents."""
    with torch.enable_grad():
        results = [each for each in tree_leaves(fn(*args)) if each is not None]
    roots, generator = [each for each in results if each.requires_grad], torch.Generator().manual_seed(1)
    seeds = [torch.randn(each.shape, generator=generator).to(each) for each in roots]
    wanted = [each for each in args if getattr(each, "requires_grad", False)]
    return results, torch.autograd.grad(roots, wanted, seeds, allow_unused=True) if roots else ()


def assert_agree(fast, fn, args):
    (got, ours), (want, theirs) = outcome(fast, args), outcome(fn, args)
    tolerance = TOLERANCES[want[0].dtype]
    assert_close((got, ours), (want, theirs), rtol=tolerance, atol=tolerance, equal_nan=True)
    for result, expected in zip(got, want):
        assert all(size == 1 or a == b for size, a, b in zip(result.shape, result.stride(), expected.stride()))


def checked(target, fn, *args, like=None, dynamic=False, **options):
    """Compare with eager, or with the function `like`, on one of the fixture's targets. Returns the report."""
    compiled = target.compile(fn, dynamic, **options)
    placed = [
        copy.requires_grad_(arg.requires_grad) if torch.is_tensor(arg) else arg
        for arg, copy in zip(args, target.place([each.detach() if torch.is_tensor(each) else each for each in args]))
    ]
    assert_agree(compiled.run, like or fn, placed)
    return compiled.report


def walks(report):
    """How many attention kernels each graph launches."""
    return [sum(fused.group.is_attention for fused in each.kernels) for each in report.compilations]


def shapes_in_memory(report):
    """Of all that kernels and unfused ops write, at the example's sizes."""
    for compilation in report.compilations:
        for step in compilation.plan.steps:
            for value in step.results if isinstance(step, Fused) else step.outputs if step.op == "call" else ():
                yield tuple(map(int, sizes.substitute(value.shape, compilation.examples)))


def scores_in_memory(report, queries, keys):
    """The shapes that have an element for each pair of a query and a key. No other size may have their factors."""
    return [shape for shape in shapes_in_memory(report) if torch.Size(shape).numel() % (queries * keys) == 0]
