"""Attention in built graphs, written out or as the library's op."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from fuser.frontend.builder.statements.elaborate import to_primitives
from fuser.fusion.plan import Fused
from fuser.options import Options
from fuser.pipeline import compile_graph

SPELLINGS = {
    "matmul": lambda g, q, k, v: g.softmax(q @ g.transpose(k, 2, 3) * 0.25) @ v,
    "einsum": lambda g, q, k, v: g.einsum("bhqk,bhkd->bhqd", [g.softmax(g.einsum("bhqd,bhkd->bhqk", [q, k]) / 4), v]),
    "library": lambda g, q, k, v: g.scaled_dot_product_attention(q, k, v),
}


def graph(spelling, queries="queries", keys="keys"):
    g = fuser.Builder()
    operands = (g.input(name, [2, 4, length, 16]) for name, length in zip("qkv", (queries, keys, keys)))
    return g.finish(spelling(g, *operands))


def is_one_walk(source, **options):
    settings = Options.read(options)
    steps = compile_graph(to_primitives(source, torch.device("cpu"), settings), settings, ahead_of_time=True).plan.steps
    working = [step for step in steps if isinstance(step, Fused) or step.op == "call"]
    return [isinstance(step, Fused) and step.group.is_attention for step in working] == [True]


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_is_one_kernel_for_all_lengths(name):
    program = fuser.build(graph(SPELLINGS[name]))
    for queries, keys in (37, 70), (1, 1), (0, 3), (3, 0):
        q, k, v = (torch.randn(2, 4, length, 16) for length in (queries, keys, keys))
        assert_close(program(q, k, v), (q @ k.mT / 4).softmax(-1) @ v)
    assert is_one_walk(graph(SPELLINGS[name]))


@pytest.mark.parametrize("name", ["matmul", "einsum"])
def test_so_it_is_on_a_gpu_where_each_product_alone_would_be_the_librarys(name):
    pytest.importorskip("triton")
    assert is_one_walk(graph(SPELLINGS[name], 512, 512), target="sm_90")


def test_the_librarys_op_broadcasts_and_groups_its_operands_and_checks_their_sizes():
    g = fuser.Builder()
    q, k, v = g.input("q", [2, 4, "n", 16]), g.input("k", [1, 2, "m", 16]), g.input("v", [2, 1, "p", 8])
    mask = g.input("mask", ["rows", "m"], torch.bool)
    program = fuser.build(g.finish(g.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)))
    q, k, v = torch.randn(2, 4, 9, 16), torch.randn(1, 2, 40, 16), torch.randn(2, 1, 40, 8)
    for mask in torch.rand(9, 40) > 0.5, torch.rand(1, 40) > 0.5:
        assert_close(program(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))
    with pytest.raises(fuser.UsageError, match="there are 40 keys, but 39 values"):
        program(q, k, v[:, :, 1:], mask)
