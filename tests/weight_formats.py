"""Weights as users write them in plain PyTorch. Each format makes its tensors, and a function from those to [n, k]."""

import torch

GROUP = 32


def codes(*shape, dtype=torch.uint8, below=256):
    return torch.randint(below, shape).to(dtype)


def scales(*shape, dtype=torch.float32):
    return ((torch.rand(shape) + 0.5) / 64).to(dtype)


def halves(packed):
    return torch.cat((packed & 15, packed >> 4), -1)


def dense(stored):
    return lambda n, k, dtype: (lambda w: w.to(dtype), (torch.randn(n, k) / k**0.5).to(stored))


def by_columns(n, k, dtype):
    return lambda w: w.T, (torch.randn(k, n) / k**0.5).to(dtype)


def int8_rows(n, k, dtype):
    return lambda c, s: c.to(dtype) * s, codes(n, k, dtype=torch.int8), scales(n, 1, dtype=dtype) / 16


def int8_groups(n, k, dtype):
    tensors = codes(n, k // GROUP, GROUP, dtype=torch.int8), scales(n, k // GROUP, 1, dtype=torch.float16) / 16
    return lambda c, s: (c.to(dtype) * s.to(dtype)).flatten(1), *tensors


def int4_halves(n, k, dtype, group=GROUP):
    tensors = codes(n, k // group, group // 2), scales(n, k // group, 1, dtype=torch.float16)
    return lambda c, s: ((halves(c).to(dtype) - 8) * s.to(dtype)).flatten(1), *tensors


def int4_short_groups(n, k, dtype):
    return int4_halves(n, k, dtype, group=16)


def int4_interleaved(n, k, dtype):
    def decode(c, zeros, s):
        nibbles = torch.stack((c & 15, c >> 4), -1).flatten(-2)
        return ((nibbles.to(dtype) - zeros.to(dtype)) * s).flatten(1)

    groups = n, k // GROUP
    return decode, codes(*groups, GROUP // 2), codes(*groups, 1, below=16), scales(*groups, 1, dtype=dtype)


def int4_signed(n, k, dtype):
    def decode(c, s):
        return (torch.cat((c << 4 >> 4, c >> 4), -1).to(dtype) * s).flatten(1)

    return decode, codes(n, k // GROUP, GROUP // 2, dtype=torch.int8), scales(n, k // GROUP, 1, dtype=dtype)


def int4_words_by_columns(n, k, dtype):
    def decode(words, s):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32)[:, None]
        return (((words[:, :, None] >> shifts & 15).flatten(1, 2) - 8).to(dtype) * s).flatten(0, 1).T

    words = codes(k // GROUP, GROUP // 8, n, dtype=torch.int32, below=1 << 32)
    return decode, words, scales(k // GROUP, 1, n, dtype=dtype)


def int4_words(n, k, dtype):
    def decode(words, s, offsets):
        nibbles = words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15
        return (nibbles.flatten(2).float() * s + offsets).flatten(1).to(dtype)

    words = codes(n, k // GROUP, GROUP // 8, dtype=torch.int32, below=1 << 32)
    return decode, words, scales(n, k // GROUP, 1, dtype=dtype), scales(n, k // GROUP, 1, dtype=dtype) * -8


def table4(n, k, dtype):
    tensors = codes(n, k // GROUP, GROUP // 2), torch.randn(16).to(dtype), scales(n, k // GROUP, 1, dtype=dtype)
    return lambda c, table, s: (table[halves(c).long()] * s).flatten(1), *tensors


def table2(n, k, dtype):
    def decode(c, table):
        return table[torch.stack([c >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(1).long()]

    return decode, codes(n, k // 4), (torch.randn(4) / 16).to(dtype)


def checked_table(n, k, dtype):
    return lambda c, table: table[c.long()], codes(n, k, below=100), (torch.randn(100) / 16).to(dtype)


def signs(n, k, dtype):
    return lambda c, s: torch.where(c, s, -s), codes(n, k, dtype=torch.bool, below=2), scales(n, 1, dtype=dtype)


def no_vector_form(n, k, dtype):
    return lambda c: torch.where(c > 3, (c % 7).float().sin(), 0.5).to(dtype) / 16, codes(n, k, dtype=torch.int16)


FORMATS = {
    "float32": dense(torch.float32),
    "bfloat16": dense(torch.bfloat16),
    "float16": dense(torch.float16),
    "float8": dense(torch.float8_e4m3fn),
    **{
        each.__name__: each
        for each in (
            *(by_columns, int8_rows, int8_groups, int4_halves, int4_short_groups, int4_interleaved, int4_signed),
            *(int4_words, int4_words_by_columns, table4, table2, checked_table, signs, no_vector_form),
        )
    },
}
