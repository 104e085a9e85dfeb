"""Two launches as one: the last program of the first to finish does the work of the second. No program waits."""

from __future__ import annotations

from fuser.graph.formulas import folded
from fuser.passes.prices import LAUNCH_BYTES
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Step
from fuser.targets.triton.calls import Caller

MOST_FOLLOWING = 4  # programs, which the last one runs in turn
MANY_PROGRAMS = 1024  # Past this, each must have work enough to hide its turn at the counter.

# The barrier puts all of a program's stores before the release, and the acquire puts them before the last one's loads.
IS_LAST = """@triton.jit
def is_last(counter, programs):
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, last)
    return last
"""


def pays(first: Step, second: Step) -> Formula:
    programs, following = (folded("*", *each.grid) for each in (first, second))
    long_enough = folded(">=", first.bytes, folded("*", programs, LAUNCH_BYTES // 4))
    return folded(
        "and",
        folded("<=", second.bytes, LAUNCH_BYTES),
        folded("<=", following, MOST_FOLLOWING),
        folded(">", programs, 0),
        folded("or", folded("<=", programs, MANY_PROGRAMS), long_enough),
    )


def chain(first: Step, second: Step, most_rows: int = 0) -> Step:
    """With `most_rows`, a bound on both grids' first size, each program of the second follows only its own row."""
    caller = Caller([IS_LAST])
    own = caller.counters(most_rows or 1)
    rows, shares = map(caller.integer, first.grid)
    lines = [caller.call(first, "tl.program_id(0)", "tl.program_id(1)")]
    if most_rows:
        lines += [f"if is_last({own} + tl.program_id(0), {shares}):"]
        lines += [f"    {caller.call(second, 'tl.program_id(0)', caller.integer(0))}"]
    else:
        width = caller.integer(second.grid[0])
        lines += [
            f"if is_last({own}, {rows} * {shares}):",
            f"    for turn in range({caller.integer(folded('*', *second.grid))}):",
            f"        program = {caller.integer(0)} + turn",
            f"        {caller.call(second, f'program % {width}', f'program // {width}')}",
        ]
    return caller.step(f"{first.code.name}_and_then", [first, second], lines, first.grid, first.code.warps)
