"""A model's library, as a program in C meets it. The checks are in driver.c."""

import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.export import Dim

import fuser
from fuser.runtime.archive import container
from fuser.runtime.archive.manifest import Weight, native_member
from fuser.runtime.native import distribution
from fuser.runtime.program.values import DType
from fuser.runtime.toolchain.c import processors

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the driver reads /proc, and watches malloc")

DRIVER, CROSS_GCC = Path(__file__).with_name("driver.c"), "aarch64-linux-gnu-gcc"
ANYWHERE = ["bad_input", "layouts_and_state", "damaged_files", "eight_callers 800"]


class Model(torch.nn.Module):
    """Its numbers are small integers, so every order of summing gives the same bits."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(8 * 64.0).view(8, 64) * 5 % 7)
        self.register_buffer("weight", torch.arange(64 * 64.0).view(64, 64) * 3 % 11)
        self.register_buffer("calls", torch.zeros(()))

    def lookup(self, ids):
        mixed = self.table[ids] @ (self.weight - self.weight.amax(0))
        return mixed - mixed.amin(1, keepdim=True)

    def grow(self, length):
        self.calls += 1
        return self.calls.expand(length).contiguous()

    def add_to(self, x, y):
        return x.add_(y).sum()

    def halve(self, rounds, x):
        return torch.while_loop(lambda i, x: i > 0, lambda i, x: (i - 1, x / 2), (rounds, x))[1]


def build(folder, compiler, *flags):
    model = Model()
    entries = {
        "lookup": (model.lookup, (torch.arange(3),), None, [{0: Dim("rows", min=2, max=512)}]),
        "grow": (model.grow, (5,), None, [Dim.DYNAMIC]),
        "add_to": (model.add_to, (torch.ones(4), torch.ones(4))),
        "halve": (model.halve, (torch.tensor(2), torch.ones(4))),
    }
    with mock.patch.dict(os.environ, CC=compiler):
        fuser.export(entries, targets="cpu").save(folder / "model.fuser")
    archive = container.read(folder / "model.fuser")
    (folder / "libmodel.so").write_bytes(archive.members[native_member("cpu")])
    (folder / "model.weights").write_bytes(
        b"".join(distribution.weights_file(archive.tensors, archive.manifest.weights))
    )
    (folder / "expected").write_bytes(model.lookup(torch.arange(8)).numpy().tobytes())
    linking = "-I", distribution.SOURCES, "-L.", "-lmodel", "-pthread", "-Wl,-rpath,$ORIGIN", "-o", "driver"
    subprocess.run([*shlex.split(compiler), *flags, DRIVER, *linking], cwd=folder, check=True)
    return folder


def drive(folder, scenario, *before, **variables):
    command = [*before, "./driver", *scenario.split()]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, ""), scenario


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("library"), os.environ.get("CC", "cc"), "-DWATCH_MALLOC")


@pytest.mark.parametrize("scenario", [*ANYWHERE, "allocations_of_a_call", "workers", "forks 4000"])
def test_it(built, scenario):
    drive(built, scenario)


def test_eight_threads_make_100000_calls_in_flat_memory(built):
    drive(built, "flat_memory 100000")


@pytest.mark.parametrize("instruction_set", processors.supported())
def test_each_build_of_the_kernels_is_right(built, instruction_set):
    drive(built, "eight_callers 400", FUSER_INSTRUCTION_SET=instruction_set)


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
def test_it_needs_only_the_c_library_and_exports_only_its_header(built):
    shown = subprocess.check_output(["readelf", "-dW", "--dyn-syms", built / "libmodel.so"], text=True)
    assert {*re.findall(r"Shared library: \[(\w+)", shown)} <= {"libc", "libm", "libpthread"}
    exported = re.findall(r"(?:FUNC|OBJECT) +GLOBAL +DEFAULT +\d+ (\w+)", shown)
    assert {*exported} == {*re.findall(r"\b(fuser_\w+)\(", distribution.header())}
    assert not re.findall(r"UND (abort|exit|_exit|printf|puts|fprintf|write|__assert_fail)\b", shown)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_sanitizers_find_nothing(tmp_path, sanitizer):
    build(tmp_path, f"gcc -g -fsanitize={sanitizer}")
    # ThreadSanitizer needs its own layout of memory, and lets no forked child start a thread.
    before, more = (["setarch", "-R"], []) if sanitizer == "thread" else ([], ["workers"])
    for scenario in [*ANYWHERE, "eight_callers 8000", *more]:
        drive(
            tmp_path,
            scenario,
            *before,
            ASAN_OPTIONS="allocator_may_return_null=1:log_path=asan",
            TSAN_OPTIONS="allocator_may_return_null=1",
        )
    assert not re.findall("(?i).*error.*", "".join(log.read_text() for log in tmp_path.glob("asan*")))


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which(CROSS_GCC) and shutil.which("qemu-aarch64")), reason="needs AArch64 tools")
def test_a_cross_compiler_builds_it_for_aarch64(tmp_path):
    build(tmp_path, CROSS_GCC)
    target = container.read(tmp_path / "model.fuser").manifest.targets["cpu"]
    assert (target.platform, target.instruction_sets) == ("Linux aarch64", ("baseline",))
    for scenario in ANYWHERE:
        drive(tmp_path, scenario, "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")


def test_a_weights_file_does_not_pass_for_one_with_a_transposed_weight():
    stored = [Weight(("w",), DType("float32"), (4, 4), order, "w", True) for order in [(0, 1), (1, 0)]]
    assert len({distribution.opening([each]) for each in stored}) == 2
