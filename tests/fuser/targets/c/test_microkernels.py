"""The microkernels of products, called directly, for each instruction set that this machine can run or emulate."""

import ctypes
import functools
import itertools
import math
import mmap
import random
import shutil
import subprocess
import zipfile
from dataclasses import dataclass, replace

import pytest
import torch

import fuser
from fuser.runtime.program.code import Code, Parameter
from fuser.runtime.toolchain import Toolchain, c_flags
from fuser.runtime.toolchain.c import processors
from fuser.targets.c.microkernels import microkernels

SUFFIXES = {torch.float32: "f32", torch.float64: "f64", torch.bfloat16: "bf16", torch.float16: "f16", torch.int8: "i8"}
SUMS = {torch.float64: torch.float64, torch.int8: torch.int32}  # the others' are float32
SENTINEL = 77
CALLER = """
#include <stdint.h>
void fz_pack_TYPE(void *, void *, void *, int64_t, int64_t, int64_t);
void fz_dot_TYPE(void *, int64_t, void *, void *, int64_t, int64_t, void *, int64_t, int64_t, int);
void fuser_use_openmp(void *a, void *b, void *c) {}

int multiply(int threads, void *acc, void *panel, void *a, void *a_starts, void *b, void *b_starts, int64_t *numbers) {
    struct { int64_t pitch, a_step, a_lines, b_step, b_lines, depth, accumulate; } *n = (void *)numbers;
    fz_pack_TYPE(panel, b, b_starts, n->b_step, n->b_lines, n->depth);
    fz_dot_TYPE(acc, n->pitch, a, a_starts, n->a_step, n->a_lines, panel, n->b_lines, n->depth, n->accumulate);
    return 0;
}
"""
FEW_ROWS_CALLER = """
#include <stdint.h>
void fz_dot_few_TYPE(void *, int64_t, void *, void *, int64_t, int64_t, void *, void *, int64_t, int64_t, int64_t, int);
void fuser_use_openmp(void *a, void *b, void *c) {}

int multiply(int threads, void *acc, void *panel, void *a, void *a_starts, void *b, void *b_starts, int64_t *n) {
    fz_dot_few_TYPE(acc, n[0], a, a_starts, n[1], n[2], b, b_starts, n[3], n[4], n[5], n[6]);
    return 0;
}
"""
PLAIN_CALLER = """
#include <stdint.h>
void fz_dot_plain_TYPE(void *, int64_t, void *, void *, int64_t, int64_t,
                       void *, int64_t, void *, int64_t, int64_t, int);
void fuser_use_openmp(void *a, void *b, void *c) {}

int multiply(int threads, void *acc, void *panel, void *a, void *a_starts, void *b, void *b_starts, int64_t *n) {
    fz_dot_plain_TYPE(acc, n[0], a, a_starts, n[1], n[2], b, n[3], panel, n[4], n[5], n[6]);
    return 0;
}
"""
# For the emulator: reads the arguments of each call, each after its size, and writes back the first.
SERVER = """
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    for (;;) {
        int64_t sizes[7];
        void *p[7];
        for (int i = 0; i < 7; i++) {
            if (!fread(sizes + i, 8, 1, stdin)) return 0;
            if (!fread(p[i] = aligned_alloc(64, sizes[i] + 63 & -64), sizes[i], 1, stdin)) return 1;
        }
        multiply(1, p[0], p[1], p[2], p[3], p[4], p[5], p[6]);
        fwrite(p[0], sizes[0], 1, stdout);
        fflush(stdout);
        for (int i = 0; i < 7; i++) free(p[i]);
    }
}
"""


