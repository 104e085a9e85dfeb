"""What random programs may call: the patterns that the compiler rewrites, on whatever values and strides they get."""

import contextlib
import math
from unittest import mock

import torch
import torch.nn.functional as F


def indices(shape, size, salt):
    """In `range(size)`, with repeats."""
    return ((torch.arange(math.prod(shape)) * salt + 1) // 2 % size).view(shape)


def as_heads(x):
    return x[(None,) * (4 - x.dim())]


def attention(x, y, hiding):
    q, k, v = as_heads(x), as_heads(y), as_heads(x)
    scores, hidden = q @ k.mT * 0.25, (q[..., :1] + k.mT[..., :1, :]).detach() > 0.5
    if hiding == "added":
        scores = scores + torch.where(hidden, -torch.inf, 0.0).to(scores.dtype)
    elif hiding == "filled":
        scores = scores.masked_fill(hidden, -torch.inf)
    return scores.softmax(-1) @ v


def repeated_heads(x, queries):
    x = as_heads(x)
    batch, heads, length, width = x.shape
    k, v = (
        each[:, :, None].expand(batch, heads, 2, length, width).reshape(batch, -1, length, width) for each in (x, -x)
    )
    return F.scaled_dot_product_attention(torch.cat([x, x / 2], 1)[:, :, :queries], k, v)


def biased(x):
    weight = x.flatten(0, -2)[:3]
    return F.linear(x, weight, weight[:, 0]) / 4


def one_row(x, y):
    rows = x.flatten(0, -2)
    return F.linear(rows[:1], y.flatten(0, -2).to(x.dtype)) / 4


def head_loss(x, reduction):
    rows = x.flatten(0, -2)
    weight = rows[:3] / 4
    targets = indices([len(rows)], len(weight) + 1, 3) - 1
    return F.cross_entropy(F.linear(rows, weight, weight[:, 0]), targets, ignore_index=-1, reduction=reduction)


def convolutions(x):
    x = as_heads(x)
    for channels, size in (2, 3), (3, 1), (2, 3):
        weight = indices([channels, x.shape[1], size, size], 3, 5) / 2 - 0.5
        x = F.conv2d(x, weight.to(x.dtype), padding=size // 2) / 2
    return x


@contextlib.contextmanager
def rewriting_small_patterns():
    """Some rewrites pay only for large operands."""
    with (
        mock.patch("fuser.aten.rules.product_choice.LEAST_WORK", 4),
        mock.patch.multiple("fuser.aten.importer.losses", LEAST_LOGITS=4, LEAST_ROWS=1, MOST_CHUNKS=3),
    ):
        yield


HELPERS = {
    each.__name__: each for each in (indices, attention, repeated_heads, biased, one_row, head_loss, convolutions)
}
