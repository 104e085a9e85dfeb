"""Every primitive, rule and decomposition against eager, from one table.

A row of the table is some named inputs and expressions in them, which are compiled as one graph. The last tests here
fail if an op is added to fuser and not to the table.
"""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fuser.aten.importer import importer
from fuser.aten.rules.registry import LAST_RESORTS, RULES
from fuser.aten.tracing.decompositions import DECOMPOSED, GRADIENTS
from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.graph.primitives.movement import MOVEMENT
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.torch_private import aot_autograd, fakes, operators

inf, nan = math.inf, math.nan
f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
u8, i8, i32, i64 = torch.uint8, torch.int8, torch.int32, torch.int64
NAMES = {"torch": torch, "F": torch.nn.functional, "S": torch.special, "aten": torch.ops.aten, "prims": torch.ops.prims}
NAMES |= {name: globals()[name] for name in ("inf", "nan", "f16", "bf16", "f32", "f64", "u8", "i8", "i32", "i64")}


def gradient(fn, x, *args, **kwargs):
    result, pull_back = torch.func.vjp(lambda x: fn(x, *args, **kwargs), x)
    return pull_back(torch.arange(result.numel(), dtype=x.dtype, device=x.device).view(result.shape) % 7 - 3)[0]


NAMES["gradient"] = gradient


class Row(NamedTuple):
    inputs: Callable[[torch.dtype], dict[str, torch.Tensor]]
    dtypes: tuple[torch.dtype, ...]
    expressions: str  # separated by semicolons or lines
    exact: bool = False
    dynamic: bool = False  # whether the first dtype is run with symbolic sizes
    products: str = "auto"  # "generated" for ops that a CPU would otherwise leave to the library

    def function(self, names):
        each = [text.strip() for text in re.split("[;\n]", self.expressions) if text.strip()]
        return eval(f"lambda {', '.join(names)}: {{{', '.join(f'{text!r}: {text}' for text in each)}}}", dict(NAMES))

    def build(self, dtype):
        inputs = self.inputs(dtype)
        return self.function(inputs), *inputs.values()


def each_of(template, names):
    return "".join(template.replace("?", name) + ";" for name in names.split())


def extremes(dtype):
    if dtype == torch.bool:
        return [False, True]
    if dtype.is_floating_point:
        return [0.0, -0.0, inf, -inf, nan, 1, -1, 0.5, -0.5, 2.5, -3, 7, 0.3, -1.7, 2**-14, 21.5, -70]
    info = torch.iinfo(dtype)
    return [0, 1, 2, 3, 7, 8, 64, info.max - 1, info.max, *([-1, -2, -7, info.min] if info.min else [])]


def singles(dtype):
    return {"x": torch.cat([torch.tensor(extremes(dtype), dtype=dtype), (3 * torch.randn(40)).to(dtype)])}


def pairs(dtype):
    """Every pair of extremes. `d` is `y` without zeros, and `s` is 0-d."""
    x, y = (torch.tensor(each, dtype=dtype) for each in zip(*itertools.product(extremes(dtype), repeat=2)))
    return {"x": x, "y": y, "d": y.masked_fill(y == 0, 1), "s": torch.tensor(2.1, dtype=f64)}


def with_degrees(dtype):
    x = torch.tensor([0, 1, -1, 0.5, -0.75, 0.96875, 0.25, 2.5, -3, inf, -inf, nan], dtype=dtype)
    return {"x": x[:, None], "n": torch.tensor([-2, -0.5, 0, 1, 2, 3.5, 6, 9, 12, 41, nan], dtype=dtype)}


def safe_divisions(dtype):
    """Eager traps on the least integer over -1."""
    found = pairs(dtype)
    return found | {"x": found["x"].masked_fill(found["d"] == -1, 5)}


def for_euclid(dtype):
    """Eager may trap on the least int64."""
    return {name: each.clamp(min=-(2**62)) if dtype == i64 else each for name, each in pairs(dtype).items()}


def random(**shapes):
    return lambda dtype: {name: (4 * torch.randn(shape)).to(dtype) for name, shape in shapes.items()}


def with_ties(dtype):
    x = torch.randint(-2, 3, (4, 5, 6)).to(dtype)
    if dtype.is_floating_point:
        x[0, 1, 2] = x[0, 1, 4] = nan
        x[1, 2], x[2, 0, 0] = -inf, inf
    return {"x": x}


