"""The C maths headers against float64, built as a kernel would be, for this processor and for older ones."""

import ctypes
import functools
import math
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from fuser.graph.primitives.elementwise import ELEMENTWISE, pick
from fuser.runtime.toolchain.c import native, processors

INCLUDE = Path(__file__).resolve().parents[4] / "fuser" / "targets" / "c" / "include"
COMPILER = shutil.which(os.environ.get("CC", "cc"))
# The baseline of x86-64 has no fused multiply-add, and too few vector instructions for every loop.
TARGETS = [
    "cpu",
    *(f"cpu-{name}" for name in processors.supported() if name == "avx2"),
    pytest.param("cpu-baseline", marks=pytest.mark.slow),
]

pytestmark = pytest.mark.skipif(COMPILER is None, reason="no C compiler")

ULPS = dict.fromkeys(["exp", "exp2", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"], 2) | {"sigmoid": 3}
ULPS |= dict.fromkeys(["log2", "log10", "sinh", "cosh", "tan", "asin", "acos", "atan"], 2)
ULPS |= dict.fromkeys(["asinh", "acosh", "atanh", "erfc", "lgamma"], 1)
BINARY_ULPS = {"atan2": 2, "pow": 1, "hypot": 1, "fmod": 0}
LGAMMA_FLOOR = 1e-8  # an absolute error, for the zeros among negative arguments
RARE = {"erfinv": torch.erfinv, "erfcx": torch.special.erfcx}
RARE |= {"cyl_bessel_i0": torch.special.i0, "cyl_bessel_i1": torch.special.i1}
HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}
# Each loop: its input type, its output type and its body.
VECTOR_LOOPS = {
    **{name: ("float", "float", f"fz_{name}_f32(x)") for name in [*ULPS, *RARE, "exp_nonpositive"]},
    **{name: ("float", "float", f"fz_{name}_f32(x, in[n + i])") for name in BINARY_ULPS},
    **{f"from_{half}": ("uint16_t", "float", f"fz_from_{half}(x)") for half in HALVES},
    **{f"to_{half}": ("float", "uint16_t", f"fz_to_{half}(x)") for half in HALVES},
    "fma": ("float", "float", "fz_fma_f32(x, x, -1) + fz_fma_f64(x, 0, 0)"),
    "mixed": ("uint16_t", "uint16_t", "fz_to_bf16(fz_sin_f32(fz_log1p_f32(fz_erf_f32(fz_exp_f32(fz_from_f16(x))))))"),
}
SCALAR_LOOPS = {f"{name}_f64": ("double", "double", f"fz_{name}_f64(x)") for name in RARE}
SPECIALS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -2.0, math.inf, -math.inf, math.nan]
# Where a function overflows, underflows, saturates or changes method.
EDGES = [2**-149, 2**-126, 2**-25, 0.5**0.5, 2**0.5, 0.7, 1, 4, 10, 18, 20, 87.33655, 88, 88.72284, 103.97208, 128, 150]
EDGES += [2**-12, 0.5, 2, 8, 9.382414, 10.054195, 89.415985, 2**23, 2**24, 4.0850e36, 2.4570248, 2.7476826, 3.1435809]
# The floats nearest to multiples of pi / 2, where argument reduction cancels the most bits.
HARD_ANGLES = [16367173 * 2.0**72, 16367173 * 2.0**73, 252.89821, 505.79642, 21999384576.0, 43998769152.0]


