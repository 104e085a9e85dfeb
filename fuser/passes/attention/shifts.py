"""Drop the gradient that flows back through the maximum that a softmax subtracts.

In `(s - s.amax(-1, keepdim=True)).softmax(-1)` the result does not depend on the maximum, so its gradient is 0.
Autograd does not know that. It sums a row of gradients to some rounding noise, and sends that to wherever the maximum
was, which takes two more walks over the scores. Here such a sum is expanded with SymPy, and replaced by 0 if it cancels
exactly.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy

from fuser.graph.ir import Graph, Node, Phase, Value
from fuser.graph.primitives.movement import MOVEMENT
from fuser.symbolic.sizes import Shape

DEEPEST = 16  # ops that are looked through. A softmax's gradient is about ten deep.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "neg": operator.neg,
}  # fmt: skip


def drop_gradients_of_shifts(graph: Graph) -> None:
    reductions = [node for node in graph.nodes if node.op == "reduce"]
    maxima = {(node.inputs[0].shape, node.attrs["axes"]) for node in reductions if node.attrs["kind"] == "max"}
    zeros = set()
    for node in (node for node in reductions if node.origin.phase is Phase.BACKWARD and node.attrs["kind"] == "sum"):
        rows = node.inputs[0].shape, node.attrs["axes"]
        if rows in maxima and _unconverted(node.inputs[0]).op == "neg" and _RowAlgebra(*rows).is_zero(node.output):
            zeros.add(node.output)
    for node in graph.nodes if zeros else ():
        if node.outputs and (node.outputs[0] in zeros or _gives_zeros(node, zeros)):
            node.op, node.inputs, node.attrs = "full", (), {"value": 0.0}
            zeros.add(node.output)
        elif node.op == "add" and not zeros.isdisjoint(node.inputs):
            other = next(operand for operand in node.inputs if operand not in zeros)
            node.op, node.inputs = "reshape" if other.dtype == node.output.dtype else "narrow", (other,)


def _unconverted(value: Value) -> Value:
    while value.node and value.op in ("cast", "narrow") and value.node.inputs[0].dtype.is_floating_point:
        value = value.node.inputs[0]
    return value


def _gives_zeros(node: Node, zeros: set[Value]) -> bool:
    if zeros.isdisjoint(node.inputs) or node.op == "call" or not node.outputs[0].dtype.is_floating_point:
        return False
    is_zero = [each in zeros or (each.op == "full" and each.node.attrs["value"] == 0) for each in node.inputs]  # type: ignore[union-attr]
    match node.op:
        case "mul":
            return True
        case "add":
            return all(is_zero)
        case "select":
            return all(is_zero[1:])
        case "scatter":
            return is_zero[0] and is_zero[-1]
    return node.op in (*MOVEMENT, "cast", "narrow", "neg", "div") and is_zero[0]


class _RowAlgebra:
    """Expressions for the values of one row of a tensor of `shape`, whose rows run along `axes`."""

    def __init__(self, shape: Shape, axes: tuple[int, ...]) -> None:
        self.shape, self.axes = shape, axes
        self.symbols: dict[object, sympy.Symbol] = {}
        self.varying: set[sympy.Symbol] = set()  # the symbols that differ along the row
        self.of = functools.cache(self._of)

    def is_zero(self, total: Value) -> bool:
        """Casts are looked through. So terms that cancel one by one do not count: they may be `x - x.half()`."""
        assert total.node is not None
        cancels = sympy.cancel(self.of(total, False, 0)) == 0
        return bool(cancels and sympy.cancel(self.of(total.node.inputs[0], True, 1)) != 0)

    def symbol(self, key: object, varies: bool) -> sympy.Symbol:
        found = self.symbols.setdefault((key, varies), sympy.Dummy())
        self.varying.update([found] if varies else [])
        return found

    def _of(self, value: Value, varies: bool, depth: int) -> sympy.Expr:
        """If not `varies`, the value has one element for each row."""
        node = (value := _unconverted(value)).node
        match node:
            case _ if node is None or depth > DEEPEST:
                pass
            case Node(op="full", attrs={"value": float(number)}) if math.isfinite(number):
                return sympy.Rational(number)
            case Node(op=name) if name in _ARITHMETIC and value.dtype.is_floating_point:
                return _ARITHMETIC[name](*(self.of(operand, varies, depth + 1) for operand in node.inputs))
            case Node(op="broadcast", attrs={"steps": steps}) if varies and self.repeats_along_rows(steps):
                return self.of(node.inputs[0], False, depth)
            case Node(op="reshape", inputs=(source,)) if not varies and _sizes(source) == _sizes(value):
                return self.of(source, False, depth)
            case Node(op="reduce", attrs={"kind": "sum", "axes": self.axes}, inputs=(source,)):
                if not varies and source.shape == self.shape:
                    return self.summed(self.of(source, True, depth + 1))
        return self.symbol(value, varies)

    def repeats_along_rows(self, steps: Shape) -> bool:
        return all(step == (axis not in self.axes) or self.shape[axis] == 1 for axis, step in enumerate(steps))

    def summed(self, terms: sympy.Expr) -> sympy.Expr:
        """What is the same along the row comes out of each term's sum, and the sum of the rest gets a symbol."""
        parts = (term.as_independent(*self.varying, as_Add=False) for term in sympy.Add.make_args(sympy.expand(terms)))
        return sympy.Add(*(constant * self.symbol(rest, False) for constant, rest in parts))


def _sizes(value: Value) -> list[object]:
    return [size for size in value.shape if size != 1]
