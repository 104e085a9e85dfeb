"""The rows of `ops.py`: one call of each ATen op that fuser has a rule or a decomposition for.

A row's label is the op's name, then any words that tell it from the op's other rows. Tensors hold about eight million
elements, so that the kernel takes far longer than the call.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


class Input:
    """A tensor that is made when a row needs it. Only the latest are kept, so each has a seed of its own."""

    seeds = itertools.count()

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make, self.seed = make, next(self.seeds)

    @property
    def tensor(self) -> Tensor:
        return _made(self)


@functools.lru_cache(maxsize=12)
def _made(recipe: Input) -> Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        return recipe.make()


@dataclass(frozen=True)
class Row:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_random: bool


ROWS: dict[str, Row] = {}
# Alone, these return a view or their argument, and cost no kernel. Most have a `_copy` twin among the rows.
VIEWS = """
    view.default _unsafe_view reshape permute transpose t unsqueeze squeeze expand slice select split_with_sizes
    unsafe_split_with_sizes split.Tensor unsafe_split unbind unfold diagonal alias detach
""".split()  # noqa: SIM905
# Rules with no call to time, and why.
UNTIMED = {
    "scalar_tensor": "it makes one element",
    "_efficientzerotensor": "eager's has no memory",
    "__not__": "on tensors, it is bitwise_not",
    "iota": "a spelling of arange that only tracing makes",
    "fma": "a spelling of add and addcmul that only tracing makes",
    "rev": "a spelling of flip that only tracing makes",
    "convert_element_type": "a spelling of _to_copy that only tracing makes",
    "scaled_dot_product_attention": "attention_peers.py times it",
}
UNTIMED |= dict.fromkeys(("tril_indices", "triu_indices"), "a CPU leaves it to the library")
UNTIMED["_grouped_mm"] = "training.py times it"
_PRODUCTS = "mm bmm addmm.default baddbmm.default _addmm_activation addbmm mv addmv dot vdot _int_mm _scaled_mm.default"
_PRODUCTS += " _weight_int8pack_mm _weight_int4pack_mm_for_cpu"
UNTIMED |= dict.fromkeys(_PRODUCTS.split(), "product_shapes.py and products.py time the kernels of products")


def row(label: str, *args: Any, fn: Callable[..., Any] | None = None, is_random: bool = False, **kwargs: Any) -> None:
    assert label not in ROWS, label
    op = fn or functools.reduce(getattr, label.split()[0].split("."), aten)
    ROWS[label] = Row(op, args, kwargs, is_random)


def rows(names: str, *args: Any, **kwargs: Any) -> None:
    for name in names.split():
        row(name, *args, **kwargs)


def normal(*shape: int, std: float = 1.0) -> Input:
    return Input(lambda: torch.randn(shape) * std)


def uniform(low: float, high: float, *shape: int) -> Input:
    return Input(lambda: torch.empty(shape).uniform_(low, high))


def below(limit: int, *shape: int) -> Input:
    return Input(lambda: torch.randint(limit, shape))


def result(label: str, position: int | None = None) -> Input:
    """What an earlier row returns, for the row of its gradient."""

    def make() -> Tensor:
        forward = ROWS[label]
        found = forward.fn(*(arg.tensor if isinstance(arg, Input) else arg for arg in forward.args), **forward.kwargs)
        return found if position is None else found[position]

    return Input(make)


def noise_like(like: Input) -> Input:
    return Input(lambda: torch.randn_like(like.tensor))


HEIGHT, WIDTH = SHAPE = [8192, 1024]
X, Y, Z = (normal(*SHAPE) for _ in range(3))
POSITIVE, UNIT, PROBABILITY = uniform(0.01, 20, *SHAPE), uniform(-0.999, 0.999, *SHAPE), uniform(0.001, 0.999, *SHAPE)
MASK = Input(lambda: torch.rand(SHAPE) < 0.5)
INTEGERS, COUNTS = (Input(lambda limit=limit: torch.randint(limit, SHAPE, dtype=torch.int32)) for limit in (9999, 16))
SCALAR, COLUMN, WEIGHT, BIAS = normal(), normal(HEIGHT), normal(WIDTH), normal(WIDTH)
SIGNAL, IMAGE, VOLUME = normal(32, 32, 8192), normal(32, 64, 64, 64), normal(8, 32, 32, 32, 32)
BY_RANK = {1: SIGNAL, 2: IMAGE, 3: VOLUME}
CHANNELS_LAST = Input(lambda: IMAGE.tensor.contiguous(memory_format=torch.channels_last))

# Functions of one tensor

rows("neg abs sign sgn signbit isnan isinf isneginf isposinf nan_to_num angle deg2rad rad2deg reciprocal", X)
rows("floor ceil trunc round frac exp exp2 expm1 sin cos tan sinc atan sinh cosh tanh asinh erf erfc sigmoid", X)
rows("special_erfcx special_log_ndtr i0 special_i0e special_i1 special_i1e", X)
rows("special_modified_bessel_i0 special_modified_bessel_i1", X)
rows("special_bessel_j0 special_bessel_j1", normal(*SHAPE, std=5))
rows("special_bessel_y0 special_bessel_y1 special_modified_bessel_k0 special_modified_bessel_k1", POSITIVE)
rows("special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1", POSITIVE)
row("special_ndtri", PROBABILITY)
row("polygamma", 1, POSITIVE)
row("polygamma of order 3", 3, POSITIVE)
row("frexp", X)
rows("sqrt rsqrt log log2 log10 log1p lgamma digamma special_entr", POSITIVE)
rows("asin acos atanh erfinv", UNIT)
row("acosh", uniform(1, 20, *SHAPE))
row("mvlgamma", uniform(1, 20, *SHAPE), 2)
row("logit", PROBABILITY)
row("round.decimals", X, decimals=2)
row("lgamma negative", normal(*SHAPE, std=5))
row("sin wide", normal(*SHAPE, std=1000))

# Functions of several

rows("add sub rsub mul div true_divide atan2 hypot copysign maximum minimum max.other min.other fmax fmin", X, Y)
rows("eq ne lt le gt ge logical_and logical_or logical_xor logaddexp logaddexp2 heaviside", X, Y)
rows("fmod remainder floor_divide xlogy special_xlog1py", X, POSITIVE)
rows("bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__", INTEGERS, COUNTS)
rows("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__", INTEGERS, COUNTS)
rows("clamp_min clamp_max", X, 0.5)
rows("addcmul addcdiv lerp", X, Y, PROBABILITY)
row("logical_not", X)
row("bitwise_not", INTEGERS)
row("ldexp", X, COUNTS)
row("fmod by a number", X, 0.3)
row("div trunc", X, POSITIVE, rounding_mode="trunc")
row("pow", POSITIVE, Y)
row("pow of integers", INTEGERS, COUNTS)
rows("gcd lcm", INTEGERS, Input(lambda: INTEGERS.tensor.flip(0)))
for _family in ("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"):
    row(f"special_{_family}", UNIT, 5)
for _kind in "tuvw":
    row(f"special_chebyshev_polynomial_{_kind}", UNIT, 5)
    row(f"special_shifted_chebyshev_polynomial_{_kind}", PROBABILITY, 12)
row("pow square", X, 2)
row("pow to a fraction", POSITIVE, 2.4)
row("pow of a number", 10.0, X)
row("clamp", X, -1, 1)
row("where.self", MASK, X, Y)
row("where.ScalarSelf", MASK, 1.0, Y)
row("where.ScalarOther", MASK, X, 1.0)
row("where.Scalar", MASK, 1.0, 2.0)
row("masked_fill", X, MASK, 1.0)
row("addr", X, COLUMN, WEIGHT)
row("linalg_cross", normal(2_800_000, 3), normal(2_800_000, 3))
BOUNDARIES = Input(lambda: torch.linspace(-3, 3, 255))
row("searchsorted.Tensor", BOUNDARIES, X)
row("searchsorted.Scalar", BOUNDARIES, 0.5)
row("bucketize", X, BOUNDARIES)
row("isin.Tensor_Tensor", Input(lambda: INTEGERS.tensor.float()), Input(lambda: torch.arange(8.0)))

# Activations and their gradients

rows("relu hardtanh gelu silu leaky_relu hardsigmoid hardswish celu elu glu hardshrink softshrink mish softplus", X)
rows("gelu_backward silu_backward mish_backward hardsigmoid_backward hardswish_backward", Y, X)
rows("sigmoid_backward tanh_backward logit_backward", Y, PROBABILITY)
row("gelu tanh", X, approximate="tanh")
row("gelu_backward tanh", Y, X, approximate="tanh")
row("threshold", X, 0.5, 0.0)
row("threshold_backward", Y, X, 0)
row("hardtanh_backward", Y, X, -1, 1)
row("leaky_relu_backward", Y, X, 0.01, False)
row("elu_backward", Y, 1.0, 1.0, 1.0, False, X)
row("softplus_backward", Y, X, 1.0, 20.0)
row("glu_backward", noise_like(result("glu")), X, -1)
row("log_sigmoid_forward", X)
row("log_sigmoid_backward", Y, X, result("log_sigmoid_forward", 1))
row("_prelu_kernel", X, WEIGHT)
row("_prelu_kernel_backward", Y, X, WEIGHT)

# Tensors from nothing, and random ones

rows("zeros ones", SHAPE)
rows("zeros_like ones_like zero", X)
rows("new_zeros new_ones", X, SHAPE)
rows("full_like fill", X, 2.0)
row("full", SHAPE, 2.0)
row("new_full", X, SHAPE, 2.0)
row("arange", HEIGHT * WIDTH, dtype=torch.float32)
rows("linspace logspace", 0, 2, HEIGHT * WIDTH)
row("eye", 2896)
rows("rand randn", SHAPE, is_random=True)
rows("rand_like randn_like uniform normal_functional exponential normal.Tensor_float", X, is_random=True)
rows("cauchy log_normal", X, is_random=True)
row("geometric", X, 0.3, is_random=True)
row("rrelu_with_noise_functional", X, Y, training=True, is_random=True)
row("rrelu_with_noise_backward", Y, X, PROBABILITY, 0.1, 0.3, True, False)
row("normal.float_float", 0.0, 1.0, SHAPE, is_random=True)
row("normal.float_Tensor", 0.0, POSITIVE, is_random=True)
row("normal.Tensor_Tensor", X, POSITIVE, is_random=True)
row("randint", 100, SHAPE, is_random=True)
row("randint_like.default", X, 100, is_random=True)
row("randint_like.low_dtype", X, 10, 100, is_random=True)
row("bernoulli", PROBABILITY, is_random=True)
row("native_dropout", X, 0.1, True, is_random=True)
row("native_dropout_backward", Y, MASK, 1.1)

# Copies

rows("clone lift_fresh_copy alias_copy detach_copy t_copy squeeze_copy tril triu rot90", X)
row("_to_copy", X, dtype=torch.bfloat16)
row("copy", X, Y)
row("view_copy.default", X, [-1])
row("permute_copy", IMAGE, [0, 2, 3, 1])
row("transpose_copy", IMAGE, 1, 2)
row("unsqueeze_copy", X, 1)
row("expand_copy", WEIGHT, SHAPE)
row("slice_copy", X, 1, 10, 1000)
row("narrow_copy", X, 1, 10, 990)
row("select_copy", normal(2, *SHAPE), 0, 1)
row("split_copy", X, 256, 1)
row("split_with_sizes_copy", X, [256, 768], 1)
row("unbind_copy", IMAGE)
row("unfold_copy", SIGNAL, 2, 400, 160)
row("unfold_backward", noise_like(result("unfold_copy")), [32, 32, 8192], 2, 400, 160)
row("flip", X, [1])
row("roll", X, [100], [1])
row("repeat", X, [1, 2])
rows("cat stack", [X, Y], 1)
row("_chunk_cat", [X, Y], 0, 3)
row("block_diag", [normal(1400, 1400), normal(1400, 1400)])
row("slice_scatter", X, normal(HEIGHT, 512), 1, 100, 612)
row("select_scatter", X, WEIGHT, 0, 5)
row("slice_backward", normal(HEIGHT, 512), SHAPE, 1, 100, 612, 1)
row("select_backward", WEIGHT, SHAPE, 0, 5)
row("diagonal_copy", normal(500_000, 4, 4), 0, 1, 2)
row("diagonal_scatter", X, WEIGHT)
row("diagonal_backward", WEIGHT, SHAPE, 0, 0, 1)
row("diag_embed", normal(2048, 64))
row("channel_shuffle", IMAGE, 4)
rows("pixel_shuffle pixel_unshuffle", IMAGE, 2)
row("im2col", normal(16, 16, 64, 64), [3, 3], [1, 1], [1, 1], [1, 1])
row("col2im", result("im2col"), [64, 64], [3, 3], [1, 1], [1, 1], [1, 1])

# Reads and writes at positions that tensors hold

SOME_ROWS, SOME_COLUMNS, PLACES = below(HEIGHT, HEIGHT), below(WIDTH, *SHAPE), below(HEIGHT * WIDTH, *SHAPE)
EVERY_ROW = Input(lambda: torch.randperm(HEIGHT))
EVERY_COLUMN = Input(lambda: torch.rand(SHAPE).argsort())
row("embedding", X, SOME_ROWS)
row("embedding_dense_backward", Y, SOME_ROWS, HEIGHT, -1, False)
row("index_select", X, 0, SOME_ROWS)
row("index_select columns", X, 1, below(WIDTH, WIDTH))
row("gather", X, 1, SOME_COLUMNS)
row("take", X, PLACES)
rows("index.Tensor _unsafe_index", X, [SOME_ROWS])
row("_unsafe_masked_index", X, MASK, [SOME_ROWS], 0)
row("scatter", X, 1, EVERY_COLUMN, Y)
row("scatter_add", X, 1, SOME_COLUMNS, Y)
row("scatter_reduce", X, 1, SOME_COLUMNS, Y, "amax")
row("index_add", X, 0, SOME_ROWS, Y)
row("index_reduce", X, 0, SOME_ROWS, Y, "amax")
row("index_copy", X, 0, EVERY_ROW, Y)
row("index_fill", X, 0, SOME_ROWS, 1.0)
row("put", X, PLACES, Y, True)
rows("index_put _unsafe_index_put", X, [EVERY_ROW], Y)
row("masked_scatter", X, MASK, Y)
row("masked_scatter_backward", X, MASK, SHAPE)
row("_unsafe_masked_index_put_accumulate", X, MASK, [SOME_ROWS], Y)


def warp(*shape: int) -> Input:
    """A grid that distorts a tensor of `shape` a little."""
    rank = len(shape) - 2

    def make() -> Tensor:
        matrices = torch.eye(rank, rank + 1) + torch.randn(shape[0], rank, rank + 1) / 9
        return aten.affine_grid_generator(matrices, shape, False)

    return Input(make)


for _name, _x, _grid in (("2d", IMAGE, warp(32, 64, 64, 64)), ("3d", VOLUME, warp(8, 32, 32, 32, 32))):
    row(f"grid_sampler_{_name}", _x, _grid, 0, 0, False)
    row(f"grid_sampler_{_name}_backward", noise_like(_x), _x, _grid, 0, 0, False, [True, True])

# Distances

POINTS, OTHER_POINTS = normal(512, 64), normal(512, 64)
for _words, _x, _y in (("", POINTS, OTHER_POINTS), (" in space", normal(1600, 3), normal(1600, 3))):
    for _p in (0.5, 3.0):
        _label = f" of order {_p:g}{_words}"
        row(f"_cdist_forward{_label}", _x, _y, _p, 2)
        row(f"_pdist_forward{_label}", _x, _p)
        _between, _within = result(f"_cdist_forward{_label}"), result(f"_pdist_forward{_label}")
        row(f"_cdist_backward{_label}", noise_like(_between), _x, _y, _p, _between)
        row(f"_pdist_backward{_label}", noise_like(_within), _x, _p, _within)

# Reductions and scans

NEAR_ONE = uniform(0.99, 1.01, *SHAPE)
for _words, _dim in (("", 1), (" columns", 0)):
    for _name in ("sum", "mean", "amax", "amin", "logsumexp", "nansum", "count_nonzero"):
        row(_name + _words, X, [_dim])
    for _name in ("max.dim", "min.dim", "argmax", "argmin", "any", "all", "cumsum", "cummax", "cummin"):
        row(_name + _words, X, _dim)
    row("sort.default" + _words, X, _dim)
    row("sort.stable" + _words, X, dim=_dim, stable=True)
    for _count in (2, 50):
        row(f"topk {_count}{_words}", X, _count, _dim)
    for _name in ("var", "std", "var_mean", "std_mean"):
        row(f"{_name}.correction{_words}", X, [_dim])
    for _name in ("prod", "cumprod"):
        row(_name + _words, NEAR_ONE, _dim)
    for _name in ("_softmax", "_log_softmax"):
        row(_name + _words, X, _dim, False)
        row(f"{_name}_backward_data{_words}", Y, result(_name + _words), _dim, torch.float32)
    row(f"linalg_vector_norm{_words}", X, 2, [_dim])
rows("max.default min.default aminmax", X)
row("sum whole", X)
row("norm", X, 3, [1])
row("dist", X, Y)
row("renorm", X, 2, 0, 1.0)
# No dense matrix that fits in memory has a long diagonal, so these rows overlap.
row("trace", Input(lambda: X.tensor.round().as_strided([HEIGHT * WIDTH // 2] * 2, [1, 1])))
row("_safe_softmax", X, 1)
row("_weight_norm_interface", X, normal(HEIGHT, 1))

# Norms and their gradients

SCALE, SHIFT, MEAN, VARIANCE = normal(64), normal(64), normal(64), uniform(0.5, 2, 64)
IMAGE_GRAD, ALL_THREE = noise_like(IMAGE), [True] * 3
row("native_layer_norm", X, [WIDTH], WEIGHT, BIAS, 1e-5)
_saved = result("native_layer_norm", 1), result("native_layer_norm", 2)
row("native_layer_norm_backward", Y, X, [WIDTH], *_saved, WEIGHT, BIAS, ALL_THREE)
row("_fused_rms_norm", X, [WIDTH], WEIGHT, 1e-5)
UNTIMED["_fused_rms_norm_backward"] = "eager has it only on a GPU"
row("native_group_norm", IMAGE, SCALE, SHIFT, 32, 64, 4096, 8, 1e-5)
_saved = result("native_group_norm", 1), result("native_group_norm", 2)
row("native_group_norm_backward", IMAGE_GRAD, IMAGE, *_saved, SCALE, 32, 64, 4096, 8, ALL_THREE)
row("_native_batch_norm_legit_no_training", IMAGE, SCALE, SHIFT, MEAN, VARIANCE, 0.1, 1e-5)
row("_native_batch_norm_legit_functional", IMAGE, SCALE, SHIFT, MEAN, VARIANCE, True, 0.1, 1e-5)
row("_native_batch_norm_legit.no_stats", IMAGE, SCALE, SHIFT, True, 0.1, 1e-5)
row("_batch_norm_with_update_functional", IMAGE, SCALE, SHIFT, MEAN, VARIANCE, 0.1, 1e-5)
_saved = result("_native_batch_norm_legit.no_stats", 1), result("_native_batch_norm_legit.no_stats", 2)
row("native_batch_norm_backward", IMAGE_GRAD, IMAGE, SCALE, MEAN, VARIANCE, *_saved, True, 1e-5, ALL_THREE)
_reserve = result("_batch_norm_with_update_functional", 3)
row("batch_norm_backward", IMAGE_GRAD, IMAGE, SCALE, MEAN, VARIANCE, *_saved, True, 1e-5, ALL_THREE, _reserve)

# Losses and their gradients. A reduction of 1 is the mean.

TARGET, SIGNS = uniform(0, 1, *SHAPE), Input(lambda: Y.tensor.sign())
CLASSES = below(WIDTH, HEIGHT)
rows("mse_loss huber_loss smooth_l1_loss", X, Y)
row("mse_loss_backward", SCALAR, X, Y, 1)
rows("huber_loss_backward smooth_l1_loss_backward", SCALAR, X, Y, 1, 1.0)
row("soft_margin_loss", X, SIGNS)
row("soft_margin_loss_backward", SCALAR, X, SIGNS, 1)
row("binary_cross_entropy", PROBABILITY, TARGET)
row("binary_cross_entropy_backward", SCALAR, PROBABILITY, TARGET)
row("binary_cross_entropy_with_logits", X, TARGET)
row("multi_margin_loss", X, CLASSES)
row("multi_margin_loss_backward", SCALAR, X, CLASSES, 1, 1)
for _name, _scores, _classes in (
    ("nll_loss", normal(262144, 32), below(32, 262144)),
    ("nll_loss2d", normal(32, 21, 128, 128), below(21, 32, 128, 128)),
):
    row(f"{_name}_forward", _scores, _classes, None, 1, -100)
    row(f"{_name}_backward", SCALAR, _scores, _classes, None, 1, -100, result(f"{_name}_forward", 1))

# Padding, pooling and resizing, and their gradients


def with_gradient(label: str, x: Input, *settings: Any) -> None:
    """For an op whose gradient takes the op's own arguments."""
    name, _, words = label.partition(" ")
    row(label, x, *settings)
    row(f"{name}_backward {words}".strip(), noise_like(result(label)), x, *settings)


