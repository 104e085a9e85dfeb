"""fuser's H100 kernels at `gpu` size, which are built and never run: launches, bytes by the cost model, occupancy."""

from __future__ import annotations

import argparse
import json
import math
import re
import statistics
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import spec
import torch
from checkout import use_checkout
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

HERE = Path(__file__).resolve().parent
DTYPE = torch.bfloat16
LARGE = 8 << 20  # bytes; a kernel that moves more must keep the chip busy
LEAST_BLOCKS, LEAST_WARPS, VECTOR_BYTES = 2, 16, 16
LEAST_IN_FLIGHT = LEAST_WARPS * 32 * 4 * VECTOR_BYTES  # Fewer warps must make up for it with more loads each.
LEAST_WARPS_OF_A_PRODUCT = 6  # Its stages keep loads in flight, so it needs few.
USUAL_REGISTERS = 64  # taken for Inductor's kernels, which were never built at this size
LEGEND = """bytes: over compulsory, with second reads that miss L2. Of kernels that move over 8 MB, the worst of each:
blocks, warps: resident on a multiprocessor, by registers and by the grid. spills: bytes.
access: the bytes of each access in its main loop.
Products are generated. Their loops must use tensor cores and asynchronous copies, and then need only 6 warps."""


def costs(w: spec.Workload, backward: bool, size: str, dynamic: bool = False, gpu: str = "sm_90") -> list[Any]:
    """If dynamic: of the kernels compiled for `size`, at the second set of sizes."""
    import fuser
    from fuser.assembly.launches import costs_of

    def compilations(size: str) -> list[Any]:
        torch.compiler.reset()
        with FakeTensorMode(), torch.set_grad_enabled(backward):
            args = w.build(size, "cpu", DTYPE, backward)
            for each in tree_leaves(args):
                if isinstance(each, torch.nn.Parameter):  # Dynamo does this for a real one.
                    torch._dynamo.mark_static(each)
            return fuser.explain(w.fn, args, dynamic=dynamic, target=gpu, products="generated").compilations

    compiled = compilations(size)
    measured = compilations(size + "2") if dynamic else compiled
    pairs = (
        (launch, other.examples) for each, other in zip(compiled, measured, strict=True) for launch in each.launches
    )
    return [cost for pair in pairs for cost in costs_of(*pair)]


def widest_allowed(w: spec.Workload, size: str) -> int:
    """16 bytes, unless operands of different shapes have rows of another length, whose starts cannot all be aligned."""
    with FakeTensorMode():
        args = tree_leaves(w.build(size, "cpu", DTYPE, False))
    shapes = {each.shape for each in args if isinstance(each, torch.Tensor) and each.dim() > 1}
    return (
        VECTOR_BYTES
        if len(shapes) < 2
        else math.gcd(VECTOR_BYTES, *(s[-1] * DTYPE.itemsize for s in shapes if s[-1] > 1))
    )


def inductors_bytes(row: dict[str, Any], chip: Any) -> int:
    from fuser.kernel import traffic

    def missed(kernel: dict[str, Any]) -> int:
        programs = kernel["grid"][0] * kernel["grid"][1] * kernel["grid"][2]
        resident = chip.resident_programs(kernel["configs"][0]["num_warps"], USUAL_REGISTERS)
        return traffic.missed(kernel["bytes_reread"], programs, resident, chip.l2_bytes)

    return row["bytes"] + sum(missed(each) for each in row["kernels"] if each.get("bytes_reread"))


def main_loop(ptx: str) -> tuple[int, int]:
    """The width of the accesses that move most of the main loop's bytes, and the bytes that a thread loads in it.

    The main loop is the one that is densest in products, and failing that the one whose own instructions move the most.
    With no loop, it is the whole kernel.
    """
    lines = ptx.partition("acq_rel")[0].splitlines()  # Only the last program to reach a counter runs what follows.
    labels = {found[1]: number for number, line in enumerate(lines) if (found := re.match(r"(\$\w+):", line))}
    jumps = (
        (number, found[1]) for number, line in enumerate(lines) if (found := re.search(r"\bbra\S*\s+(\$\w+)", line))
    )
    loops = sorted((range(labels[to], number) for number, to in jumps if labels.get(to, number) < number), key=len)
    moved: dict[range | None, Counter[int]] = defaultdict(Counter)
    loaded: Counter[range | None] = Counter()
    for number, line in enumerate(lines):
        if found := re.search(r"\b(?:ld|st|atom|red)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", line):
            width = int(found[1] or 1) * int(found[2]) // 8
            loop = next((loop for loop in loops if number in loop), None)
            moved[loop][width] += width
            loaded[loop] += width if "ld.global" in line else 0
        elif found := re.search(r"\bcp\.async\.c[ag]\S*\s+\[.*?\], \[.*?\], (\w+)", line):
            loop, width = next((loop for loop in loops if number in loop), None), int(found[1], 0)
            moved[loop][width] += width
            loaded[loop] += width
    busy_loops = [loop for loop, widths in moved.items() if loop is not None and widths.total() >= VECTOR_BYTES]
    density = {loop: sum("mma" in lines[number] for number in loop) / len(loop) for loop in busy_loops}
    main = max(busy_loops or moved, key=lambda loop: (density.get(loop, 0), moved[loop].total()))
    return moved[main].most_common(1)[0][0], loaded[main]


