"""Kernels against torch, and proof that each fault is caught."""

import contextvars
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch.testing import assert_close
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime.driver import driver

import ptxsim

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, math.inf, -math.inf, math.nan]


@pytest.fixture
def gpu():
    torch.manual_seed(0)
    with ptxsim.device(races=True) as gpu:
        yield gpu


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def fault(kind, match=""):
    return pytest.raises(ptxsim.Fault, match=f"^{kind} in kernel .*{match}")


@triton.jit
def copy(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n), i < n)


# Pointwise


@triton.jit
def arithmetic(x, y, out, n):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    a, b = tl.load(x + i, i < n), tl.load(y + i, i < n)
    results = (a + b, a - b, a * b, tl.maximum(a, b), tl.where(a < b, a, b), tl.abs(a))
    for k in tl.static_range(6):
        tl.store(out + k * n + i, results[k], i < n)


@pytest.mark.parametrize("dtype", FLOATS + INTS, ids=str)
def test_arithmetic_is_exact(gpu, dtype):
    x, y = (torch.randn(2, 1008) * 100 if dtype.is_floating_point else torch.randint(-(2**62), 2**62, (2, 1008))).to(
        dtype
    )
    out = x.new_empty(6, 1008)
    arithmetic[(2,)](x, y, out, 1008)
    same(out, torch.stack([x + y, x - y, x * y, x.maximum(y), x.minimum(y), x.abs()]))


@triton.jit
def integer_ops(x, y, out):
    i = tl.arange(0, 256)
    a, b = tl.load(x + i), tl.load(y + i)
    results = (a // b, a % b, a // 7, triton_helpers.div_floor_integer(a, b), a >> (b & 7), (a << (b & 7)) ^ ~b)
    for k in tl.static_range(6):
        tl.store(out + k * 256 + i, results[k])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_integer_division_and_shifts(gpu, dtype):
    x, y = (torch.randint(-(2**62), 2**62, (2, 256)) >> torch.randint(0, 62, (2, 256))).to(dtype)
    y[y.abs() < 2] = 3
    out = x.new_empty(6, 256)
    integer_ops[(1,)](x, y, out)
    quotients = [x.div(y, rounding_mode="trunc"), x.fmod(y), x.div(7, rounding_mode="trunc"), x // y]
    same(out, torch.stack([*quotients, x >> (y & 7), (x << (y & 7)) ^ ~y]))


@triton.jit
def cast(x, outs):
    i = tl.arange(0, 1024)
    for k in tl.static_range(len(outs)):
        tl.store(outs[k] + i, tl.load(x + i).to(outs[k].dtype.element_ty))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.int32, torch.int64], ids=str)
def test_casts(gpu, dtype):
    x = (torch.randn(1024, dtype=torch.float64) * 40).clamp(-127, 127).to(dtype)
    outs = tuple(torch.empty(1024, dtype=to) for to in [*FLOATS, torch.int8, torch.int16, torch.int64, torch.bool])
    cast[(1,)](x, outs)
    for out in outs:
        same(out, x.to(out.dtype))


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8(gpu, fp8):
    x = (torch.randn(1024) * 10 ** torch.linspace(-6, 2, 1024)).clamp(-448, 448)
    small, back = torch.empty(1024, dtype=fp8), torch.empty(1024)
    cast[(1,)](x, (small,))
    cast[(1,)](small, (back,))
    same(back, x.to(fp8).float())


