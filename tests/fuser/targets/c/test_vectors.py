"""Kernels with explicit vectors give the same results for each instruction set and compiler that this machine has."""

import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from weight_formats import FORMATS

from fuser.runtime.toolchain.c import native, processors

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", ["native"], indirect=True)]

CROSS_GCC = "aarch64-linux-gnu-gcc"
CASES = [
    ("float32", 7, torch.float32),
    ("float16", 1, torch.float32),
    ("float8", 2, torch.float32),
    ("by_columns", 3, torch.bfloat16),
    ("int8_groups", 1, torch.float16),
    ("int4_halves", 8, torch.float32),
    ("int4_short_groups", 1, torch.float32),
    ("int4_signed", 2, torch.bfloat16),
    ("table4", 1, torch.float32),
    ("checked_table", 1, torch.float32),
    ("signs", 1, torch.float32),
    ("no_vector_form", 1, torch.float32),
    ("int4_interleaved", 40, torch.bfloat16),
]
# Reads each argument, and writes back the last.
MAIN = """
#include <stdio.h>
static const int sizes[] = {{{sizes}}};
int main(void) {{
    void *p[{count}];
    for (int i = 0; i < {count}; i++) if (!fread(p[i] = __builtin_malloc(sizes[i]), sizes[i], 1, stdin)) return 2;
    return {name}(1, {arguments}) || !fwrite(p[{count} - 1], sizes[{count} - 1], 1, stdout);
}}
"""


def builds():
    """Each is a command that compiles, and the words that run its result."""
    sets, can_emulate = processors.instruction_sets(), shutil.which("qemu-aarch64") and shutil.which(CROSS_GCC)
    for compiler, flags in (("gcc", native._GCC_FLAGS), ("clang", native._CLANG_FLAGS)):
        if shutil.which(compiler):
            yield from (([compiler, *native._COMMON_FLAGS, *flags, *sets[name]], []) for name in processors.supported())
        if shutil.which(compiler) and can_emulate:
            cross = [CROSS_GCC] if compiler == "gcc" else [compiler, "--target=aarch64-linux-gnu"]
            yield [*cross, "-static", *native._COMMON_FLAGS, *flags], ["qemu-aarch64"]


def launch_of(target, monkeypatch, name, rows, dtype):
    """A product's code, and its arguments after it has run here. The last is its result."""
    decode, *tensors = FORMATS[name](37, 96, dtype)
    x, launches, load = torch.randn(rows, 96).to(dtype), [], native.load

    def watched(code, *rest):
        function = load(code, *rest)
        return lambda threads, *addresses: launches.append((code, addresses)) or function(threads, *addresses)

    with monkeypatch.context() as patch:
        patch.setattr(native, "load", watched)
        linear = target.compile(lambda x, *tensors: F.linear(x, decode(*tensors)), products="generated")
        result = linear.run(x, *tensors)
    ((code, addresses),), by_address = launches, {each.data_ptr(): each for each in (x, *tensors, result)}
    return code, [by_address[address] for address in addresses]


@pytest.mark.parametrize(("name", "rows", "dtype"), CASES, ids=str)
def test_a_format_of_weights(target, monkeypatch, tmp_path, name, rows, dtype):
    code, (*operands, want) = launch_of(target, monkeypatch, name, rows, dtype)
    tensors = [*operands, torch.zeros_like(want)]
    sizes = ", ".join(str(each.nbytes) for each in tensors)
    arguments = ", ".join(f"p[{number}]" for number in range(len(tensors)))
    main = MAIN.format(sizes=sizes, count=len(tensors), name=code.name, arguments=arguments)
    files = [tmp_path / f"{number}.c" for number in range(1 + len(code.links))]
    for file, source in zip(files, [code.source + main, *code.links]):
        file.write_text(source)
    given = b"".join(each.flatten().view(torch.uint8).numpy().tobytes() for each in tensors)
    for command, emulator in builds():
        subprocess.run([*command, *files, "-lm", "-o", tmp_path / "kernel"], check=True)
        done = subprocess.run([*emulator, tmp_path / "kernel"], input=given, capture_output=True, check=True)
        got = torch.frombuffer(bytearray(done.stdout), dtype=dtype).view_as(want)
        torch.testing.assert_close(got, want, msg=lambda text, command=command: f"{command}: {text}")
