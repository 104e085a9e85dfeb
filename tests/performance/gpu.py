"""Run the GPU's tests and benchmarks within a time budget, and write the figures to a file.

A second call goes on where the first stopped, and tries again what failed. Nothing is installed or downloaded.

Each stage runs in processes of its own with a deadline, so a hang or a crash costs only that stage. Stages never
overlap: a test running beside a benchmark would spoil its times.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import os
import platform
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import gpu_tests
from checkout import HERE, ROOT, import_paths, is_on_the_mock

Stage = dict[str, Any]  # "planned" names, and for each that has ended, a record under "passed" or reason under "failed"
BUDGET_S = 540  # Leaves a minute of ten for starting and stopping.
LEAST_S = 30  # in which a stage might finish something
MOST_BUILDERS, MOST_SLOW_WORKERS = 8, 4  # Each holds gigabytes on the device.
EXIT_STATUS = {"FAILED": 1, "unfinished": 3, "ok": 0}  # the first that any stage has
MODEL_ROWS = "minilm", "distilgpt2", "minilm on graphs", "distilgpt2 on graphs"
LIBRARY_ROWS = "minilm as a library", "distilgpt2 as a library"
PRODUCTS = HERE / "gpu_products.py"
ATTENTION = HERE / "attention.py"
PEERS, PEER_MASKS = ("sdpa", "flex"), ("plain", "causal", "window")  # as in attention_peers.py
FOR_PRODUCTS = {"inductor": "max-autotune", "fuser": "fuser,generated"}  # the backends that take these ones' places


@dataclass
class Run:
    opts: argparse.Namespace
    folder: Path  # for logs and caches
    deadline: float = 0  # of the stage at hand, by `time.monotonic`

    def until_deadline(self, command: Sequence[str | Path], log: str, **variables: str) -> str | None:
        """Leaves none of the command's processes behind. Returns the end of its output if it ended with an error."""
        if time.monotonic() >= self.deadline:
            return None
        paths = [*import_paths(), *filter(None, [os.environ.get("PYTHONPATH")])]
        caches = {f"{tool}_CACHE_DIR": str(self.folder / tool.lower()) for tool in ("FUSER", "TORCHINDUCTOR", "TRITON")}
        env = os.environ | caches | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"} | variables
        with (path := self.folder / f"{log}.log").open("w") as out:
            process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=out, stderr=out, start_new_session=True)
        try:
            while process.poll() is None:
                if time.monotonic() >= self.deadline:
                    return None
                time.sleep(0.1)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # The whole group, which holds any workers.
            process.wait()
        output = path.read_text(errors="replace")[-1500:]
        return f"{output}\nexit status {process.returncode}" if process.returncode else None


# The stages


def run_tests(marks: str, most_workers: int, run: Run, name: str, stage: Stage) -> None:
    journal = run.folder / f"{name}.journal"
    before = "".join(json.dumps({"test": test, **record}) + "\n" for test, record in stage["passed"].items())
    journal.with_suffix(".before").write_text(before)
    journal.write_text(before)
    workers = min(run.opts.workers, most_workers)
    command = [sys.executable, "-m", "pytest", *run.opts.tests, "-m", marks, "-q", "--tb=short", "--color=no"]
    command += ["-p", "performance.gpu_tests", f"--journal={journal}", f"--sample={run.opts.sample}"]
    command += [f"-n{workers}", "--dist=load", "--maxschedchunk=1", "--max-worker-restart=1000"]
    error = run.until_deadline([*command, "--continue-on-collection-errors"], name, OMP_NUM_THREADS="1")
    stage["planned"], records = gpu_tests.read(journal)
    for test, record in records.items():
        if record["outcome"] in gpu_tests.GOOD:
            stage["passed"][test] = {"outcome": record["outcome"]}
        else:
            stage["passed"].pop(test, None)
            stage["failed"][test] = record["why"]
    if error and not stage["failed"] and status_of(stage) != "ok":  # With no test left, pytest exits with 5.
        stage["failed"]["pytest"] = error


