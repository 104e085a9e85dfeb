import pytest
import torch
import torch.nn.functional as F

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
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
def test_eager_rounding_gives_eagers_bits(target, dtype):
    def chain(x, y):
        z = (x * y + x) / (y.abs() + 0.7)
        return F.relu(z * 1.1 - y).sqrt() * x.t().t(), (z * z).amax(-1) - z[:, 0]

    x, y = torch.randn(2, 30, 64).to(dtype)
    target.compile(chain, eager_rounding=True).check(x, y, exact=True)
    with pytest.raises(AssertionError, match="differ"):
        target.compile(chain).check(x, y, exact=True)
