"""Matrix products for random programs, with the work that models put before and after them.

Each helper takes two matrices of one dtype, whose rows have the same length.
"""

import torch
import torch.nn.functional as F


def as_bytes(x):
    return (x.detach().nan_to_num(0, 2, -2).clamp(-2, 2) * 4).to(torch.int8)


def bytes_product(x, y):
    """Rows of one element get a zero, since eager's library gives meaningless numbers for them."""
    left, right = (F.pad(as_bytes(each), (0, 1)) if each.shape[1] == 1 else as_bytes(each) for each in (x, y))
    return torch._int_mm(left, right.T)


def dequantised(x, y):
    """With one scale for each row of the weight."""
    return F.linear(x, as_bytes(y).to(x.dtype) * (y[:, :1].detach().sign() / 4))


def unpacked(x, y):
    """Two weights in each byte."""
    packed = as_bytes(y[:, : (y.shape[1] + 1) // 2]).to(torch.uint8)
    weight = torch.stack([packed & 15, packed >> 4], -1).flatten(1)[:, : y.shape[1]]
    return F.linear(x, (weight.to(x.dtype) - 8) / 8)


def looked_up(x, y):
    """Each weight is an entry of a small table."""
    table = (torch.arange(17) % 5 - 2).to(x.dtype) / 2
    return F.linear(x, table[as_bytes(y).long() + 8])


def gathered(x, y):
    return F.embedding(torch.arange(len(x) + 2) * 3 % len(x), x) @ y.T


def gated(x, y):
    return F.linear(x, y).relu() * F.linear(x, y.flip(0)) / 8


def halves_gated(x, y):
    gate, value = F.linear(x, torch.cat([y, y.roll(1, 1)])).chunk(2, -1)
    return gate.clamp(-1, 1) * value


def low_rank(x, y):
    return F.linear(x, y) + F.linear(F.linear(x, y[:2]), y[:, :1].expand(-1, len(y[:2]))) / 4


def two_layers(x, y):
    return x + F.linear(x, y, y[:, 0]).clamp(-1, 1) @ y / 4


def rotated(x, y):
    heads = F.linear(x, torch.cat([y, -y.flip(0)]))
    first, second = heads.chunk(2, -1)
    return heads * x[:, :1] + torch.cat([-second, first], -1) * y[0, 0]


HELPERS = {
    each.__name__: each
    for each in (
        bytes_product, dequantised, unpacked, looked_up, gathered, gated, halves_gated, low_rank, two_layers, rotated,
    )
}  # fmt: skip
