"""Launches and bytes of fuser's Triton kernels beside those of Inductor's H100 code."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import spec
from checkout import use_checkout
from meter import simulate
from trial import cases, describe

HERE = Path(__file__).resolve().parent
Row = dict[str, Any]
LEGEND = """aten: how many of the launches are ATen ops. bytes: distinct bytes, over compulsory.
Of Triton kernels only: asked: bytes requested, over compulsory. kinstr: 1000 warp instructions."""


def baseline(opts: argparse.Namespace, wanted: dict[str, spec.Dims]) -> dict[str, Row]:
    """Inductor's recorded rows. If any is missing or for other dims, they are made afresh, in a
    process of their own because recording patches torch."""
    rows = json.loads(opts.baseline.read_text())["rows"]
    if all(tuple(rows.get(key, {}).get("dims", ())) == dims for key, dims in wanted.items()):
        return rows
    print("recording Inductor's rows, which the baseline lacks", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "rows.json")
        command = [sys.executable, HERE / "record.py", out, "--workloads", opts.workloads]
        command += ["-k", opts.k, "--shapes", "dynamic" if opts.dynamic else "static"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return json.loads(out.read_text())["rows"]


def run_fuser(w: spec.Workload, backward: bool, dynamic: bool, static_size: str = "sim") -> Row:
    try:
        row = simulate(w, backward, dynamic, static_size, backend="fuser", options={"target": "triton"})
    except Exception as error:
        return {"failed": describe(error)}
    if row["bytes"] < row["compulsory_bytes"] / 2:
        return {"failed": "too few bytes: the work ran in neither Triton nor ATen"}
    return row


def total(row: Row, field: str) -> int:
    return row[field] if field in row else sum(k.get(field) or 0 for k in row["kernels"])


def cells(row: Row, simulated: bool = True) -> str:
    if "failed" in row:
        return f"{'FAILED':>{42 if simulated else 20}}"
    text = f"{row['launches']:9}{row['aten_launches']:5}{row['bytes'] / row['compulsory_bytes']:6.2f}"
    if simulated:
        text += f"{total(row, 'bytes_requested') / row['compulsory_bytes']:6.1f}"
        text += f"{total(row, 'warp_instructions') / 1e3:9.0f}{total(row, 'spills'):7}"
    return text


def against_static(rows: dict[str, Row]) -> None:
    """Our dynamic kernels beside our static ones, at the same sizes."""

    def widths(row: Row) -> list[int]:
        return [k["max_access_bytes"] for k in row["kernels"] if "max_access_bytes" in k]

    print(f"\n{'dynamic over static':28} launches   bytes  kinstr  widest accesses")
    ratios = []
    for label, row in rows.items():
        ours, static = row["fuser"], row["static"]
        if "failed" not in ours and "failed" not in static:
            launches, moved, instructions = (
                total(ours, f) / total(static, f) for f in ("launches", "bytes", "warp_instructions")
            )
            same = "the same" if widths(ours) == widths(static) else f"{widths(ours)} against {widths(static)}"
            print(f"{label:28}{launches:9.2f}{moved:8.3f}{instructions:8.2f}  {same}")
            ratios.append(instructions)
    print(f"geomean of dynamic over static: warp_instructions {statistics.geometric_mean(ratios or [1]):.3f}x")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--forward", action="store_true", help="only the fwd rows")
    parser.add_argument("--inductor-only", action="store_true", help="only print the baseline")
    parser.add_argument("--baseline", type=Path, default=HERE / "inductor_h100.json")
    parser.add_argument("-k", default="", metavar="SUBSTR")
    parser.add_argument("--workloads", type=Path, default=spec.DEFAULT_FILE, metavar="FILE")
    parser.add_argument("--json", type=Path, metavar="OUT")
    opts = parser.parse_args()
    use_checkout()
    todo = list(cases(spec.load(opts.workloads, opts.k), opts.dynamic, opts.forward))
    if not todo:
        parser.error("no workload matches")
    shapes = "dynamic" if opts.dynamic else "static"
    wanted = {
        f"{label} {size} {shapes}": w.dims(size + "2" * opts.dynamic) for label, w, _ in todo for size in ("gpu", "sim")
    }
    inductor = baseline(opts, wanted)

    counted, simulated = " launches aten bytes", " asked   kinstr spills"
    print(LEGEND)
    print(f"{shapes:28}{'Inductor, gpu size':>20} |{'Inductor, sim size':>42} |{'fuser':>42}")
    print(f"{'':28}{counted} |{counted}{simulated} |{counted}{simulated}")
    rows: dict[str, Row] = {}
    for label, w, backward in todo:
        large, small = (inductor[f"{label} {size} {shapes}"] for size in ("gpu", "sim"))
        line = f"{label:28}{cells(large, simulated=False)} |{cells(small)} |"
        if not opts.inductor_only:
            ours = run_fuser(w, backward, opts.dynamic)
            rows[label] = {"inductor": small, "fuser": ours}
            if opts.dynamic:
                rows[label]["static"] = run_fuser(w, backward, False, "sim2")
            line += cells(ours) + (f"\n    {ours['failed']}" if "failed" in ours else "")
        print(line, flush=True)
    if opts.json:
        opts.json.write_text(json.dumps(rows))
    if rows:
        pairs = [(r["inductor"], r["fuser"]) for r in rows.values()]
        pairs = [(a, b) for a, b in pairs if "failed" not in a and "failed" not in b]
        means = []
        for field in ("launches", "bytes", "warp_instructions"):
            # ATen ops have no instruction count, so a row with one says nothing of instructions.
            fair = [p for p in pairs if field in p[0] or not any(r["aten_launches"] for r in p)]
            if ratios := [total(a, field) / total(b, field) for a, b in fair]:
                means.append(f"{field} {statistics.geometric_mean(ratios):.3f}x")
        print(f"geomean of Inductor over fuser ({len(pairs)} of {len(rows)} rows):", *means)
    if rows and opts.dynamic:
        against_static(rows)
    return any("failed" in row.get(side, {}) for row in rows.values() for side in ("fuser", "static"))


if __name__ == "__main__":
    sys.exit(main())
