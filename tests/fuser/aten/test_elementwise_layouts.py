"""The strides that tracing predicts for an elementwise op are eager's, in dimensions of size 1 too."""

import random

import pytest
import torch

from fuser.aten.tracing.elementwise_layouts import dense_strides, laid_out_as_in_eager, operand_positions
from fuser.torch_private import fakes, operators

aten = torch.ops.aten
COMMON = [aten.sub.Tensor, aten.mul.Scalar, aten.sin.default, aten.lt.Tensor, aten.where.self, aten.rsub.Tensor]


def random_operand(rng, shape, dtype):
    """Perhaps smaller than `shape`, permuted, with gaps or repeats, and with any stride where its size is 1."""
    if rng.random() < 0.5:
        shape = [1 if rng.random() < 0.25 else size for size in shape[rng.choice((0, 0, 0, 1)) :]]
    step = rng.choice((1, 1, 1, 2))
    strides = dense_strides(shape, rng.sample(range(len(shape)), len(shape)))
    strides = [0 if rng.random() < 0.1 else stride * step for stride in strides]
    strides = [rng.choice((stride, 1, 3, 100)) if size == 1 else stride for size, stride in zip(shape, strides)]
    return torch.ones(200, dtype=dtype).as_strided(shape, strides)


def random_arguments(rng, op):
    shape = [rng.choice((1, 2, 3)) for _ in range(rng.randint(2, 4))]
    usual = torch.int32 if any(part in str(op) for part in ("bitwise", "shift", "gcd", "lcm")) else torch.float32
    dtypes = [usual] if "backward" in str(op) else [usual] * 5 + [torch.int64]
    for argument in operators.schema_of(op).arguments:
        if "Tensor" in str(argument.type):
            dtype = torch.bool if argument.name == "condition" else rng.choice(dtypes)
            yield random_operand(rng, shape, dtype)
        elif not argument.kwarg_only and not argument.has_default_value():
            yield 1


def assert_laid_out_as_in_eager(op, trials):
    """Returns how many of the trials eager accepted."""
    rng, mode, accepted = random.Random(0), fakes.FakeTensorMode(), 0
    kwargs = {"rounding_mode": "floor"} if "mode" in str(op) else {}
    for _ in range(trials):
        args = list(random_arguments(rng, op))
        try:
            want = op(*args, **kwargs)
        except RuntimeError:
            continue
        with laid_out_as_in_eager():
            got = fakes.faked(op, [mode.from_tensor(x.detach()) if torch.is_tensor(x) else x for x in args], kwargs)
        shown = [(x.dtype, x.shape, x.stride()) for x in args if torch.is_tensor(x)]
        assert got.stride() == want.stride(), f"{op} of {shown}"
        accepted += 1
    return accepted


@pytest.mark.parametrize("op", COMMON, ids=str)
def test_a_common_op_has_eagers_strides(op):
    assert assert_laid_out_as_in_eager(op, 60) == 60


@pytest.mark.slow
def test_every_op_that_is_corrected_has_eagers_strides():
    names = (name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names())
    ops = [getattr(getattr(aten, name), overload or "default") for name, _, overload in names if "::" not in name]
    ops = [op for op in ops if operand_positions(op) and not operators.is_composite(op)]
    ops = [op for op in ops if len(operators.schema_of(op).returns) == 1]
    accepted = [assert_laid_out_as_in_eager(op, 1500 if op in COMMON else 40) for op in ops]
    assert sum(map(bool, accepted)) > 150
