"""What eager refuses is refused, and a call that fails leaves its arguments as eager does."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import ones, randn, tensor
from torch.testing import assert_close

import fuser

REFUSED = {
    "product": (F.linear, randn(1, 256), randn(256, 256).bfloat16()),
    "bias": (lambda x, w, b: F.linear(x, w, b).relu(), randn(3, 4), randn(5, 4), randn(5).half()),
    "fill": (lambda x: x.masked_fill(x > 0, -1e9), ones(2).half()),
    "full": (lambda x: x + torch.full_like(x, 300), ones(2, dtype=torch.int8)),
    "layer_norm": (lambda x, w: F.layer_norm(x, [4], w), randn(3, 4), randn(4).bfloat16()),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w), randn(3, 4, 5), randn(4).double()),
    "batch_norm": (lambda x, m: F.batch_norm(x, m, m), randn(3, 4), ones(4).double()),
    "decomposed": (lambda x: F.threshold(x, 0.0, 1e9), ones(2).half()),
    "scaled_in_place": (lambda x: x.mul_(0.5), tensor([1, 2])),
    "foreach": (lambda x, y: torch._foreach_mul_([x, y], 0.5), ones(2), tensor([1, 2])),
    "index_put": (lambda x, i, v: x.index_put((i,), v), randn(4), tensor([1, 2]), randn(2).double()),
}


@pytest.mark.parametrize("case", REFUSED.values(), ids=REFUSED)
def test_what_eager_refuses_is_refused(case):
    fn, *args = case
    for each in (fn, fuser.compile(fn, dynamic=False)):
        with pytest.raises(RuntimeError, match=r"dtype|(scalar|result) type|overflow"):
            each(*args)


def test_mixed_types_that_eager_takes_still_fuse():
    def fn(x, w):
        return F.layer_norm(x, [4], w).masked_fill(x > 0, -1e9)

    assert not fuser.explain(fn, (randn(3, 4).bfloat16(), randn(4)), dynamic=False).unfused


def test_a_fill_that_changes_is_checked_at_each_call():
    def fn(x, value):
        return x.masked_fill(x > 0, value)

    fast, x = fuser.compile(fn), randn(8).half()
    for value in (-1.0, -2.0, -65504.0, -math.inf):
        assert_close(fast(x, value), fn(x, value))
    with pytest.raises(RuntimeError, match="overflow"):
        fast(x, -1e9)


FAILING = {
    "the_source": lambda a, b, i: a.copy_(b[i]),
    "a_later_write": lambda a, b, i: (b[i], a.add_(1))[0],
    "an_earlier_write": lambda a, b, i: (a.add_(1), b[i], a.mul_(2))[1],
    "a_scatter": lambda a, b, i: (a.index_copy_(0, i, ones(4)), b.index_copy_(0, i, ones(4))),
    "a_scatters_source": lambda a, b, i: a.__setitem__(slice(2, 4), b[i[1:3]]),
    "an_earlier_scatter": lambda a, b, i: (a.index_add_(0, i[:2], b[:2]), b[i])[1],
    "a_later_scatter": lambda a, b, i: (b[i], a.__setitem__(0, 7.0))[0] + a.sum(),
    "a_library": lambda a, b, i: (a.add_(1), torch.linalg.cholesky(a[:1, None] * 0 + 5 - i.max()), b.zero_())[1],
    "an_assertion": lambda a, b, i: (a.add_(1), torch._assert_async(i.max() < 5), b.mul_(2))[2] * 2,
    "part_of_a_result": lambda a, b, i: b[i][:2] * 2,
    "an_unused_result": lambda a, b, i: (b[i], a * 2)[1],
}


@pytest.mark.parametrize("fn", FAILING.values(), ids=FAILING)
def test_a_call_that_fails_leaves_its_arguments_as_eager_does(fn):
    fast, args = fuser.compile(fn, dynamic=False), (randn(4), randn(4), tensor([0, 1, 9, 2]))
    mine, eagers = copy.deepcopy(args), copy.deepcopy(args)
    with pytest.raises((IndexError, RuntimeError)) as expected:
        fn(*eagers)
    with pytest.raises(expected.type):
        fast(*mine)
    assert_close(mine, eagers)
    mine[2][2] = eagers[2][2] = 3
    assert_close((fast(*mine), mine), (fn(*eagers), eagers))


def test_a_write_at_one_position_needs_no_check_of_its_own():
    args = randn(2, 64, 8), tensor([5]), randn(2, 1, 8)
    (made,) = fuser.explain(lambda cache, i, x: cache.index_copy_(1, i, x), args, dynamic=False).compilations
    assert len(made.launches) == 1


def test_a_cache_is_still_written_in_place_before_an_op_that_can_fail():
    def step(keys, values, position, token, table):
        for cache in (keys, values):
            cache.index_copy_(1, position, table[token][:, None])
        return table[(keys.sum() + values.sum() > 0).long()[None]]

    args = randn(2, 4096, 8), randn(2, 4096, 8), tensor([5]), tensor([1, 2]), randn(3, 8)
    (made,) = fuser.explain(step, args, dynamic=False).compilations
    results = (each for launch in made.program.instructions for each in getattr(launch, "results", ()))
    assert max(each.weight for each in results) < 4096


@pytest.mark.parametrize(
    "fn",
    [lambda x, i: x.index_copy_(0, i, x[:2]), lambda x, i: x.__setitem__(i, x[1:3]), lambda x, i: x[1:].add_(x[:-1])],
    ids=["index_copy", "index_put", "add"],
)
def test_a_write_whose_source_overlaps_its_target_is_refused(fn):
    for each in (fn, fuser.compile(fn)):
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            each(randn(4), tensor([1, 0]))


def test_a_write_to_an_expanded_tensor_is_refused():
    def fn(x):
        return (x * 2).expand(2, 3).add_(1)

    for each in (fn, fuser.compile(fn)):
        with pytest.raises(RuntimeError, match="refers to a single memory location"):
            each(randn(3))


def test_a_write_to_a_row_that_data_picks_is_not_refused():
    def fn(x, row):
        x[row, 1:] = x[0, :-1]
        return x * 2

    x = randn(3, 4)
    assert_close(fuser.compile(fn, dynamic=False)(x.clone(), tensor(2)), fn(x, tensor(2)))


def test_a_write_from_another_part_of_its_target_is_not_refused():
    def fn(x):
        x[:2] += x[2:]
        return x * 2

    x = randn(4)
    assert_close(fuser.compile(fn)(x.clone()), fn(x))


def test_a_scan_in_place_of_booleans_is_refused():
    def fn(x):
        return (x > 0).cumsum_(0)

    for run in (fn, fuser.compile(fn), lambda x: fuser.export(fn, (x,), targets="cpu")):
        with pytest.raises(RuntimeError, match="not implemented for"):
            run(randn(3))


def test_a_failure_after_a_custom_op_keeps_earlier_writes_and_does_not_call_it_again():
    @torch.library.custom_op("fuser_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.shape)
        return x * 2

    counted.register_fake(torch.empty_like)
    calls, x = [], torch.zeros(4)
    with pytest.raises(IndexError) as raised:
        fuser.compile(lambda x, i: counted(x.add_(1))[i])(x, tensor([9]))
    assert_close(x, torch.ones(4))
    assert len(calls) == 1
    assert "may be missing" in raised.value.__notes__[-1]
