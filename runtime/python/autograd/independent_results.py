"""Let results that share no work each have a `backward()` of their own, as in `return x.sin(), y.cos()`.

Autograd frees all that a node has saved once the node has run, and a compiled graph is one node. So each result passes
through a small node of its own, a keeper. When a backward pass is about to free the saved tensors, each result that
eager could still differentiate moves the ones that it needs to its keeper. They then live as long as in eager: until
that result has had its own backward pass, or has been dropped.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from fuser.runtime.python.autograd.gradients import Gradients
from fuser.torch_private import running

_FREED = (
    "Trying to backward through the graph a second time, after the tensors that it saved have been freed. "
    "Specify retain_graph=True in the first call"
)
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"


class _Keepers:
    """Those of one call. The graph's node holds this, so it holds them weakly. Masks have a bit for each result."""

    def __init__(self, plan: Gradients) -> None:
        self.plan = plan
        self.nodes: list[weakref.ref[Any]] = []
        self.task, self.given = -1, 0  # the latest backward pass, and the results that have gradients in it
        self.spent = 0  # the results that can have no further backward pass
        self.freed_in = -1  # the last pass that freed saved tensors
        self.layouts: list[Any] | None = None  # of the saved tensors, once the graph's node has lost them

    def note_given(self, bit: int) -> None:
        if self.spent >> bit & 1:
            raise RuntimeError(_FREED)
        task = running.backward_task()
        self.task, self.given = task, (self.given if task == self.task else 0) | 1 << bit

    def hand_over(self, saved: Sequence[Any]) -> None:
        """The present pass is about to free `saved`."""
        self.freed_in, has_survivors = running.backward_task(), False
        unread = ~functools.reduce(operator.or_, self.plan.needs)  # Only a higher derivative reads these.
        for bit, reference in enumerate(self.nodes):
            if self.plan.shares[bit] & self.given:
                self.spent |= 1 << bit
            if (keeper := reference()) is None:
                continue
            if self.spent >> bit & 1:
                keeper.kept = {}
                continue
            has_survivors = True
            if self.layouts is None:
                wanted = self.plan.needs[bit] | unread
                needed = ((i, t) for i, t in enumerate(saved) if wanted >> i & 1 and t is not None)
                keeper.kept = {i: (t.detach(), running.version_of(t)) for i, t in needed}
        if has_survivors and self.layouts is None:
            self.layouts = [None if t is None else _layout_of(t) for t in saved]

    def gathered(self) -> tuple[Any, ...]:
        """A program checks the sizes of all that was saved, so it gets fresh memory for what it will not read."""
        assert self.layouts is not None
        found = {}
        for bit, reference in enumerate(self.nodes):
            for position, (tensor, version) in getattr(reference(), "kept", {}).items():
                if running.version_of(tensor) == version:
                    found[position] = tensor
                elif self.given >> bit & 1 and self.plan.needs[bit] >> position & 1:
                    raise RuntimeError(_MODIFIED)
        return tuple(found[i] if i in found else _placeholder(layout) for i, layout in enumerate(self.layouts))


def _layout_of(tensor: torch.Tensor) -> Any:
    """A sparse tensor has no strides, and is kept as it is."""
    if tensor.layout != torch.strided:
        return tensor.detach()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _placeholder(layout: Any) -> Any:
    if not isinstance(layout, tuple):
        return layout
    shape, strides, dtype, device = layout
    made = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    vars(made)["is_a_placeholder"] = True
    return made


def placeholders_in(saved: Sequence[Any]) -> list[int]:
    """The positions of those that an earlier backward pass has freed. Their memory is uninitialised."""
    return [position for position, each in enumerate(saved) if hasattr(each, "is_a_placeholder")]


class FuserKeeper(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keepers: _Keepers, result: torch.Tensor) -> torch.Tensor:
        ctx.keepers, ctx.bit = keepers, len(keepers.nodes)
        keepers.nodes.append(weakref.ref(ctx))
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        if gradient is not None:
            ctx.keepers.note_given(ctx.bit)
        return None, gradient


def add_keepers(plan: Gradients, node: Any, results: list[Any]) -> None:
    """`node` is the graph's. Its `results` are replaced."""
    node.keepers = _Keepers(plan)
    for position in plan.of_results:
        results[position] = FuserKeeper.apply(node.keepers, results[position])


def saved_tensors(node: Any, unpacked: tuple[Any, ...] | None) -> tuple[Any, ...]:
    """What the graph's node has saved. `unpacked` is given if this pass has asked already."""
    keepers: _Keepers | None = getattr(node, "keepers", None)
    is_new_pass = keepers is not None and keepers.freed_in != running.backward_task()
    if unpacked is None:
        has_lost_them = keepers and is_new_pass and keepers.layouts is not None
        unpacked = keepers.gathered() if keepers and has_lost_them else super(type(node), node).saved_tensors
    if keepers and is_new_pass and running.backward_node() is node and not running.keeps_graph():
        keepers.hand_over(unpacked)
    return unpacked
