"""Views whose bounds are other tensors' sizes, long chains of reshapes, and the checker that watches every kernel."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.fusion import fusion_op
from fuser.runtime.errors import CompilerError
from fuser.symbolic import index, sizes

natively = pytest.mark.parametrize("target", ["native"], indirect=True)


def differences(x, b):
    tail, head, padded = x[:, len(b) :], x[:, : -len(b)], F.pad(x, (len(b), 1))
    return (
        tail.flatten() * 2,
        head.flatten().sum(),
        padded.repeat_interleave(2, -1).flatten().amax(),
        tail.T.flip(1).flatten().cumsum(0),
        torch.cat([head, tail], 1).flatten()[len(b) :] + 1,
    )


def test_slices_whose_lengths_are_differences_of_sizes(target):
    compiled = target.compile(differences, None)
    for rows, columns, cut in (3, 11, 4), (5, 9, 2), (2, 40, 33):
        compiled.check(torch.randint(9, (rows, columns)).float(), torch.ones(cut))


@natively
def test_a_size_that_is_one_only_in_the_first_call(target):
    compiled = target.compile(lambda x, b: (x.view(-1, 3, x.shape[1]) * 2, x[len(b) :] + x[0]), None)
    for rows in 3, 6:
        compiled.check(torch.randn(rows, 5), torch.ones(2))


@natively
def test_a_kernel_that_takes_a_slice_is_not_reused_for_a_broadcast(target):
    target.check(lambda x, b: x[: len(b)].erfc(), torch.randn(9), torch.ones(5), dynamic=None)
    target.check(lambda x, b: x.expand(len(b)).erfc(), torch.randn(9)[:1], torch.ones(5), dynamic=None)


def shuffled(rows, columns, steps):
    def chain(x):
        for _ in range(steps):
            x = x.reshape(rows, columns).T.reshape(-1) + 1
        return x

    return chain


@pytest.mark.parametrize(("rows", "columns", "steps"), [(30, 50, 7), (2, 3, 40)])
def test_a_chain_of_reshapes_is_cut_into_simple_indices(target, rows, columns, steps):
    report = target.check(shuffled(rows, columns, steps), torch.arange(rows * columns).float(), exact=True)
    assert len(report.groups) <= (steps + 1) // 2


@natively
def test_a_chain_of_large_reshapes_does_not_overflow(target):
    target.check(shuffled(300, 500, 7), torch.arange(150_000).float(), exact=True)


@natively
def test_reshapes_that_cancel_stay_in_one_kernel(target):
    def regrouped(x):
        for shape in (6, 20), (2, 3, 4, 5), (24, 5), (120,), (8, 15), (4, 30):
            x = x.reshape(shape) + 1
        return x

    assert len(target.check(regrouped, torch.randn(120)).groups) == 1


def test_a_division_whose_numerator_outgrows_32_bits_gets_wide_indices():
    """The checker runs each schedule at the ends of its loops, with integers of its width."""
    pytest.importorskip("triton")
    b = fuser.Builder()
    x = b.input("x", [3001 * 5003], torch.uint8)
    for _ in range(2):
        x = b.reshape(b.permute(b.reshape(x, [3001, 5003]), [1, 0]), [-1])
    graph = b.finish(x + 1)
    fuser.export(graph, targets=["sm_90"])
    with (
        mock.patch("fuser.kernel.tiling.index_numbers", return_value=set()),
        pytest.raises(CompilerError, match="Wrong"),
    ):
        fuser.export(graph, targets=["sm_90"])


@natively
def test_the_checker_catches_a_sign_taken_from_a_typical_size(target):
    def guessed(divisor, step, facts):
        count = sizes.exact_quotient(divisor, step)
        return count and (count if count.subs(dict.fromkeys(count.free_symbols, 1024)) > 0 else sizes.mul(count, -1))

    with (
        mock.patch.object(index, "_steps_in", guessed),
        mock.patch.object(fusion_op, "_without_divisions", fusion_op._without_divisions.__wrapped__),  # not remembered
        pytest.raises(CompilerError, match=r"WrongIndex.*extents"),
    ):
        target.check(lambda x, b: x[:, len(b) :].flatten() * 3, torch.randn(4, 13), torch.ones(5), dynamic=None)


@natively
def test_the_checker_catches_a_read_of_the_wrong_element(target):
    def unflipped(at, attrs, *rest):
        return at

    with (
        mock.patch.dict("fuser.graph.primitives.movement.MOVEMENT", slice=unflipped),
        pytest.raises(CompilerError, match=r"WrongIndex.*other elements"),
    ):
        target.check(lambda x: (x.flip(1) * x).sum(1), torch.randn(4, 13))