def benchmark(table: str, opts: argparse.Namespace) -> tuple[list[str | Path], list[str]]:
    """The command for a table, and its rows."""
    import spec
    from trial import cases

    backends = opts.backends
    if table == "models":
        command, rows = [HERE / "whole_models.py"], [each for each in MODEL_ROWS if opts.k in each]
    elif table == "library":
        command, rows = [HERE / "whole_models.py"], [each for each in LIBRARY_ROWS if opts.k in each]
        backends = "eager,fuser"
    elif table == "products":
        command = [HERE / "speed.py", "--device", "cuda", "--workloads", PRODUCTS]
        forward_first = sorted(cases(spec.load(PRODUCTS, opts.k), False, opts.forward), key=lambda case: case[2])
        rows = [label for label, *_ in forward_first]
        backends = ",".join(FOR_PRODUCTS.get(each, each) for each in backends.split(","))
    elif table == "attention":
        command = [HERE / "speed.py", "--device", "cuda", "--workloads", ATTENTION]
        rows = [label for label, *_ in cases(spec.load(ATTENTION, opts.k), False, opts.forward)]
    elif table == "peers":
        command, backends = [HERE / "attention_peers.py", "--device", "cuda"], ",".join(["fuser", *PEERS])
        labels = (f"{mask} {part}" for mask in PEER_MASKS for part in ("fwd", "fwd+bwd")[: 1 if opts.forward else 2])
        rows = [label for label in labels if opts.k in label]
    else:
        command = [HERE / "speed.py", "--device", "cuda", *["--dynamic"] * (table == "dynamic")]
        rows = [label for label, *_ in cases(spec.load(substring=opts.k), table == "dynamic", opts.forward)]
    return [sys.executable, *command, "--backends", backends], rows[:: opts.sample]