def with_indices(dtype):
    indices = {"i": torch.tensor([3, 0, 0, 2]), "j": torch.randint(4, (3, 2, 4)), "mask": torch.rand(4, 5) < 0.5}
    return random(x=(4, 5, 6), table=(5, 3), w=(5,))(dtype) | indices


def for_scatters(dtype):
    """`p` names no place twice, for a GPU's threads would race to it."""
    x, y = (torch.randint(-9, 9, (4, 5, 6)).to(dtype) for _ in range(2))
    if dtype.is_floating_point:
        x[0, 0, 0] = y[1, 1, 1] = nan
    return with_indices(dtype) | {"x": x, "y": y, "p": torch.rand(3, 5, 2).argsort(1)[:, :3]}


def probabilities(dtype):
    return {"x": torch.rand(4, 6).to(dtype), "y": torch.rand(4, 6).to(dtype), "w": torch.rand(6).to(dtype)}


def for_norms(dtype):
    return random(x=(2, 4, 3, 5), w=(4,), b=(4,), r=(5,))(dtype) | {"v": (torch.rand(4) + 0.5).to(dtype)}


def for_norm_gradients(dtype):
    return for_norms(dtype) | {"g": torch.randn(2, 4, 3, 5), "m": torch.randn(2, 4, 3), "s": torch.rand(2, 4, 3) / 4}


def for_distances(dtype):
    """Two rows are equal, and two others have an element in common."""
    x, y = random(x=(2, 5, 3), y=(4, 3))(dtype).values()
    x[0, 0] = x[0, 1] = y[0]
    x[0, 2, 0] = x[0, 3, 0] = y[1, 0]
    return {"x": x, "y": y}


