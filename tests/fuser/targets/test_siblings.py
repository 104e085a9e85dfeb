"""Independent groups of different shapes, in one launch."""

import pytest
import torch


def launches(target, call):
    """Under ptxsim, which counts them."""
    before = len(target.gpu.launches) if target.gpu else 0
    call()
    return target.gpu and len(target.gpu.launches) - before


def clip(grads):
    total = torch.stack([g.norm() for g in grads]).norm()
    for g in grads:
        g.mul_((1 / total).clamp(max=1))
    return total


def test_norms_of_every_size_and_updates_in_place(target):
    grads = [torch.randn(shape) for shape in [(7,), (64, 3), (40_000,), (7,), (200, 200), (64, 3), (40_000,), (1,)]]
    compiled = target.compile(clip)
    assert launches(target, lambda: compiled.check(grads)) in (None, 2)
    assert target.gpu is None or target.gpu.launches[-1].max_access_bytes == 16


def test_other_sizes_and_addresses_are_launched_one_by_one(target):
    compiled = target.compile(lambda q, k, scale: (q * scale, k.exp() * scale), None)
    for width, offset, count in [(16, 0, 1), (32, 0, 1), (17, 0, 2), (16, 1, 2)]:
        q, k = torch.randn(50 * width + offset)[offset:].view(50, width), torch.randn(9, width)
        assert launches(target, lambda q=q, k=k: compiled.check(q, k, torch.randn(q.shape[1]))) in (None, count)


def test_a_reader_is_not_packed_with_the_write_that_it_must_precede(target):
    def fn(x, y):
        reversed_, doubled = x.flip(0)[:-1] + 1, y * 2
        x.add_(1)
        return reversed_, doubled

    compiled = target.compile(fn)
    assert launches(target, lambda: compiled.check(torch.randn(5000), torch.randn(3))) in (None, 2)


@pytest.mark.parametrize("count", [170, pytest.param(1000, marks=pytest.mark.slow)])
def test_parameters_stay_within_the_limit(target, count):
    compiled = target.compile(lambda xs: torch._foreach_mul(xs, 3))
    assert launches(target, lambda: compiled.check([torch.randn(8 + i % 2) for i in range(count)])) in (
        None,
        -(-count // 120),
    )


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_under_the_interpreter(target):
    target.check(clip, [torch.randn(5), torch.randn(3, 8), torch.randn(5)])
