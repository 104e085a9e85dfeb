"""The Python numbers that may differ between the copies of a block, as the time does in `f(y) + t`.

The block is traced with a marker in the place of each, and each copy gets its own number back. That is right only for
plain arithmetic: its ATen ops and its gradient's have the number as it is, and are the same whatever it is.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import fx

from fuser.frontend.dynamo.nodes import example_of, spelling
from fuser.torch_private import fakes

Number = int | float

_SPELLINGS = ("add", "sub", "mul", "div", "truediv")
_ATEN_OPS = tuple(getattr(torch.ops.aten, name) for name in ("add", "sub", "rsub", "mul", "div"))
_FIRST_MARKER = 1_987_654_321


def number_in(node: fx.Node) -> Number | None:
    """Its number, if the node is arithmetic between a number and a tensor of floats."""
    if len(node.args) != 2 or node.kwargs or spelling(node) not in _SPELLINGS:
        return None
    for number, other in (node.args, node.args[::-1]):
        is_a_number = type(number) is float or (type(number) is int and abs(number) < 1 << 31)
        if is_a_number and type(tensor := example_of(other)) is fakes.FakeTensor:
            return number if tensor.is_floating_point() and not fakes.has_known_contents(tensor) else None  # type: ignore[return-value]
    return None


def marker(position: int, like: Number) -> Number:
    return type(like)(_FIRST_MARKER + position)


def put_marker(node: fx.Node, position: int) -> None:
    node.args = tuple(marker(position, each) if isinstance(each, Number) else each for each in node.args)


def marked(nodes: Iterable[fx.Node], count: int) -> Mapping[fx.Node, int] | None:
    """The ATen nodes whose second operand is one of `count` markers, each with the marker's position.

    None if a marker has gone missing, or has reached any other place.
    """
    found: dict[fx.Node, int] = {}
    for node in nodes if count else ():
        operands: list[object] = []
        fx.node.map_aggregate((node.args, node.kwargs), operands.append)
        for place, each in enumerate(operands):
            if isinstance(each, Number) and _FIRST_MARKER <= abs(each) < _FIRST_MARKER + count:
                if place != 1 or each < 0 or getattr(node.target, "overloadpacket", None) not in _ATEN_OPS:
                    return None
                found[node] = int(each) - _FIRST_MARKER
    return found if len(set(found.values())) == count else None
