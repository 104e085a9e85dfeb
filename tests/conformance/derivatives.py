"""Run PyTorch's own operator samples through fuser to the second derivative, in float64, and compare with eager.

    python tests/conformance/derivatives.py -k 'norm|softmax' [--shard 0/2] [--dynamic]

The compiled op must also pass `gradcheck` and `gradgradcheck`, in their fast mode, wherever eager's does.
One sample is drawn for each op. Random ops are skipped, as are those that have no second derivative in eager.
"""

import argparse
import functools
import random
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from cases.run import tensors
from conformance.run import shard
from conformance.samples import operators
from performance.checkout import use_checkout
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._pytree import tree_flatten

import fuser


def derivatives(fn, args, kwargs):
    """The first and the second, for seeded cotangents."""
    inputs, generator = [t for t in tensors((args, kwargs)) if t.requires_grad], torch.Generator().manual_seed(1)
    results, found = tensors(fn(*args, **kwargs)), []
    for is_first in (True, False):
        if not (roots := [t for t in results if t.requires_grad]):
            return [*found, *map(torch.zeros_like, inputs)]
        given = [torch.randn(t.shape, dtype=t.dtype, generator=generator).requires_grad_(is_first) for t in roots]
        results = torch.autograd.grad(roots, inputs, given, create_graph=is_first, materialize_grads=True)
        found += results
        inputs += given * is_first
    return found


def numerical_checks(info, op, call):
    """Functions that raise unless they pass."""
    flat, structure = tree_flatten(call)
    places = [place for place, each in enumerate(flat) if torch.is_tensor(each) and each.requires_grad]

    @functools.wraps(info.op, assigned=("__module__", "__name__"), updated=())  # The masked ops' wrapper asks.
    def named(*args, **kwargs):
        return op(*args, **kwargs)

    def of_inputs(*inputs):
        given = dict(zip(places, inputs))
        args, kwargs = structure.unflatten([given.get(place, each) for place, each in enumerate(flat)])
        return tuple(tensors(info.gradcheck_wrapper(named, *args, **kwargs)))

    inputs, how = [flat[place] for place in places], {"fast_mode": True, "nondet_tol": info.gradcheck_nondet_tol}
    return [functools.partial(check, of_inputs, inputs, **how) for check in (gradcheck, gradgradcheck)]


def passes(check):
    try:
        return check()
    except Exception:
        return False


def outcome(info, dynamic):
    torch.manual_seed(0)
    samples = [each for each in info.sample_inputs("cpu", torch.float64, True) if tensors(each.input)]
    if not samples:
        return "skipped", ""
    large = [each for each in samples if tensors(each.input)[0].numel() > 1]
    sample = random.Random(info.full_name).choice(large or samples)
    call, state = ((sample.input, *sample.args), sample.kwargs), torch.get_rng_state()
    try:
        want = derivatives(info.op, *call)
    except Exception:
        return "skipped", ""
    if not torch.equal(state, torch.get_rng_state()):
        return "skipped", ""
    torch.compiler.reset()
    try:
        compiled = fuser.compile(lambda *args, **kwargs: info.op(*args, **kwargs), dynamic=dynamic)
        torch.testing.assert_close(derivatives(compiled, *call), want, equal_nan=True, check_layout=False)
        for ours, eagers in zip(numerical_checks(info, compiled, call), numerical_checks(info, info.op, call)):
            if passes(eagers):
                ours()
    except Exception as error:
        kind = "refused" if isinstance(error, fuser.UnsupportedError) else "wrong"
        return kind, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return "ok", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", metavar="REGEX", help="only ops whose name matches")
    parser.add_argument("--shard", type=shard, default=(0, 1), metavar="I/N", help="every Nth op, from the Ith")
    parser.add_argument("--dynamic", action="store_true")
    settings, outcomes = parser.parse_args(), Counter()
    use_checkout()
    warnings.filterwarnings("error", "fuser runs")
    chosen = [
        info
        for name, info in operators().items()
        if re.search(settings.k, name) and info.supports_autograd and info.supports_dtype(torch.float64, "cpu")
    ]
    for info in chosen[settings.shard[0] :: settings.shard[1]]:
        kind, why = outcome(info, None if settings.dynamic else False)
        outcomes[kind] += 1
        if why:
            print(f"{kind.upper()} {info.full_name}\n    {why}", flush=True)
    print(dict(outcomes))
    return int(outcomes["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
