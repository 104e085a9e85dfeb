"""Find where Dynamo's graph is right for only some values of a number or a size that comes from data.

No guard can cover such a number, so the tracer takes the common case for granted: a float is finite, a size is not 1, a
reshape must copy. Where the frame can be traced again with a graph break at each op that reads data, it is. Where it
cannot, as under `fullgraph=True`, the assumption is checked at each call, or else the graph is refused.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.sources import users_line
from fuser.aten.tracing.assumptions import REMEDY
from fuser.frontend.dynamo.nodes import example_of, spelling, written_operands
from fuser.runtime.errors import FuserError, UnsupportedError
from fuser.torch_private import dynamo, fakes

_can_break = ContextVar("can_break", default=False)
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, torch.sym_float)
_VIEWS_OR_COPIES = ("reshape", "reshape_as", "flatten", "ravel", "contiguous", "to")
_SELECTIONS = ("getitem", "masked_select", "repeat_interleave")  # No size comes from the data of their first operand.
_SQUEEZES = ("squeeze", "squeeze_", "squeeze_copy")


class NeedsABreak(FuserError):
    """Asks for the frame to be traced again. No user sees it."""


@contextmanager
def breaks_allowed() -> Iterator[None]:
    token = _can_break.set(True)
    try:
        yield
    finally:
        _can_break.reset(token)


def settle_assumptions(module: fx.GraphModule) -> None:
    """Ask for a graph break, or else add checks to the graph, or else refuse it."""
    modules = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
    made = [node for each in modules for node in dynamo.all_nodes_made(each.graph)]
    if not (dynamo.has_read_data() or any(map(_reads_a_number, made))):
        return
    nodes = [node for node in made if not dynamo.is_erased(node)]
    floats = [node for node in _floats_at_risk(made) if not _is_guarded_finite(example_of(node))]
    squeezes = [(node, dim) for node in nodes for dim in _unsure_dimensions(node)]
    unsure = [*_unsure_views(nodes), *_stale_reads(made)]
    if _can_break.get() and (floats or squeezes or unsure or dynamo.has_assumed_of_data()):
        raise NeedsABreak
    unsure += [(node, "a float from data is traced as finite") for node in floats if dynamo.is_erased(node)]
    for node, problem in unsure:
        raise UnsupportedError(f"{problem}, at {users_line(node) or 'an unknown line'}; {REMEDY}")
    for node, dim in squeezes:
        _require_not_one(node, dim)
    for node in floats:
        _require_finite(node)
    for each in modules if squeezes or floats else ():
        each.recompile()


def _require(anchor: fx.Node, condition: fx.Node, problem: str) -> None:
    check = anchor.graph.call_function(torch.ops.aten._assert_scalar.default, (condition, f"{problem}; {REMEDY}"))
    check.stack_trace = anchor.stack_trace


# Floats


def _reads_a_number(node: fx.Node) -> bool:
    """Whether it is a call of `.item()`. Dynamo also passes a float that changes as a tensor, and reads it so."""
    is_read = node.target in ("item", torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
    return is_read and isinstance(example_of(node), fakes.Symbolic)


def _symbols_in(value: Any) -> set[Any]:
    return fakes.expression_of(value)[0].free_symbols if isinstance(value, fakes.Symbolic) else set()


def _floats_at_risk(made: list[fx.Node]) -> list[fx.Node]:
    """The reads of floats about which the tracer may have simplified something, as it does `v != v` and `v * 0`."""
    reads: dict[Any, fx.Node] = {}
    at_risk: set[Any] = set()
    for node in made:
        value = example_of(node)
        if _reads_a_number(node) and isinstance(value, torch.SymFloat):
            reads = dict.fromkeys(_symbols_in(value), node) | reads
        elif reads and isinstance(value, fakes.Symbolic):
            left = _symbols_in(value) & reads.keys()
            given = [each for arg in node.args for each in _symbols_in(example_of(arg)) & reads.keys()]
            if dynamo.is_erased(node):  # Its operands are lost, so a constant result may be from any float.
                at_risk |= left if _symbols_in(value) or _is_about_sizes(node) else reads.keys()
            elif node.target not in _ARITHMETIC or len(given) != len(left):
                at_risk.update(given)
    return [node for symbol, node in reads.items() if symbol in at_risk]


def _is_about_sizes(erased: fx.Node) -> bool:
    """Whether an erased node computed an integer or compared with one, as `len(x) > 0` does.

    The tracer folds a comparison of a float with an integer only after an earlier node has put that float at risk.
    """
    value = example_of(erased)
    return isinstance(value, torch.SymInt) or (isinstance(value, torch.SymBool) and int in map(type, erased.args))


def _is_guarded_finite(number: Any) -> bool:
    """If the float is an argument, asking this adds a guard that it is finite. Dynamo's own excludes only NaN."""
    return not fakes.symbols_from_data(number) and bool(abs(number) <= sys.float_info.max)