def run_rows(run: Run, command: list[str | Path], rows: list[str], log: str, **variables: str) -> dict[str, Any]:
    """Each row that has ended. If the process died, the row that it was at has failed."""
    (out := run.folder / f"{log}.json").unlink(missing_ok=True)
    variables["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Its pool of workers can hang for minutes as the process ends.
    error = run.until_deadline([*command, "--json", out, "--rows", ",".join(rows)], log, **variables)
    figures = json.loads(out.read_text()) if out.exists() else {"rows": {}}
    ended = {label: row | {"copy_gbps": figures.get("copy_gbps")} for label, row in figures["rows"].items()}
    if error and (left := [label for label in rows if label not in ended]):
        ended[left[0]] = {"failed": {"the process": error}}
    return ended


def record(stage: Stage, name: str, row: dict[str, Any]) -> None:
    if row["failed"]:
        reasons = [f"{backend}: {why}" for backend, why in row["failed"].items()]
        times = row.get("shapes") or row.get("ms")
        stage["failed"][name] = "\n".join([*reasons, *[f"the others' times, in ms: {times}"] * bool(times)])
    else:
        stage["passed"][name] = row


def build_benchmarks(run: Run, name: str, stage: Stage) -> None:
    """Compiling takes most of a benchmark's time. So the caches are filled on all cores, before anything is timed."""
    jobs = {}
    for table in ("models", "library", "products", "static", "dynamic"):
        command, rows = benchmark(table, run.opts)
        # A process takes about as long to start as a row of kernels to compile, but far less than tuning a product.
        size = 1 if table in ("models", "library", "products") else 4
        left = [label for label in rows if f"{table}: {label}" not in stage["passed"]]
        jobs |= {f"{table}-{i}": (table, command, left[i : i + size]) for i in range(0, len(left), size)}
        stage["planned"] = [*dict.fromkeys([*(stage["planned"] or ()), *(f"{table}: {label}" for label in rows)])]

    def build(job: str) -> None:
        table, command, rows = jobs[job]
        variables = {"OMP_NUM_THREADS": "1"}
        if table == "products":  # Inductor would cache its choices with the graph. Triton's binaries are kept.
            variables["TORCHINDUCTOR_CACHE_DIR"] = str(run.folder / "discarded")
        for label, row in run_rows(run, [*command, "--build-only"], rows, f"{name}-{job}", **variables).items():
            record(stage, f"{table}: {label}", {"failed": row["failed"]})

    with ThreadPoolExecutor(min(run.opts.workers, MOST_BUILDERS)) as pool:
        try:
            list(pool.map(build, jobs))
        finally:
            run.deadline = 0  # After Ctrl-C, the threads stop their processes.
    # Inductor timed its candidates on a busy device. It is to choose again on a quiet one.
    for choice in (run.folder / "torchinductor").rglob("*.best_config"):
        choice.unlink()


def time_benchmark(run: Run, name: str, stage: Stage) -> None:
    command, stage["planned"] = benchmark(name, run.opts)
    while (rows := left_of(stage)) and (ended := run_rows(run, command, rows, name)):  # again after a crash
        for label, row in ended.items():
            record(stage, label, row)


STAGES: dict[str, tuple[int, Callable[[Run, str, Stage], None]]] = {  # each with its share of the time
    "tests": (8, partial(run_tests, "cuda and not slow", sys.maxsize)),
    "build": (6, build_benchmarks),
    "models": (3, time_benchmark),
    "library": (2, time_benchmark),
    "products": (3, time_benchmark),
    "peers": (2, time_benchmark),  # "build" leaves these two out: in parallel, scores would fill the device.
    "attention": (2, time_benchmark),
    "static": (2, time_benchmark),
    "dynamic": (2, time_benchmark),
    "slow": (1, partial(run_tests, "cuda and slow", MOST_SLOW_WORKERS)),
}


# The report


def left_of(stage: Stage) -> list[str]:
    return [name for name in stage["planned"] or () if name not in stage["passed"] and name not in stage["failed"]]


def is_unfinished(stage: Stage) -> bool:
    return stage["planned"] is None or bool(left_of(stage))


def status_of(stage: Stage) -> str:
    return "FAILED" if stage["failed"] else "unfinished" if is_unfinished(stage) else "ok"


def speed_ups(rows: dict[str, Any]) -> dict[str, float]:
    """Geometric means of fuser's speed over each other backend's, on the rows where both were timed."""
    figures = {}
    for other in ("eager", "inductor", "max-autotune", *PEERS):
        if times := [row["ms"] for row in rows.values() if {other, "fuser"} <= row.get("ms", {}).keys()]:
            figures[other] = round(statistics.geometric_mean(ms[other] / ms["fuser"] for ms in times), 3)
    return figures


def summary(name: str, stage: Stage) -> str:
    """One line, and then the times of whole models and of products."""
    left = "all" if stage["planned"] is None else len(left_of(stage))
    excused = sum(each.get("outcome", "passed") != "passed" for each in stage["passed"].values())
    counts = f"{len(stage['passed']) - excused} passed, {len(stage['failed'])} failed, {left} not reached"
    counts += f", {excused} skipped or excused" * bool(excused)
    lines = [f"{name}: {status_of(stage)} after {stage['seconds']:.0f} s; {counts}"]
    lines[0] += "".join(f"; {mean} times as fast as {other}" for other, mean in speed_ups(stage["passed"]).items())
    for label, row in stage["passed"].items():
        for shape, times in row.get("shapes", {}).items():
            shown = ", ".join(f"{backend} {ms:.2f}" for backend, ms in times.items())
            lines.append(f"  {label}, {row['weights']} weights, {shape} tokens, in ms: {shown}")
        if name == "products":
            lines.append(f"  {label}, in ms: " + ", ".join(f"{backend} {ms:.3f}" for backend, ms in row["ms"].items()))
    return "\n".join(lines)


def setup_of(opts: argparse.Namespace) -> dict[str, Any]:
    """All that the figures depend on. Those of another setup are not gone on with."""
    import torch  # Imported late, so that the seconds it takes count against the budget.

    folders = (ROOT / name for name in ("fuser", "runtime", "symbolic", "tests"))
    sources = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".c", ".h"))
    return {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "triton": metadata.version("triton"),
        },
        "options": {name: getattr(opts, name) for name in ("sample", "forward", "backends", "tests", "k")},
        "source": hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
    }


