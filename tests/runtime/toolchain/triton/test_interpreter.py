"""The interpreter gives a GPU's answers, and leaves Triton as it found it."""

import math
import sys
import warnings
from functools import partial

import pytest
import torch

from fuser.runtime.toolchain import BuildError, DeviceAssertError, run_parallel

triton = pytest.importorskip("triton")
NAN, INF = math.nan, math.inf
TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.bool: "*u8",
}
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def evaluate(toolchain, codes):
    """The value of an expression of `x` and `y`, whose length is a power of two."""

    def run(expression, x, y=None, dtype=None):
        y, out = x if y is None else y, torch.empty_like(x, dtype=dtype)
        source = f"""
            def kernel(xs, ys, out):
                i = tl.arange(0, {len(x)})
                x = tl.load(xs + i)
                y = tl.load(ys + i)
                tl.store(out + i, {expression})
        """
        types = " ".join(TYPES[each.dtype] for each in (x, y, out))
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            toolchain.load(codes.triton("interpreter", types, source))(1, 1, x, y, out)
        return out

    return run


def test_runs_every_program_of_a_grid(toolchain, codes):
    x, out = torch.randn(6 * 128), torch.empty(6 * 128)
    toolchain.load(codes.scale("interpreter"))(3, 2, x, out, 0.3)
    assert_same(out, x * 0.3 + 1)