def _require_finite(node: fx.Node) -> None:
    with node.graph.inserting_before(node.next):
        size = node.graph.call_function(operator.abs, (node,))
        is_finite = node.graph.call_function(operator.le, (size, sys.float_info.max))
        _require(node, is_finite, "a number from data is NaN or infinite, and was traced as finite")


# Sizes of 1


def _unsure_dimensions(node: fx.Node) -> list[int]:
    """The dimensions that a `squeeze` was traced to keep, and would drop if data made their size 1."""
    if spelling(node) not in _SQUEEZES:
        return []
    shape = example_of(node.all_input_nodes[0]).shape
    given = [*node.args[1:], *([node.kwargs["dim"]] if "dim" in node.kwargs else [])]
    named = [each for dims in given for each in (dims if isinstance(dims, tuple | list) else [dims])]
    if not named or spelling(node) == "squeeze_":  # After `squeeze_`, `named` refers to a shape that is gone.
        named = list(range(len(shape)))
    return [dim for dim in map(example_of, named) if shape and fakes.may_be_one_by_data(shape[dim])]


def _require_not_one(node: fx.Node, dim: int) -> None:
    with node.graph.inserting_before(node):
        size = node.graph.call_method("size", (node.all_input_nodes[0], dim))
        differs = node.graph.call_function(operator.ne, (size, 1))
        _require(node, differs, "a size from data is 1, and was traced as one that squeeze keeps")


# Writes


def _tensors_in(value: Any) -> list[torch.Tensor]:
    values = value if isinstance(value, tuple | list) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def _memories(node: fx.Node) -> set[torch.UntypedStorage]:
    plain = (each for each in _tensors_in(example_of(node)) if type(each) is fakes.FakeTensor)
    return {each.untyped_storage() for each in plain if each.layout == torch.strided}


def _written_by(node: fx.Node) -> set[torch.UntypedStorage]:
    return set().union(*map(_memories, written_operands(node)))


def _unsure_views(nodes: list[fx.Node]) -> Iterator[tuple[fx.Node, str]]:
    """`x[:, :n].reshape(-1)` is traced as a copy, but for some `n` it is a view, which a later write would show."""
    inputs = set().union(*(_memories(each) for each in nodes if each.op == "placeholder"))
    outputs = (each for node in nodes if node.op == "output" for each in node.all_input_nodes)
    returned = set().union(*map(_memories, outputs))
    for position, node in enumerate(nodes):
        if spelling(node) not in _VIEWS_OR_COPIES or (spelling(node) == "to" and "memory_format" not in node.kwargs):
            continue
        source = node.all_input_nodes[0]
        old, new, given = _memories(source), _memories(node), example_of(source)
        if old == new or not old or not fakes.symbols_from_data(*given.shape, *given.stride(), *example_of(node).shape):
            continue
        later = nodes[position + 1 :]
        readers = (each for each in later if _reads_a_number(each) or not isinstance(example_of(each), torch.SymInt))
        is_seen = old & inputs or any(old & _memories(each) for reader in readers for each in reader.all_input_nodes)
        is_written = is_seen and any(_written_by(each) & (old | new) for each in later)
        if is_written or (_can_break.get() and new & returned and old & (inputs | returned)):
            yield node, f"only data tells whether `{spelling(node)}` gives a view or a copy, and one of them is written"


def _stale_reads(made: list[fx.Node]) -> Iterator[tuple[fx.Node, str]]:
    """The tracer takes a second read of a tensor for the first, and does not see a write through `.data`."""
    reads: dict[fx.Node, set[Any]] = {}
    stale: set[Any] = set()
    for node in made:
        if written := _written_by(node):
            stale.update(*(symbols for operand, symbols in reads.items() if written & _memories(operand)))
        given = (_symbols_of(each) | _symbols_in(example_of(each)) for each in node.all_input_nodes)
        learnt = _symbols_of(node).difference(*given) if node.all_input_nodes or _reads_a_number(node) else set()
        if learnt & stale:
            yield node, "a tensor is read again after a write that the tracer does not follow"
        if not learnt:
            continue
        is_a_selection = spelling(node) in _SELECTIONS and len(node.all_input_nodes) > 1
        for operand in node.all_input_nodes[1:] if is_a_selection else node.all_input_nodes:
            reads[operand] = reads.get(operand, set()) | learnt


def _symbols_of(node: fx.Node) -> set[Any]:
    """The symbols from data in the number that it reads, or in its results' sizes."""
    value = example_of(node)
    if _reads_a_number(node):
        return _symbols_in(value)
    sizes = [size for each in _tensors_in(value) if not each.is_nested for size in each.shape]
    return fakes.symbols_from_data(*sizes)