class Occupancy(NamedTuple):
    blocks: int
    warps: int
    spills: int
    access: int
    in_flight: int  # the bytes that a multiprocessor's threads load in one turn of the main loop
    is_pipelined_product: bool | None = None  # None if it has no product

    def is_enough(self, access: int) -> bool:
        if self.is_pipelined_product is not None:
            is_busy = self.is_pipelined_product and self.warps >= LEAST_WARPS_OF_A_PRODUCT
            return is_busy and not self.spills and self.access >= access
        hides_latency = self.warps >= LEAST_WARPS or self.in_flight >= LEAST_IN_FLIGHT
        return self.blocks >= LEAST_BLOCKS and hides_latency and not self.spills and self.access >= access


def occupancy(cost: Any, chip: Any) -> Occupancy:
    from fuser.runtime.toolchain import Toolchain, resources

    binary, warps = Toolchain().build(cost.code), cost.code.warps
    registers, spills = resources(binary)
    resident, offered = (
        chip.resident_warps(warps, registers),
        cost.grid[0] * cost.grid[1] * warps // chip.multiprocessors,
    )
    fitting = chip.shared_bytes // max(binary.metadata["shared"], 1) * warps
    resident, (access, loaded) = min(resident, offered, fitting), main_loop(binary.ptx)
    is_pipelined = ("mma" in binary.ptx and "cp.async" in binary.ptx) if "tl.dot(" in cost.code.source else None
    return Occupancy(resident // warps, resident, spills, access, 32 * resident * loaded, is_pipelined)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--gpu", default="sm_90", help="build for this GPU; Inductor's rows are an H100's")
    parser.add_argument("--kernels", action="store_true", help="list each launch")
    parser.add_argument("-k", default="", metavar="SUBSTR")
    parser.add_argument("--workloads", type=Path, default=spec.DEFAULT_FILE, metavar="FILE")
    opts = parser.parse_args()
    use_checkout()
    from trial import cases

    from fuser.targets.triton.chips import CHIPS

    chip, recorded = CHIPS[opts.gpu], json.loads((HERE / "inductor_h100.json").read_text())["rows"]
    print(
        f"{LEGEND}\n{'':28}{'Inductor':>15} |{'fuser':>42}\n"
        f"{'':28} launches bytes | launches bytes blocks warps spills access"
    )
    rows, failed = {}, False
    for label, w, backward in cases(spec.load(opts.workloads, opts.k), opts.dynamic, False):
        theirs = recorded[f"{label} gpu {'dynamic' if opts.dynamic else 'static'}"]
        ours, compulsory = costs(w, backward, "gpu", opts.dynamic, opts.gpu), theirs["compulsory_bytes"]
        large = [occupancy(each, chip) for each in ours if each.bytes > LARGE] or [
            occupancy(max(ours, key=lambda each: each.bytes), chip)
        ]
        blocks, warps, spills, widths, *_ = zip(*large)
        row = rows[label] = (
            theirs["launches"],
            inductors_bytes(theirs, chip) / compulsory,
            len(ours),
            sum(each.bytes for each in ours) / compulsory,
        )
        missed = not all(each.is_enough(widest_allowed(w, "gpu2" if opts.dynamic else "gpu")) for each in large)
        if opts.workloads == spec.DEFAULT_FILE:  # Awkward shapes may spend a launch or a workspace on wider accesses.
            missed |= row[2] > row[0] or row[3] > 1.02 * row[1]
        failed |= missed
        print(
            f"{label:28}{row[0]:9}{row[1]:6.2f} |{row[2]:9}{row[3]:6.2f}",
            f"{min(blocks):6}{min(warps):6}{max(spills):7}{min(widths):7}",
            "MISSED" * missed,
            flush=True,
        )
        for each in ours if opts.kernels else ():
            print(
                f"    {each.bytes / 1e6:8.1f} MB",
                each.grid,
                each.code.warps,
                *occupancy(each, chip)[:5],
                each.code.name,
            )
    launches = [sum(row[side] for row in rows.values()) for side in (2, 0)]
    print(f"launches: {launches[0]} of Inductor's {launches[1]}")
    print(
        f"geomean of bytes over Inductor's: {statistics.geometric_mean(row[3] / row[1] for row in rows.values()):.3f}"
    )
    if training := [row for label, row in rows.items() if "bwd" in label]:
        means = (statistics.geometric_mean(row[side] for row in training) for side in (3, 1))
        print("geomean of fwd+bwd bytes over compulsory: {:.3f}, and Inductor's {:.3f}".format(*means))
    return failed


if __name__ == "__main__":
    sys.exit(main())
