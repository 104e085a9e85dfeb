"""Time per call from C: of one tiny kernel, and of each of many small ones on one thread and on several."""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from checkout import use_checkout

use_checkout()

import fuser  # noqa: E402
from fuser.runtime.toolchain import c_compiler  # noqa: E402
from fuser.tools.cli.main import execute  # noqa: E402

KERNELS = 100
# Arguments: threads, rows, columns and calls. It prints the median of 31 rounds, in nanoseconds for a call.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "fuser.h"

static int compare(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

int main(int count, char **words) {
    fuser_options options = {.version = FUSER_VERSION, .threads = atoi(words[1]), .weights_path = "model.weights"};
    int64_t shape[2] = {atoi(words[2]), atoi(words[3])}, calls = atoi(words[4]);
    fuser_tensor x = {calloc(shape[0] * shape[1], 4), .ndim = 2, .dtype = {FUSER_FLOAT, 32, 1}, .shape = shape};
    fuser_model *model;
    fuser_instance *instance;
    fuser_result *result;
    fuser_call call = {.operand_count = 1, .operands = &x, .results = &result, .result_count = 1};
    if (fuser_open(&options, &model, NULL) || fuser_new_instance(model, NULL, &instance, NULL)) return 1;
    double times[31];
    for (int round = 0; round < 31; round++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int i = 0; i < calls; i++) {
            if (fuser_run(instance, &call, NULL)) return 1;
            result->release(result);
        }
        clock_gettime(CLOCK_MONOTONIC, &end);
        times[round] = ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / calls;
    }
    qsort(times, 31, sizeof *times, compare);
    printf("%f\n", times[15]);
}
"""


def one_kernel(x: torch.Tensor) -> torch.Tensor:
    return torch.tanh(x * 2 + 1)


def many_kernels(x: torch.Tensor) -> torch.Tensor:
    """Each needs the last one's neighbouring rows, so they cannot fuse."""
    for _ in range(KERNELS):
        x = x.roll(1, 0).softmax(1)
    return x


def build(model: Callable[[torch.Tensor], torch.Tensor], columns: int, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [{0: torch.export.Dim("rows", min=2, max=4096)}]
    fuser.export(model, (torch.zeros(4, columns),), None, rows, "cpu").save(folder / "model.fuser")
    execute(["library", str(folder / "model.fuser"), "-o", str(folder)])
    linking = "-I.", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN", "-o", "driver"
    subprocess.run([*c_compiler(), "-O2", "-xc", "-", *linking], input=DRIVER, text=True, cwd=folder, check=True)
    return folder


def nanoseconds(folder: Path, *arguments: int) -> float:
    return float(subprocess.check_output(["./driver", *map(str, arguments)], cwd=folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=min(os.cpu_count() or 1, 4))
    threads = parser.parse_args().threads
    with tempfile.TemporaryDirectory() as folder:
        tiny, many = build(one_kernel, 8, Path(folder, "tiny")), build(many_kernels, 128, Path(folder, "many"))
        print(f"\none kernel on 4 x 8 elements: {nanoseconds(tiny, threads, 4, 8, 20_000):.0f} ns a call")
        print(f"\n{f'µs for each of {KERNELS} softmaxes':32}{'1 thread':>12}{f'{threads} threads':>12}")
        for rows in (8, 32, 64, 128, 512):
            times = (nanoseconds(many, each, rows, 128, 2048 // rows) / KERNELS / 1e3 for each in (1, threads))
            print(f"{f'{rows} x 128':32}{''.join(f'{each:12.2f}' for each in times)}")


if __name__ == "__main__":
    main()