@triton.jit
def unary(x, out, NAME: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + i, getattr(libdevice, NAME)(tl.load(x + i)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "name",
    ["tanh", "erf", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "atan", "asinh", "lgamma", "rsqrt", "floor"],
)
def test_libdevice(gpu, name, dtype):
    x = torch.randn(1024, dtype=dtype) * 10 ** torch.linspace(-4, 1, 1024, dtype=dtype)
    x[::8] *= 10 ** torch.linspace(0, 30, 128)  # the slow paths of sin, cos and tan
    x[: len(SPECIALS)] = torch.tensor(SPECIALS)
    out, eps = torch.empty_like(x), torch.finfo(dtype).eps
    unary[(8,)](x, out, name)
    atol = 32 * eps if name == "lgamma" else torch.finfo(dtype).tiny
    assert_close(out, getattr(torch, name)(x.double()).to(dtype), rtol=4 * eps, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_pow(gpu, dtype):
    @triton.jit
    def power(x, y, out):
        i = tl.arange(0, 256)
        tl.store(out + i, libdevice.pow(tl.load(x + i), tl.load(y + i)))

    x, y = torch.randn(2, 256, dtype=dtype) * 3
    x[:81], y[:81] = torch.cartesian_prod(torch.tensor(SPECIALS), torch.tensor(SPECIALS)).T
    out = torch.empty_like(x)
    power[(1,)](x, y, out)
    assert_close(out, x**y, rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


def test_philox(gpu):
    @triton.jit
    def draw(bits, normal, seed):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(bits + i, tl.randint(seed, i))
        tl.store(normal + i, tl.randn(seed, i))

    bits, normal = torch.empty(1 << 15, dtype=torch.int32), torch.empty(1 << 15)
    draw[(32,)](bits, normal, 0)
    assert bits[0] == 0x6627E8D5  # Philox4x32-10 of a zero counter and key
    assert abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03


def test_gather_with_64_bit_offsets(gpu):
    @triton.jit
    def gather(x, index, out, far):
        i = tl.arange(0, 256)
        tl.store(out + i, tl.load(x - far + tl.load(index + i)))

    x, index, out = torch.randn(999), torch.randint(999, (256,)), torch.empty(256)
    gather[(1,)](x, index + 2**33, out, 2**33)
    same(out, x[index])


def test_switch_on_the_block_index(gpu):
    @triton.jit
    def switch(x, out):
        i, block = tl.arange(0, 128), tl.program_id(0)
        value = tl.load(x + i)
        if block == 0:
            value = tl.exp(value)
        elif block == 1:
            value = tl.cumsum(value)
        elif block == 2:
            value -= tl.max(value)
        elif block == 3:
            value = libdevice.erf(value)
        elif block == 4:
            value *= tl.load(x + 127 - i)
        elif block == 5:
            value /= tl.sum(value * value)
        tl.store(out + block * 128 + i, value)

    x, out = torch.randn(128), torch.empty(7, 128)
    switch[(7,)](x, out)
    assert_close(out, torch.stack([x.exp(), x.cumsum(0), x - x.max(), x.erf(), x * x.flip(0), x / x.square().sum(), x]))


def test_choice_between_arguments(gpu):
    @triton.jit
    def pick(tensors, sizes, out):
        i, block, x, n = tl.arange(0, 128), tl.program_id(0), tensors[0], sizes[0]
        for k in tl.static_range(1, len(tensors)):
            if block == k:
                x, n = tensors[k], sizes[k]
        tl.store(out + block, tl.sum(tl.load(x + i, i < n, 0)))

    tensors, out = tuple(torch.randn(n) for n in range(2, 102, 5)), torch.empty(20)
    pick[(20,)](tensors, tuple(map(len, tensors)), out)
    assert_close(out, torch.stack([t.sum() for t in tensors]))


@triton.jit(noinline=True)
def choose(a, b, first):
    return tl.where(first, a, b)


def test_choice_between_arguments_of_a_call(gpu):
    @triton.jit
    def swap(x, out):
        tl.store(out + tl.program_id(0), choose(tl.load(x), tl.load(x + 1), tl.program_id(0) == 1))

    out = torch.empty(2)
    swap[(2,)](torch.tensor([5.0, 6.0]), out)
    assert out.tolist() == [6, 5]


def test_calls_loops_and_early_return(gpu):
    out = torch.zeros(40, 2, 3, dtype=torch.int32)
    collatz[(3, 2, 40)](out)
    steps = lambda n: 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)  # noqa: E731
    assert out.flatten().tolist() == [steps(n) if n % 5 else 0 for n in range(240)]


@triton.jit(noinline=True)
def collatz_step(n, steps):
    return tl.where(n % 2 == 1, 3 * n + 1, n // 2), steps + 1


@triton.jit
def collatz(out):
    start = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    if start % 5 == 0:
        return
    n, steps = start, 0
    while n != 1:
        n, steps = collatz_step(n, steps)
    tl.store(out + start, steps)


# Reductions, scans and layouts


@triton.jit
def row_statistics(x, stats, where, n, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    zeros = tl.zeros((ROWS, BLOCK), tl.float32)
    mean, m2, weight, best, index = zeros, zeros, zeros, zeros - float("inf"), zeros.to(tl.int32)
    for start in range(0, n, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        value = tl.load(x + row[:, None] * n + column).to(tl.float32)
        mean, m2, weight = triton_helpers.welford_reduce(value, mean, m2, weight, start == 0)
        best, index = triton_helpers.maximum_with_index(best, index, value, column)
    mean, m2, weight = triton_helpers.welford(mean, m2, weight, 1)
    tl.store(stats + 2 * row, mean)
    tl.store(stats + 2 * row + 1, m2 / weight)
    tl.store(where + row, triton_helpers.max_with_index(best, index, 1)[1])


@pytest.mark.parametrize("rows, block", [(1, 512), (8, 64), (32, 4)])
def test_welford_and_argmax(gpu, rows, block):
    x, stats, where = torch.randn(64, 1024).bfloat16(), torch.empty(64, 2), torch.empty(64, dtype=torch.int64)
    row_statistics[(64 // rows,)](x, stats, where, 1024, rows, block)
    assert_close(stats, torch.stack([x.float().mean(1), x.float().var(1, correction=0)], 1))
    same(where, x.argmax(1))


@triton.jit
def tile_ops(x, out, sums, tops):
    r, c = tl.arange(0, 32), tl.arange(0, 64)
    i = r[:, None] * 64 + c[None, :]
    tile = tl.load(x + i)
    tl.store(out + c[:, None] * 32 + r[None, :], tl.trans(tile))
    tl.store(out + 2048 + i, tl.cumsum(tile, 0))
    tl.store(out + 4096 + i, tl.cumsum(tile, 1, reverse=True))
    tl.store(out + 6144 + i, tl.sort(tile))
    tl.store(sums + c, tl.sum(tile, 0))
    tl.store(tops + r, tl.max(tile, 1))


SLOW_TO_SORT = [pytest.param(t, marks=pytest.mark.slow) for t in (torch.int8, torch.float16, torch.int32, torch.int64)]


@pytest.mark.parametrize("dtype", [torch.float32, *SLOW_TO_SORT], ids=str)
def test_transpose_scan_sort_reduce(gpu, dtype):
    x = torch.randint(-9, 10, (32, 64)).to(dtype)
    out, sums, tops = x.new_empty(4, 32, 64), x.new_empty(64), x.new_empty(32)
    tile_ops[(1,)](x, out, sums, tops)
    expected = [x.T.reshape(32, 64), x.cumsum(0), x.flip(1).cumsum(1).flip(1), x.sort().values]
    same(out, torch.stack([e.to(dtype) for e in expected]))
    same(sums, x.sum(0).to(dtype))
    same(tops, x.amax(1))


# Atomics and communication between blocks


@triton.jit
def scatter(x, index, out, tickets, counter):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    value, j = tl.load(x + i), tl.load(index + i)
    tl.atomic_add(out + j, value, sem="relaxed")
    tl.atomic_add(out + 64 + tl.arange(0, 512), value, sem="relaxed")
    if value.dtype.primitive_bitwidth > 16:
        tl.atomic_max(out + 16 + j, value)
        tl.atomic_min(out + 32 + j, value)
    tl.store(tickets + i, tl.atomic_add(counter + j * 0, 1))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64], ids=str)
def test_atomics(gpu, dtype):
    x, index = torch.randint(-5, 6, (1024,)).to(dtype), torch.randint(16, (1024,))
    out, tickets = x.new_zeros(576), torch.empty(1024, dtype=torch.int32)
    scatter[(2,)](x, index, out, tickets, tickets.new_zeros(1))
    same(out[64:], x.view(2, 512).sum(0).to(dtype))
    for k, how in enumerate(["sum", "amax", "amin"][: 3 if dtype.itemsize > 2 else 1]):
        same(out[16 * k : 16 * k + 16], x.new_zeros(16).scatter_reduce(0, index, x, how))
    assert sorted(tickets.tolist()) == list(range(1024))


@triton.jit
def grid_sum(x, partial, counter, out, SEM: tl.constexpr, BARRIER: tl.constexpr):
    i, blocks = tl.arange(0, 128), tl.num_programs(0)
    tl.store(partial + tl.program_id(0) * 128 + i, tl.load(x + tl.program_id(0) * 128 + i))
    if BARRIER:
        tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem=SEM) == blocks - 1:
        total = tl.zeros((128,), tl.float32)
        for block in range(blocks):
            total += tl.load(partial + block * 128 + i, cache_modifier=".cg")
        tl.store(out, tl.sum(total))
        tl.store(counter, 0)


def run_grid_sum(sem, barrier):
    x, counter, out = torch.randn(300, 128), torch.zeros(1, dtype=torch.int32), torch.empty(())
    grid_sum[(300,)](x, torch.empty_like(x), counter, out, sem, barrier)
    assert_close(out, x.sum(), rtol=1e-4, atol=1e-3)
    assert counter == 0


def test_last_block_done(gpu):
    run_grid_sum("acq_rel", True)


def test_spin_lock(gpu):
    @triton.jit
    def locked_add(total, lock):
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        i = tl.arange(0, 128)
        tl.store(total + i, tl.load(total + i) + tl.program_id(0))
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)

    total = torch.zeros(128)
    locked_add[(50,)](total, torch.zeros(1, dtype=torch.int32))
    assert (total == sum(range(50))).all()


def test_grid_barrier(gpu):
    @triton.jit
    def rotate(x, out, semaphore):
        tl.store(x + tl.program_id(0), tl.program_id(0))
        triton_helpers.x_grid_barrier(semaphore)
        tl.store(out + tl.program_id(0), tl.load(x + (tl.program_id(0) + 1) % tl.num_programs(0)))

    x, out = torch.zeros(400), torch.zeros(400)
    rotate[(400,)](x, out, torch.zeros(1, dtype=torch.uint32), launch_cooperative_grid=True)
    same(out, torch.arange(400.0).roll(-1))
    with pytest.raises(RuntimeError, match="cooperative"):
        rotate[(40000,)](x, out, torch.zeros(1, dtype=torch.uint32), launch_cooperative_grid=True)


# Matrix products


@triton.jit
def matmul(a, b, c, n, k):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    total = tl.zeros((64, 32), c.dtype.element_ty)
    for start in range(0, k, 32):
        j = start + tl.arange(0, 32)
        left = tl.load(a + rows * k + j[None, :], j[None, :] < k, 0)
        right = tl.load(b + j[:, None] * n + columns, j[:, None] < k, 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + rows * n + columns, total)


@pytest.mark.parametrize(
    "dtype, accumulator",
    [(torch.float16, torch.float32), (torch.float16, torch.float16), (torch.bfloat16, torch.float32),
     (torch.float32, torch.float32), (torch.int8, torch.int32)],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("arch, instruction", [(80, "mma.sync"), (90, "wgmma")])
def test_pipelined_dot(arch, instruction, dtype, accumulator):
    a, b = torch.randint(-4, 5, (128, 176)), torch.randint(-4, 5, (176, 64))
    c = torch.empty(128, 64, dtype=accumulator)
    with ptxsim.device(arch, races=True) as gpu:
        matmul[(2, 2)](a.to(dtype), b.to(dtype), c, 64, 176)
    same(c, (a @ b).to(accumulator))
    assert instruction in gpu.launches[0].ptx and "cp.async" in gpu.launches[0].ptx


def test_tma_is_refused(gpu):
    @triton.jit
    def tiled(x):
        tiles = tl.make_tensor_descriptor(x, [64, 32], [32, 1], [32, 32])
        tiles.store([0, 0], tiles.load([32, 0]))

    def launch():
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8))
        tiled[(1,)](torch.zeros(64, 32))

    with pytest.raises(NotImplementedError, match="arch=80"):
        contextvars.copy_context().run(launch)


# Faults


def test_out_of_bounds(gpu):
    with fault("out-of-bounds", "read of 4 bytes at byte 400 of argument x") as error:
        copy[(2,)](torch.zeros(100), torch.zeros(128), 101, 64)
    assert (error.value.kernel, error.value.block, error.value.thread) == ("copy", (1, 0, 0), 36)
    assert "ld.global" in error.value.instruction and "test_ptxsim.py" in error.value.source
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)
    with fault("out-of-bounds", "write of 4 bytes at byte 400 of argument out"):
        copy[(2,)](torch.zeros(128), torch.zeros(100), 101, 64)
    with fault("out-of-bounds"):
        copy[(2,)](torch.zeros(0), torch.zeros(128), 101, 64)


@triton.jit
def peek(x, out, offset):
    tl.store(out, tl.load(x + offset))


def test_running_into_another_argument_is_out_of_bounds(gpu):
    x, out = torch.zeros(4), torch.zeros(4)
    with fault("out-of-bounds", "argument x"):
        peek[(1,)](x, out, (out.data_ptr() - x.data_ptr()) // 4)


def test_offset_to_a_registered_tensor(gpu):
    x, other, out = torch.zeros(4), torch.ones(4), torch.zeros(1)
    gpu.register(other)
    peek[(1,)](x, out, (other.data_ptr() - x.data_ptr()) // 4)
    assert out == 1


def test_pointer_table_reaches_live_tensors(gpu):
    @triton.jit
    def firsts(table, out):
        i = tl.arange(0, 4)
        tl.store(out + i, tl.load(tl.load(table + i).to(tl.pointer_type(tl.float32))))

    tensors, out = [torch.full((3,), float(i)) for i in range(4)], torch.empty(4)
    table = torch.tensor([t.data_ptr() for t in tensors])
    _without_memory = torch.ones(2, device="meta"), torch.ones(2).to_sparse(), torch._to_functional_tensor(out.clone())
    firsts[(1,)](table, out)
    assert out.tolist() == [0, 1, 2, 3] and gpu.launches[0].bytes_read == 5 * 32
    tensors.pop()
    with fault("out-of-bounds", "no tensor"):
        firsts[(1,)](table, out)


def test_address_as_argument_keeps_to_its_storage(gpu):
    kernel, x, out = compile_copy(), torch.randn(256), torch.empty(512)
    kernel[(1, 1, 1)](x.data_ptr(), out.data_ptr(), 256, 512)
    same(out[:256], x)
    with fault("out-of-bounds", r"byte 1024 of a tensor of shape \[256\]"):
        kernel[(1, 1, 1)](x.data_ptr(), out.data_ptr(), 512, 512)


def compile_copy():
    signature = {"x": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}
    return triton.compile(
        ASTSource(copy, signature, {"BLOCK": 512}, {(i,): [["tt.divisibility", 16]] for i in range(3)})
    )


def test_wrong_divisibility_hint(gpu):
    with fault("misaligned", "16 bytes"):
        compile_copy()[(1, 1, 1)](torch.zeros(513)[1:], torch.zeros(512), 512, 512)


@triton.jit
def assembly(out, ASM: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(out + i, tl.inline_asm_elementwise(ASM, "=r,r", [i], tl.int32, is_pure=False, pack=1))


@pytest.mark.parametrize(
    "kind, asm",
    [
        ("out-of-bounds", "ld.shared.b32 $0, [$1 + 4096];"),
        ("trap", "trap;"),
        (
            "deadlock",
            "{ .reg .pred p; setp.eq.u32 p, $1, 0; @p bra L; bar.sync 0; bra M; L: bar.warp.sync -1; M: }",
        ),
    ],
)
def test_faults_in_assembly(gpu, kind, asm):
    with fault(kind):
        assembly[(1,)](torch.empty(128, dtype=torch.int32), asm)


def test_divergent_lanes_meet_at_a_shuffle(gpu):
    asm = """{ .reg .pred p; .reg .b32 n, t; mov.b32 n, $1; mov.b32 t, 0;
    L: add.s32 t, t, n; sub.s32 n, n, 1; setp.gt.s32 p, n, 0; @p bra L; shfl.sync.bfly.b32 $0, t, 1, 31, -1; }"""
    out = torch.empty(128, dtype=torch.int32)
    assembly[(1,)](out, asm)
    assert out.tolist() == [sum(range((i ^ 1) + 1)) for i in range(128)]


def test_indexed_branch(gpu):
    asm = """{ .reg .b32 i; and.b32 i, $1, 1; T: .branchtargets A, B; brx.idx i, T;
    A: mov.b32 $0, 5; bra C; B: mov.b32 $0, 7; C: }"""
    out = torch.empty(128, dtype=torch.int32)
    assembly[(1,)](out, asm)
    assert out.tolist() == [5, 7] * 64


@pytest.mark.parametrize("asm, name", [("fns.b32 $0, $1, 0, 1;", "fns"), ("prmt.b32.rc8 $0, $1, $1, 1;", "rc8")])
def test_unknown_instruction(gpu, asm, name):
    with pytest.raises(NotImplementedError, match=name):
        assembly[(1,)](torch.empty(128, dtype=torch.int32), asm)


def test_device_assert_and_print(gpu, capsys):
    @triton.jit(debug=True)
    def check(x):
        value = tl.load(x + tl.program_id(0) * 128 + tl.arange(0, 128))
        tl.device_assert(value >= 0, "negative value")
        tl.device_print("value", value)

    x = torch.full((256,), 1.5)
    check[(2,)](x)
    assert capsys.readouterr().out.count("value: 1.500000") == 256
    x[133] = -1
    with fault("assert", r"block \(1, 0, 0\), thread 5: negative value \(.*test_ptxsim.py"):
        check[(2,)](x)


def test_runaway_loop():
    @triton.jit
    def forever(flag):
        while tl.load(flag, volatile=True) == 0:
            pass

    with ptxsim.device(max_steps=2000), fault("step-limit"):
        forever[(2,)](torch.zeros(1))


@triton.jit
def masked_sums(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    a = tl.load(x + i, i < n, 0)
    b = tl.load(x + i, i < n)
    c = tl.load(x + i + n, i < n, 0)
    d = tl.load(x + i + n, i < n)
    for k in tl.static_range(4):
        tl.store(out + k, tl.sum((a, b, c, d)[k]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("block", [128, 1024])
@pytest.mark.parametrize("poison", [True, False])
def test_masked_load_without_other(dtype, block, poison):
    out = torch.empty(4, dtype=dtype)
    with ptxsim.device(poison=poison):
        masked_sums[(1,)](torch.ones(192, dtype=dtype), out, 96, block)
    assert (out != 96).tolist() == [False, poison, False, poison]


@triton.jit
def reverse(x, BARRIER: tl.constexpr):
    i = tl.arange(0, 128)
    value = tl.load(x + 127 - i)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + i, value)


def test_race_inside_a_block(gpu):
    reverse[(1,)](torch.arange(128.0), True)
    with fault("race", "read with no barrier"):
        reverse[(1,)](torch.arange(128.0), False)


def test_in_place_update_races_only_if_other_warps_use_the_old_value(gpu):
    @triton.jit
    def bump(step, out, USE: tl.constexpr):
        old = tl.load(step)
        tl.store(step, old + 1)
        if USE:
            tl.store(out + tl.arange(0, 128), old)

    step, out = torch.zeros(1), torch.zeros(128)
    bump[(1,)](step, out, False)
    assert step == 1 and gpu.launches[0].bytes_useful == 4 * 128 + 4
    with fault("race", "argument step"):
        bump[(1,)](step, out, True)


def test_race_between_blocks(gpu):
    @triton.jit
    def write(out, scale):
        tl.store(out, tl.program_id(0) * scale + 1)

    write[(300,)](torch.zeros(1), 0)  # the same value from all
    with fault("race", "also writes"):
        write[(2,)](torch.zeros(1), 2)


@pytest.mark.parametrize("sem, barrier", [("relaxed", True), ("acq_rel", False)])
def test_unpublished_partial_results(gpu, sem, barrier):
    with fault("race", "argument partial"):
        run_grid_sum(sem, barrier)


# The driver


def test_launch_record(gpu):
    @triton.jit
    def strided(x, out):
        i = tl.arange(0, 128)
        tl.store(out + tl.program_id(0) * 128 + i, tl.load(x + i * 16))

    x, out = torch.randn(4096), torch.empty(4096)
    kernel = copy[(8,)](x, out, 4000, 512)
    strided[(4,)](x, out)
    dense, sparse = gpu.launches
    assert (dense.name, dense.grid, dense.num_warps, dense.ptx) == ("copy", (8, 1, 1), 4, kernel.asm["ptx"])
    assert dense.registers == kernel.n_regs > 0 and dense.spills == dense.shared_bytes == 0
    assert dense.bytes_read == dense.bytes_written == 16000 and dense.bytes_requested == dense.bytes_useful == 32000
    assert dense.max_access_bytes == dense.mean_access_bytes == 16 and dense.warp_instructions % 32 == 0
    assert (sparse.bytes_read, sparse.bytes_written, sparse.bytes_useful) == (128 * 32, 2048, 4096)
    assert sparse.bytes_requested == 4 * 128 * 32 + 2048


def test_launch_limits(gpu):
    kernel, x = compile_copy(), torch.zeros(512)
    kernel[(0, 1, 1)](x, x, 512, 512)
    for grid, args, error in [
        ((1, 65536, 1), (x, x, 512, 512), RuntimeError),
        ((2**31, 1, 1), (x, x, 512, 512), OverflowError),
        ((1, 1, 1), (x, x, 2**31, 512), OverflowError),
        ((1, 1, 1), (x, x, 512), TypeError),
        ((1, 1, 1), (x, x, 1.5, 512), TypeError),
        ((1, 1, 1), (x, x.to("meta"), 512, 512), ValueError),
    ]:
        with pytest.raises(error):
            kernel[grid](*args)
    assert gpu.launches == []
    kernel = compile_copy()
    kernel.metadata = kernel.metadata._replace(shared=228 * 1024)
    with pytest.raises(triton.OutOfResources):
        kernel[(1, 1, 1)](x, x, 512, 512)


def test_contexts_threads_and_architectures():
    before, x, out = driver._active, torch.randn(64), torch.empty(64)
    with ptxsim.device() as outer:
        kernel = copy[(1,)](x, out, 64, 64)
        with ptxsim.device(arch=80) as inner, ThreadPoolExecutor(1) as pool:
            pool.submit(copy[(1,)], x, out, 64, 64).result()
        assert driver.active.utils.get_device_properties(0)["multiprocessor_count"] == 132
    assert driver._active is before
    assert "sm_90" in outer.launches[0].ptx and "sm_80" in inner.launches[0].ptx
    with ptxsim.device() as later:
        kernel[(1, 1, 1)](x, out, 64, 64)
    assert len(outer.launches) == len(inner.launches) == len(later.launches) == 1


def launch_cubin(kernel, *args, **metadata):
    """Launch as a loader would, from the binary and plain data."""
    _, function, *_ = driver.active.utils.load_binary(kernel.name, kernel.asm["cubin"], 0, 0)
    source = SimpleNamespace(signature={"x": "*fp32", "out": "*fp32"})
    launch = driver.active.launcher_cls(source, SimpleNamespace(**metadata))
    launch(1, 1, 1, 0, function, (2, 1, 0), None, None, None, *args)


METADATA = {
    "global_scratch_size": 0, "global_scratch_align": 1, "profile_scratch_size": 0, "profile_scratch_align": 1,
    "launch_cooperative_grid": False, "launch_pdl": False,
}  # fmt: skip


def test_kernel_rebuilt_from_its_cubin(gpu):
    x, out = torch.full((128,), 1e20), torch.empty(128)
    kernel = unary.warmup(x, out, "sin", grid=(1,), num_warps=2)
    with pytest.raises(AttributeError, match="global_scratch_size"):
        launch_cubin(kernel, x, out, num_warps=2, shared=0)
    launch_cubin(kernel, x.data_ptr(), out, **METADATA)
    assert_close(out, x.sin())


def test_cubin_without_line_info_needs_its_ptx(gpu):
    x, out = torch.randn(128), torch.empty(128)
    kernel = unary.warmup(x, out, "cos", grid=(1,), num_warps=2, ptx_options="-suppress-debug-info")
    with pytest.raises(RuntimeError, match="needs the PTX"):
        launch_cubin(kernel, x, out, **METADATA)
    launch_cubin(kernel, x, out, **METADATA, asm={"ptx": kernel.asm["ptx"]})
    assert_close(out, x.cos())