def guarded(tensor, at_end):
    """A copy that ends where an unreadable page begins, or else begins where one ends."""
    page = mmap.PAGESIZE
    room = -(-tensor.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for guard in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + guard), ctypes.c_size_t(page), 0) == 0
    first = page + (room - tensor.nbytes if at_end else 0)
    return memory[first : first + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def call_here(function, *tensors):
    for at_end in (False, True):
        copies = [guarded(each, at_end) for each in tensors]
        function(1, *(ctypes.c_void_p(each.data_ptr()) for each in copies))
    return copies[0].clone()


def call_emulated(server, *tensors):
    for each in tensors:
        server.stdin.write(each.nbytes.to_bytes(8, "little") + each.flatten().view(torch.uint8).numpy().tobytes())
    server.stdin.flush()
    acc = tensors[0]
    return torch.frombuffer(bytearray(server.stdout.read(acc.nbytes)), dtype=acc.dtype).view(acc.shape)


def libraries():
    for dtype, suffix in SUFFIXES.items():
        for target in ["cpu", *(f"cpu-{each}" for each in processors.supported())]:
            quick = target == "cpu" or dtype in (torch.bfloat16, torch.int8) or (target, suffix) == ("cpu-avx2", "f32")
            yield pytest.param((dtype, target), id=f"{suffix}-{target}", marks=() if quick else pytest.mark.slow)
        for arm in ("armv8-a", "armv8.6-a"):  # The second has the dot instructions for int8 and bfloat16.
            yield pytest.param((dtype, arm), id=f"{suffix}-{arm}", marks=pytest.mark.slow)


def attention_libraries():
    for each in libraries():
        ((dtype, target),) = each.values
        if dtype.is_floating_point:
            quick = (dtype, target) in [(torch.float32, "cpu"), (torch.bfloat16, "cpu"), (torch.float32, "cpu-avx2")]
            yield pytest.param((dtype, target), id=each.id, marks=() if quick else pytest.mark.slow)


@pytest.fixture(scope="module", params=list(libraries()))
def library(request, tmp_path_factory):
    yield from built(*request.param, CALLER, "dot", tmp_path_factory)


@pytest.fixture(scope="module", params=list(attention_libraries()))
def few_rows_library(request, tmp_path_factory):
    yield from built(*request.param, FEW_ROWS_CALLER, "dot_few", tmp_path_factory)


@pytest.fixture(scope="module", params=list(attention_libraries()))
def plain_library(request, tmp_path_factory):
    yield from built(*request.param, PLAIN_CALLER, "dot", tmp_path_factory)


def built(dtype, target, caller, name, tmp_path_factory):
    caller, folder = caller.replace("TYPE", SUFFIXES[dtype]), tmp_path_factory.mktemp("microkernels")
    if target.startswith("cpu"):
        pointers = tuple(Parameter(f"pointer_{n}", "*u8") for n in range(7))
        code = Code("multiply", target, caller, pointers, links=(microkernels(dtype, name),))
        (folder / "multiply.so").write_bytes(Toolchain().build(code).image)
        yield Library(dtype, functools.partial(call_here, ctypes.CDLL(str(folder / "multiply.so")).multiply))
        return
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("needs aarch64-linux-gnu-gcc and qemu-aarch64")
    (folder / "main.c").write_text(caller + SERVER)
    (folder / "dot.c").write_text(microkernels(dtype, name))
    flags = [each for each in c_flags() if not each.startswith("-m") and each not in ("-fvectorize", "-fslp-vectorize")]
    command = ["aarch64-linux-gnu-gcc", *flags, f"-march={target}", "-static", "main.c", "dot.c"]
    subprocess.run(command, cwd=folder, check=True)
    emulator = ["qemu-aarch64", "-cpu", "max", folder / "a.out"]
    with subprocess.Popen(emulator, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield Library(dtype, functools.partial(call_emulated, server))


@dataclass(frozen=True)
class Operand:
    data: torch.Tensor
    starts: torch.Tensor
    step: int
    depth: int

    def places(self):
        return self.starts[:, None] + torch.arange(self.depth) * self.step

    def matrix(self):
        return self.data[self.places()].double()

    def lines(self, chosen):
        return replace(self, starts=self.starts[chosen])


LAYOUTS = {  # the starts and the step of n lines of depth k
    "rows": lambda n, k: (torch.arange(n) * k, 1),
    "columns": lambda n, k: (torch.arange(n), n),
    "gathered rows": lambda n, k: (torch.randperm(n) * (k + 3), 1),
    "runs of columns": lambda n, k: (torch.arange(n) + torch.arange(n) // 21 * 5, 2 * n),
    "backwards": lambda n, k: (torch.arange(n), -n - 1),
    "strided": lambda n, k: (torch.arange(n) * -3 * k, 3),
    "windows": lambda n, k: (torch.arange(n), 1),
    "repeated": lambda n, k: (torch.arange(n) // 2, 0),
}


@dataclass(frozen=True)
class Library:
    dtype: torch.dtype
    call: functools.partial

    def operand(self, layout, lines, depth):
        """Its data runs from its first element to its last. With floats, what is no element of it is NaN."""
        starts, step = LAYOUTS[layout](lines, depth)
        starts = starts - starts.min() - min(0, (depth - 1) * step)
        size = int(starts.max()) + max(0, (depth - 1) * step) + 1
        if self.dtype == torch.int8:
            return Operand(torch.randint(-128, 128, (size,), dtype=torch.int8), starts, step, depth)
        operand = Operand(torch.full((size,), math.nan, dtype=self.dtype), starts, step, depth)
        operand.data[operand.places()] = torch.randn(size, dtype=self.dtype)[operand.places()]
        return operand

    def multiply(self, a, b, onto=None):
        """`a` is read where it lies, and `b` is packed."""
        sums, rows, columns = SUMS.get(self.dtype, torch.float32), len(a.starts), len(b.starts)
        padded = -(-columns // 16) * 16
        acc = torch.full((rows, padded + 16), SENTINEL, dtype=sums)
        if onto is not None:
            acc[:, :columns] = onto
        panel = torch.empty(padded * -(-a.depth // 4) * 4 + 1024, dtype=sums)
        panel.view(torch.uint8).fill_(255)  # NaN, as a float of any width
        numbers = torch.tensor([acc.shape[1], a.step, rows, b.step, columns, a.depth, onto is not None])
        acc = self.call(acc, panel, a.data, a.starts, b.data, b.starts, numbers)
        assert (acc[:, padded:] == SENTINEL).all()
        return acc[:, :columns]

    def check(self, a, b):
        found, expected = self.multiply(a, b), a.matrix() @ b.matrix().T
        # Each addition rounds by at most one unit in the last place of the sum of the terms' magnitudes.
        unit = torch.finfo(found.dtype).eps if found.is_floating_point() else 0
        bound = unit * a.depth * (a.matrix().abs() @ b.matrix().abs().T)
        assert ((found - expected).abs() <= bound).all(), (len(a.starts), a.step, len(b.starts), b.step, a.depth)


def test_every_layout_on_each_side(library):
    for left, right in zip(LAYOUTS, reversed(LAYOUTS)):
        library.check(library.operand(left, 45, 71), library.operand(right, 53, 71))


def test_ragged_sizes(library):
    choose = random.Random(0).choice
    depths = [1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 66, 130]
    columns = [1, 2, 5, 8, 9, 15, 16, 17, 20, 32, 40, 48, 64, 65, 80, 96, 150]
    for rows, count, depth in zip(range(1, 35), itertools.cycle(columns), itertools.cycle(depths)):
        a, b = (library.operand(choose(["rows", "columns"]), lines, depth) for lines in (rows, count))
        library.check(a, b)


def test_a_few_rows_by_an_operand_of_every_layout(few_rows_library):
    library, choose = few_rows_library, random.Random(0).choice
    sizes = [(1, 1), (3, 16), (16, 3), (17, 17), (64, 64), (100, 40), (37, 515), (150, 130)]
    for layout, (count, depth) in itertools.product(LAYOUTS, sizes):
        a = library.operand(choose(["rows", "columns"]), choose([1, 2, 4, 5, 8]), depth)
        library.check(a, library.operand(layout, count, depth))


def test_a_plain_matrix_serves_as_a_panel(plain_library):
    for pitch, count, depth in [(64, 64, 128), (64, 49, 1), (64, 20, 77), (48, 33, 16), (16, 9, 400), (64, 64, 400)]:
        a, b = plain_library.operand("columns", 21, depth), plain_library.operand("columns", pitch, depth)
        plain_library.check(a, b.lines(slice(count)))


@pytest.mark.parametrize("depth", [384, 385, 1536, 3075])
def test_a_depth_of_several_slabs(library, depth):
    for left, right in [("rows", "columns"), ("columns", "rows")]:
        library.check(library.operand(left, 19, depth), library.operand(right, 18, depth))


@pytest.mark.parametrize("columns", [16, 270])
def test_a_step_of_whole_pages(library, columns):
    a = library.operand("columns", 1024, 9).lines(slice(990, None))
    library.check(a, library.operand("rows", columns, 9))


def test_the_sum_is_added_last(library):
    a, b = library.operand("rows", 7, 50), library.operand("rows", 20, 50)
    product = library.multiply(a, b)
    onto = (torch.randn(product.shape) * 1000).to(product.dtype)
    assert torch.equal(library.multiply(a, b, onto), onto + product)


def test_an_elements_bits_depend_on_its_two_lines_alone(library):
    a, b = library.operand("rows", 29, 402), library.operand("columns", 85, 402)
    whole = library.multiply(a, b)
    for rows, columns in [(slice(3, 4), slice(84, 85)), (slice(1, 9), slice(7, 40)), (slice(11, 29), slice(1, 66))]:
        assert torch.equal(library.multiply(a.lines(rows), b.lines(columns)), whole[rows, columns])
    assert torch.equal(library.multiply(b, a), whole.T)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_extreme_values(library, layout):
    a, b = library.operand(layout, 17, 67), library.operand(layout, 19, 67)
    if library.dtype == torch.int8:
        for left, right in itertools.product((-128, 127), repeat=2):
            a.data.fill_(left), b.data.fill_(right)
            assert (library.multiply(a, b) == 67 * left * right).all()
        return
    for operand in (a, b):
        operand.data.abs_().add_(1)
        operand.data[operand.places()[[0, -1], [0, -1]]] = math.inf
    a.data[a.places()[5, 9]] = math.nan
    found, expected = library.multiply(a, b), (a.matrix()[:, None] * b.matrix()).sum(-1)
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(found.isposinf(), expected.isposinf())


def test_a_saved_program_holds_its_microkernels_only_as_machine_code(tmp_path):
    x, weight = torch.randn(40, 50), torch.randn(50, 70)
    fuser.export(torch.mm, (x, weight), targets=["cpu"], products="generated").save(path := tmp_path / "mm.fuser")
    with zipfile.ZipFile(path) as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    assert b"fz_dot_f32(" in contents and b"SLAB_WORDS" not in contents
    torch.testing.assert_close(fuser.load(path)(x, weight), x @ weight, atol=1e-4, rtol=1e-5)
