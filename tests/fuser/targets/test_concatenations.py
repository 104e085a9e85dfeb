"""Products and normalisations write straight into a concatenation."""

import pytest
import torch
import torch.nn.functional as F

from fuser.runtime.program.records import Launch

PRODUCTS = ["aten.mm.out"]


def launches(report):
    return [each for made in report.compilations for each in made.program.instructions if isinstance(each, Launch)]


@pytest.mark.parametrize("target", ["native"], indirect=True)
@pytest.mark.parametrize("dim", [0, -1])
def test_products_need_no_kernel(target, dim):
    compiled = target.compile(lambda x, a, b: torch.cat([x @ a, x @ b], dim), dynamic=None)
    for rows in (3, 6):
        report = compiled.check(torch.randn(2, rows, 4), torch.randn(4, 5), torch.randn(4, 5), unfused=PRODUCTS)
    assert not launches(report)


def test_a_normalisation_reads_its_rows_once_and_other_pieces_are_copied(target):
    def fn(x, y, w):
        return torch.cat([F.layer_norm(x, x.shape[1:]), y * 2, y @ w], 1).logcumsumexp(-1)

    args = torch.randn(5, 24), torch.randn(5, 7), torch.randn(7, 3)
    report = target.check(fn, *args, unfused=[*PRODUCTS, "aten.logcumsumexp.default"])
    assert len(report.groups) == 2
    assert not any(each.results for each in launches(report))


@pytest.mark.parametrize("target", ["native"], indirect=True)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (torch.cat([y := x @ w, x]), y),
        lambda x, w: torch.cat([x @ w] * 2),
        lambda x, w: torch.stack([x @ w, x @ w.T], -1),
        lambda x, w: torch.cat([x @ w, x.sin(), x.cos()]),
        lambda x, w: torch.cat([x @ w, x]).sum(0),
    ],
    ids=["wanted elsewhere", "twice", "interleaved", "many copies", "never written"],
)
def test_a_product_keeps_its_own_memory_where_nothing_would_be_gained(target, fn):
    target.check(fn, torch.randn(3, 4), torch.randn(4, 4), unfused=["aten.mm.default"])


@pytest.mark.parametrize("target", ["native"], indirect=True)
def test_the_result_has_gradients_and_may_be_changed_in_place(target):
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)

    def fn(x, w):
        return torch.cat([x @ w, x.softmax(-1)], 1)

    got, want = (each(x, w).mul_(2) for each in (target.compile(fn).run, fn))
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), (x, w)) for each in (got, want)))


@pytest.mark.parametrize("target", ["native", pytest.param("ptxsim", marks=pytest.mark.slow)], indirect=True)
def test_many_computed_pieces_are_joined_by_kernels(target):
    target.check(lambda x: torch.cat([x[:, :n] * n for n in range(1, 11)], 1).sin(), torch.randn(3, 10))
