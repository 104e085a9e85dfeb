"""A number that changes between calls becomes an argument. Dynamo takes the first value for a constant."""

import math
import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import fuser

FLOATS, INTEGERS = (0.5, 0.7, 0.9, 1.0, 0.0, 2.0), (2, 3, 4, 1, 0, 5)
CASES = {
    "temperature": (lambda x, t: (x / (t + 1)).softmax(-1), FLOATS),
    "learning_rate": (lambda x, rate: x.add(x.sin(), alpha=-rate), FLOATS),
    "threshold": (lambda x, t: functional.leaky_relu(x, t).clamp(max=t).masked_fill(x > t, math.sqrt(t + 1)), FLOATS),
    "position": (lambda x, start: (torch.arange(6) + start).float().sin() * x, INTEGERS),
    "column": (lambda x, i: x.select(1, i) * 2, INTEGERS),
}


@pytest.mark.parametrize(("fn", "values"), CASES.values(), ids=CASES)
def test_nothing_compiles_after_the_second_value(fn, values, since):
    fast, x = fuser.compile(fn), torch.randn(5, 6)
    for value in values:
        assert_close(fast(x, value), fn(x, value))
    assert since("graphs") == 2


def test_dynamic_true_compiles_once(since):
    fn, values = CASES["temperature"]
    fast, x = fuser.compile(fn, dynamic=True), torch.randn(5, 6)
    for value in values:
        assert_close(fast(x, value), fn(x, value))
    assert since("graphs") == 1


def test_a_branch_on_a_float_is_guarded():
    def fn(x, t):
        return x * t if t > 0.8 else x + t

    fast, x = fuser.compile(fn), torch.randn(5, 6)
    for value in FLOATS:
        assert_close(fast(x, value), fn(x, value))


def test_a_changing_float_in_training():
    def fn(x, t):
        return (x / (t + 1)).tanh()

    fast, x = fuser.compile(fn), torch.randn(5, 6, requires_grad=True)
    with torch.enable_grad():
        for value in FLOATS[:3]:
            assert_close(*(torch.autograd.grad(each(x, value).sum(), x) for each in (fast, fn)))


def test_a_size_is_rounded_up_to_a_power_of_two_by_its_bits():
    def fn(x):
        n = x.shape[0] - 1
        for shift in (1, 2, 4):
            n |= n >> shift
        return x * (n + 1) + (n ^ 5)

    fast = fuser.compile(fn, fullgraph=True)
    for x in (torch.randn(10), torch.randn(20)):
        torch.testing.assert_close(fast(x), fn(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_numbers_from_pythons_random_module_are_drawn_at_each_call(dtype):
    def fn(x):
        return x * random.random(), x + (random.uniform(-1, 1) * 3 + 1) * random.randint(1, 5)

    x = torch.arange(4, dtype=dtype)
    for _ in range(2):  # The second compilation comes from the cache.
        torch.compiler.reset()
        fast = fuser.compile(fn)
        fast(x)
        for seed in range(2):
            got, want = ((random.seed(seed), each(x))[1] for each in (fast, fn))
            assert_close(got, want, **{"rtol": 1e-14, "atol": 0} if dtype == torch.float64 else {})
