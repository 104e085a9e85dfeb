"""Random chains of views over symbolic sizes, lowered for each target under the checker. Nothing is traced or built."""

import random

import pytest
import torch

from fuser.aten.rules import shapes
from fuser.graph.emitter import Emitter
from fuser.graph.ir import GraphInput, Value
from fuser.options import Options
from fuser.pipeline import compile_graph
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData
from index_checker import counts

M, N, K = map(sizes.symbol, ("s1", "s2", "s3"))


def moved(rng, b, x):
    axis, amount = rng.randrange(x.rank), rng.choice((K, K, 1, 2, sizes.sub(K, 1)))
    size = x.shape[axis]
    rest = sizes.sub(size, amount)
    if isinstance(rest, int) and rest < 1:
        return b.concat([x, x], axis)
    steps = (
        lambda: b.slice(x, axis, amount, rest),
        lambda: b.slice(x, axis, 0, rest),
        lambda: b.slice(x, axis, 0, sizes.ceildiv(size, 2), 2),
        lambda: shapes.flip(b, x, [axis]),
        lambda: b.pad(x, axis, amount, rng.choice((0, 1)), 5),
        lambda: b.permute(x, rng.sample(range(x.rank), x.rank)),
        lambda: b.reshape(x, [x.numel]),
        lambda: b.reshape(x, x.shape[::-1]),
        lambda: b.reshape(x, [sizes.product(x.shape[: axis + 1]), *x.shape[axis + 1 :]]),
        lambda: b.reshape(
            b.permute(b.broadcast(x, (2, *x.shape)), [*range(1, x.rank + 1), 0]), (*x.shape[:-1], 2 * x.shape[-1])
        ),
        lambda: b.window(x, axis, rest, sizes.add(amount, 1), 1) if x.rank < 3 else x,
        lambda: b.concat([b.slice(x, axis, amount, rest), b.slice(x, axis, 0, amount)], axis),
        lambda: b.add(x, b.reduce("sum", x, [axis], True)),
        lambda: b.scan("sum", x, axis),
        lambda: b.mul(x, b.cast(b.positions(x, axis), x.dtype)),
    )
    return rng.choice(steps)()


def chain(seed):
    rng, b = random.Random(seed), Emitter(torch.device("cpu"))
    for symbol in M, N, K:
        b.graph.facts = b.facts.with_range(symbol, 2)
    shape = rng.choice(((M, N), (M, N), (3, N), (M, 4, N), (6, 10)))
    x = Value(torch.float32, ShapeOrData(shape), b.device, sizes.contiguous_strides(shape))
    b.graph.inputs = [*(GraphInput(str(each), each) for each in (M, N, K)), GraphInput("x", x)]
    for _ in range(rng.randint(2, 8)):
        x = moved(rng, b, x)
    b.graph.outputs = [b.store(b.reduce("max", x, range(x.rank)) if rng.random() < 0.2 else x)]
    return b.graph


def check_chains(seeds, target):
    before = counts["checked"]
    for seed in seeds:
        compile_graph(chain(seed), Options(target=target, workers=1), ahead_of_time=True)
    assert counts["checked"] - before >= len(seeds)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_chains_read_the_right_elements(target):
    check_chains(range(8), target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_many_chains_read_the_right_elements(target):
    check_chains(range(20, 1000), target)