POLYNOMIALS = "hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p"
POLYNOMIALS += "".join(f" chebyshev_polynomial_{kind} shifted_chebyshev_polynomial_{kind}" for kind in "tuvw")
TABLE = {
    "library functions": Row(
        singles, (f32, f64, bf16),
        each_of("x.?()", "sqrt rsqrt exp exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh")
        + each_of("x.?()", "asinh acosh atanh erf erfc erfinv lgamma sigmoid reciprocal"),
    ),
    "special functions": Row(
        singles, (f32, f64),
        each_of("S.?(x)", "digamma erfcx i0 i0e i1 i1e log_ndtr ndtr entr sinc logit")
        + "S.modified_bessel_i0(x); S.modified_bessel_i1(x); (x.abs() + 2).mvlgamma(2)",
    ),
    "bessel functions": Row(
        singles, (f32, f64), each_of("S.modified_bessel_?(x); S.scaled_modified_bessel_?(x)", "k0 k1")
    ),
    "bessel functions that oscillate": Row(singles, (f32,), each_of("S.bessel_?(x)", "j0 j1 y0 y1")),
    "polygamma and ndtri": Row(
        singles, (f32, f64),
        each_of("x.polygamma(?)", "0 1 2 3 5") + "S.ndtri(x); S.ndtri(x.abs().neg().exp()); S.ndtri(x * 2**-100)",
    ),
    "polynomials of a constant degree": Row(
        singles, (f32, f64),
        each_of("S.?(x, 3)", POLYNOMIALS) + each_of("S.chebyshev_polynomial_?(x, 11)", "t u v w")
        + each_of("S.legendre_polynomial_p(x, ?)", "-1 0 1 2.5 40") + "S.hermite_polynomial_h(x, 600)",
    ),
    "polynomials of any degree": Row(
        with_degrees, (f64, f32), each_of("S.?(x, n)", POLYNOMIALS) + "S.legendre_polynomial_p(0.5, n)",
        dynamic=True, products="generated",
    ),
    "activations": Row(
        singles, (f32, f16),
        each_of("F.?(x)", "relu relu6 hardtanh silu leaky_relu hardsigmoid hardswish celu elu selu hardshrink mish")
        + each_of("F.?(x)", "logsigmoid softplus softshrink softsign") + """
        F.threshold(x, 0.5, -2); F.prelu(x, x[-1:]); x.deg2rad(); x.rad2deg()
        F.gelu(x.clamp(-99, 99)); F.gelu(x, approximate='tanh')
        aten.gelu_backward(x.sign(), x.clamp(-9, 9)); aten.gelu_backward(x.sign(), x.clamp(-9, 9), approximate='tanh')
        """,
    ),
    "rounding and signs": Row(
        singles, (f32, f64, f16),
        each_of("x.?()", "neg abs floor ceil trunc round sign sgn signbit isnan isinf isfinite isposinf isneginf")
        + each_of("x.to(?)", "f16 bf16 f32 f64 torch.bool") + """
        x.nan_to_num(); x.round(decimals=1); x.round(decimals=-1); x.logical_not(); x.frac() + 0.0
        (x.float() if x.is_cuda and x.dtype == f16 else x).angle()
        x.nan_to_num(0, 0, 0).to(i8); x.nan_to_num(0, 0, 0).to(i64); prims.convert_element_type(x, f16)
        (x * 1.37).floor(); (x * 1.37).round(decimals=1); (x * 0.1).to(bf16).float(); x == 0.3; x * 1e-30 > 0
        """,
        exact=True,
    ),
    "exponents": Row(
        singles, (f32, f64, f16),
        "x.frexp(); (x * torch.finfo(x.dtype).tiny).frexp(); (x * torch.finfo(x.dtype).max).frexp()", exact=True,
    ),
    "float pairs": Row(
        pairs, (f32, bf16),
        each_of("torch.?(x, y)", "add sub rsub mul div atan2 hypot copysign maximum minimum fmax fmin pow heaviside")
        + each_of("torch.?(x, y)", "eq ne lt le gt ge logaddexp logaddexp2 xlogy") + """
        S.xlog1py(x, y); x.ldexp(y); x.add(y, alpha=2.5); x.sub(3, alpha=2); 2 - x; 2 ** x; x * s; s / x; x < s
        x.clamp(y, d); x.clamp(0, nan); x.clamp_min(y); x.clamp_max(1); x.lerp(y, 0.25); x.lerp(y, 0.75); x.lerp(y, d)
        x.addcmul(y, d, value=2); x.addcdiv(y, d, value=2); torch.where(x > y, x, 0.5); x.masked_fill(y > 0, -inf)
        x ** 0; x ** 2; x ** 3; x ** -1; x ** -2; x ** 1.5; x.abs() ** 0.5; x.abs() ** -0.5
        torch._foreach_mul([x, y], 2); torch._foreach_add([x, y], [y, d])
        """,
    ),
    "float64 pairs": Row(pairs, (f64,), each_of("torch.?(x, y)", "div atan2 hypot copysign maximum pow fmod")),
    "float division": Row(
        pairs, (f32, f16),
        """
        x.fmod(y); x % y; x // y; x.div(y, rounding_mode='trunc'); x.div(y, rounding_mode='floor')
        x // 0.25; x % -2; 3 // x; x.div(2.5001, rounding_mode='trunc'); x.div(s, rounding_mode='trunc')
        """,
    ),
    "integer pairs": Row(
        pairs, (i64, i8, u8),
        each_of("x ? y", "+ - * & | ^ << >> < >= == /") + each_of("torch.?(x, y)", "maximum minimum fmax")
        + each_of("torch.bitwise_?(x, y)", "left_shift right_shift") + each_of("x.?()", "abs sign neg floor signbit")
        + """
        ~x; x ** 5; 2 ** x; x.add(y, alpha=3); x + 300; x * -1; x == 300; x < -1; x < 2.5; x * 0.5; x * s; x.clamp(1, 5)
        x.to(i32); x.to(u8); x.to(bf16); x.sqrt(); x + x.to(i8); x.relu(); x << 70; x >> 3; x.isnan(); x.isinf()
        x.angle()
        """,
    ),
    "integer division": Row(
        safe_divisions, (i64, i8, u8),
        "x // d; x % d; x.fmod(d); x.div(d, rounding_mode='trunc'); x // 3; x % -3; 100 // d",
    ),
    "integer loops": Row(
        for_euclid, (i64, i8, u8),
        "x.gcd(y); x.gcd(torch.full_like(x, 12)); x.lcm(y); x ** y; 3 ** y; x[5] ** y[3]",
    ),
    "truth values": Row(
        pairs, (torch.bool,),
        each_of("x ? y", "+ * & | ^ < <= == != /") + each_of("x.logical_?(y)", "and or xor") + """
        ~x; x.maximum(y); x.minimum(y); x + 1; x * 2.5; x + True; x.add(y, alpha=False); x.sign(); x.exp()
        torch.where(x, y, 2); torch.where(x, 1, 0.5); torch.where(x, s, y)
        """,
    ),
    "creation": Row(
        random(x=(3, 4)), (f32, i64),
        each_of("torch.?(x.shape)", "zeros ones") + each_of("torch.?_like(x)", "zeros ones") + """
        x.new_zeros(3, 4); x.new_ones(3, 4); x.new_full((3, 4), 2.7); torch.full_like(x, -3); torch.full((3, 4), True)
        torch.full(x.shape, x.shape[0]); aten.fill(x, 2); aten.fill(x, x[0, 0]); aten.zero(x); x.clone()
        torch.eye(3, 4); torch.arange(12, 0, -1.0, dtype=i64)
        aten.copy(x, x[0]); torch.scalar_tensor(2); torch.arange(x.numel()); torch.arange(9, -3, -1, dtype=x.dtype)
        torch.arange(0.5, 3.5, 0.25); torch.linspace(0, 1, 12); torch.logspace(0, 1, 12); x + torch.tensor([1, 2, 3, 4])
        prims.iota(12, start=1, step=2, dtype=i32, device=x.device, requires_grad=False)
        """,
        dynamic=True,
    ),
    "places of triangles": Row(
        random(x=(5, 7)), (f32,),
        each_of("torch.tril_indices(*x.shape, ?); torch.triu_indices(*x.mT.shape, ?, dtype=i32)", "0 -2 3 -9 9"),
        dynamic=True, products="generated",
    ),
    "views": Row(
        random(x=(4, 5, 6)), (f32,),
        each_of("(x + 1).? * 2", "view(-1,3) permute(2,0,1) mT[0].t() unsqueeze(1) unfold(2,3,2) diagonal(1,2,0)") + """
        x[1:, -1, ::2] * 2; x[:, :1].expand(2, 4, 3, 6) * 2; x[:1].squeeze() * 2; x.split(4, 2)[1] * 2
        x.unbind(1)[2] * 2
        x.split([1, 3])[1] * 2; x.mT.reshape(-1) * 2; x.detach() * 2; aten.alias(x) * 2; x.diagonal(-9) * 2
        x.narrow_copy(1, -3, 2); (x - 1).chunk(2); (x - 2).diagonal(-1); x.mT; x[2]
        """,
        exact=True, dynamic=True,
    ),
    "copies": Row(
        random(x=(4, 5, 6), y=(4, 2, 6)), (f16,),
        """
        torch.cat([x, y, x[:, :0]], 1); torch.cat([x, y.float()], -2); torch.stack([x, x * 2], -1); x.repeat(2, 1, 1, 2)
        x.flip(0, 2); prims.rev(x, [1]); x.roll((1, -8), (0, 2)); x.roll(7); x.tril(1); x.triu(-1); x.rot90()
        F.pad(x, (2, -1, 0, 1), value=3); x.slice_scatter(y, 1, 1, 3); x.slice_scatter(y, 1, 1, None, 3)
        x.select_scatter(y[:, 0], 1, -1); x.diagonal_scatter(y[:2, 0].t(), -2); y.diag_embed(1, 2, 0)
        """,
        exact=True, dynamic=True,
    ),
    "more copies": Row(
        random(x=(1, 4, 4, 4)), (f32,),
        each_of("F.pad(x[0], (1, 2), '?'); F.pad(x, (1, 2, 2, 1), '?'); F.pad(x, (1,) * 6, '?')", "reflect replicate")
        + """
        F.pixel_shuffle(x, 2); F.pixel_unshuffle(x, 2); F.channel_shuffle(x, 2); F.unfold(x, 2, padding=1)
        torch.block_diag(x[0, 0], x[0, 1])
        """,
    ),
    "resampling": Row(
        random(x=(2, 3, 5)), (f16,),
        """
        F.interpolate(x, scale_factor=4, mode='nearest-exact'); F.interpolate(x[None], scale_factor=(1, 2))
        F.interpolate(x[None], scale_factor=2); F.interpolate(x, scale_factor=1.5); F.interpolate(x, scale_factor=0.5)
        """,
        exact=True, dynamic=True,
    ),
    "indexing": Row(
        with_indices, (f32, torch.bool),
        """
        F.embedding(j, table); x.index_select(1, i.int()); x.gather(2, j); x[i - 4]; x[:, i, j]; x[i, :, -i]; x.take(-j)
        x.index_put((mask,), x[0, 0, 0]); x.index_put((mask,), x[0, 0, 0], accumulate=True)
        aten._unsafe_masked_index(w, i > 0, [i + 1], 1)
        """,
        exact=True, dynamic=True,
    ),
    "scatters": Row(
        for_scatters, (f32, bf16, i8), """
        x.scatter(1, p, y); x.scatter(2, j[..., :1], 2); x.scatter_add(0, j, y); x.index_add(2, i, y[..., :4], alpha=2)
        x.scatter_reduce(1, j, y, 'amax'); x.scatter_reduce(2, j, y, 'mean', include_self=False)
        x.index_reduce(0, i, y, 'amin', include_self=False); x.index_copy(0, i[:2], y[:2])
        x.index_fill(1, i[:2] - 4, 3)
        x.put(i, y[0, 0, :4], accumulate=True); x.index_put((i, i - 2), y[0, 0], accumulate=True)
        aten.index_put(x, [i[:2], None, i[2:]], y[0, :, 0])
        """, dynamic=True,
    ),
    "table gradients": Row(
        for_scatters, (f32,), """
        aten.embedding_dense_backward(y[:2, :2], i.view(2, 2), 9, 3, True)
        aten.embedding_dense_backward(y[:2, :2], i.view(2, 2), 4, -1, False)
        """,
    ),
    "masks and members": Row(
        with_ties, (f32,),
        """
        x.masked_scatter(x[0] > 0, x.flip(0)); torch.isin(x, x[0, 0, :3]); torch.isin(x, x[0, 0, 1], invert=True)
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
        """,
    ),
    "writes through masks": Row(
        for_scatters, (f32,),
        """
        gradient(lambda y: x.masked_scatter(x[0] > 0, y), y); torch._chunk_cat([x, y[..., 0]], 1, 3)
        aten._unsafe_masked_index_put_accumulate(w, i > 0, [i + 3], y[0, 0, :4])
        """,
    ),
    "distances from NaN": Row(
        with_ties, (f32,),
        each_of("torch.cdist(x[0], x[1], ?); F.pdist(x[0], ?); gradient(torch.cdist, x[0], x[2], ?)", "0 1 2 3 inf"),
        products="generated",
    ),
    "distances": Row(
        for_distances, (f64, f32),
        each_of("torch.cdist(x, y, ?); gradient(torch.cdist, x, y, ?)", "0 0.5 1 2 3 inf")
        + each_of("F.pdist(x[0], ?); gradient(F.pdist, x[0], ?)", "0 1 1.5 2 inf")
        + "gradient(torch.cdist, y, x[:0], 1)",
        dynamic=True, products="generated",
    ),
    "scans": Row(
        with_ties, (f32, f16, i8, torch.bool),
        "x.cumsum(0); x.cumsum(2) + 1; x.cumprod(1); x.cummax(2); x.cummin(0); x.flatten().cumsum(0, dtype=f64)",
        dynamic=True,
    ),
    "what is certain of random numbers": Row(
        probabilities, (f32, bf16, f64), """
        torch.rand(9, dtype=x.dtype).floor(); torch.rand_like(x).floor(); torch.randn(3).abs() < 7
        torch.randn_like(x).abs() < 9; torch.randint(4, 5, (3,)); torch.randint_like(x, 2) < 2
        aten.uniform(x, 2, 3).floor(); torch.normal(x, 0.0); aten.normal_functional(x, 3, 0); aten.exponential(x) > 0
        torch.bernoulli(x.round()); aten.bernoulli.p(x, 1.0); aten.native_dropout(x, 0.0, True)
        """, exact=True,
    ),
    "what is certain of rarer random numbers": Row(
        probabilities, (f32, bf16), """
        torch.normal(2.0, 0.0, (3,)); aten.log_normal(x) > 0; aten.cauchy(x).isfinite(); aten.geometric(x, 0.5) >= 1
        aten.rrelu_with_noise_functional(x - 0.5, y, 0.25, 0.25, True)
        aten.rrelu_with_noise_functional(x - 0.5, y, 0, 1)
        aten.rrelu_with_noise_backward(x, y - 0.5, x, 0, 1, True, False)
        aten.rrelu_with_noise_backward(x, y - 0.5, x, 0, 1, False, False)
        """,
    ),
    "extrema": Row(
        with_ties, (bf16, i8),
        each_of("x.?(2)", "amax amin max min argmax argmin any all count_nonzero") + """
        x.max(); x.min(); x.argmax(); x.argmin(0, keepdim=True); x.amax((0, 2)); x.aminmax(dim=2); x.any(())
        x.bool().amax(2); (x > -2).to(u8).all(2); x.sum(2, dtype=torch.bool)
        """,
    ),
    "sums": Row(
        random(x=(4, 5, 6)), (f32, f16),
        each_of("torch.?(x, 2)", "sum prod mean var std var_mean std_mean logsumexp nansum softmax log_softmax")
        + each_of("torch.linalg.vector_norm(x, ?, 2)", "0 1 2 3 -1 inf -inf") + """
        x.sum(); x.mean((0, 2), True); x.var(2, correction=0.5); x.sum(2, dtype=f64); x.to(i8).sum(2); (x > 0).sum(2)
        aten._safe_softmax(x.masked_fill(x[..., :1] > 0, -inf), 2)
        """,
    ),
    "sums of any size": Row(
        random(x=(4, 5)), (f64,), "x.mean(1); x.var(1); x.std(1, correction=0.5); x.softmax(1)", dynamic=True
    ),
    "norms": Row(
        for_norms, (f32, bf16),
        """
        F.layer_norm(x, (5,), r, r); F.layer_norm(x, (3, 5)); F.rms_norm(x, (5,), r); F.group_norm(x, 2, w, b)
        F.batch_norm(x, b, v, w, b); F.batch_norm(x, None, None, w, None, True)
        aten._native_batch_norm_legit_no_training(x, None, b, w, v, 0.1, 1e-3)[0]
        aten._native_batch_norm_legit_functional(x, w, b, w, v, True, 0.1, 1e-3)[0]
        aten._batch_norm_with_update_functional(x, w, b, w, v, 0.1, 1e-3)[0] if x.is_cpu else x
        aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-3)[0]; F.batch_norm(x, w, v, None, None, True)
        """,
    ),
    "pooling": Row(
        lambda dtype: with_ties(dtype) | random(y=(2, 4, 5, 6))(dtype), (f32,),
        """
        F.max_pool1d(x, 2, return_indices=True); F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)
        F.max_pool3d(y, 2, 1, 0, 2); F.avg_pool1d(x, 3, 2, 1); F.avg_pool2d(y, 3, 2, 1, True, False)
        F.avg_pool3d(y, 2, divisor_override=3); F.adaptive_avg_pool2d(y, (5, 2)); F.adaptive_avg_pool3d(y, (3, 7, 4))
        F.adaptive_max_pool2d(x, (3, 4), True); F.adaptive_max_pool3d(y, (2, 1, 3))
        """,
    ),
    "pooling of any size": Row(
        random(x=(2, 5, 7)), (f16,), "F.max_pool2d(x, 3, 2, 1); F.adaptive_avg_pool1d(x, 3)", dynamic=True
    ),
    "class losses": Row(
        with_indices, (f32,),
        """
        F.cross_entropy(x[..., 0], i); F.nll_loss(x[..., 0], i, w.abs(), ignore_index=0); F.nll_loss(w, i[0])
        F.nll_loss(x[:3, :, :2, None].expand(3, 5, 2, 4), j, reduction='none')
        F.nll_loss(x[..., 1], i, reduction='sum'); F.multi_margin_loss(x[..., 0], i, 2, 0.5, w, reduction='none')
        F.multi_margin_loss(w, i[0]); gradient(F.multi_margin_loss, x[..., 0], i)
        gradient(F.multi_margin_loss, x[..., 0], i, 2, 0.5, w, reduction='none')
        """,
    ),
    "decomposed sums": Row(
        probabilities, (f32,),
        each_of("F.?(x, y)", "binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss")
        + each_of("F.?(x, y)", "smooth_l1_loss soft_margin_loss") + """
        x.dist(y); x.trace(); x.renorm(2, 0, 1); torch._weight_norm(x, y[:, :1]); x.addr(y[:, 0], w); F.glu(x)
        torch.linalg.cross(x[:, :3], y[:, :3])
        """,
    ),
    "activation gradients": Row(
        pairs, (f32, bf16),
        each_of("aten.?_backward(y, x)", "sigmoid tanh silu hardsigmoid") + """
        aten.threshold_backward(y, x, 0); aten.threshold_backward(y, x, 0.5)
        aten.hardtanh_backward(y, x.nan_to_num(), -1, 2.5)
        aten.leaky_relu_backward(y, x, 0.1, False); aten.hardswish_backward(y, x.nan_to_num())
        aten.native_dropout_backward(x, y > 0, 1.25); aten.mse_loss_backward(d, x, y, 0)
        """,
    ),
    "softmax and loss gradients": Row(
        with_indices, (f32,),
        """
        aten._softmax_backward_data(x, x.softmax(1), 1, f32); aten.mse_loss_backward(w[0], x, x.flip(0), 1)
        aten._log_softmax_backward_data(x, x.log_softmax(2), 2, f32)
        aten._softmax_backward_data(x.masked_fill(x == x.max(), inf), x.softmax(2), 2, f32)
        aten.nll_loss_backward(w[0], x[..., 0], i, w, 1, 0, w[1])
        aten.nll_loss_backward(w[:4], x[..., 0], i, None, 0, -100, w[1])
        aten.nll_loss_backward(w[0], w, i[0], None, 2, -100, w[1])
        aten.nll_loss2d_backward(w[0], x[:3, :, :2, None].repeat(1, 1, 1, 4), j, w, 1, 2, w[1])
        aten.slice_backward(x, (4, 16, 6), 1, 2, 99, 3); aten.select_backward(x, (4, 3, 5, 6), 1, -1)
        """,
        dynamic=True,
    ),
    "norm gradients": Row(
        for_norm_gradients, (f32,),
        """
        aten.native_layer_norm_backward(g, x, (5,), m[..., None], s[..., None], r, r, [True] * 3)
        aten.native_layer_norm_backward(g, x, (5,), m[..., None], s[..., None], None, None, [True, False, False])[0]
        aten.native_group_norm_backward(g, x, m[:, :2, 0].clone(), s[:, :2, 0].clone(), w, 2, 4, 15, 2, [True] * 3)
        aten.native_batch_norm_backward(g, x, w, None, None, b, v, True, 1e-3, [True] * 3)
        aten.native_batch_norm_backward(g, x, None, b, v, b[:0], v[:0], False, 1e-3, [True, False, False])[0]
        """,
    ),
    "pooling gradients": Row(
        random(x=(2, 3, 7, 6)), (f32,),
        each_of("gradient(F.max_pool2d, x.round(), ?)", "2 3,2,1 3,(1,2),1,2,True") + """
        gradient(F.max_pool3d, x, 2, 1); gradient(F.avg_pool2d, x, 3, 2, 1, True, False)
        gradient(F.avg_pool2d, x, 2, 3)
        gradient(F.avg_pool3d, x, 2, 1, 1, divisor_override=3); gradient(F.adaptive_avg_pool2d, x, (3, 8))
        gradient(F.adaptive_avg_pool3d, x, (1, 7, 2)); gradient(F.adaptive_max_pool2d, x, (3, 4))
        gradient(F.adaptive_max_pool3d, x, (3, 1, 2)); F.avg_pool2d(x.long(), 3, 2, 1) if x.is_cpu else x
        """,
    ),
    "gradients of copies": Row(
        random(x=(2, 4, 7)), (f32,),
        each_of("gradient(F.pad, x, (6, -2), '?'); gradient(F.pad, x, (1, 2, 3, 0), '?')", "reflect replicate") + """
        gradient(lambda x: x.unfold(2, 3, 2), x); gradient(lambda x: x.unfold(1, 1, 2), x)
        aten.unfold_backward(x[:1], (3, 13), 1, 7, 2)
        gradient(torch.diagonal, x, 1); F.fold(x[..., :6], (3, 5), 2, (1, 2), (0, 1), (1, 2))
        """,
        dynamic=True,
    ),
    "interpolation": Row(
        random(x=(1, 2, 4, 5)), (f32,),
        each_of("F.interpolate(x, (9, 3), mode='?'); gradient(F.interpolate, x, (9, 3), mode='?')", "nearest bicubic")
        + each_of("gradient(F.interpolate, x[0], scale_factor=1.7, mode='?')", "nearest-exact linear") + """
        F.interpolate(x, scale_factor=(0.6, 2), mode='bilinear'); gradient(F.interpolate, x, scale_factor=(1, 2))
        gradient(F.interpolate, x[:, :, :1], (3, 11), mode='bilinear', align_corners=True)
        """,
    ),
    "searching": Row(
        singles, (f32,),
        "torch.searchsorted(x[-5:], x, right=True); torch.searchsorted(x, 2); torch.bucketize(x, x[-3:])",
    ),
    "empty": Row(
        random(x=(3, 0)), (f32,),
        each_of("x.?(1)", "sum prod mean any all logsumexp softmax flip") + """
        x.exp(); x.amax(0); x.argmax(0); x.sum(1, dtype=torch.bool); F.pad(x, (1, 1), value=2); x.roll(1, 1)
        x.diagonal()
        """,
    ),
    "0-d": Row(
        random(x=()), (f16,),
        each_of("x.?(0)", "sum max argmin any softmax flip logsumexp") + """
        x.var(correction=0); x.t() + 1; x.unfold(0, 1, 1) * 2; x * 2.5; x + x.double(); x // 0.25; x.repeat(2)
        x.roll(1)
        x.gather(0, torch.zeros((), dtype=i64)); x.index_select(0, torch.zeros(1, dtype=i64))
        """,
    ),
}  # fmt: skip


