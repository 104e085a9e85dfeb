"""Apply `flex_attention`'s functions, which were traced for one score, to all the scores at once.

A value that depends on the score or on its position is **spread**: it has the scores' four dimensions, each whole or of
size 1, in front of its own. So `table[head]`, a row of a table, is [1, heads, 1, 1, row]. The other values are imported
as usual. As in eager, positions have 64 bits and scores at least 32, whatever types the function was traced with.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.aten.rules import Unfusible, indexing, rule_for, scatters
from fuser.graph.emitter import on_host
from fuser.graph.ir import Value, leaves, map_leaves
from fuser.graph.primitives import dtypes
from fuser.runtime.program.records import Failure
from fuser.symbolic.sizes import Shape, Size
from fuser.torch_private import operators
from fuser.torch_private.fakes import OpOverload

RANK = 4
_ELEMENTWISE = ("_to_copy", "clone", "alias", "detach", "masked_fill", "floor_divide", "rsub", "__and__", "__or__")
_ONLY_TAKE_A_TYPE = ("new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like")
_SUM_INTO_A_TABLE = "zeros_and_scatter"
_OUT_OF_BOUNDS = Failure("IndexError", "index is out of bounds for its dimension")


class ScoreFunctions:
    """In the importer's table of values, a spread one is a bare `Value`, and any other tensor is `Traced`."""

    def __init__(self, state: ImportState, shape: Shape, positions: Sequence[Value]) -> None:
        self.state, self.b, self.shape, self.positions = state, state.b, shape, positions

    def call(
        self, function: Any, before: Sequence[Value], after: Sequence[Value], captured: Sequence[Any]
    ) -> list[Any]:
        """Its arguments are `before`, the four positions, `after`, and what it has captured."""
        state, graph = self.state, self.state.graph.constants[function].graph
        origin, line = self.b.origin, state.line
        arguments = *before, *self.positions, *after, *captured
        state.values |= zip(graph.find_nodes(op="placeholder"), arguments, strict=True)
        state.line = origin.line
        try:
            for node in (each for each in graph.nodes if each.op not in ("placeholder", "output")):
                if any(isinstance(each, Value) for each in leaves(state.arguments(node))):
                    self.b.origin = origin
                    state.values[node] = self._spread_op(node)
                else:
                    state.visit(node, origin.phase)
        finally:
            self.b.origin, state.line = origin, line
        state.work_on(self.positions[0].device)
        results = leaves(state.arguments(graph.output_node())[0])
        return [each.pure if isinstance(each, Traced) else each for each in results]

    def require_at_least(self, a: Size, b: Size, message: str) -> None:
        """Tracing has not compared these sizes, so no guard covers them."""
        if not self.b.facts.at_most(b, a):
            self.b.require(on_host("<=", True, b, a), message, a, b)

    def _spread(self, x: Any, rank: int = 0) -> Any:
        """A tensor as a spread value, with at least `rank` dimensions of its own."""
        if isinstance(x, Traced):
            if not self.state.buffers.can_fuse(x.example):
                raise Unfusible(f"its function reads a tensor of {x.example.dtype}")
            pure = indexing.beside(self.b, x.pure, self.positions[0])
            x = self.b.reshape(pure, (1,) * RANK + pure.shape)
        if not isinstance(x, Value):
            return x
        return self.b.reshape(x, (*x.shape[:RANK], *[1] * (rank + RANK - x.rank), *x.shape[RANK:]))

    def _spread_op(self, node: fx.Node) -> Any:
        b, op, example = self.b, node.target, node.meta.get("val", ())
        args, kwargs = self.state.arguments(node)
        if op is operator.getitem:
            return args[0][args[1]]
        name, overload = operators.names_of(op) if isinstance(op, OpOverload) else (str(op), "")
        if name == "_assert_tensor_metadata":
            return None
        self.state.work_on(self.positions[0].device)
        if name == "index" and None not in args[1]:
            return self._element(args[0], args[1])
        if name == _SUM_INTO_A_TABLE and isinstance(args[2], Value) and args[2].rank == RANK:
            return Traced(example, self._table_of_sums(*args), origin=b.origin)
        rule = rule_for(name, overload) if getattr(op, "namespace", "") in ("aten", "prims") else None
        if rule and torch.is_tensor(example) and example.dtype in dtypes.SPELLINGS:
            if name in _ONLY_TAKE_A_TYPE and not example.dim():
                return self._spread(Traced(example, rule(b, b.full((), 0, args[0].dtype), *args[1:], **kwargs)))
            if torch.Tag.pointwise in getattr(op, "tags", ()) or name in _ELEMENTWISE:
                args, kwargs = map_leaves(lambda each: self._spread(each, example.dim()), (args, kwargs))
                return rule(b, *args, **kwargs)
        raise Unfusible(f"its function uses {name}, which is neither elementwise nor indexing")

    def _along(self, index: Any, size: Size) -> int | Value:
        """For `gather`. A position itself is read with no check, as a strided load."""
        for axis, position in enumerate(self.positions):
            if index is position and 1 < self.b.likely(self.shape[axis]) <= self.b.likely(size):
                self.require_at_least(size, self.shape[axis], "flex_attention indexes a size of {} with {} positions")
                return axis
        if (index := self._spread(index)).rank != RANK or index.dtype not in (torch.int32, torch.int64):
            raise Unfusible("its function has an index that is not one integer")
        return indexing.from_the_end(self.b, index, size)

    def _element(self, x: Any, indices: Sequence[Any]) -> Value:
        """`x[i, j, ...]`"""
        b, table = self.b, self._spread(x)
        along = [self._along(index, size) for index, size in zip(indices, table.shape[RANK:])]
        spread = b.common_shape(table.shape[:RANK], *(self._spread(index).shape for index in indices))
        own = table.shape[RANK + len(indices) :]
        along = [each if isinstance(each, int) else b.reshape(each, (*each.shape, *[1] * len(own))) for each in along]
        varying = [axis for axis in range(RANK) if table.shape[axis] != 1]
        table = b.reshape(table, (*(table.shape[axis] for axis in varying), *table.shape[RANK:]))
        failure = _OUT_OF_BOUNDS if any(isinstance(each, Value) for each in along) else None
        return b.gather(table, [*varying, *along, *range(RANK, RANK + len(own))], (*spread, *own), failure)

    def _table_of_sums(self, shape: Sequence[Size], indices: Sequence[Any], terms: Value) -> Value:
        """The gradient of `table[indices]`. A row or a column that all goes to one place is summed first."""
        b, spread = self.b, [self._spread(each) for each in indices]
        places = b.common_shape((1,) * RANK, *(each.shape for each in spread))
        terms = b.broadcast(b.widen(terms), self.shape)
        if side := next((axis for axis in (3, 2) if places[axis] == 1), None):
            terms = b.reduce("sum", terms, [side], keepdim=True)
            terms = b.reduce("sum", terms, [axis for axis in range(RANK) if places[axis] == 1], keepdim=True)
        if not indices:
            return b.reshape(terms, ())
        zeros = b.full(shape, 0, terms.dtype)
        return scatters.index_put(b, zeros, [b.broadcast(each, terms.shape) for each in spread], terms, True)
