"""Leave half-precision scores in float32, where a cast asks for the rounding that their product would have had anyway.

`softmax(scores, dtype=float32)` and its gradient have three such casts, and each costs instructions for every score.
A rounding that follows an addition stays. In float16, `score + finfo.min` rounds to the same number for every small
score, and that is why a wholly hidden row gets equal weights in eager.
"""

from __future__ import annotations

import functools

import torch

from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.passes.attention.scores import Scores


def drop_roundings(scores: Scores) -> None:
    half = scores.first.output.dtype

    @functools.cache
    def follows_an_addition(value: Value) -> bool:
        if value not in scores or value.node is None or value.op in ("contract", "exp", "exp_nonpositive"):
            return False
        return (value.op in ("add", "sub") and value.dtype == half) or any(map(follows_an_addition, value.node.inputs))

    for value in scores.values if half in dtypes.HALVES else ():
        is_a_rounding = value.op == "cast" and value.dtype == half
        if (
            value.node
            and is_a_rounding
            and value.node.inputs[0].dtype == torch.float32
            and not follows_an_addition(value)
        ):
            value.node.op = "narrow"
