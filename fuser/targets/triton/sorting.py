"""The Triton functions that sort a tile's rows, by a bitonic network.

Values become integer keys that are in the same order. Each key has a tag, which breaks ties by place and so makes the
sort stable. A float's tag also has its sign, since a negative zero has the key of zero.
"""

from __future__ import annotations

import torch

from fuser.graph.primitives.dtypes import SPELLINGS, short_name

# A row of 2**n lanes is seen as n dimensions of size 2. Lanes that differ in one bit then lie along one dimension.
NETWORK = """@triton.jit
def bit_of_lane(bits: tl.constexpr, bit: tl.constexpr):
    return tl.reshape(tl.arange(0, 2), [1] * (bits - bit) + [2] + [1] * bit)


@triton.jit
def exchanged(keys, tags, goes_down, bits: tl.constexpr, bit: tl.constexpr):
    other_keys, other_tags = keys ^ tl.xor_sum(keys, bits - bit, True), tags ^ tl.xor_sum(tags, bits - bit, True)
    is_after = (keys > other_keys) | ((keys == other_keys) & (tags > other_tags))
    takes_other = is_after == (bit_of_lane(bits, bit) == goes_down)
    return tl.where(takes_other, other_keys, keys), tl.where(takes_other, other_tags, tags)


@triton.jit
def in_order(given, tags, bits: tl.constexpr):
    cube: tl.constexpr = [given.numel >> bits] + [2] * bits
    keys, tags = tl.reshape(given, cube), tl.reshape(tags, cube)
    for run in tl.static_range(1, bits + 1):
        for step in tl.static_range(run):
            if run < bits:
                keys, tags = exchanged(keys, tags, bit_of_lane(bits, run), bits, run - 1 - step)
            else:
                keys, tags = exchanged(keys, tags, 0, bits, run - 1 - step)
    return tl.reshape(keys, given.shape), tl.reshape(tags, given.shape)
"""
_OF_INTEGERS = """@triton.jit
def {name}(values, exists, bits: tl.constexpr):
    tags = tl.arange(0, 1 << bits) + tl.zeros(values.shape, tl.int32)
    keys, tags = in_order(tl.where(exists, {turn}values, {highest}), tags, bits)
    return {turn}keys, tags
"""
_OF_FLOATS = """@triton.jit
def {name}(values, exists, bits: tl.constexpr):
    word = values.to({integer}, bitcast=True)
    keys = tl.where(values != values, {highest}, tl.where(word < 0, -(word & {highest}), word))
    tags = 2 * tl.arange(0, 1 << bits) + (word < 0).to(tl.int32)
    keys, tags = in_order(tl.where(exists, {turn}keys, {highest}), tags, bits)
    word = tl.abs({turn}keys) | ((tags & 1).to({integer}) << {sign})
    return word.to({dtype}, bitcast=True), tags >> 1
"""


def function_for(dtype: torch.dtype, descending: bool) -> tuple[str, list[str]]:
    """The name of one that takes a tile, a mask and the bits of a lane's number. Its source follows, in parts."""
    name = f"sorted_{'down' if descending else 'up'}_{short_name(dtype)}"
    integer = torch.int64 if dtype.itemsize == 8 else torch.int32
    source = (_OF_FLOATS if dtype.is_floating_point else _OF_INTEGERS).format(
        name=name,
        turn="~" if descending else "",
        highest=torch.iinfo(integer).max,
        sign=8 * dtype.itemsize - 1,
        integer=SPELLINGS[integer].triton,
        dtype=SPELLINGS[dtype].triton,
    )
    return name, [NETWORK, source]
