"""Pooling and interpolation in the forms that only a CPU takes, and at the sizes where their bounds are tightest."""

import math

import pytest
import torch
import torch.nn.functional as F

aten = torch.ops.aten
on_the_cpu = pytest.mark.parametrize("target", ["native"], indirect=True)


def with_ties_and_nans(*shape):
    x = torch.randn(shape).round()
    x[torch.rand(shape) < 0.02] = math.nan
    x[0, 0] = -math.inf
    return x


@on_the_cpu
def test_a_maximum_found_in_stages_has_eagers_place(target):
    def fn(x):
        return F.max_pool3d(x, 3, 2, 1, return_indices=True), F.adaptive_max_pool2d(x[0], (3, 4), return_indices=True)

    target.check(fn, with_ties_and_nans(1, 2, 5, 11, 13), exact=True)


@on_the_cpu
def test_an_average_found_in_stages_keeps_a_nan_within_its_windows(target):
    x = torch.randn(2, 3, 20, 41)
    x[0, 0, 6, 20] = math.nan
    target.check(lambda x: (F.adaptive_avg_pool2d(x, (3, 2)), F.avg_pool2d(x, (3, 6), 5, 1, True, False)), x)


@on_the_cpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["rows", "channels"])
def test_a_maximums_gradient_is_added_in_eagers_order(target, layout):
    def fn(grad, x, chosen):
        return aten.max_pool2d_with_indices_backward(grad, x, [3, 3], [1, 2], [1, 1], [1, 1], False, chosen)

    x = with_ties_and_nans(2, 5, 9, 10).to(memory_format=layout)
    pooled, chosen = F.max_pool2d(x, 3, (1, 2), 1, return_indices=True)
    target.check(fn, torch.randn_like(pooled), x, chosen, exact=True)


def assert_gradients_are_eagers(target, size, length):
    def fn(grad):
        lengths, shape = [length], [1, 2, size]
        return (
            aten.upsample_nearest1d_backward(grad, lengths, shape),
            aten._upsample_nearest_exact1d_backward(grad, lengths, shape),
            aten.upsample_linear1d_backward(grad, lengths, shape, False),
            aten.upsample_linear1d_backward(grad, lengths, shape, True),
            aten.upsample_bicubic2d_backward(grad[:, :, None], [1, length], [1, 2, 1, size], False),
        )

    torch.compiler.reset()
    target.check(fn, torch.randn(1, 2, length))


@on_the_cpu
def test_an_interpolations_gradient_misses_no_tap(target):
    """Some taps here land on whole places, give or take a rounding."""
    assert_gradients_are_eagers(target, 21, 49)


@pytest.mark.slow
@on_the_cpu
@pytest.mark.parametrize(
    ("size", "length"), [(1, 7), (7, 1), (2, 50), (10, 30), (30, 10), (26, 64), (100, 33), (41, 82), (14, 46), (9, 8)]
)
def test_an_interpolations_gradient_misses_no_tap_at_any_ratio(target, size, length):
    assert_gradients_are_eagers(target, size, length)


def test_an_identity_matrix_of_hundreds_of_rows(target):
    """PyTorch's decomposition counts these in uint16, for which it has no `arange`."""
    target.check(lambda x: x + torch.eye(300, 260, device=x.device), torch.randn(260), exact=True)
