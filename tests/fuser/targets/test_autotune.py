"""Autotuning, with a clock that says which rival is the fastest."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.runtime.python.gpu import tuning

pytestmark = pytest.mark.parametrize("target", ["ptxsim"], indirect=True)


@pytest.fixture
def clock(target, monkeypatch, tmp_path):
    """Fewer warps are faster. It lists the launches that it has timed."""
    timed = []

    class Clock(tuning.Clock):
        def card(self):
            return str(tmp_path)

        def is_capturing(self):
            return False

        def milliseconds(self, work):
            work()
            timed.append(target.gpu.launches[-1])
            return timed[-1].num_warps

    monkeypatch.setattr(tuning, "Clock", Clock)
    monkeypatch.setattr(tuning, "REPEATS", 1)
    return timed


def test_the_fastest_is_found_once_on_copies_and_remembered(target, clock):
    def step(x, index, other):
        x.add_(other[index])
        index.add_(1)

    arguments = torch.randn(4096), torch.zeros(4096, dtype=torch.int64), torch.randn(1)
    target.compile(step, autotune=True).check(*arguments)
    assert len({each.name for each in clock}) > 2
    assert target.gpu.launches[-1].num_warps == min(each.num_warps for each in clock) < clock[0].num_warps

    winner, _ = target.gpu.launches[-1].name, clock.clear()
    target.compile(step, autotune=True).check(*arguments)
    assert (target.gpu.launches[-1].name, clock) == (winner, [])


SLOW_CASES = [
    (lambda x: F.layer_norm(x, x.shape[1:]), (37, 1000)),
    (lambda x: x.softmax(1), (2, 70_001)),
    (lambda x: x.sum(0), (3000, 72)),
    (lambda x: (x.softmax(1), x.sum(0)), (150, 200)),
    (lambda x: x.t() + torch.ones(x.shape[::-1]).cumsum(1), (150, 200)),
    (lambda x: (x[1:].sin(), x[:, 4:].cos()), (150, 200)),
]


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: x.softmax(1), (5, 501)),  # ragged rows, of which one rival takes two at a time
        *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES),
    ],
)
def test_every_rival_is_right(target, monkeypatch, fn, shape):
    x = torch.randn(shape)
    compiled = target.compile(fn, autotune=True)
    for rival in range(5):
        monkeypatch.setattr(tuning.Tuned, "choose", lambda self, _, n=rival: self.candidates[n % len(self.candidates)])
        compiled.check(x)
    assert len({each.name for each in target.gpu.launches}) > 1


def test_a_mode_switches_it_on(target, clock):
    x = torch.randn(5000)
    torch.testing.assert_close(fuser.compile(torch.sin, mode="max-autotune-no-cudagraphs", target="triton")(x), x.sin())
    assert clock
