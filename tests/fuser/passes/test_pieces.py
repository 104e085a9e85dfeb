"""A tensor that a loop builds a slice at a time becomes a concatenation, and keeps every bit."""

import pytest
import torch
import torch.nn.functional as F

import fuser


def written(x, places):
    out = x.clone()
    for t in places:
        out[t] = out[t - 1] * 2 - x[t]
    return out


def summed(x, places):
    total = -x
    for t in places:
        total = total + F.pad(x[t - 1 : t] * -3, (0, 0, t, len(x) - t - 1))
    return total


def overlapping(x, places):
    out = x.clone()
    for t in places:
        out[t - 1 : t + 1] = out[t : t + 2] - x[t]
    return out


def masks(fn, *args):
    """How many ops in its kernels take the whole tensor to change one slice."""
    texts = (fused.group.text for _, fused in fuser.explain(fn, args, dynamic=False).groups)
    return sum(" select(" in line or " concat(" in line for text in texts for line in text.splitlines())


@pytest.mark.parametrize(
    ("fn", "places", "is_joined"),
    [
        (written, [1, 2, 3, 5, 6, 7, 9, 10, 3], True),
        (summed, [*range(1, 12), *range(2, 9)], True),
        (overlapping, range(1, 10), False),
    ],
)
def test_slices_are_joined_unless_they_overlap(fn, places, is_joined):
    x = torch.randn(12, 4) * torch.tensor([1, 1, 0.0, -0.0])
    found = fuser.compile(fn, dynamic=False)(x, places)
    assert torch.equal(found.view(torch.int32), fn(x, places).view(torch.int32))
    assert (masks(fn, x, places) < len(places)) == is_joined
