"""From a process's start to MiniLM's first embedding, beside ONNX Runtime, in new environments with no PyTorch."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from checkout import ROOT, use_checkout

SENTENCE = "A compiled model starts quickly and needs little memory."
PUBLISHED_ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
MOST_SECONDS, MOST_MEMORY = 0.3, 1.3  # The second is in multiples of the weights, and comes on top of Python's own.

_TOKENS = "import numpy as np\nids = np.array([{ids}])\nmask = np.ones_like(ids)\n"
_ONNX = """import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {threads}
%s
hidden = session.run(None, dict(input_ids=ids, attention_mask=mask, token_type_ids=0 * ids))[0]
"""
_FUSER = "import fuser\nhidden = fuser.load('minilm.fuser')(input_ids=ids, attention_mask=mask)['last_hidden_state']\n"
_POOLED = "embedding = hidden[0].mean(0).tolist()\n"
_REPORT = """import time
now = time.monotonic()
peak = next(line for line in open('/proc/self/status') if line.startswith('VmHWM')).split()[1]
print([now, int(peak) * 1024, globals().get('embedding', [])])
"""
_AS_PUBLISHED = "session = onnxruntime.InferenceSession('minilm.onnx', options)"
_OPTIMISED = """options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
session = onnxruntime.InferenceSession('optimised.onnx', options)"""
ROWS = {  # each with its environment and its script
    "Python alone": ("fuser", ""),
    "Python and NumPy": ("fuser", _TOKENS),
    "fuser": ("fuser", _TOKENS + _FUSER + _POOLED),
    "ONNX Runtime": ("onnxruntime", _TOKENS + _ONNX % _AS_PUBLISHED + _POOLED),
    "ONNX Runtime, optimised beforehand": ("onnxruntime", _TOKENS + _ONNX % _OPTIMISED + _POOLED),
}


def export(folder: Path) -> None:
    """Writes both sides' files, with the sentence's tokens and eager's embedding of them."""
    use_checkout()
    import huggingface_hub
    import torch
    import transformers
    from published import PUBLISHED

    minilm = PUBLISHED["minilm"]
    model = minilm.pretrained(add_pooling_layer=False)
    ids = transformers.AutoTokenizer.from_pretrained(minilm.checkpoint)(SENTENCE).input_ids
    with torch.no_grad():
        minilm.exported(model, 64, 512, "cpu", folder / "minilm.fuser")
        embedding = model(torch.tensor([ids])).last_hidden_state[0].mean(0).tolist()
    shutil.copyfile(huggingface_hub.hf_hub_download(*PUBLISHED_ONNX), folder / "minilm.onnx")
    facts = {"ids": ids, "embedding": embedding, "weights": sum(each.nbytes for each in model.parameters())}
    (folder / "facts.json").write_text(json.dumps(facts))


def install(folder: Path) -> None:
    """pip builds in the tree that it is given, so it gets a copy."""
    with tempfile.TemporaryDirectory() as scratch:
        source = shutil.copytree(ROOT, Path(scratch, "source"), True, shutil.ignore_patterns(".*", "tests", "build"))
        wanted = {"fuser": ["--no-deps", "numpy", str(source)], "onnxruntime": ["onnxruntime"]}
        for name, packages in wanted.items():
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / name], check=True)
            pip = [sys.executable, "-m", "pip", "--python", folder / name / "bin/python", "install", "--quiet"]
            subprocess.run([*pip, *packages], env=_without_our_path(), check=True)
    optimise = (
        "import onnxruntime; options = onnxruntime.SessionOptions(); options.log_severity_level = 3; "
        "options.optimized_model_filepath = 'optimised.onnx'; onnxruntime.InferenceSession('minilm.onnx', options)"
    )
    subprocess.run([folder / "onnxruntime/bin/python", "-I", "-c", optimise], cwd=folder, check=True)


def _without_our_path() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "FUSER_"))}


def measure(folder: Path, row: str, facts: dict, threads: int) -> tuple[float, int]:
    """Seconds from before the process is made, and its peak resident bytes, which include the pages of mapped files."""
    environment, script = ROWS[row]
    command = [folder / environment / "bin/python", "-I", "-c", script.format(**facts, threads=threads) + _REPORT]
    variables = _without_our_path() | {"OMP_NUM_THREADS": str(threads)}
    start = time.monotonic()
    end, peak, embedding = json.loads(subprocess.check_output(command, cwd=folder, env=variables))
    if _POOLED in script and not max(abs(a - b) for a, b in zip(embedding, facts["embedding"], strict=True)) < 1e-4:
        raise AssertionError(f"{row} gives another embedding than eager")
    return end - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="export,install,run", help="without a step, --folder has what it made")
    parser.add_argument("--folder", type=Path, help="keep the files and the environments here")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=11)
    opts = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(opts.folder or temporary).absolute()).mkdir(exist_ok=True)
        for step in (each for each in (export, install) if each.__name__ in opts.steps):
            step(folder)
        if "run" not in opts.steps:
            return
        facts = json.loads((folder / "facts.json").read_text())
        rounds = [{row: measure(folder, row, facts, opts.threads) for row in ROWS} for _ in range(1 + opts.repeats)][1:]
    seconds = {row: statistics.median(each[row][0] for each in rounds) for row in ROWS}
    peaks = {row: max(each[row][1] for each in rounds) for row in ROWS}
    print(f"{facts['weights'] / 1e6:.0f} MB of weights, {len(facts['ids'])} tokens, {opts.threads} threads")
    for row in ROWS:
        print(f"{row:36}{seconds[row]:7.3f} s{peaks[row] / 1e6:7.0f} MB")
    most = MOST_MEMORY * facts["weights"] + peaks["Python alone"]
    print(f"{'the limits for fuser':36}{MOST_SECONDS:7.3f} s{most / 1e6:7.0f} MB")
    sys.exit(seconds["fuser"] > MOST_SECONDS or peaks["fuser"] > most)


if __name__ == "__main__":
    main()
