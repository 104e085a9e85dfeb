"""Time every op that fuser fuses, alone, in float32 on the CPU, beside eager. The rows are in `op_rows.py`."""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from checkout import use_checkout
from op_rows import ROWS, UNTIMED, VIEWS, Input, Row
from spec import tensors
from speed import Timer, cpu_ms, keep_freed_memory, medians, save
from torch import Tensor
from torch.utils._pytree import tree_map_only
from trial import describe, largest, typical

GOAL = 0.8  # of eager's speed


def forgotten() -> list[str]:
    """The ops with a rule or a decomposition that have neither a row nor a reason to go without one."""
    from fuser.aten.rules.registry import LAST_RESORTS, RULES
    from fuser.aten.tracing.decompositions import DECOMPOSED

    named = {label.split()[0] for label in ROWS}.union(VIEWS, UNTIMED, LAST_RESORTS)
    return [name for name in (*RULES, *DECOMPOSED) if name not in named]


def processor_ms(run: Callable[[], Any]) -> float:
    start = time.process_time()
    run()
    return (time.process_time() - start) * 1e3


def check_distribution(got: Tensor, eager: Tensor) -> None:
    """Random numbers differ from eager's, so compare their mean and their spread."""
    got_moments, eager_moments = (torch.stack(torch.std_mean(each.float())) for each in (got, eager))
    torch.testing.assert_close(got_moments, eager_moments, rtol=0, atol=0.01 * eager_moments[0].item())


def check_error(got: Tensor, eager: Tensor, exact: Tensor) -> None:
    """Long sums round differently from eager's. Each must be about as close to float64 as eager's is."""
    for measure in (largest, typical):
        error, allowed = measure(got - exact), 3 * measure(eager - exact) + 1e-6 * measure(exact)
        if not error <= allowed:  # also true of NaN
            raise AssertionError(f"{measure.__name__} error {error:.3g} > {allowed:.3g}")


def check(row: Row, args: Any, results: list[Tensor]) -> None:
    for position, (got, eager) in enumerate(zip(results, tensors(row.fn(*args, **row.kwargs)), strict=True)):
        if (got.shape, got.dtype) != (eager.shape, eager.dtype):
            raise AssertionError(f"result {position} is {got.dtype}{list(got.shape)}, unlike eager's")
        if row.is_random:
            check_distribution(got, eager)
        elif not got.is_floating_point():
            torch.testing.assert_close(got, eager)
        elif not (torch.equal(got, eager) or torch.allclose(got, eager, rtol=1.3e-6, atol=1e-6, equal_nan=True)):
            wide = tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, args)
            wide = tree_map_only(torch.dtype, lambda dtype: torch.float64, wide)
            check_error(got, eager, tensors(row.fn(*wide, **row.kwargs))[position])


def measure(row: Row, timer: Timer, repeats: int) -> dict[str, Any]:
    from fuser import stats

    torch.compiler.reset()
    groups_before = stats().groups
    args = tree_map_only(Input, lambda each: each.tensor, row.args)

    def call(*args: Any) -> Any:
        return row.fn(*args, **row.kwargs)

    compiled = torch.compile(call, backend="fuser", fullgraph=True, dynamic=False)
    check(row, args, tensors(compiled(*args)))
    ms = medians({"eager": partial(call, *args), "fuser": partial(compiled, *args)}, timer, repeats)
    return {"ms": ms, "speed": ms["eager"] / ms["fuser"], "groups": stats().groups - groups_before}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the rows whose labels match")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--busy", action="store_true", help="one thread and processor time, for a machine in use")
    parser.add_argument("--json", type=Path, metavar="OUT")
    opts = parser.parse_args()
    use_checkout()
    if missing := forgotten():
        parser.error(f"op_rows.py has no row for {', '.join(missing)}")
    if not (labels := [label for label in ROWS if re.search(opts.k, label)]):
        parser.error("no row matches")

    keep_freed_memory()
    # Touch 1.5 GB now, or a row that happens to grow the heap is timed with its page faults. glibc would return 2 GB.
    torch.ones(3 * 2**27)
    if opts.busy:
        torch.set_num_threads(1)
    setup = f"torch {torch.__version__}, cpu, {torch.get_num_threads()} threads, float32"
    print(f"{setup}\n{'':52}{'eager ms':>10}{'fuser ms':>10}{'speed':>8}")
    rows: dict[str, dict[str, Any]] = {}
    for label in labels:
        try:
            found = rows[label] = measure(ROWS[label], processor_ms if opts.busy else cpu_ms, opts.repeats)
        except Exception as error:
            rows[label] = {"failed": describe(error)}
            print(f"{label:52}FAILED {describe(error)}", flush=True)
        else:
            figures = f"{found['ms']['eager']:10.3f}{found['ms']['fuser']:10.3f}{found['speed']:8.2f}"
            remarks = {"slow": found["speed"] < GOAL, "no kernel of ours": not found["groups"]}
            print(f"{label:52}{figures}", *(word for word, applies in remarks.items() if applies), sep="  ", flush=True)
        if opts.json:
            save(opts.json, {"setup": setup, "rows": rows})
    speeds = {label: found["speed"] for label, found in rows.items() if "speed" in found}
    if speeds:
        slow = [label for label, speed in speeds.items() if speed < GOAL]
        print(f"geomean speed-up over eager: {statistics.geometric_mean(speeds.values()):.2f}x ({len(speeds)} rows)")
        print(f"under {GOAL} of eager's speed: {', '.join(slow) or 'none'}")
    return len(speeds) < len(rows)


if __name__ == "__main__":
    sys.exit(main())