class Library:
    def __init__(self, folder: Path, target: str) -> None:
        self.target = target
        headers = dict.fromkeys(["math.h", *(header for op in ELEMENTWISE.values() for header in op.c_headers)])
        lines = [f'#include "{INCLUDE / header}"' for header in headers]
        self.line_of = {}
        for name, (source, result, body) in (VECTOR_LOOPS | SCALAR_LOOPS).items():
            pragma = '_Pragma("omp simd")' if name in VECTOR_LOOPS else ""
            lines.append(
                f"void run_{name}(const {source} *restrict in, {result} *restrict out, int64_t n) {{ {pragma} "
                f"for (int64_t i = 0; i < n; i++) {{ {source} x = in[i]; out[i] = {body}; }} }}"
            )
            self.line_of[name] = len(lines)
        (folder / "loops.c").write_text("\n".join(lines) + "\n")
        clang = "clang" in subprocess.run([COMPILER, "--version"], capture_output=True, text=True).stdout
        own = ["-Rpass=loop-vectorize"] if clang else ["-fopt-info-vec"]
        command = [
            *native.c_compiler(),
            *native.c_flags(target),
            *own,
            "-Wall",
            "-shared",
            "loops.c",
            "-o",
            "loops.so",
            "-lm",
        ]
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        self.remarks, self.loops = built.stderr, ctypes.CDLL(str(folder / "loops.so"))

    def __call__(self, name: str, x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        out = torch.empty_like(x, dtype=dtype)
        pointers = ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(out.data_ptr())
        getattr(self.loops, f"run_{name}")(*pointers, ctypes.c_int64(x.numel()))
        return out

    def binary(self, name: str, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """The loop finds its second operand just after its first."""
        return self(name, torch.stack([x, y])[0])

    def ulps(self, limit: float) -> float:
        fused = self("fma", torch.tensor([1 + 2.0**-12])).item() == 2.0**-11 + 2.0**-24
        return limit if fused else limit + 0.25


@pytest.fixture(scope="module", params=TARGETS)
def run(request, tmp_path_factory):
    return Library(tmp_path_factory.mktemp("c_math"), request.param)


@pytest.fixture(scope="module")
def floats():
    """Random bit patterns (so every exponent, and NaNs with payloads), everyday values, and the edges' neighbours."""
    rng = np.random.default_rng(0)
    edges = np.array([*EDGES, *HARD_ANGLES, np.finfo(np.float32).max], np.float32).view(np.int32)
    near = (edges[:, None] + np.arange(-64, 65, dtype=np.int32)).ravel().view(np.float32)
    parts = [rng.integers(2**32, size=2**18, dtype=np.uint32).view(np.float32), near, -near, np.float32(SPECIALS)]
    parts += [rng.uniform(-limit, limit, 2**17).astype(np.float32) for limit in (1.5, 8, 160)]
    return torch.from_numpy(np.concatenate(parts))


def assert_within(ulps, got, exact, x, floor=0):
    """NaNs, infinities and signs must be those of `exact` rounded to float32."""
    rounded = exact.float()
    ulp = torch.exp2(exact.abs().clamp(min=2.0**-126).log2().floor() - 23)
    distance = ((got - exact).abs() - floor).clamp(min=0)
    error = torch.where(rounded.isfinite(), distance / ulp, torch.where(got == rounded, 0, math.inf))
    right = torch.where(rounded.isnan(), got.isnan(), (error <= ulps) & (got.signbit() == rounded.signbit()))
    assert right.all(), f"at {x[~right][:4].tolist()}: {got[~right][:4].tolist()}, not {exact[~right][:4].tolist()}"


def assert_same(got, want):
    same = torch.where(want.isnan(), got.isnan(), (got == want) & (got.signbit() == want.signbit()))
    assert same.all(), f"{got[~same][:4].tolist()}, not {want[~same][:4].tolist()}"


def assert_accurate(run, name, x):
    floor = LGAMMA_FLOOR * (x < 0) if name == "lgamma" else 0
    assert_within(run.ulps(ULPS[name]), run(name, x), getattr(torch, name)(x.double()), x, floor)


@pytest.mark.parametrize("name", ULPS)
def test_accuracy(run, floats, name):
    assert_accurate(run, name, floats)


@pytest.mark.slow
@pytest.mark.parametrize("name", ULPS)
def test_accuracy_across_all_floats(run, name):
    """Every 61st float takes a few seconds. FLOAT_STEP=1 tries every one, in a few minutes for each function."""
    step, chunk = int(os.environ.get("FLOAT_STEP", 61)), 2**16
    for start in range(-(2**31), 2**31, step * chunk):
        assert_accurate(
            run, name, torch.arange(start, min(start + step * chunk, 2**31), step).int().view(torch.float32)
        )


@functools.cache
def special_pairs():
    values = torch.tensor([*SPECIALS, 3, -3, 2**24 - 1, 1 - 2**24, 2**-149, -(2**-149), 3e38, -3e38, 1 + 2**-23])
    return torch.cartesian_prod(values, values)


@pytest.mark.parametrize("name", BINARY_ULPS)
def test_accuracy_with_two_operands(run, floats, name):
    """Unrelated pairs mostly overflow a power, so some exponents are chosen to spread it over the whole range."""
    rng = torch.Generator().manual_seed(0)
    x = floats[::4]
    others = x[torch.randperm(len(x), generator=rng)], x.roll(1), x.roll(1).round()
    in_range = (torch.rand(len(x), generator=rng) * 290 - 155) / x.abs().log2()
    pairs = torch.cat([special_pairs(), *(torch.stack([x, y], 1) for y in (*others, in_range))])
    x, y = pairs.unbind(1)
    ulps = BINARY_ULPS[name] and run.ulps(BINARY_ULPS[name])
    assert_within(ulps, run.binary(name, x, y), getattr(torch, name)(x.double(), y.double()), pairs)


def test_whole_results_are_exact(run):
    """So that, for example, floor(log10(1000)) is 3."""
    twos, tens = torch.arange(-149.0, 128), torch.arange(0.0, 11)
    assert_same(run("log2", twos.double().exp2().float()), twos)
    assert_same(run("log10", (10 ** tens.double()).float()), tens)
    assert_same(run.binary("pow", torch.full_like(twos, 2), twos), twos.double().exp2().float())
    bases, exponents = torch.cartesian_prod(torch.arange(-15, 16), torch.arange(7)).unbind(1)
    assert_same(run.binary("pow", bases.float(), exponents.float()), (bases**exponents).float())


@pytest.mark.parametrize("headers", sorted({op.c_headers for op in ELEMENTWISE.values()}), ids="+".join)
def test_each_primitive_names_the_headers_that_it_needs(headers):
    lines = [f'#include "{INCLUDE / header}"' for header in ("math.h", "index.h", *headers)]
    for op in (op for op in ELEMENTWISE.values() if op.c_headers == headers):
        floats, integers = ((torch.float32, "f", "f32"), (torch.float64, "", "f64")), ((torch.int64, "", "i64"),)
        for dtype, f, t in integers if op.name in ("gcd", "whole_power") else floats:
            lines.append(
                f"double {op.name}_{t}(int x) {{ return {pick(op.c, dtype).format(*'x' * op.arity, f=f, t=t)}; }}"
            )
    command = [COMPILER, "-fsyntax-only", "-Werror=implicit-function-declaration", "-x", "c", "-"]
    built = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


@pytest.mark.parametrize("name", ULPS)
def test_zeros_and_infinities_are_exact(run, name):
    x = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan])
    assert_same(run(name, x), getattr(torch, name)(x))


