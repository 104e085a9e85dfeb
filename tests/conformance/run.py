"""Run PyTorch's own operator samples through fuser, forward and gradient, and compare with eager.

    python tests/conformance/run.py -k 'diagonal|tril'
    python tests/conformance/run.py --log build/conformance --shard 0/2

A run with a log goes on where the last one stopped. The run that completes the log writes the manual's table of
operators, docs/internals/conformance.md.
"""

import argparse
import json
import re
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from conformance import table, trial
from conformance.samples import operators
from isolation import Crashed, Worker
from performance.checkout import ROOT, use_checkout


def shard(text):
    index, count = map(int, text.split("/"))
    if not 0 <= index < count:
        raise ValueError(text)
    return index, count


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", metavar="REGEX", help="only ops whose name matches")
    parser.add_argument("--shard", type=shard, default=(0, 1), metavar="I/N", help="every Nth op, from the Ith")
    parser.add_argument("--log", type=Path, metavar="FOLDER", help="shards may share one")
    parser.add_argument("--again", action="store_true", help="also run the chosen ops that the log says passed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vary", action="store_true", help="give samples other layouts, NaNs and infinities")
    parser.add_argument("--no-sim", action="store_true", help="leave out the samples that run under ptxsim")
    parser.add_argument("--complex", action="store_true", help="run samples of complex64 instead of the other dtypes")
    return parser.parse_args(arguments)


def faults_of(record):
    return table.having(record, *table.FAULTS)


def run_isolated(worker, name, settings):
    try:
        return worker.run(trial.run, name, settings.seed, settings.vary, not settings.no_sim, settings.complex)
    except Crashed as error:
        sample = {"outcome": "crashed", "mode": "cpu or ptxsim", "sample": "any sample", "why": str(error)}
        return {"op": name, "samples": [sample], "unfused": []}


def main(arguments=None):
    settings, worker = parse_arguments(arguments), Worker()
    use_checkout()
    is_standard = not (settings.seed or settings.vary or settings.no_sim or settings.complex)
    kind = f"seed{settings.seed}{'-vary' * settings.vary}{'-cpu' * settings.no_sim}{'-complex' * settings.complex}"
    folder = settings.log and settings.log / kind
    (index, count), records = settings.shard, {}
    for name in [each for each in operators() if re.search(settings.k, each)][index::count]:
        path = folder and folder / f"{name}.json"
        if path and path.exists() and not settings.again and not faults_of(logged := json.loads(path.read_text())):
            records[name] = logged
            continue
        start = time.monotonic()
        records[name] = run_isolated(worker, name, settings) | {"seconds": round(time.monotonic() - start, 1)}
        for fault in faults_of(records[name]):
            print(f"{fault['outcome'].upper()} {name}, {fault['sample']}\n    {fault['why']}", flush=True)
        if path:
            folder.mkdir(parents=True, exist_ok=True)
            (partial := folder / f"{name}.partial").write_text(json.dumps(records[name]))
            partial.replace(path)
    worker.close()

    outcomes = Counter(sample["outcome"] for record in records.values() for sample in record["samples"])
    fused = sum(map(table.is_fused, records.values()))
    print(f"{len(records)} ops, {fused} with no unfused op; samples: {dict(outcomes)}")
    paths = [folder / f"{name}.json" for name in operators()] if folder and is_standard else []
    if paths and all(map(Path.exists, paths)):
        page = table.page([json.loads(path.read_text()) for path in paths])
        (ROOT / "docs/internals/conformance.md").write_text(page)
        print("wrote docs/internals/conformance.md")
    return int(not records or any(outcomes[each] for each in table.FAULTS))


if __name__ == "__main__":
    sys.exit(main())