def max_pooling(label: str, x: Input, *settings: Any) -> None:
    name, _, words = label.partition(" ")
    row(label, x, *settings)
    repeated = () if name.startswith("adaptive") else settings
    row(f"{name}_backward {words}".strip(), noise_like(result(label, 0)), x, *repeated, result(label, 1))


def adaptive_averaging(label: str, x: Input, counts: list[int]) -> None:
    name, _, words = label.partition(" ")
    row(label, x, counts)
    row(f"{name}_backward {words}".strip(), noise_like(result(label)), x)


def resizing(label: str, shape: list[int], counts: list[int], *align_corners: bool) -> None:
    name, _, words = label.partition(" ")
    row(f"{name}.default {words}".strip(), normal(*shape), counts, *align_corners)
    row(f"{name}_backward {words}".strip(), normal(*shape[:2], *counts), counts, shape, *align_corners)


row("constant_pad_nd", IMAGE, [1, 1, 1, 1])
for _n, _x in BY_RANK.items():
    with_gradient(f"reflection_pad{_n}d", _x, [200, 200] if _n == 1 else [2] * 2 * _n)
    with_gradient(f"replication_pad{_n}d", _x, [2] * 2 * _n)
for _n in (2, 3):
    _x, _ones, _twos, _threes = BY_RANK[_n], [1] * _n, [2] * _n, [3] * _n
    max_pooling(f"max_pool{_n}d_with_indices", _x, _twos, _twos, [0] * _n, _ones, False)
    max_pooling(f"max_pool{_n}d_with_indices overlapping", _x, _threes, _twos, _ones, _ones, False)
    with_gradient(f"avg_pool{_n}d", _x, _twos, _twos, [0] * _n, False, True, None)
    with_gradient(f"avg_pool{_n}d overlapping", _x, _threes, _twos, _ones, False, True, None)
    for _words, _count in (("", 8), (" uneven", 7)):
        max_pooling(f"adaptive_max_pool{_n}d{_words}", _x, [_count] * _n)
        adaptive_averaging(f"_adaptive_avg_pool{_n}d{_words}", _x, [_count] * _n)
    _pooled = (result(f"max_pool{_n}d_with_indices", position) for position in (0, 1))
    row(f"max_unpool{_n}d", *_pooled, *([[64, 64]] if _n == 2 else [[32] * 3, _twos, [0] * 3]))
