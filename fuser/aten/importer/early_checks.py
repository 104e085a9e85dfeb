"""Decide which ops have their indices checked by a kernel of their own, at the place where the program has them.

A kernel checks an index only as it reads or writes through it. That is not enough in two cases:

- Part of the result is never used, as in `table[index][:1]`. Eager would still fail on a bad `index[1]`.
- On the CPU an argument is written before the index is read. The caller can catch the error, and would see that write.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.rules import rule_for
from fuser.graph.calls import add_barrier
from fuser.graph.checks import ValueCheck, checks_of
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Node, Value
from fuser.torch_private import operators
from fuser.torch_private.fakes import OpOverload

# The ops whose indices or divisors are the user's. Others, such as interpolation, compute theirs and cannot fail.
CHECKS = re.compile(
    r"(embedding|gather|take|put|index(_select|_put|_add|_copy|_fill|_reduce)?|scatter(_add|_reduce)?|masked_scatter"
    r"|nll_loss(2d)?_forward|div|floor_divide|remainder|fmod)"
)
_MAY_SKIP_ELEMENTS = re.compile(
    r"slice|select|split|unbind|narrow|diagonal|unfold|im2col|index|gather|embedding|take|scatter|put|^copy$|[^o]_copy$|fill$"
    r"|_like|^new_|^sym_|^zero|pool|pad|upsample|nll_loss"
)
_WRITES_PART = re.compile(r"scatter|put|index_(add|copy|fill|reduce)")


def _name(node: fx.Node) -> str:
    return operators.names_of(node.target)[0] if isinstance(node.target, OpOverload) else ""


def _is_backward(node: fx.Node) -> bool:
    """A final `copy_` into an input does not count: it has backward's tag even in a graph with no backward."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward") and _name(node) != "copy_"


def can_fail(node: fx.Node) -> bool:
    """Whether the op checks the user's data. Such an op is kept even if nothing uses its result."""
    if (name := _name(node)) in ("_linalg_check_errors", "_assert_async"):
        return True
    if not CHECKS.fullmatch(name) or _is_backward(node):
        return False
    types = {getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes}
    if name in ("div", "floor_divide", "remainder", "fmod"):
        return not getattr(node.meta.get("val"), "dtype", torch.float32).is_floating_point
    return name != "index" or types.isdisjoint((torch.bool, torch.uint8))


class EarlyChecks:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.emitted: set[Value] = set()

    def add(self, b: Emitter, node: fx.Node, first: int, uses_triton: bool) -> None:
        """`node` has become the primitives from position `first` on."""
        if not can_fail(node) or not (checks := [check for made in b.graph.nodes[first:] for check in checks_of(made)]):
            return
        if node not in self.wholly_used or (not uses_triton and self.must_precede_a_write(node, checks)):
            # A scatter that came before its check could not write an argument in place, and would copy it twice.
            scattering = _take_out_scatters(b.graph.nodes, first, [check.value for check in checks])
            for check in checks:
                self.emit(b, check)
            b.graph.nodes += scattering

    def must_precede_a_write(self, node: fx.Node, checks: Sequence[ValueCheck]) -> bool:
        """Whether an argument could be written before the check fails.

        It cannot by a scatter with a single index, which writes nothing if that is bad. Nor can it by a scatter that
        needs this op's result, which runs after the check anyway.
        """
        if node in self.partial_writes:
            return any(each.value.numel != 1 for each in checks)
        following = next((each for each in self.partial_writes if node < each), None)
        return following is not None and not _feeds(node, following)

    def emit(self, b: Emitter, check: ValueCheck) -> None:
        value, size, failure = check
        if size is None:
            passed = b.checked(b.cast(value, torch.int32), value, failure)
        else:
            passed = b.gather(b.full([size], 1, torch.int32, value.device), [value], value.shape, failure)
        all_passed = b.cast(b.reduce("min", passed, range(passed.rank)), torch.bool)
        if all_passed not in self.emitted:
            self.emitted.add(all_passed)
            add_barrier(b, all_passed)

    @functools.cached_property
    def partial_writes(self) -> dict[fx.Node, None]:
        """The scatters that may be done in an argument's own memory, in order."""
        found: set[fx.Node] = set()
        copies = self.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        pending: list[Any] = [each.args[1] for each in copies]
        while pending:
            if isinstance(node := pending.pop(), fx.Node) and node not in found and _WRITES_PART.search(_name(node)):
                found.add(node)
                pending += node.args[: 2 if _name(node) in ("slice_scatter", "select_scatter") else 1]
        return dict.fromkeys(sorted(found))

    @functools.cached_property
    def wholly_used(self) -> set[fx.Node]:
        """The nodes of which every element is surely computed."""
        found = set(self.partial_writes)
        for node in reversed(self.graph.nodes):
            users = [each for each in node.users if not _is_backward(each) and each in found]
            if node.op == "output" or any(_reads_all(user, node, found) for user in users) or _is_a_call(node):
                found.add(node)
        return found


def _take_out_scatters(nodes: list[Node], first: int, needed: Sequence[Value]) -> list[Node]:
    """Remove the scatters from `first` on, and what depends on them, unless that includes a `needed` value."""
    taken: dict[Node, None] = {}
    for node in nodes[first:]:
        if node.op == "scatter" or any(operand.node in taken for operand in node.inputs):
            taken[node] = None
    if any(value.node in taken for value in needed):
        return []
    nodes[first:] = [node for node in nodes[first:] if node not in taken]
    return list(taken)


def _is_a_call(node: fx.Node) -> bool:
    """Whether it runs unfused, so that its operands are computed whole."""
    name = _name(node)
    return bool(name) and not name.startswith("sym_") and rule_for(*operators.names_of(node.target)) is None


def _reads_all(user: fx.Node, operand: fx.Node, wholly_used: set[fx.Node]) -> bool:
    name = _name(user)
    result: Any = user.meta.get("val")
    if not _MAY_SKIP_ELEMENTS.search(name) or user.args[:1] != (operand,) or _is_a_call(user):
        return True
    if isinstance(result, tuple | list) and ("split" in name or "unbind" in name):
        pieces = {each.args[1] for each in user.users if each.target is operator.getitem and each in wholly_used}
        return len(pieces) == len(result)
    is_kept_in_memory = bool(_WRITES_PART.search(name)) and name not in ("slice_scatter", "select_scatter")
    return is_kept_in_memory or (name == "slice" and str(result.shape) == str(operand.meta["val"].shape))


def _feeds(node: fx.Node, later: fx.Node) -> bool:
    pending, seen = [later], {later}
    while pending:
        new = {each for each in pending.pop().all_input_nodes if each not in seen and not each < node}
        pending += new
        seen |= new
    return node in seen