def check(target, row, dtype, dynamic=False):
    fn, *inputs = row.build(dtype)
    with torch.device("cuda") if target.device == "cuda" else contextlib.nullcontext():
        target.compile(fn, None if dynamic else False, products=row.products).check(*inputs, exact=row.exact)


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name, row in TABLE.items() for dtype in row.dtypes], ids=str
)
def test_against_eager(target, name, dtype):
    row = TABLE[name]
    check(target, row, dtype, row.dynamic and dtype == row.dtypes[0])


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
@pytest.mark.parametrize(
    "name", ["library functions", "special functions", "rounding and signs", "integer division", "indexing", "extrema"]
)
def test_interpreted(target, name):
    check(target, TABLE[name], TABLE[name].dtypes[0])


# That the table is complete


# test_ops_corners.py applies the rules that only a GPU's graphs reach; test_optimizers.py reaches Dynamo's `fma`.
TESTED_ELSEWHERE = {"_fused_rms_norm", "_fused_rms_norm_backward", "fma", "scaled_dot_product_attention"}
# test_products.py and tests/fuser/aten/test_product_rules.py have the products, which are generated only if asked for.
TESTED_ELSEWHERE |= {name for name, rule in RULES.items() if getattr(rule, "__module__", "").endswith("products")}
TESTED_ELSEWHERE |= {"grid_sampler_2d", "grid_sampler_2d_backward"}  # in test_sampling.py
TESTED_ELSEWHERE |= {"topk", "sort.default"}  # in test_sorting.py
TESTED_ELSEWHERE |= LAST_RESORTS  # in tests/fuser/frontend/export/test_standalone.py


