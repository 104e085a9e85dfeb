import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan

from fuser.aten.tracing import associative_scans


@pytest.mark.parametrize(
    ("shape", "dim"), [((37, 33), 1), ((3, 5000), 1), ((2, 40_000), 1), ((3000, 24), 0), ((3, 70, 5), 1)], ids=str
)
def test_every_schedule_scans_in_order(target, shape, dim):
    target.check(lambda x: (x.cumsum(dim), *x.cummax(dim)), torch.randint(-9, 9, shape, dtype=torch.int32))


def test_a_scan_fuses_with_the_reductions_around_it(target):
    def nucleus(x):
        total = x.softmax(-1).cumsum(-1)
        return total / total.amax(-1, keepdim=True)

    assert len(target.check(nucleus, torch.randn(5, 200)).groups) == 1


def test_a_scan_follows_logical_order_and_not_memory(target):
    target.check(lambda x: x.permute(2, 1, 0).reshape(4, -1).cumsum(1), torch.randint(9, (3, 8, 4)))
    target.check(lambda x: torch.cat([x, x.flip(1) * 2], 1).cumsum(1), torch.randint(9, (3, 8)))


def selective(rates, inputs, **how):
    def combine(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    return associative_scan(combine, (rates.sigmoid(), inputs), 1, combine_mode="generic", **how)[1].sum(-1)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "reverse"), [("native", False), ("ptxsim", True)], indirect=["target"])
def test_an_associative_scan_of_long_rows_is_traced_once_for_every_length(target, reverse, monkeypatch):
    def fn(rates, inputs):
        return selective(rates, inputs, reverse=reverse)

    def outcome(run):
        return (result := run(*args)), result.stride(), torch.autograd.grad(result.sin().sum(), args)

    monkeypatch.setattr(associative_scans, "LEAST_ROW", 6)
    compiled = target.compile(fn, dynamic=None)
    for length in 17, 6, 20:
        args = [torch.randn(2, length, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        torch.testing.assert_close(outcome(compiled.run), outcome(fn))
    assert len(compiled.report.compilations) == 2 and not compiled.report.unfused


@pytest.mark.slow
@pytest.mark.parametrize("target", ["native"], indirect=True)
def test_a_combining_function_that_is_no_loop_s_body_keeps_the_tree(target):
    def fn(x):
        return associative_scan(lambda earlier, later: earlier.double() + later, x, 0, combine_mode="generic")

    target.check(fn, torch.randn(16, 2048))
