"""The ops that only rearrange one operand. Each is a rule from an index of the result to an index of the operand."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fuser.symbolic import index as indexing
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Index
from fuser.symbolic.sizes import Shape

Point = tuple[Index, ...]
Attrs = Mapping[str, Any]


def _broadcast(at: Point, attrs: Attrs, shape: Shape, source: Shape, facts: Facts) -> Point:
    """A step is 1, 0 for a stretched dimension, or an expression if only the run can tell."""
    return tuple(index * step for index, step in zip(at, attrs["steps"]))


def _reshape(at: Point, attrs: Attrs, shape: Shape, source: Shape, facts: Facts) -> Point:
    return indexing.reshape(at, shape, source, facts)


def _permute(at: Point, attrs: Attrs, shape: Shape, source: Shape, facts: Facts) -> Point:
    return tuple(at[attrs["axes"].index(axis)] for axis in range(len(at)))


def _slice(at: Point, attrs: Attrs, shape: Shape, source: Shape, facts: Facts) -> Point:
    """The start is in range. A negative step flips."""
    axis = attrs["axis"]
    return (*at[:axis], at[axis] * attrs["step"] + attrs["start"], *at[axis + 1 :])


def _window(at: Point, attrs: Attrs, shape: Shape, source: Shape, facts: Facts) -> Point:
    """Sliding windows along `axis`; a new last dimension runs through each."""
    axis = attrs["axis"]
    return (*at[:axis], at[axis] * attrs["step"] + at[-1] * attrs["dilation"], *at[axis + 1 : -1])


MOVEMENT: dict[str, Callable[[Point, Attrs, Shape, Shape, Facts], Point]] = {
    "broadcast": _broadcast,
    "reshape": _reshape,
    "permute": _permute,
    "slice": _slice,
    "window": _window,
}
