import pytest
import torch
import torch.nn.functional as F

import fuser

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
@pytest.mark.needs_values
def test_float8_casts_give_eagers_bits(target, dtype):
    every_half = torch.arange(-(1 << 15), 1 << 15, 8).short().view(torch.float16).float()
    x = torch.cat([every_half, every_half.nextafter(torch.tensor(0.0)), every_half * 2.0**40])
    every_byte = torch.arange(256).byte().view(dtype)
    compiled = target.compile(lambda x, y: (x.to(dtype), y.float(), x.to(dtype).bfloat16()))
    narrowed, *widened = (each.cpu() for each in compiled(x, every_byte))
    assert not compiled.report.unfused
    assert torch.equal(narrowed.view(torch.uint8), x.to(dtype).view(torch.uint8))
    for got, want in zip(widened, [every_byte.float(), x.to(dtype).bfloat16()]):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.needs_values
def test_eager_rounding_gives_eagers_bits(target, dtype):
    def chain(x, y):
        z = (x * y + x) / (y.abs() + 0.7)
        return F.relu(z * 1.1 - y).sqrt() * x.t().t(), (z * z).amax(-1) - z[:, 0]

    x, y = torch.randn(2, 30, 64).to(dtype)
    target.compile(chain, eager_rounding=True).check(x, y, exact=True)
    with pytest.raises(AssertionError, match="differ"):
        target.compile(chain).check(x, y, exact=True)


def compensated(weight, carry, update):
    carry.add_(update)
    old = weight.clone()
    weight.add_(carry)
    carry.add_(old.sub_(weight))


def in_temporaries(weight, carry, update):
    weight, carry = weight.clone(), carry.clone()
    carry += update
    old = weight.clone()
    torch.add(weight, carry, out=weight)
    old[:] = old - weight
    torch._foreach_add_([carry], [old])
    return carry * 2 + weight * 0


@pytest.mark.parametrize("step", [compensated, in_temporaries])
def test_a_value_written_in_place_is_read_back_rounded(target, step):
    target.compile(step).check(*(torch.randn(3, 64) * torch.tensor([[1], [1e-3], [1e-3]])).bfloat16(), exact=True)


def test_an_exported_program_rounds_what_it_writes_in_place():
    operands = (torch.randn(3, 64) * torch.tensor([[1], [1e-3], [1e-3]])).bfloat16().unbind()
    program = fuser.export(in_temporaries, tuple(each.clone() for each in operands), targets=["cpu"])
    assert torch.equal(program(*operands), in_temporaries(*operands))


def test_an_overflow_in_half_precision_is_seen(target):
    def overflows(x):
        y = x * x
        tests = y.isinf(), y.isfinite(), y.isposinf(), (-y).isneginf(), y.float().isinf(), (y + x.float()).isinf()
        return *tests, y.nan_to_num() / 2, y.sum(dtype=torch.float32).isfinite()

    target.compile(overflows).check(torch.tensor([300.0, 2.0]).half(), exact=True)


@pytest.mark.parametrize("shape", [(1000, 3), (3, 768), (2, 20_003), (2, 40_000)], ids=str)
@pytest.mark.needs_values
def test_constant_data_has_no_variance(target, shape):
    def statistics(x):
        dim, image = int(shape[1] > shape[0]), (x if shape[1] > shape[0] else x.T)[None]
        variance, mean = torch.var_mean(x, dim)
        norms = F.layer_norm(image, image.shape[-1:]), F.group_norm(image, image.shape[1]), F.instance_norm(image)
        return variance, mean - x.select(dim, 0), *norms

    values = torch.tensor([0.1, 1234.567, -7.7e11])[: min(shape)]
    x = (values[:, None] if shape[1] > shape[0] else values).expand(shape).contiguous()
    assert not any(each.any() for each in target.compile(statistics)(x))


def test_a_small_spread_around_a_large_mean_is_kept(target):
    x = 1e6 + torch.randn(3, 20_000)
    variance = target.compile(lambda x: (x.var(1), x[:, :500].var(1), x.T.contiguous().var(0)))(x)
    for got, rows in zip(variance, (x, x[:, :500], x)):
        torch.testing.assert_close(got.cpu(), rows.double().var(1).float(), rtol=2e-3, atol=0)
