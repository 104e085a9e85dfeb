"""Measure the rates behind `CPU_PRICES` in `fuser/passes/prices.py`, on one thread."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from checkout import use_checkout

use_checkout()

import fuser  # noqa: E402
from fuser.graph.primitives.elementwise import ELEMENTWISE  # noqa: E402

IN_CACHE, IN_MEMORY = 1 << 14, 1 << 26  # elements of float32
STEPS = ("exp", "sigmoid", "tanh", "erf")  # What is worth storing is mostly decided about activations.


def nanoseconds(call: Callable[[], Any], calls: int) -> float:
    """Of processor time for each call, in the best of several rounds."""
    call()
    rounds = []
    for _ in range(7):
        start = time.process_time_ns()
        for _ in range(calls):
            call()
        rounds.append((time.process_time_ns() - start) / calls)
    return min(rounds)


def built(shape: list[int], *statements: str, results: str = "y") -> Callable[[], Any]:
    """The statements compute the results from `x`."""
    program, x = fuser.build("\n".join([f"graph(x: f32{shape}):", *statements, f"return {results}"])), torch.rand(shape)
    return lambda: program(x)


def per_instruction(op: str) -> float:
    """From what two more steps add, where each step's operand is independent of the others'."""

    def summed(count: int) -> float:
        terms = [f"a{i} = mul(x, 0.{i + 1})\nb{i} = {op}(a{i})\nc{i + 1} = add(c{i}, b{i})" for i in range(count)]
        return nanoseconds(built([IN_CACHE], "c0 = neg(x)", *terms, f"y = neg(c{count})"), 200)

    return (summed(3) - summed(1)) / (2 * IN_CACHE * (ELEMENTWISE[op].cost + 2))


def per_launch() -> float:
    """Each `cumsum` along the other axis needs a launch of its own, and memory for its result."""

    def chained(count: int) -> float:
        lines = [f"t{i + 1} = cumsum(t{i}, {i % 2})" for i in range(count)]
        results = ", ".join(f"t{i + 1}" for i in range(count))
        return nanoseconds(built([2, 2], "t0 = neg(x)", *lines, results=results), 1000)

    return (chained(20) - chained(4)) / 16


def main() -> None:
    torch.set_num_threads(1)
    size, large = 4 * IN_MEMORY, torch.rand(IN_MEMORY)
    read = nanoseconds(built([IN_MEMORY // 1024, 1024], "y = sum(x, axes=[1])"), 1) / size
    write = nanoseconds(lambda: large.fill_(1.5), 1) / size
    instructions = {op: per_instruction(op) for op in STEPS}
    byte, instruction, launch = (read + write) / 2, statistics.median(instructions.values()), per_launch()
    print(f"ns to read a byte {read:.4f}, to write one {write:.4f}, for a launch {launch:.0f}")
    print("ns for an instruction:", ", ".join(f"{op} {each:.4f}" for op, each in instructions.items()))
    print(f"instructions_per_byte {byte / instruction:.1f}, launch_bytes {launch / byte:.0f}")
    print(f"read 10, write {10 * write / read:.0f}")


if __name__ == "__main__":
    main()