class Reached(NamedTuple):
    rules: set[str]
    decompositions: set[str]
    primitives: set[str]


@functools.cache
def reached():
    """What the table goes through, found by importing its graphs without compiling them."""
    found = Reached(set(), set(), set())

    def noted(op, decomposition, *args, **kwargs):
        found.decompositions.add(operators.names_of(op)[0])
        return decomposition(*args, **kwargs)

    table = aot_autograd.decompositions_of(DECOMPOSED)
    table = {op: functools.partial(noted, op, each) for op, each in table.items()}
    for row in TABLE.values():
        fn, *inputs = row.build(row.dtypes[0])
        module = make_fx(lambda *args, fn=fn: [*fn(*args).values()], table)(*inputs)
        for op in (node.target for node in module.graph.nodes if isinstance(node.target, fakes.OpOverload)):
            name, overload = operators.names_of(op)
            found.rules.add(f"{name}.{overload}" if f"{name}.{overload}" in RULES else name)
        for node in importer.import_graph(module, ["cpu"]).graph.nodes:
            found.primitives.add(node.attrs["kind"] if node.op == "reduce" else node.op)
    return found


def test_the_table_has_every_primitive():
    assert {*ELEMENTWISE, *MOVEMENT, *REDUCTIONS} - reached().primitives == set()


def test_the_table_has_every_rule():
    """One name for a rule will do, since tracing rewrites some names into others."""

    def identity(rule):
        return (rule.func, rule.args) if isinstance(rule, functools.partial) else rule

    covered = {identity(RULES[name]) for name in (reached().rules | TESTED_ELSEWHERE) & RULES.keys()}
    assert [name for name, rule in RULES.items() if identity(rule) not in covered] == []


def test_the_table_has_every_decomposition():
    assert set(DECOMPOSED) - set(GRADIENTS) - reached().decompositions == set()
