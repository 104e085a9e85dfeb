"""Run the GPU tests and then the GPU benchmark within a time budget, and write the figures to a file.

Each stage is a process of its own with a deadline, so a hang or a crash costs only that stage. Stages never
overlap: a test running beside the benchmark would spoil its times.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Any

from checkout import HERE, ROOT, import_paths

Stage = dict[str, Any]
BUDGET_S = 450  # Leaves half a minute of 8 for starting and stopping processes.
SHARES = {"tests": 3, "static": 4, "dynamic": 3}  # The dynamic table has fewer rows than the static one.
GRACE_S = 5  # For an interrupted pytest to print the failures that it has seen.
TESTS = ROOT / "tests" / "fuser" / "kernels"
REHEARSAL_ROW = "mse_loss"


def run_until(command: list[str], seconds: float, log: Path) -> Stage:
    """Run `command` with its output in `log`, and leave none of its processes behind."""
    paths = [*import_paths(), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    start, timed_out = time.monotonic(), False
    with log.open("w") as out:
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=out, stderr=out, start_new_session=True)
    try:
        process.wait(max(seconds - GRACE_S, 0))
    except subprocess.TimeoutExpired:
        timed_out = True
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The whole group, which holds any compile workers.
        process.wait()
    return {
        "seconds": round(time.monotonic() - start, 1),
        "timed_out": timed_out,
        "exit_status": process.returncode,
        "output": log.read_text(errors="replace"),
    }


def run_tests(opts: argparse.Namespace, seconds: float, folder: Path) -> Stage:
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "-vv", "--tb=short", "--color=no", str(opts.tests)]
    stage = run_until(command, seconds, folder / "tests.log")
    # Read from the log, because a killed pytest writes no report file.
    outcomes = re.findall(r"^(\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b", stage["output"], re.MULTILINE)
    counts = Counter(outcome.lower() for _, outcome in outcomes)
    failed = [name for name, outcome in outcomes if outcome in ("FAILED", "ERROR")]
    collected = re.search(r"collected (\d+) items?(?:.* (\d+) selected)?", stage["output"])
    left = int(collected[2] or collected[1]) - len(dict(outcomes)) if collected else "all"
    if opts.rehearse:  # With no GPU the tests skip, or pytest selects none and exits with 5.
        ran = collected and stage["exit_status"] in (0, 5)
    else:
        ran = counts["passed"] and (stage["timed_out"] or stage["exit_status"] == 0)
    cut = [f"{left} tests"] if left else []
    return {"ok": bool(ran and not failed), "figures": dict(counts), "failed": failed, "cut": cut} | stage


def run_benchmark(opts: argparse.Namespace, shapes: str, seconds: float, folder: Path) -> Stage:
    out = folder / f"{shapes}.json"
    command = [sys.executable, str(HERE / "speed.py"), "--json", str(out), "--backends", opts.backends]
    command += ["--dynamic"] * (shapes == "dynamic") + ["--forward"] * (opts.forward or opts.rehearse)
    command += ["-k", REHEARSAL_ROW, "--repeats", "3"] if opts.rehearse else ["--device", "cuda", "-k", opts.k]
    stage = run_until(command, seconds, folder / f"{shapes}.log")
    table = json.loads(out.read_text()) if out.exists() else {"planned": ["all rows"], "rows": {}}
    rows = table["rows"]
    failed = [f"{label}: {name}: {why}" for label, row in rows.items() for name, why in row["failed"].items()]
    cut = [label for label in table.pop("planned") if label not in rows]
    ok = bool(rows and not failed and (stage["timed_out"] or stage["exit_status"] == 0))
    return {"ok": ok, "figures": speed_ups(rows), "failed": failed, "cut": cut} | table | stage


def speed_ups(rows: dict[str, Any]) -> dict[str, Any]:
    """Geometric means of fuser's speed over each other backend's, on the rows where both were timed."""
    figures = {}
    for other in ("eager", "inductor"):
        times = [row["ms"] for row in rows.values() if {other, "fuser"} <= row["ms"].keys()]
        if times:
            mean = statistics.geometric_mean(ms[other] / ms["fuser"] for ms in times)
            figures[f"fuser over {other}"] = {"geomean": round(mean, 3), "rows": len(times)}
    return figures


def versions() -> dict[str, str | None]:
    import torch

    found = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    for name in ("triton", "sympy", "numpy", "pytest"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found


def card_name() -> str | None:
    import torch  # Imported late, so that the seconds it takes count against the budget.

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.json")
    parser.add_argument("--budget", type=float, default=BUDGET_S, metavar="SECONDS")
    parser.add_argument("--rehearse", action="store_true", help="the same stages on the CPU, with one row")
    parser.add_argument("--forward", action="store_true", help="only the fwd rows")
    parser.add_argument("--backends", default="eager,inductor,fuser")
    parser.add_argument("--tests", type=lambda text: Path(text).resolve(), default=TESTS, metavar="PATH")
    parser.add_argument("-k", default="", metavar="SUBSTR", help="only workloads with this in their name")
    opts = parser.parse_args()
    # A shell's background job ignores SIGINT, and the stages would inherit that. On SIGTERM, stop them too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    card = "none: a rehearsal on the CPU" if opts.rehearse else card_name()
    if card is None:
        print("PyTorch finds no GPU. To try this script on the CPU, pass --rehearse.", file=sys.stderr)
        return 2

    report: dict[str, Any] = {"card": card, "versions": versions(), "budget_s": opts.budget, "stages": {}}
    opts.out.parent.mkdir(parents=True, exist_ok=True)
    opts.out.write_text(json.dumps(report))  # An unwritable path should fail before the GPU time is spent.
    print(card, report["versions"], flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        # The machine may lack platformdirs, which finds the user's cache.
        os.environ.setdefault("FUSER_CACHE_DIR", str(Path(temporary, "cache")))
        folder, shares_left = Path(temporary), sum(SHARES.values())
        for name, share in SHARES.items():
            seconds = (opts.budget - (time.monotonic() - start)) * share / shares_left
            shares_left -= share
            stage = run_tests(opts, seconds, folder) if name == "tests" else run_benchmark(opts, name, seconds, folder)
            report["stages"][name] = stage
            opts.out.write_text(json.dumps(report, indent=1))
            print(f"{name}: {'ok' if stage['ok'] else 'FAILED'} in {stage['seconds']} s", stage["figures"])
            if stage["cut"]:
                print(f"  cut by {'the deadline' if stage['timed_out'] else 'an error'}:", ", ".join(stage["cut"]))
            if not stage["ok"]:
                print(stage["output"][-2500:])
            sys.stdout.flush()
    return 0 if all(stage["ok"] for stage in report["stages"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
