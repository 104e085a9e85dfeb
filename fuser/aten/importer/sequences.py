"""Import the ops `fuser::scan` and `fuser::recur`. The function of a step is lowered at once, for single elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.aten.recurrent import CELLS, RECUR
from fuser.aten.rules import Unfusible
from fuser.aten.rules.grouped_products import in_memory
from fuser.aten.tracing.table import trace_steps
from fuser.aten.user_scans import SCAN, Recipe
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.products import allows_tf32
from fuser.groups.group import covered_nodes, make_group
from fuser.groups.space import Space
from fuser.kernel.combiners import combiner_of
from fuser.kernel.ir import Assert, Combiner
from fuser.kernel.lower import lower
from fuser.symbolic import sizes
from fuser.symbolic.index import Index


def _scan(state: ImportState, node: fx.Node, terms: Sequence[Traced], recipe: str) -> list[Traced]:
    _require_plain(state, terms)
    combiner = _lowered(state, Recipe.read(recipe), [*terms, *terms])
    state.work_on(terms[0].example.device)
    return state.results(node, state.b.user_scan(combiner, [each.pure for each in terms], 0))


def _recur(
    state: ImportState, node: fx.Node, name: str, matrix: Traced, first: list[Traced], rows: list[Traced], reverse: bool
) -> Traced:
    def function(*given: torch.Tensor) -> Sequence[torch.Tensor]:
        return step.function(given[: step.sums], given[step.sums : -len(rows)], given[-len(rows) :])

    _require_plain(state, [matrix, *first, *rows])
    b, step, (length, batch, width) = state.b, CELLS[name], rows[0].pure.shape
    cell = _lowered(state, function, [matrix] * (step.sums + len(first) + len(rows)))
    state.work_on(matrix.example.device)
    b.origin = b.origin._replace(op=name.replace(" ", "_"))
    weights = b.relabel(in_memory(b, matrix.pure), (sizes.mul(step.fed, width), sizes.mul(step.sums, width)))
    operands = [
        weights,
        *(b.relabel(x.pure, (batch, width)) for x in first),
        *(b.relabel(x.pure, rows[0].pure.shape) for x in rows),
    ]
    how: dict[str, Any] = {
        "cell": cell,
        "sums": step.sums,
        "states": len(first),
        "reverse": reverse,
        "tf32": allows_tf32(weights.dtype),
    }
    history = b.pure("recurrence", operands, (sizes.add(length, 1), batch, sizes.mul(step.results, width)), **how)
    return state.results(node, [history], [node.meta["val"]])[0]


def _require_plain(state: ImportState, tensors: Sequence[Traced]) -> None:
    if not all(state.buffers.can_fuse(x.example) and x.example.dtype not in dtypes.QUARTERS for x in tensors):
        raise Unfusible("kernels cannot compute with its operands")


def _lowered(state: ImportState, function: Callable[..., Any], operands: Sequence[Traced]) -> Combiner:
    """It takes and gives each number in the type that threads combine it in."""
    examples = [each.example.new_empty(1) for each in operands]
    inner = state.nested(trace_steps(lambda *both: function(*both), examples))
    b = inner.b
    given = [inner.add_input(each.to(dtypes.working(each.dtype)), "a term").pure for each in examples]
    results = inner.inline([Traced(example, b.narrow(x, example.dtype)) for example, x in zip(examples, given)])
    returned = [b.store(b.cast(each.pure, dtypes.working(each.pure.dtype))) for each in results]
    stores = [each.node for each in returned if each.node]
    nodes = covered_nodes(stores)
    read = {value for each in nodes for value in each.inputs if value.is_buffer}
    if not read.issubset(given) or any(KIND_OF[each.op] >= Kind.REDUCTION for each in nodes):
        raise Unfusible("its combining function has an op that does not fuse")
    space = Space(frozenset(), dict.fromkeys(stores, (Index(),)))
    group, values = make_group(stores, space, returned, b.facts)
    kernel = lower(group)
    if any(isinstance(op, Assert) for op in kernel.body):
        raise Unfusible("its combining function can fail")
    buffers = dict(zip(values, (each.buffer for each in group.arguments)))
    return combiner_of(kernel, list(map(buffers.get, given)), [buffers[each] for each in returned])


RULES: dict[Any, Callable[..., Any]] = {SCAN: _scan, RECUR: _recur}
