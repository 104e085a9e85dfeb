"""Compare many random programs with eager, and print a small form of each that differs."""

import argparse
import random
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import index_checker
import torch._dynamo  # noqa: F401 (once, and not in each worker)
from comparison import on_target
from differential import attention, convolutions, research, sequences
from differential.verdict import Verdict, check, shrink
from differential.writer import generate
from isolation import Crashed, Worker
from performance.checkout import use_checkout


def trial(seed, simulated, shrunk, mostly_products=False):
    program, target = generate(random.Random(seed), mostly_products), "triton" if simulated else "cpu"
    with on_target(simulated), index_checker.watching():
        verdict = check(program, target)
        if verdict.outcome in shrunk:
            program, verdict = shrink(program, target, verdict)
    return verdict, str(program)


def attention_trial(seed, simulated, *_):
    """Such a program is short already, and is not shrunk."""
    program = attention.generate(random.Random(seed))
    with on_target(simulated), index_checker.watching():
        return attention.check(program, "triton" if simulated else "cpu"), str(program)


def convolution_trial(seed, simulated, *_):
    """Nor is such a program."""
    program = convolutions.generate(random.Random(seed))
    with on_target(simulated), index_checker.watching():
        return check(program, "triton" if simulated else "cpu"), str(program)


def sequence_trial(seed, simulated, *_):
    program = sequences.generate(random.Random(seed), simulated)
    with on_target(simulated), index_checker.watching():
        return check(program, "triton" if simulated else "cpu"), str(program)


def derivative_trial(seed, simulated, *_):
    program = research.differentiable(random.Random(seed))
    with on_target(simulated), index_checker.watching():
        return research.check(program, "triton" if simulated else "cpu", order=2), str(program)


def complex_trial(seed, simulated, *_):
    program = research.of_complex_numbers(random.Random(seed))
    with on_target(simulated), index_checker.watching():
        return research.check(program, "triton" if simulated else "cpu", order=1 + (seed % 3 == 0)), str(program)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=3000, help="not counting those that cannot be traced")
    parser.add_argument("--sim", action="store_true", help="run Triton kernels under ptxsim")
    parser.add_argument("--products", action="store_true", help="write programs that are mostly matrix products")
    parser.add_argument("--attention", action="store_true", help="write programs that are one attention each")
    parser.add_argument("--convolutions", action="store_true", help="write programs that are a few convolutions")
    parser.add_argument("--sequences", action="store_true", help="write sorts, scans, recurrences and grouped products")
    parser.add_argument("--derivatives", action="store_true", help="compare second derivatives")
    parser.add_argument("--complex", action="store_true", help="write programs of complex arithmetic")
    parser.add_argument(
        "--shrink", nargs="*", choices=["wrong", "raised", "tracer", "refused"], default=["wrong", "raised"]
    )
    args, worker, outcomes = parser.parse_args(), Worker(), Counter()
    use_checkout()
    chosen = attention_trial if args.attention else convolution_trial if args.convolutions else trial
    chosen = derivative_trial if args.derivatives else complex_trial if args.complex else chosen
    chosen = sequence_trial if args.sequences else chosen
    while outcomes.total() - outcomes["tracer"] - outcomes["refused"] < args.count:
        seed = args.first + outcomes.total()
        try:
            verdict, program = worker.run(chosen, seed, args.sim, args.shrink, args.products)
        except Crashed as error:
            verdict, program = Verdict("crashed", str(error)), ""
        outcomes[verdict.outcome] += 1
        if verdict.outcome != "ok":
            shown = f"\n{program}\n" if verdict.outcome in args.shrink or not args.shrink else ""
            print(f"# seed {seed}, {verdict.outcome}: {verdict.why}{shown}", flush=True)
        if outcomes.total() % 50 == 0:
            print(f"# seeds {args.first} to {seed}: {dict(outcomes)}", flush=True)
    worker.close()
    print(dict(outcomes))
    return int(outcomes["ok"] < args.count)


if __name__ == "__main__":
    sys.exit(main())
