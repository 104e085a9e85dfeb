import pytest
import torch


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
