"""Find which results of a backward graph share work, and which saved tensors each one needs.

Eager can run `a.backward()` and then `b.backward()` unless both go through an op that has saved a tensor.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from fuser.graph.ir import Value
from fuser.graph.uses import has_effect
from fuser.passes.partition.requests import BackwardGraph


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def independence(whole: BackwardGraph, first_saved: int, saved: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """`Gradients.shares` and `Gradients.needs`. The graph takes `saved` tensors, from its input `first_saved` on."""
    count, sources = len(whole.gradients), whole.sources()
    tensors: Sequence[Any] = whole.graph.inputs[first_saved : first_saved + saved]
    reads: dict[Value, int] = {}  # for each value, a bit for each saved tensor that it is computed from
    for position, tensor in enumerate(tensors):
        reads[tensor.value] = reads.get(tensor.value, 0) | 1 << position
    shares, needs = [1 << bit for bit in range(count)], [0] * count
    for node in whole.graph.nodes:
        read, results = (_union(table.get(operand, 0) for operand in node.inputs) for table in (reads, sources))
        reads |= dict.fromkeys(node.outputs, read)
        if has_effect(node):  # It runs whichever results have gradients.
            needs = [mask | read for mask in needs]
        if any(value in whole.sums and not value.is_buffer for value in node.outputs):
            continue  # The term of a result with no gradient is left out.
        for operand in node.inputs:
            its_results = sources.get(operand, 0)
            if its_results == results or not reads.get(operand):
                continue
            for bit in range(count):
                if (results & ~its_results) >> bit & 1:
                    needs[bit] |= reads[operand]
                    shares[bit] |= 0 if its_results else results
    is_all_shared = all(mask.bit_count() == count for mask in shares)
    return ((), ()) if is_all_shared else (tuple(shares), tuple(needs))
