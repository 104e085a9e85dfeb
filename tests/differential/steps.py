"""The functions that the programs of `sequences` call."""

import torch
import torch.nn.functional as F
from torch._higher_order_ops.associative_scan import associative_scan


def scan(combine, terms, dim, reverse):
    return associative_scan(combine, terms, dim, reverse, combine_mode="generic")


def affine(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def segmented(earlier, later):
    return torch.where(later[1], later[0], earlier[0] + later[0]), earlier[1] | later[1]


def untied(x, dim):
    """With no two equal values along `dim`, if they were multiples of 2**-6."""
    return x + torch.ones_like(x).cumsum(dim) * 2**-20


def experts(x, weights):
    """Each row goes to the expert that its first number picks."""
    rows = x.flatten(0, -2).float()
    chosen = (rows[:, 0] * 4).long() % len(weights)
    ends = (chosen[:, None] <= torch.arange(len(weights))).sum(0).int()
    wide = F.pad(rows[chosen.argsort(stable=True)], (0, weights.shape[1]))[:, : weights.shape[1]].contiguous()
    return F.grouped_mm(wide, weights, offs=ends).unflatten(0, x.shape[:-1]).to(x.dtype)


def recurrent(kind, x, weights, both_ways, batch_first):
    width, directions = weights[1].shape[1], 1 + both_ways
    x = F.pad(x, (0, width))[..., :width]
    first = x.select(int(batch_first), 0).expand(directions, -1, -1).contiguous()
    states = [first, first * 2] if kind == "lstm" else first
    return getattr(torch, kind)(x, states, weights * directions, True, 1, 0.0, True, both_ways, batch_first)[0]


HELPERS = {each.__name__: each for each in (scan, affine, segmented, untied, experts, recurrent)}
