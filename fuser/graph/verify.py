"""Check that a graph is well formed. The tests do so after every pass, and so does the option `dump`.

A rule fails only on what is certainly wrong: two sizes that cannot be proved different are taken to be equal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fuser.graph.ir import Graph, Node, OperandRef, Value, leaves
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.elementwise import ELEMENTWISE, Typing
from fuser.graph.primitives.kinds import KIND_OF
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.graph.printing import lines_of
from fuser.runtime.errors import CompilerError
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.sizes import Size

LINES_SHOWN = 6  # up to the faulty one


class _Fault(Exception):
    pass


def verify(graph: Graph, stage: str = "") -> None:
    """Raises `CompilerError` with the graph's text down to the faulty op. `stage` says what made the graph."""
    given = [*(each.value for each in graph.inputs), *graph.constants]
    defined = {value for value in given if isinstance(value, Value)}
    line = len(given)
    try:
        for node in graph.nodes:
            _check_definitions(node, defined)
            _check_op(node, graph.facts)
            line += 1
        for result in (leaf for leaf in leaves(graph.outputs) if isinstance(leaf, Value)):
            _expect(result in defined, "a result is never defined")
            _expect(result.is_buffer, "a result is a pure value, and must be stored first")
    except _Fault as fault:
        shown = list(lines_of(graph))[: line + 1][-LINES_SHOWN:]
        title = f"the graph is malformed after {stage}:" if stage else "the graph is malformed:"
        raise CompilerError("\n    ".join([title, *shown, f"^ {fault}"])) from None


def _expect(holds: object, problem: str) -> None:
    if not holds:
        raise _Fault(problem)


def _check_definitions(node: Node, defined: set[Value]) -> None:
    for position, operand in enumerate(node.inputs):
        if operand not in defined:
            raise _Fault(f"operand {position} is not defined before this op")
    for result in node.outputs:
        _expect(result not in defined, "its result is already defined")
        _expect(result.node is node, "its result names another op as its maker")
        defined.add(result)


def _check_op(node: Node, facts: Facts) -> None:
    _expect(node.op in KIND_OF, "there is no such op")
    signature = _SIGNATURES.get(node.op) or _Signature(_elementwise, ELEMENTWISE[node.op].arity)
    count, least = len(node.inputs), signature.operands
    if count < least or (count > least and not signature.takes_more):
        raise _Fault(f"it has {count} operands, and takes {'at least ' if signature.takes_more else ''}{least}")
    if signature.results is not None and len(node.outputs) != signature.results:
        raise _Fault(f"it has {len(node.outputs)} results, and gives {signature.results}")
    for name in signature.attributes:
        if name not in node.attrs:
            raise _Fault(f"it lacks the attribute {name!r}")
    for result in node.outputs:
        if not result.is_buffer:
            _expect(result.strides is None and result.base is None, "a pure value has strides or shares memory")
        elif result.strides is not None:
            _expect(len(result.strides) == result.rank, "its result does not have one stride for each dimension")
    signature.check(node, facts)


def _same_shape(found: Sequence[Size], expected: Sequence[Size], facts: Facts, what: str = "its result") -> None:
    if found == expected:
        return
    if len(found) != len(expected) or any(a != b and facts.equal(a, b) is False for a, b in zip(found, expected)):
        shown = (f"[{', '.join(map(sizes.show, shape))}]" for shape in (found, expected))
        raise _Fault("{} has shape {}; expected {}".format(what, *shown))


def _same_type(value: Value, dtype: torch.dtype, what: str = "its result") -> None:
    if value.dtype != dtype:
        raise _Fault(f"{what} has type {dtypes.short_name(value.dtype)}; expected {dtypes.short_name(dtype)}")


def _axis(node: Node) -> int:
    _expect(0 <= node.attrs["axis"] < node.inputs[0].rank, "its axis is out of range")
    return node.attrs["axis"]


