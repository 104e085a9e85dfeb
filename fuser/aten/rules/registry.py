"""The table of rules, and what many of them share.

A rule writes one ATen op in primitives. It takes an emitter, `b`, and then the op's arguments in the order of its
schema. It infers its own types and shapes, so it serves both traced graphs and the Builder.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.runtime.errors import UsageError
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
LAST_RESORTS: set[str] = set()  # the names among those whose rules serve only programs that are to run with no PyTorch
MOST_WRITTEN_OUT = 16  # On a CPU, a sum of up to this many terms is faster as separate additions than as a reduction.


class Unfusible(Exception):
    """A rule does not cover these arguments, for the reason given. The op runs unfused."""


class LibraryIsFaster(Unfusible):
    """A kernel could do it, and still will if it turns out to be part of attention."""


def prefer_the_library(b: Emitter, reason: str) -> None:
    """Leave the op unfused, unless the options ask for all that can be generated."""
    if b.products != "generated":
        raise LibraryIsFaster(reason)


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule. "max.dim" names one overload, and "add" every overload with no rule of its own."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def last_resort(*names: str) -> Callable[[Rule], Rule]:
    """`lowers`, for an op that PyTorch's own code does well enough. It is generated only under `b.standalone`."""

    def register(rule: Rule) -> Rule:
        @lowers(*names)
        @functools.wraps(rule)
        def if_standalone(b: Emitter, *args: Any, **kwargs: Any) -> Any:
            if not b.standalone:
                raise Unfusible("a library does it best")
            return rule(b, *args, **kwargs)

        LAST_RESORTS.update(names)
        return rule

    return register


def rule_for(name: str, overload: str = "") -> Rule | None:
    if name.startswith("_foreach_"):
        single_name = name.removeprefix("_foreach_")
        single = RULES.get({"norm": "linalg_vector_norm", "max": "amax"}.get(single_name, single_name))
        return single and functools.partial(_for_each, single)
    return RULES.get(f"{name}.{overload}") or RULES.get(name)


def _for_each(rule: Rule, b: Emitter, *args: Any, **kwargs: Any) -> list[Value]:
    """A `_foreach_` op: apply `rule` to the first item of every list, then to the second, and so on."""
    count = len(next(arg for arg in args if isinstance(arg, list)))
    if rule is RULES["linalg_vector_norm"] and len(args) > 2:
        args, kwargs = args[:2], {"dtype": args[2]}
    if rule in (RULES["addcmul"], RULES["addcdiv"]) and len(args) > 3 and isinstance(args[3], Value):
        raise Unfusible("its scalars are in a tensor")
    return [rule(b, *(arg[i] if isinstance(arg, list) else arg for arg in args), **kwargs) for i in range(count)]


@contextmanager
def roughly(b: Emitter, dtype: torch.dtype) -> Iterator[None]:
    """If `dtype` has 16 bits, let the ops inside use a GPU's approximate instructions. Rounding hides their error."""
    was_rough, b.rough = b.rough, b.rough or dtype in dtypes.HALVES
    try:
        yield
    finally:
        b.rough = was_rough


def in_float(rule: Rule) -> Rule:
    """Decorate an elementwise rule of several steps, so that they all run in at least float32 and round only once."""

    @functools.wraps(rule)
    def widened(b: Emitter, *args: Any, **kwargs: Any) -> Value:
        dtype = b.float_type(*(arg for arg in args if isinstance(arg, Value)))
        inputs = [b.cast(arg, dtypes.wide(dtype)) if isinstance(arg, Value) else arg for arg in args]
        with roughly(b, dtype):
            return b.narrow(rule(b, *inputs, **kwargs), dtype)

    return widened


def axis_of(dim: int, rank: int) -> int:
    """A 0-d tensor takes 0 and -1, as in eager."""
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise UsageError(f"dimension {dim} is out of range for a tensor of {rank} dimensions")
    return dim % max(rank, 1)


def axes_of(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """The sorted, non-negative axes that `dims` names. None or an empty list names them all."""
    named = [axis_of(dim, x.rank) for dim in ([dims] if isinstance(dims, int) else dims or range(x.rank))]
    if len(set(named)) < len(named):
        raise UsageError(f"dimensions {list(named)} name one twice")
    return sorted(named) if x.rank else []


def count_of(x: Value, axes: Sequence[int]) -> Size:
    return sizes.product(x.shape[axis] for axis in axes)


def has_contiguous_rows(x: Value) -> bool:
    """Whether the last axis is the innermost in eager's layout. It is only a guess at how `x` will be stored."""
    strides = x.strides or x.eager_strides
    return not strides or strides[-1] == 1


def taken(b: Emitter, x: Value, places: Mapping[int, Value], shape: Sequence[Size], if_empty: Failure) -> Value:
    """A gather along some axes, at `places` that the rule has clamped. Only an axis with no elements can then fail."""
    is_safe = all(b.facts.less(0, x.shape[axis]) for axis in places)
    return b.gather(x, [places.get(axis, axis) for axis in range(x.rank)], shape, None if is_safe else if_empty)


def tabulated(b: Emitter, table: Value) -> Value:
    """A small tensor that a gather's loop reads. That loop is scalar on a CPU, so there the table is computed first."""
    return b.store(table) if b.for_c else table


def tabulated_places(b: Emitter, places: Value, size: Size) -> Value:
    """`tabulated`, for places along an axis of `size`. In 32 bits, more of them stay in the cache."""
    return b.store(b.cast(places, torch.int32)) if b.for_c and b.facts.less(size, 1 << 31) else tabulated(b, places)


def computed_apart(b: Emitter, x: Value) -> Value:
    """`x`, in memory. A mere store may fuse with its readers, and then shares their loops, but not through a view."""
    stored = b.store(x)
    return b.append("view", [stored], [replace(stored, node=None, base=stored)], offset=0).output


def along(b: Emitter, line: Value, axis: int, rank: int) -> Value:
    """A 1-d tensor, shaped to broadcast along `axis`."""
    return b.reshape(line, [line.numel, *[1] * (rank - axis - 1)])