@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid", "sin", "cos"])
def test_bounded_functions_never_pass_one(run, floats, name):
    assert not (run(name, floats).abs() > 1).any()


def test_exp2_of_an_integer_is_exact(run):
    x = torch.arange(-160.0, 140.0)
    assert_same(run("exp2", x), x.double().exp2().float())


def test_exp_nonpositive(run, floats):
    x = floats[~(floats > 0)]
    got, exact = run("exp_nonpositive", x), x.double().exp()
    assert_within(run.ulps(2), got, torch.where((exact < 2.0**-126) & (got == 0), 0, exact), x)
    assert run("exp_nonpositive", torch.tensor([0.0, -0.0, -1e4, -math.inf])).tolist() == [1, 1, 0, 0]


def test_fma(run):
    assert run("fma", torch.tensor([2.0, -1.0])).tolist() == [3, 0]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@pytest.mark.parametrize("half", HALVES)
def test_widening_is_exact(run, half):
    x = every_value(HALVES[half])
    assert_same(run(f"from_{half}", x, torch.float32), x.float())


@pytest.mark.parametrize("half", HALVES)
def test_narrowing_rounds_to_nearest_even(run, floats, half):
    values = every_value(HALVES[half]).double()
    ties = torch.cat([(values[1:] + values[:-1]) / 2, torch.tensor([65520.0, -65520.0])]).float().view(torch.int32)
    x = torch.cat([floats, values.float(), *((ties + step).view(torch.float32) for step in (-1, 0, 1))])
    assert_same(run(f"to_{half}", x, HALVES[half]), x.to(HALVES[half]))


def rare_arguments(name):
    rng = torch.Generator().manual_seed(0)
    u = torch.rand(4096, generator=rng, dtype=torch.float64)
    parts = [u, 10 ** (-40 * u), 1 - 10 ** (-16 * u)] if name == "erfinv" else [60 * u, 10 ** (32 * u - 30)]
    specials = [0.0, math.nan] if "bessel" in name else SPECIALS  # torch's give NaN at infinity and lose -0.0's sign
    return torch.cat([*parts, *(-part for part in parts), torch.tensor(specials)])


@pytest.mark.parametrize("name", RARE)
def test_rare_float32_functions(run, floats, name):
    x = torch.cat([rare_arguments(name).float(), floats[(floats.abs() < 700) & (floats != 0)]])
    assert_within(1, run(name, x), RARE[name](x.double()), x)


def test_erfinv_float64(run):
    x = rare_arguments("erfinv")
    got, tail = run("erfinv_f64", x), (x.abs() > 0.99) & (x.abs() < 1)
    torch.testing.assert_close(got[~tail], x[~tail].erfinv(), rtol=1e-14, atol=0, equal_nan=True)
    # torch's own erfinv loses digits near 1, so there the check is a round trip.
    torch.testing.assert_close(got[tail].abs().erfc(), 1 - x[tail].abs(), rtol=1e-13, atol=0)


@pytest.mark.parametrize("name", [name for name in RARE if name != "erfinv"])
def test_rare_float64_functions(run, name):
    x = rare_arguments(name)
    torch.testing.assert_close(run(f"{name}_f64", x), RARE[name](x), rtol=1e-13, atol=0, equal_nan=True)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64", "arm64"), reason="not a supported CPU")
@pytest.mark.parametrize("name", VECTOR_LOOPS)
def test_loop_is_vectorised(run, name):
    if run.target == "cpu-baseline":
        pytest.skip("the baseline need only be right")
    assert re.search(rf"loops\.c:{run.line_of[name]}:.*vectorized", run.remarks), run.remarks