def resumed(path: Path, setup: dict[str, Any], keep: bool) -> dict[str, Any]:
    """The earlier report, less its failures, if it is of this setup. With `keep`, the source may have changed."""
    earlier = json.loads(path.read_text()) if path.exists() else {}
    is_same = all(earlier.get(key) == value for key, value in setup.items() if not (keep and key == "source"))
    stages = earlier["stages"] if is_same else {}
    fresh = {name: {"planned": None, "passed": {}, "seconds": 0} for name in STAGES}
    return setup | {"stages": {name: stages.get(name, fresh[name]) | {"failed": {}} for name in STAGES}}


def save(path: Path, report: dict[str, Any]) -> None:
    for stage in report["stages"].values():
        stage |= {"status": status_of(stage), "speed_over": speed_ups(stage["passed"])}
    (draft := path.with_name(f"{path.name}.part")).write_text(json.dumps(report, indent=1))
    draft.replace(path)


def run_stages(run: Run, report: dict[str, Any], end: float) -> None:
    """Each gets its share of the time that is left. Those that were cut short then share what the others left over."""
    stages = report["stages"]
    for _ in range(2):
        todo = [name for name in STAGES if name in run.opts.stages and is_unfinished(stages[name])]
        for position, name in enumerate(todo):
            if (left := end - (start := time.monotonic())) < LEAST_S:
                return
            share, work = STAGES[name]
            run.deadline = start + max(left * share / sum(STAGES[each][0] for each in todo[position:]), LEAST_S)
            stages[name]["failed"] = {}
            try:
                work(run, name, stages[name])
            finally:
                stages[name]["seconds"] += time.monotonic() - start
                save(run.opts.out, report)
            print(summary(name, stages[name]).partition("\n")[0], flush=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.json")
    parser.add_argument("--budget", type=float, default=BUDGET_S, metavar="SECONDS")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    parser.add_argument("--sample", type=int, default=1, metavar="N", help="only every Nth test and row of each stage")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--keep", action="store_true", help="go on with FILE.json though the source has changed")
    parser.add_argument("--forward", action="store_true", help="only the fwd rows")
    parser.add_argument("--backends", default="eager,inductor,fuser")
    parser.add_argument("--tests", nargs="+", default=["tests"], metavar="PATH", help="from the checkout's root")
    parser.add_argument("-k", default="", metavar="SUBSTR", help="only workloads and models with this in their name")
    return parser.parse_args()


def main() -> int:
    start, opts = time.monotonic(), parse()
    # A shell's background job ignores SIGINT. On that and on SIGTERM, stop the stage's processes too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if (setup := setup_of(opts))["card"] is None:
        print("PyTorch finds no GPU. To try this with none, put `python tests/cudahost/run.py` before the command.")
        return 2
    print(setup["card"], setup["versions"], flush=True)
    report, run = resumed(opts.out, setup, opts.keep), Run(opts, ROOT / "build" / "gpu")
    if not any(stage["seconds"] for stage in report["stages"].values()):
        shutil.rmtree(run.folder, ignore_errors=True)  # Its caches may have been tuned on another card, or on the mock.
    for folder in (run.folder, opts.out.parent):
        folder.mkdir(parents=True, exist_ok=True)
    save(opts.out, report)  # An unwritable path should fail before the GPU's time is spent.
    run_stages(run, report, start + opts.budget)

    stages = {name: report["stages"][name] for name in opts.stages}
    failures = [f"\n{name}: {each}\n{why}" for name, stage in stages.items() for each, why in stage["failed"].items()]
    print(*failures[:5], *(each.strip().partition("\n")[0] for each in failures[5:]), "", sep="\n")
    print(
        *(summary(*each) for each in stages.items()),
        f"The figures are in {opts.out}, and logs in {run.folder}.",
        sep="\n",
    )
    if is_on_the_mock():
        print("This was a rehearsal under cudahost: no value was checked, and the times mean nothing.")
    if any(map(is_unfinished, stages.values())):
        print("Run the same command again to go on.")
    return next(code for status, code in EXIT_STATUS.items() if status in map(status_of, stages.values()))


if __name__ == "__main__":
    sys.exit(main())