def _with_size(shape: Sequence[Size], axis: int, size: Size) -> tuple[Size, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


# Pure ops


def _keeps_shape(node: Node, facts: Facts) -> None:
    for operand in node.inputs:
        _same_shape(operand.shape, node.output.shape, facts, "an operand")


def _elementwise(node: Node, facts: Facts) -> None:
    """An op on half-precision values may have float32 operands, which are numbers that must not be rounded."""
    _keeps_shape(node, facts)
    operands, result, typing = node.inputs, node.output, ELEMENTWISE[node.op].typing
    if node.op == "select":
        _same_type(operands[0], torch.bool, "its condition")
        operands = operands[1:]
    working = {dtypes.wide(operand.dtype) for operand in operands}
    _expect(len(working) == 1, "its operands differ in type")
    if typing is Typing.COMPARE:
        _same_type(result, torch.bool)
    else:
        _expect(dtypes.wide(result.dtype) in working, "its result differs in type from its operands")
        _expect(typing is not Typing.FLOAT or result.dtype.is_floating_point, "it takes only floats")


def _narrow(node: Node, facts: Facts) -> None:
    _keeps_shape(node, facts)
    _same_type(node.inputs[0], torch.float32, "its operand")
    _expect(node.output.dtype in dtypes.HALVES, "its result is not in half precision")


def _checked(node: Node, facts: Facts) -> None:
    _keeps_shape(node, facts)
    _same_type(node.output, node.inputs[0].dtype)
    _same_type(node.inputs[1], torch.bool, "its condition")


def _iota(node: Node, facts: Facts) -> None:
    _same_type(node.output, torch.int64)
    _expect(node.output.rank == 1, "its result does not have one dimension")


def _broadcast(node: Node, facts: Facts) -> None:
    (source,), result, steps = node.inputs, node.output, node.attrs["steps"]
    _same_type(result, source.dtype)
    _expect(len(steps) == source.rank == result.rank, "it does not have one step for each dimension")
    kept = [old if step == 1 else new for old, new, step in zip(source.shape, result.shape, steps)]
    _same_shape(result.shape, kept, facts)


def _reshape(node: Node, facts: Facts) -> None:
    _same_type(node.output, node.inputs[0].dtype)
    before, after = node.inputs[0].numel, node.output.numel
    _expect(before == after or facts.equal(before, after) is not False, "it changes the number of elements")


def _permute(node: Node, facts: Facts) -> None:
    (source,), axes = node.inputs, node.attrs["axes"]
    _same_type(node.output, source.dtype)
    _expect(sorted(axes) == list(range(source.rank)), "its axes are not a permutation")
    _same_shape(node.output.shape, tuple(source.shape[axis] for axis in axes), facts)


def _slice(node: Node, facts: Facts) -> None:
    """A window is a slice with one more dimension, which runs through each window."""
    (source,), result, axis = node.inputs, node.output, _axis(node)
    _same_type(result, source.dtype)
    _expect(result.rank == source.rank + (node.op == "window"), "its result has the wrong number of dimensions")
    _same_shape(result.shape[: source.rank], _with_size(source.shape, axis, result.shape[axis]), facts)


def _concat(node: Node, facts: Facts) -> None:
    result, axis = node.output, _axis(node)
    for piece in node.inputs:
        _same_type(piece, result.dtype, "a piece")
        _expect(piece.rank == result.rank, "a piece has the wrong number of dimensions")
        _same_shape(piece.shape, _with_size(result.shape, axis, piece.shape[axis]), facts, "a piece")
    total = sizes.total(piece.shape[axis] for piece in node.inputs)
    _same_shape(result.shape, _with_size(result.shape, axis, total), facts)


def _gather(node: Node, facts: Facts) -> None:
    (table, *indices), result, axes = node.inputs, node.output, node.attrs["axes"]
    _same_type(result, table.dtype)
    _expect(len(axes) == table.rank, "it does not say what each dimension of its table follows")
    _expect(all(axis is None or 0 <= axis < result.rank for axis in axes), "an axis is out of range")
    _expect(len(indices) == axes.count(None), "it does not have one index for each indexed dimension")
    for index in indices:
        _same_type(index, torch.int64, "an index")
        _same_shape(index.shape, result.shape, facts, "an index")


def _reduction(node: Node, facts: Facts) -> None:
    (source,), axes = node.inputs, node.attrs["axes"]
    _expect(node.attrs["kind"] in REDUCTIONS, "there is no such kind of reduction")
    _expect(axes and list(axes) == sorted({*axes} & {*range(source.rank)}), "its axes are not in range and in order")
    _same_type(source, dtypes.working(source.dtype), "its operand")
    _same_type(node.output, source.dtype)
    kept = tuple(size for axis, size in enumerate(source.shape) if node.op == "scan" or axis not in axes)
    _same_shape(node.output.shape, kept, facts)


def _user_scan(node: Node, facts: Facts) -> None:
    _keeps_shape(node, facts)
    _expect(
        tuple(each.dtype for each in node.inputs) == node.attrs["combiner"].types, "its terms are not its combiner's"
    )
    _same_type(node.output, node.inputs[node.attrs["part"]].dtype)


def _sort(node: Node, facts: Facts) -> None:
    (source,), (axis,), result = node.inputs, node.attrs["axes"], node.output
    _same_type(source, dtypes.working(source.dtype), "its operand")
    _same_type(result, torch.int64 if node.attrs["part"] else source.dtype)
    _same_shape(result.shape, _with_size(source.shape, axis, result.shape[axis]), facts)


def _reduce_scans(node: Node, facts: Facts) -> None:
    (source,) = node.inputs
    _expect(isinstance(source.shape[-1], int), "it cannot write out a dynamic number of terms")
    _same_type(node.output, source.dtype)
    _same_shape(node.output.shape, source.shape[:-1], facts)


def _grouped_contract(node: Node, facts: Facts) -> None:
    left, right, ends = node.inputs
    _same_type(right, left.dtype, "its second operand")
    _expect(ends.is_buffer and ends.strides == (1,), "its groups' ends are not a dense vector in memory")
    if node.attrs["ragged"] == "rows":
        _same_shape(right.shape, (*ends.shape, left.shape[1], right.shape[-1]), facts, "its second operand")
        _same_shape(node.output.shape, (left.shape[0], right.shape[-1]), facts)
    else:
        _same_shape(right.shape, (left.shape[1], right.shape[-1]), facts, "its second operand")
        _same_shape(node.output.shape, (*ends.shape, left.shape[0], right.shape[-1]), facts)


def _recurrence(node: Node, facts: Facts) -> None:
    (_, *others), states = node.inputs, node.attrs["states"]
    length, batch, width = others[-1].shape
    for position, operand in enumerate(others):
        _same_type(operand, node.output.dtype, "an operand")
        _same_shape(operand.shape, (batch, width) if position < states else (length, batch, width), facts, "an operand")
    results = len(node.attrs["cell"].results)
    _same_shape(node.output.shape, (sizes.add(length, 1), batch, sizes.mul(results, width)), facts)


def _contract(node: Node, facts: Facts) -> None:
    (left, right, *transformed), result = node.inputs, node.output
    _expect(len(transformed) <= ("strip" in node.attrs), "only strips of transformed weights may follow its operands")
    _same_type(right, left.dtype, "its second operand")
    _expect(result.dtype in (left.dtype, dtypes.working(left.dtype)), "its type does not follow from its operands'")
    _expect(left.rank == right.rank == result.rank >= 2, "it does not multiply matrices")
    _same_shape(left.shape[:-1], result.shape[:-1], facts, "without its last size, its first operand")
    _same_shape(right.shape, (*result.shape[:-2], left.shape[-1], result.shape[-1]), facts, "its second operand")


def _scatter(node: Node, facts: Facts) -> None:
    """Also an assignment that has a route."""
    (table, *indices, source), route, combine = node.inputs, node.attrs["route"], node.attrs.get("combine")
    _expect(combine in ("", "sum", "max", "min"), "there is no such way to combine")
    _expect(not combine or table.dtype.itemsize >= 4, "it combines in fewer than 32 bits")
    _same_type(source, table.dtype, "its source")
    _same_type(node.output, table.dtype)
    _same_shape(node.output.shape, table.shape, facts)
    shape, indexed = source.shape, 0
    for op, read, operand, attrs in route:
        _same_shape(read, shape, facts, "a step of its route")
        shape = operand
        indexed += dict(attrs)["axes"].count(None) if op == "gather" else 0
    _same_shape(shape, table.shape, facts, "the end of its route")
    _expect(len(indices) == indexed, "it does not have one index for each indexed dimension")


# Ops that touch memory


def _store(node: Node, facts: Facts) -> None:
    _keeps_shape(node, facts)
    _same_type(node.output, node.inputs[0].dtype)
    _expect(node.output.strides is not None and node.output.base is None, "its result is not new, dense memory")


def _assign(node: Node, facts: Facts) -> None:
    target = node.inputs[0]
    _expect(target.is_buffer, "it overwrites a pure value")
    _expect(node.output.memory is target.memory, "its result is not the memory that it overwrites")
    if "route" in node.attrs:
        _scatter(node, facts)
    else:
        _expect(len(node.inputs) == 2, "it has indices but no route")
        _same_type(node.inputs[1], target.dtype, "its source")
        _keeps_shape(node, facts)


def _view(node: Node, facts: Facts) -> None:
    _expect(all(operand.is_buffer for operand in node.inputs), "it views a pure value")
    _expect(node.output.memory is node.inputs[0].memory, "its result is not the memory that it views")
    if len(node.inputs) > 1:
        _expect(node.attrs["offset"] == 0, "it has several operands, and so cannot have an offset")
        _same_shape(node.output.shape, node.inputs[0].shape, facts)


def _call(node: Node, facts: Facts) -> None:
    _expect(all(operand.is_buffer for operand in node.inputs), "an operand is a pure value, and must be stored first")
    named = [
        leaf.position for leaf in leaves((node.attrs["args"], node.attrs["kwargs"])) if isinstance(leaf, OperandRef)
    ]
    positions = (*named, *node.attrs["writes"])
    _expect(all(position < len(node.inputs) for position in positions), "it names an operand that it does not have")
    _expect(len(node.attrs["paths"]) == len(node.outputs), "it does not have one path for each result")


def _attention(node: Node, facts: Facts) -> None:
    _expect(all(operand.is_buffer for operand in node.inputs), "an operand is a pure value, and must be stored first")
    written = tuple(anchor.output for anchor in node.attrs["body"].anchors)
    _expect(written == node.outputs, "its results are not those that its body writes")


def _nothing_more(node: Node, facts: Facts) -> None:
    pass


class _Signature(NamedTuple):
    check: Callable[[Node, Facts], None]
    operands: int
    attributes: tuple[str, ...] = ()
    takes_more: bool = False  # operands
    results: int | None = 1  # None for any number


_OF_A_CALL = ("op", "args", "kwargs", "paths", "others", "ordered", "barrier", "binds", "writes", "keeps", "blocks")
_SIGNATURES = {
    "cast": _Signature(_keeps_shape, 1),
    "narrow": _Signature(_narrow, 1),
    "checked": _Signature(_checked, 2, ("failure",)),
    "full": _Signature(_nothing_more, 0, ("value",)),
    "iota": _Signature(_iota, 0),
    "broadcast": _Signature(_broadcast, 1, ("steps",)),
    "reshape": _Signature(_reshape, 1),
    "permute": _Signature(_permute, 1, ("axes",)),
    "slice": _Signature(_slice, 1, ("axis", "start", "step")),
    "window": _Signature(_slice, 1, ("axis", "step", "dilation")),
    "concat": _Signature(_concat, 2, ("axis",), takes_more=True),
    "gather": _Signature(_gather, 1, ("axes", "failure"), takes_more=True),
    "reduce": _Signature(_reduction, 1, ("kind", "axes")),
    "scan": _Signature(_reduction, 1, ("kind", "axes")),
    "user_scan": _Signature(_user_scan, 1, ("combiner", "axes", "part"), takes_more=True),
    "sort": _Signature(_sort, 1, ("kind", "descending", "most", "axes", "part")),
    "reduce_scans": _Signature(_reduce_scans, 1, ("kind", "axes")),
    "grouped_contract": _Signature(_grouped_contract, 3, ("ragged", "tf32", "failure")),
    "recurrence": _Signature(_recurrence, 3, ("cell", "sums", "states", "reverse", "tf32"), takes_more=True),
    "contract": _Signature(_contract, 2, ("tf32",), takes_more=True),
    "scatter": _Signature(_scatter, 2, ("route", "combine"), takes_more=True),
    "store": _Signature(_store, 1),
    "assign": _Signature(_assign, 2, takes_more=True),
    "view": _Signature(_view, 1, ("offset",), takes_more=True),
    "call": _Signature(_call, 0, _OF_A_CALL, takes_more=True, results=None),
    "attention": _Signature(_attention, 0, ("body", "can_fail"), takes_more=True, results=None),
    "require": _Signature(_nothing_more, 0, ("condition", "message", "shown"), results=0),
}
