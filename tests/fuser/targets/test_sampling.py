"""`grid_sample` and its gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.aten.rules.sampling import BORDER, CUBIC, LINEAR, NEAREST, REFLECTION, ZEROS

aten, slow = torch.ops.aten, pytest.mark.slow
OPS = {
    4: (aten.grid_sampler_2d.default, aten.grid_sampler_2d_backward.default),
    5: (aten.grid_sampler_3d.default, aten.grid_sampler_3d_backward.default),
}


def operands(shape, points, dtype=torch.float64):
    """The points lie inside the input, far outside it, and on its very edges."""
    grid = torch.randn(shape[0], *points, len(points)) * 1.2
    grid.view(-1)[:6] = torch.tensor([-1.0, 1.0, 1.0, -1.0, 1.0, 1.0])
    return [each.to(dtype) for each in (torch.randn(shape), grid, torch.randn(*shape[:2], *points))]


def both_ways(*ways):
    def fn(x, grid, grad):
        forward, backward = OPS[x.dim()]
        return {way: (forward(x, grid, *way), *backward(grad, x, grid, *way, [True, True])) for way in ways}

    return fn


@pytest.mark.parametrize(
    "target",
    ["native", pytest.param("ptxsim", marks=slow), pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)
def test_an_image_with_many_channels_fuses_by_default(target):
    target.check(both_ways((LINEAR, REFLECTION, False)), *operands((2, 8, 4, 5), (3, 4), torch.float32))


@slow
@pytest.mark.parametrize("padding", [ZEROS, BORDER, REFLECTION])
@pytest.mark.parametrize(("mode", "rank"), [(LINEAR, 4), (NEAREST, 4), (CUBIC, 4), (LINEAR, 5), (NEAREST, 5)])
def test_every_mode_and_padding(target, mode, rank, padding):
    args = operands((2, 3, 4, 5), (3, 6)) if rank == 4 else operands((2, 2, 3, 1, 4), (2, 3, 2))
    target.compile(both_ways((mode, padding, False), (mode, padding, True)), products="generated").check(*args)


@slow
@pytest.mark.parametrize("points", [(6, 5), (2, 2)])
def test_sizes_may_be_dynamic_and_points_few(target, points):
    compiled = target.compile(both_ways((LINEAR, ZEROS, False)), None, products="generated")
    compiled.check(*operands((2, 3, 7, 9), points))
    compiled.check(*operands((3, 4, 2, 5), (4, 3)))


@slow
@pytest.mark.parametrize("target", ["native", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("padding", [ZEROS, BORDER, REFLECTION])
@pytest.mark.parametrize(("mode", "rank"), [(LINEAR, 4), (NEAREST, 4), (CUBIC, 4), (LINEAR, 5), (NEAREST, 5)])
def test_points_and_elements_that_are_not_finite(target, mode, rank, padding):
    x, grid, grad = operands((2, 2, 4, 5), (4, 4)) if rank == 4 else operands((2, 2, 3, 2, 4), (2, 4, 2))
    grid[0].view(-1)[7:22:7] = torch.tensor([math.nan, math.inf, -math.inf])
    x[1, 0].view(-1)[0], x[1, 1].view(-1)[-1] = math.nan, math.inf
    if rank == 4 and padding != ZEROS:  # Eager's backward pass writes outside its tensor here, and may crash.
        target.compile(lambda *args: OPS[4][0](*args, mode, padding, False), products="generated").check(x, grid)
    else:
        target.compile(both_ways((mode, padding, False)), products="generated").check(x, grid, grad)


@slow
@pytest.mark.parametrize(
    ("shape", "points", "mode", "reason"),
    [
        ((1, 1, 4, 4), (4, 4), LINEAR, "few channels"),
        ((1, 8, 4, 4), (4, 4), NEAREST, "nearest points"),
        ((1, 8, 9, 9), (2, 2), LINEAR, "few points"),
    ],
)
def test_a_cpu_keeps_the_library_where_that_is_faster(shape, points, mode, reason):
    x, grid, _ = operands(shape, points)
    assert reason in str(fuser.explain(lambda x, grid: OPS[4][0](x, grid, mode, ZEROS, False), (x, grid)))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("spaces", [[(5, 7), (6, 4), (1, 3)], [(3, 4, 5)]])
def test_a_spatial_transformer_trains_at_dynamic_sizes(spaces, align_corners, fresh_dynamo):
    def fn(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, x.size(), align_corners), align_corners=align_corners)

    compiled = fuser.compile(fn, fullgraph=True)
    for space in spaces[: 2 if align_corners else 3]:
        x, theta = torch.randn(2, 6, *space), torch.randn(2, len(space), len(space) + 1, requires_grad=True)
        got, want = ((y := each(x, theta), torch.autograd.grad(y.sum(), theta)) for each in (compiled, fn))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