max_pooling("max_pool2d_with_indices channels-last", CHANNELS_LAST, [3, 3], [2, 2], [1, 1], [1, 1], False)
for _n, _linear, _shape in (
    (1, "linear", [32, 32, 4096]),
    (2, "bilinear", [16, 32, 64, 64]),
    (3, "trilinear", [8, 32, 16, 16, 16]),
):
    _doubled, _uneven = [2 * size for size in _shape[2:]], [size * 7 // 4 - 1 for size in _shape[2:]]
    for _words, _counts in (("", _doubled), (" uneven", _uneven)):
        resizing(f"upsample_nearest{_n}d{_words}", _shape, _counts)
        resizing(f"_upsample_nearest_exact{_n}d{_words}", _shape, _counts)
        resizing(f"upsample_{_linear}{_n}d{_words}", _shape, _counts, False)
resizing("upsample_bilinear2d shrinking", [8, 3, 480, 640], [224, 224], False)
resizing("upsample_bicubic2d", [16, 32, 64, 64], [128, 128], False)

# Several ops together


def log_mel(audio: Tensor, window: Tensor, filters: Tensor) -> Tensor:
    """The front end of a speech model such as Whisper."""
    spectrum = torch.stft(audio, 400, 160, window=window, return_complex=True)
    mel = filters @ spectrum[..., :-1].abs() ** 2
    log = mel.clamp(min=1e-10).log10()
    return (torch.maximum(log, log.amax((1, 2), keepdim=True) - 8) + 4) / 4


row("log-mel", normal(4, 480_000), Input(lambda: torch.hann_window(400)), uniform(0, 0.02, 80, 201), fn=log_mel)