SAME_IN_TORCH = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "erf erfc erfinv lgamma floor ceil trunc signbit isnan isinf"
)
UNARY = {name: getattr(torch, name) for name in SAME_IN_TORCH.split()} | {
    "rint": torch.round,
    "sqrt_rn": torch.sqrt,
    "erfcx": torch.special.erfcx,
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
}
BINARY = {name: getattr(torch, name) for name in ("atan2", "pow", "fmod", "copysign", "hypot", "nextafter")} | {
    "fast_dividef": torch.div,
    "div_rn": torch.div,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice(evaluate, dtype):
    x = torch.tensor([-2.5, -0.7, -0.0, 0.3, 1.0, 3.5, INF, NAN], dtype=dtype)
    y = torch.tensor([3.0, 0.4, -1.0, 0.0, NAN, -1.5, 2.0, 1.0], dtype=dtype)
    expected = {f"libdevice.{name}(x)": function(x) for name, function in UNARY.items()}
    expected |= {f"libdevice.{name}(x, y)": function(x, y) for name, function in BINARY.items()}
    tolerance = {"rtol": 8 * torch.finfo(dtype).eps, "atol": 0, "equal_nan": True}
    for expression, value in expected.items():
        torch.testing.assert_close(evaluate(expression, x, y), value.to(dtype), msg=expression, **tolerance)
    assert_same(evaluate("libdevice.nextafter(x, y)", x, y), torch.nextafter(x, y))


def test_every_bfloat16_widens_exactly(evaluate):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    assert_same(evaluate("x.to(tl.float32)", x, dtype=torch.float32), x.float())


@pytest.mark.parametrize("low_bits", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_bfloat16_rounds_to_nearest_even(evaluate, low_bits):
    x = (torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16 | low_bits).view(torch.float32)
    assert_same(evaluate("x.to(tl.bfloat16)", x, dtype=torch.bfloat16), x.bfloat16())


def test_other_types_reach_bfloat16_in_one_rounding(evaluate):
    x = torch.tensor([1 + 2**-8 + 2**-40, 1 + 3 * 2**-8 - 2**-40, 1e300, -1e-300], dtype=torch.float64)
    assert evaluate("x.to(tl.bfloat16)", x, dtype=torch.bfloat16).tolist() == [1 + 2**-7, 1 + 2**-7, INF, 0]
    integers = torch.tensor([-3, 257, 259, 2**40])
    assert_same(evaluate("x.to(tl.bfloat16)", integers, dtype=torch.bfloat16), integers.bfloat16())


def test_bfloat16_computes_as_numbers(evaluate):
    x, y = torch.randn(2, 16).bfloat16()
    assert_same(evaluate("tl.where(x < y, -x * y, 1.5)", x, y), torch.where(x < y, -x * y, 1.5))
    assert_same(evaluate("(x < y).to(tl.float32)", x, y, torch.float32), (x < y).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fma_rounds_once(evaluate, dtype):
    epsilon = torch.finfo(dtype).eps
    x = torch.full((2,), 1 + epsilon, dtype=dtype)
    assert evaluate("tl.fma(x, x, -(x * x))", x).tolist() == [epsilon**2] * 2


def test_umulhi_is_unsigned(evaluate):
    for dtype, bits in ((torch.int32, 32), (torch.int64, 64)):
        x, y = torch.tensor([[-1, 2 ** (bits - 2)], [6, 12]], dtype=dtype)
        assert evaluate("tl.umulhi(x, y)", x, y).tolist() == [5, 3]


def test_maximum_propagates_nan_only_when_asked(evaluate):
    x, y = torch.tensor([[NAN, 1, 5, NAN], [2, NAN, 3, NAN]])
    assert_same(evaluate("tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)", x, y), torch.maximum(x, y))
    assert_same(evaluate("tl.maximum(x, y)", x, y), torch.fmax(x, y))
    assert_same(evaluate("tl.minimum(x, y)", x, y), torch.fmin(x, y))


def test_library_functions_written_in_triton(evaluate):
    x = torch.tensor([3.0, -1, 7, 7, 0, 2, -4, 1])
    assert evaluate("tl.sum(x, 0) + tl.max(x) * 100 + tl.zeros([8], tl.float32)", x)[0] == 715
    assert evaluate("tl.argmax(x, 0) * 10 + tl.argmin(x, 0)", x)[0] == 26
    assert_same(evaluate("tl.cumsum(x, 0)", x), x.cumsum(0))
    assert_same(evaluate("tl.broadcast_to(tl.min(x, 0, keep_dims=True), [8])", x), x.min().expand(8))
    torch.testing.assert_close(evaluate("tl.sigmoid(x)", x), x.sigmoid())


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_reduce_with_a_custom_combine(toolchain, codes, axis):
    source = f"""
        def larger(a, i, b, j):
            first = (a > b) | (a != a) | ((a == b) & (i < j))
            return tl.where(first, a, b), tl.where(first, i, j)

        def kernel(x, values, places):
            k = tl.arange(0, 8)
            flat = k[:, None] * 8 + k[None, :]
            value, place = tl.reduce((tl.load(x + flat), flat.to(tl.int64)), {axis}, larger)
            tl.debug_barrier()
            tl.store(values + k, value)
            tl.store(places + k, place)
    """
    x, values, places = torch.randint(4, (8, 8)).float(), torch.empty(8), torch.empty(8, dtype=torch.int64)
    x[2, 5] = NAN
    toolchain.load(codes.triton("interpreter", "*fp32 *fp32 *i64", source))(1, 1, x, values, places)
    assert_same(values, x.amax(axis))
    assert_same(places // 8 if axis == 0 else places % 8, x.argmax(axis))


def test_scalars_and_loop_counters_have_their_declared_types(toolchain, codes):
    source = """
        def kernel(out, wide, narrow, signed, unsigned, long):
            tl.store(out, wide)
            tl.store(out + 1, narrow)
            tl.store(out + 2, signed * 1073741824)
            tl.store(out + 3, unsigned - 4)
            tl.store(out + 4, long * 1073741824)
            for i in range(1, long, 2):
                tl.store(out + 5, (i * 1073741824).to(tl.float64))
    """
    out = torch.zeros(6, dtype=torch.float64)
    toolchain.load(codes.triton("interpreter", "*fp64 fp64 fp32 i32 u32 i64", source))(1, 1, out, 0.1, 0.1, 2, 3, 4)
    assert out.tolist() == [0.1, torch.tensor(0.1).item(), -(2**31), 2**32 - 1, 2**32, 3 * 2**30]


def test_strided_offset_aliased_and_bool_tensors(toolchain, codes):
    source = """
        def kernel(x, out, positive):
            i = tl.arange(0, 4)
            value = tl.load(x + 2 * i)
            tl.store(out + 2 * i, -value)
            tl.store(positive + i, tl.load(x + 2 * i - 1) > 0)
    """
    base, positive = torch.tensor([9.0, 1, 9, -2, 9, 3, 9, -4]), torch.empty(4, dtype=torch.bool)
    toolchain.load(codes.triton("interpreter", "*fp32 *fp32 *u8", source))(1, 1, base[1::2], base[::2], positive)
    assert base.tolist() == [-1, 1, 2, -2, -3, 3, 4, -4]
    assert positive.tolist() == [False, True, False, True]


def test_the_last_program_combines_partials(toolchain, codes):
    source = """
        def kernel(partials, counter, out):
            tl.store(partials + tl.program_id(0), tl.program_id(0) + 1)
            tl.debug_barrier()
            if tl.atomic_add(counter, 1, sem="acq_rel") == tl.num_programs(0) - 1:
                tl.store(out, tl.sum(tl.load(partials + tl.arange(0, 4), cache_modifier=".cg"), 0))
    """
    partials, counter, out = torch.zeros(3, 4, dtype=torch.int32)
    toolchain.load(codes.triton("interpreter", "*i32 *i32 *i32", source))(4, 1, partials, counter, out)
    assert out[0] == 10


def test_a_failed_assert_raises_and_leaves_triton_unpatched(toolchain, codes):
    source = """
        def kernel(x):
            tl.device_assert(tl.load(x + tl.arange(0, 2)) < 5, "index out of range")
    """
    launch = toolchain.load(codes.triton("interpreter", "*i64", source, asserts=True))
    tl = triton.language
    owners = (tl, tl.core, tl.math, tl.standard, tl.tensor, tl.dtype, triton.JITFunction)

    def attributes():
        return [{name: getattr(owner, name, None) for name in dir(owner) if name[0] != "_"} for owner in owners]

    before, call = attributes(), triton.JITFunction.__call__
    launch(1, 1, torch.tensor([1, 4]))
    with pytest.raises(DeviceAssertError, match="index out of range"):
        launch(1, 1, torch.tensor([1, 5]))
    assert attributes() == before
    assert triton.JITFunction.__call__ is call


def test_interpreting_and_compiling_can_share_threads(toolchain, codes):
    source = """
        def kernel(x):
            tl.store(x, tl.sum(libdevice.exp(tl.load(x + tl.arange(0, {}))), 0))
    """
    launch = toolchain.load(codes.triton("interpreter", "*fp32", source.format(4)))

    def interpret():
        for _ in range(10):
            x = torch.zeros(4)
            launch(1, 1, x)
            assert x[0] == 4

    builds = [partial(toolchain.build, codes.triton("sm_90", "*fp32", source.format(size))) for size in (4, 8, 16)]
    results = run_parallel([job for build in builds for job in (build, interpret)], 4, "test")
    assert all("ex2" in binary.ptx for binary in results[::2])


def test_a_debugger_sees_the_lines_of_a_real_file(toolchain, codes):
    code = codes.scale("interpreter")
    launch, path, seen = toolchain.load(code), toolchain.source_path(code), set()

    def trace(frame, event, argument):
        if frame.f_code.co_filename == str(path):
            seen.add(path.read_text().splitlines()[frame.f_lineno - 1].strip())
            return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        launch(1, 1, torch.zeros(128), torch.zeros(128), 1.0)
    finally:
        sys.settrace(previous)
    assert "tl.store(out + i, tl.load(x + i) * factor + 1.0)" in seen


def test_a_syntax_error_fails_the_build(toolchain, codes):
    with pytest.raises(BuildError, match="SyntaxError"):
        toolchain.build(codes.triton("interpreter", "*fp32", "def kernel(x):\n    x +"))
