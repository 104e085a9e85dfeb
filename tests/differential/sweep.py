"""Compare many random programs with eager, and print each that differs."""

import argparse
import contextlib
import random
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from differential.programs import check, generate
from performance.checkout import use_checkout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--sim", action="store_true", help="run Triton kernels under ptxsim")
    args = parser.parse_args()
    use_checkout()
    warnings.simplefilter("ignore")
    failed = 0
    with contextlib.ExitStack() as stack:
        if args.sim:
            import ptxsim

            stack.enter_context(ptxsim.device(races=True))
        for seed in range(args.first, args.first + args.count):
            program = generate(random.Random(seed))
            if problem := check(program, "triton" if args.sim else "cpu"):
                failed += 1
                print(f"# seed {seed}: {problem}\n{program}\n", flush=True)
    print(f"{args.count - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
