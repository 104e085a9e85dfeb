"""Compile time and memory for graphs of 2,000 and of 20,000 ops in which no block repeats, each in a fresh process."""

from __future__ import annotations

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch
from checkout import use_checkout

UNARY = ["tanh", "sin", "cos", "sigmoid", "abs", "neg", "relu", "erf"]
MOST_GROWTH = 1.5  # of the time or the memory for each op


def chain(draw: random.Random) -> Iterator[str]:
    """Each statement is one op."""
    while True:
        kind = draw.choices(["unary", "scale", "add", "softmax", "product"], [8, 4, 4, 1, 1])[0]
        yield {
            "unary": f"y = y.{draw.choice(UNARY)}()",
            "scale": f"y = y * {draw.uniform(0.2, 0.6):.4f}",
            "add": "y = y + x",
            "softmax": "y = y.softmax(1)",
            "product": "y = y @ w",
        }[kind]


def fan_out(draw: random.Random) -> Iterator[str]:
    """Every branch starts from `x`, and is a result."""
    while True:
        yield f"y = x * {draw.uniform(0.5, 1.5):.6f}"
        for _ in range(draw.randrange(3)):
            yield f"y = y.{draw.choice(UNARY)}()"
        yield f"results.append(y{draw.choice(['.sum(1)', '.amax(0)', ' + x', ' @ w'])})"


def child(shape: str, ops: int, backward: bool) -> dict[str, float]:
    statements = [line for line, _ in zip({"chain": chain, "fan_out": fan_out}[shape](random.Random(0)), range(ops))]
    exec("\n ".join(["def fn(x, w):", "y, results = x, []", *statements, "return [y, *results]"]), scope := {})
    args = torch.randn(64, 64, requires_grad=backward), torch.randn(64, 64) / 16
    torch.compile(lambda x: x.exp(), backend="fuser")(args[0])  # Imports are not counted.
    want, spent = scope["fn"](*args), torch._dynamo.utils.compilation_time_metrics
    spent.clear()
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    got = torch.compile(scope["fn"], backend="fuser", fullgraph=True)(*args)
    gradient = torch.autograd.grad(sum(each.sum() for each in got), args[0]) if backward else None
    seconds, memory = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    if gradient:
        torch.testing.assert_close(
            gradient, torch.autograd.grad(sum(each.sum() for each in want), args[0]), rtol=1e-2, atol=1e-1
        )
    dynamo = sum(spent["_compile.compile_inner"]) - sum(spent["OutputGraph.call_user_compiler"])
    return {"seconds": seconds, "beyond Dynamo": seconds - dynamo, "MiB": memory / 1024}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default="chain,fan_out")
    parser.add_argument("--ops", default="2000,20000")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    opts = parser.parse_args()
    use_checkout()
    if opts.child:
        print(json.dumps(child(opts.child[0], int(opts.child[1]), opts.backward)))
        return 0
    failed = False
    for shape in opts.shapes.split(","):
        rows = {}
        for ops in opts.ops.split(","):
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, *sys.argv[1:], "--child", shape, ops]
                row = json.loads(subprocess.check_output(command, env=os.environ | {"FUSER_CACHE_DIR": cache}))
            rows[int(ops)] = row
            print(f"{shape}, {ops} ops:", ", ".join(f"{value:.1f} {name}" for name, value in row.items()), flush=True)
        few, many = min(rows), max(rows)
        growth = {name: rows[many][name] / many / (rows[few][name] / few) for name in rows[few]}
        print("  for each op, the largest over the smallest:", ", ".join(f"{it:.2f}" for it in growth.values()))
        failed |= max(growth.values()) > MOST_GROWTH
    return failed


if __name__ == "__main__":
    sys.exit(main())
