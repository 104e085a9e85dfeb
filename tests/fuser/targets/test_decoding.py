"""Bytes that become floats by way of a bit field, for every value of a byte."""

import pytest
import torch

EVERY_BYTE = torch.arange(256, dtype=torch.uint8)


def decodings(unsigned, signed, scale):
    dtype = scale.dtype
    integers = (
        unsigned, signed, unsigned & 15, unsigned >> 4, signed >> 4, signed & 15, (signed >> 3) & 7, unsigned & 0xCC,
        (unsigned >> 2) & 3, (unsigned & 15).to(torch.int8) - 8, unsigned.to(torch.int8), signed.to(torch.uint8),
        unsigned - 3, signed + 100, (unsigned.int() - 7) & 15, (unsigned.int() - 16) >> 4, (unsigned.int() - 7) >> 1,
        signed.int() & 0x1F0, (signed << 4) >> 4, unsigned.int() + 1000, (unsigned >> 1).int() - 255,
    )  # fmt: skip
    floats = [each.to(dtype) for each in integers]
    return [*floats, *(each * scale for each in floats[:6]), (floats[3] - 8) * scale, floats[2] - 0.5]


@pytest.mark.parametrize(
    "target", ["ptxsim", "interpreter", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, *(pytest.param(t, marks=pytest.mark.slow) for t in (torch.half, torch.float))]
)
def test_each_gives_eagers_bits(target, dtype):
    scale = torch.randn(256).to(dtype)
    scale[:4] = torch.tensor([torch.inf, torch.nan, -0.0, torch.finfo(dtype).smallest_normal / 4])
    report = target.check(decodings, EVERY_BYTE, EVERY_BYTE.to(torch.int8), scale, exact=True)
    assert "field_" in report.compilations[0].launches[0].usual.steps[0].code.source
