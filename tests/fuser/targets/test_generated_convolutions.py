"""Generated convolutions, against eager.

Most operands are small whole numbers. Their sums are exact in any order, so one wrong or missing term shows.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fuser
from fuser.runtime.program.records import variants_of

slow = pytest.mark.slow
native = pytest.mark.parametrize("target", ["native"], indirect=True)
CALL = "aten.convolution.default"


def whole(*shape, dtype=torch.float32, most=2):
    return torch.randint(-most, most + 1, shape).to(dtype)


def compiled(target, fn, dynamic=False):
    return target.compile(fn, dynamic, products="generated")


def launched(report):
    """The names of the functions of each launch's variants, which have their schedules' labels."""
    kernels = [launch.kernel for each in report.compilations for launch in each.launches]
    return [" ".join(step.code.name for each in variants_of(k.buckets) for step in each.steps) for k in kernels]


def convolution(image, weight, transposed=False, dtype=torch.float32, **settings):
    function = getattr(F, f"conv{'_transpose' * transposed}{len(weight) - 2}d")
    channels = weight[1] * settings.get("groups", 1) if transposed else weight[0]
    operands = (whole(*shape, dtype=dtype, most=1) for shape in (image, weight, [channels]))
    return lambda x, w, b: function(x, w, b, **settings).relu(), *operands


FORMS = {
    "padded": ((2, 16, 7, 9), (24, 16, 3, 3), {"padding": 1}),
    "few_channels": ((1, 3, 19, 18), (70, 3, 5, 5), {"stride": 2, "padding": 2}),
    "grouped_line": ((2, 36, 21), (10, 18, 4), {"groups": 2, "dilation": 2, "padding": 3, "stride": 3}),
    "depthwise": ((2, 20, 7, 6), (20, 1, 3, 3), {"groups": 20, "padding": 1, "stride": (1, 2)}),
    "transposed": ((2, 8, 4, 5), (8, 6, 3, 3), {"transposed": True, "stride": 2, "padding": 1, "output_padding": 1}),
}
RARER_FORMS = {
    "pointwise": ((3, 40, 5, 5), (72, 40, 1, 1), {"stride": 2}),
    "padded_pointwise": ((1, 16, 5, 5), (16, 16, 1, 1), {"padding": 2}),
    "patches": ((2, 3, 16, 24), (48, 3, 8, 8), {"stride": 8}),
    "volume": ((1, 16, 4, 5, 6), (8, 16, 2, 3, 3), {"padding": (0, 1, 2), "stride": (1, 2, 1)}),
    "one_channel": ((1, 1, 9, 9), (1, 1, 3, 3), {"padding": "same"}),
    "to_one_channel": ((2, 20, 6, 7), (1, 20, 3, 3), {"padding": 1}),
    "uneven_same": ((1, 16, 6, 6), (8, 16, 2, 4), {"padding": "same"}),
    "one_pixel": ((1, 16, 3, 3), (32, 16, 3, 3), {}),
    "no_batch": ((16, 5, 5), (32, 16, 3, 3), {"padding": 1}),
    "empty_batch": ((0, 16, 5, 5), (32, 16, 3, 3), {"padding": 1}),
    "long_runs": ((1, 520, 4, 4), (16, 520, 2, 2), {"padding": 1}),
    "runs_of_a_prime_length": ((1, 263, 9), (16, 263, 2), {"padding": 1}),
    "many_rows": ((2, 16, 29, 31), (16, 16, 1, 3), {"padding": (0, 1)}),
    "multiplied_depthwise": ((1, 8, 9, 9), (16, 1, 5, 5), {"groups": 8, "padding": 2, "dilation": (1, 2)}),
    "long_depthwise": ((1, 8, 80), (8, 1, 63), {"groups": 8, "padding": 31}),
    "transposed_groups": ((1, 8, 7), (8, 3, 4), {"transposed": True, "stride": 3, "groups": 2, "dilation": 2}),
    "transposed_depthwise": ((1, 8, 4, 4), (8, 1, 4, 4), {"transposed": True, "stride": 2, "groups": 8, "padding": 1}),
    "transposed_volume": ((1, 8, 2, 3, 3), (8, 4, 2, 2, 2), {"transposed": True, "stride": 2}),
    "transposed_with_gaps": ((1, 8, 3, 3), (8, 4, 1, 2), {"transposed": True, "stride": 3, "output_padding": 2}),
}


@pytest.mark.parametrize("form", [*FORMS, *(pytest.param(name, marks=slow) for name in RARER_FORMS)])
def test_forms(target, form):
    image, weight, settings = (FORMS | RARER_FORMS)[form]
    fn, *args = convolution(image, weight, **settings)
    compiled(target, fn).check(*args)


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("form", FORMS)
def test_types(target, form, dtype):
    image, weight, settings = FORMS[form]
    fn, *args = convolution(image, weight, dtype=dtype, **settings)
    compiled(target, fn).check(*args)


@pytest.mark.parametrize("form", ["padded", *(pytest.param(name, marks=slow) for name in list(FORMS)[1:])])
def test_one_graph_serves_all_sizes_of_image(target, form):
    (batch, channels, *plane), weight, settings = FORMS[form]
    fn, _, weight, bias = convolution((batch, channels, *plane), weight, **settings)
    weight, bias = (nn.Parameter(each.to(target.device), requires_grad=False) for each in (weight, bias))
    run = compiled(target, lambda x: fn(x, weight.to(x.dtype), bias.to(x.dtype)), dynamic=None)
    for more in (2, 3, 10):
        run.check(whole(3 + more, channels, *(size + more for size in plane)))
    assert len(run.report.compilations) == 1


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@native
def test_a_block_is_one_kernel_for_each_convolution_and_copies_no_image(target):
    def block(x, first, second, line):
        y = F.batch_norm(F.conv2d(x, first), line, line * line + 1, line, line, eps=1e-9).relu().round()
        return (F.conv2d(y, second, padding=1) + x).relu()

    args = channels_last(whole(2, 32, 6, 6)), whole(16, 32, 1, 1), whole(32, 16, 3, 3), torch.zeros(16)
    report = compiled(target, block).check(*args)
    images = [each for each in report.compilations[0].kernels if any(x.shape[0] == 2 for x in each.results)]
    assert [sum(node.op == "contract" for node in each.nodes) for each in images] == [1, 1]
    assert sum("product_of_strips" in names for names in launched(report)) == 1


@native
@pytest.mark.parametrize("fill", [0, pytest.param(1, marks=slow)])
def test_zeros_around_an_image_count_as_the_convolutions_padding(target, fill):
    def block(x, first, second):
        return F.conv2d(F.pad(F.conv2d(x, first).relu(), (0, 1, 2, 0), value=fill), second, padding=(1, 0), groups=32)

    report = compiled(target, block).check(channels_last(whole(2, 16, 6, 7)), whole(32, 16, 1, 1), whole(32, 1, 3, 3))
    stored = [x.shape for each in report.compilations[0].kernels for x in each.results]
    assert ((2, 32, 8, 8) in stored) == bool(fill)


@native
@pytest.mark.parametrize(
    ("image", "outputs", "padding"),
    [
        ((1, 32, 33, 35), 40, 1),
        pytest.param((3, 144, 22, 21), 80, 0, marks=slow),
        pytest.param((1, 32, 40, 30), 192, (2, 0), marks=slow),
    ],
)
def test_winograds_way_keeps_infinities_and_nan_where_they_are(target, image, outputs, padding):
    x, w = channels_last(whole(*image)), whole(outputs, image[1], 3, 3)
    run = compiled(target, lambda x, w: F.conv2d(x, w, padding=padding) + 1)
    assert any("winograd" in names for names in launched(run.check(x, w)))
    x[0, 0, 0, 0], x[0, 5, 9, 8], x[0, 7, -1, -1], x[0, 1, 15, 3] = math.inf, -math.inf, math.inf, math.nan
    w[3, 2, 1, 1] = math.inf
    run.check(x, w)


@native
def test_winograds_way_leaves_no_trace_of_a_huge_number_that_is_multiplied_by_zero(target):
    x, w = channels_last(whole(1, 32, 33, 35)), whole(40, 32, 3, 3)
    x[0, 3, 8, 9], x[0, 4, 21, 20], x[0, 5, 30, 3] = 2.0**100, -(2.0**40), 3e38
    w[:, 3:6, 1:] = 0  # as in a masked convolution
    w[7, 9, 0, 1], x[:, 9, :-1] = 2.0**60, 0
    run, want = compiled(target, lambda x, w: F.conv2d(x, w, padding=1) + 1), F.conv2d(x, w, padding=1) + 1
    assert_close(run(x, w), want)
    assert any("winograd" in names for names in launched(run.report))


@native
def test_winograds_way_serves_a_frozen_weight_that_is_larger_than_its_image(target):
    layer = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False)
    assert_close((run := target.compile(layer, freeze=True))(x := torch.randn(1, 32, 7, 7)), layer(x))
    assert any("winograd" in names for names in launched(run.report))


def test_a_convolution_of_one_term_fuses_with_a_reduction(target):
    def gated(x, w):
        return (y := F.conv2d(x, w, padding=1, groups=2)) * y.amax((2, 3), keepdim=True)

    compiled(target, gated).check(whole(2, 2, 4, 6), whole(10, 1, 1, 1))


@native
@pytest.mark.parametrize("channels", [64, pytest.param(256, marks=slow)])
def test_winograds_error_is_within_eagers(target, channels):
    x, w = channels_last(torch.randn(1, channels, 32, 32).relu()), torch.randn(64, channels, 3, 3)
    run, exact = compiled(target, lambda x, w: F.conv2d(x, w, padding=1)), F.conv2d(x.double(), w.double(), padding=1)
    assert (run(x, w) - exact).norm() <= (F.conv2d(x, w, padding=1) - exact).norm()
    assert any("winograd" in names for names in launched(run.report))


@pytest.mark.parametrize("form", ["padded", *(pytest.param(name, marks=slow) for name in list(FORMS)[1:])])
def test_an_infinite_weight_meets_padding_as_in_pytorchs_own_kernels(target, form):
    """oneDNN skips padding where they multiply it, so the oracle is float64."""
    image, weight, settings = FORMS[form]
    fn, x, w, b = convolution(image, weight, **settings)
    w.view(-1)[0], x.view(-1)[-1] = math.inf, math.inf
    want = fn(x.double(), w.double(), b.double()).float()
    assert_close(compiled(target, fn)(x, w, b).cpu(), want, equal_nan=True)


@native
@pytest.mark.parametrize(
    ("channels", "taps"), [(104, 2), *(pytest.param(*each, marks=slow) for each in [(32, 1), (520, 1), (128, 3)])]
)
def test_skipping_zeros_changes_no_bit(target, channels, taps):
    """A kernel decides by a few pixels whether to skip, so the pixels that stay get one way and then the other."""
    x, w = channels_last(torch.randn(1, channels, 23, 21).relu()), torch.randn(128, channels, taps, taps)
    run = compiled(target, lambda x, w: F.conv2d(x, w, stride=taps))
    dense = channels_last(torch.rand_like(x))
    dense[:, :, -2 * taps :, -2 * taps :] = x[:, :, -2 * taps :, -2 * taps :]
    assert torch.equal(run(x, w)[..., -1, -1], run(dense, w)[..., -1, -1])
    x, w = x.round(), w.round()
    x[0, 3, 5, 4], x[0, 9, 12, 2] = math.nan, math.inf
    run.check(x, w)
    w[70, -1, -1, -1] = math.inf  # Times a zero it is NaN.
    run.check(x, w)


@native
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: F.conv2d(x, w, w[:3, 0, 0, 0]),
        lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0].double()),
        lambda x, w: F.conv_transpose2d(x, w, stride=2, output_padding=2),
        lambda x, w: F.conv2d(x, w, padding=-1),
        lambda x, w: F.conv2d(x[:, :, :2], w),
    ],
    ids=["bias", "type", "output_padding", "padding", "small"],
)
def test_what_eager_refuses_raises(target, fn):
    args = whole(1, 4, 6, 6), whole(4, 4, 3, 3)
    for each in (fn, compiled(target, fn)):
        with pytest.raises(RuntimeError):
            each(*args)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"products": "library"}, "ask for the library"),
        ({"products": "generated", "eager_rounding": True}, "very sums"),
    ],
)
@native
def test_the_options_can_keep_the_library(target, options, reason):
    report = target.compile(F.conv2d, **options).check(whole(1, 4, 6, 6), whole(4, 4, 3, 3), unfused=[CALL])
    assert reason in str(report)


@native
def test_a_transposed_one_with_a_dynamic_window_keeps_the_library(target):
    run = compiled(target, lambda x, weight: F.conv_transpose3d(x, weight, stride=2, dilation=3), dynamic=True)
    report = run.check(whole(2, 4, 3, 5, 6), whole(4, 3, 2, 3, 2), unfused=[CALL])
    assert "its window, stride or dilation is dynamic" in str(report)


@native
@pytest.mark.parametrize(
    ("layer", "freeze", "reason"),
    [
        (nn.Conv2d(16, 16, 3), False, "only if the weight is frozen"),
        (nn.Conv2d(16, 16, 3, groups=4), True, "so few channels"),
        (nn.ConvTranspose2d(16, 16, 3), True, "for a transposed"),
        pytest.param(nn.Conv2d(16, 16, 3, groups=16), True, "laid out once", marks=slow),
    ],
)
def test_by_default_the_faster_is_chosen(target, layer, freeze, reason):
    run = target.compile(layer.requires_grad_(False), freeze=freeze)
    assert_close(run(x := torch.randn(1, 16, 6, 6)), layer(x))
    assert reason in str(run.report)


def test_a_built_graph_may_have_no_batch_and_uneven_padding():
    text = """graph(x: f32[4, n, 6], w: f32[5, 4, 2, 3]):
        y = conv2d(x, w, none, [1, 1], "same")
        return y"""
    x, w = whole(4, 7, 6), whole(5, 4, 2, 3)
    run = fuser.build(fuser.parse(text), products="generated")
    assert_close(run(x, w), F.conv2d(F.pad(x, (1, 1, 0, 1)), w), check_stride=True)


@slow
def test_training_generates_the_forward_and_leaves_the_backward_to_the_library(fresh_dynamo):
    model = nn.Sequential(*(each for _ in range(3) for each in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())))
    x = torch.randn(2, 16, 6, 6, requires_grad=True)
    got, want = (
        torch.autograd.grad(each(x).square().sum(), [x, *model.parameters()])
        for each in (fuser.compile(model, products="generated"), model)
    )
    assert_close(got, want)
