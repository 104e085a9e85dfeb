"""Let autograd see the gradient of a result that the graph also uses, as in `h = f(x); return h, g(h)`.

A hook on `h`, `h.retain_grad()` and `torch.autograd.grad(loss, h)` all expect the part that comes through `g`, which
one autograd node for the whole graph would keep to itself. So the results are put in levels, each above those that it
is computed from. The graph's own node gives the lowest. Each other level passes through a relay node, which autograd
takes to depend on the level below.

Usually a relay only hands its gradients to the graph's node, which runs one fused backward program. If someone is
watching a result of the level below, the relay also computes that result's share. Autograd adds the rest and runs the
hooks, and the last program goes on from that complete gradient.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.runtime.errors import AutogradError
from fuser.runtime.python.autograd import independent_results
from fuser.runtime.python.autograd.gradients import Backward, Gradients, is_plain_backward, run_backward
from fuser.torch_private import running

SavedBy = Callable[[Any], list[Any]]  # From the graph's node, the arguments that backward takes before the gradients.


class _Pass:
    """One run of autograd through one call's nodes."""

    def __init__(self, watched: int, results: int) -> None:
        self.task, self.watched = running.backward_task(), watched
        self.complete = 0  # the watched results whose share has been handed to autograd
        self.gradients: list[Any] = [None] * results
        self.saved: tuple[Any, ...] | None = None  # once a relay has unpacked them


class _Call:
    """What one call's relays share. It holds no relay and no result, so it makes no cycle and keeps no memory."""

    def __init__(self, plan: Gradients, backward: Backward, saved_by: SavedBy, node: Any) -> None:
        self.plan, self.backward, self.saved_by, self.node = plan, backward, saved_by, node
        self.hooks = running.hooks_made()
        self.inner: list[tuple[int, weakref.ref[torch.Tensor], tuple[int, int]]] = []

    def watched(self) -> int:
        """A bit for each inner result whose gradient someone may look at.

        A hook outlives its tensor, so a result that has been dropped counts if any hook was registered since the call.
        """
        asked, found = running.edges_asked_for(), 0
        for bit, reference, edge in self.inner:
            result = reference()
            is_hooked = self.hooks != running.hooks_made() if result is None else running.is_hooked(result)
            found |= (is_hooked or edge in asked) << bit
        return found

    def present_pass(self) -> _Pass:
        found = getattr(self.node, "relayed", None)
        if found is None or found.task != running.backward_task():
            found = self.node.relayed = _Pass(self.watched(), len(self.plan.of_results))
        return found


class FuserRelay(torch.autograd.Function):
    """It returns one level's results unchanged. It takes the level below too, only so that it runs before that."""

    @staticmethod
    def forward(ctx: Any, call: _Call, level: int, *results: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.call, ctx.level = call, level
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in results[: len(call.plan.levels[level])])

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        call, present = ctx.call, ctx.call.present_pass()
        below = call.plan.levels[ctx.level - 1]
        shares = _shares(call, present, ctx.level, given) if present.watched else {}
        return None, None, *given, *map(shares.get, below)


def _shares(call: _Call, present: _Pass, level: int, given: Sequence[Any]) -> dict[int, Any]:
    """What the levels from this one up add to the gradients of the watched results just below."""
    for bit, gradient in zip(call.plan.levels[level], given):
        present.gradients[bit] = gradient
    bits = [bit for bit in call.plan.levels[level - 1] if present.watched >> bit & 1]
    if not bits or all(each is None for each in present.gradients):
        return {}
    if not is_plain_backward(present.gradients):
        raise AutogradError(
            "fuser cannot show the gradient of a result that the compiled code also uses, in a backward pass with "
            "create_graph=True, a batch or tangents. Compile the code before and after that result separately"
        )
    wanted = sum(1 << bit for bit in bits)
    if present.saved is None:  # Detached, since a saved result would lead back to the node that holds this pass.
        present.saved = tuple(t.detach() if t is not None and t.grad_fn else t for t in call.node.saved_tensors)
        share_saved_tensors(call.node)
    shares = run_backward(call.backward, call.saved_by(call.node), list(present.gradients), present.complete, wanted)
    present.complete |= wanted
    return dict(zip(bits, shares, strict=True))


def share_saved_tensors(node: Any) -> None:
    """Each graph's nodes have a class of their own, whose `saved_tensors` this replaces."""
    if "saved_tensors" not in vars(type(node)):
        running.read_saved_through(node, _saved_tensors)


def _saved_tensors(node: Any) -> tuple[Any, ...]:
    """Under a checkpoint, saved tensors can be unpacked only once in a pass. So its programs share the result."""
    found = getattr(node, "relayed", None)
    is_unpacked = found and found.saved is not None and found.task == running.backward_task()
    return independent_results.saved_tensors(node, found.saved if found and is_unpacked else None)


def add_relays(plan: Gradients, backward: Backward, saved_by: SavedBy, node: Any, results: list[Any]) -> None:
    """`node` is the graph's. Those of its `results` that are above the lowest level are replaced."""
    made, call = list(results), _Call(plan, backward, saved_by, node)
    below = [made[plan.of_results[bit]] for bit in plan.levels[0]]
    for level in range(1, len(plan.levels)):
        for bit, result in zip(plan.levels[level - 1], below):
            call.inner.append((bit, weakref.ref(result), (id(result.grad_fn), result.output_nr)))
        positions = [plan.of_results[bit] for bit in plan.levels[level]]
        below = FuserRelay.apply(call, level, *(made[position] for position in positions), *below)
        for position, result in zip(positions, below):
            results[position] = result


def take_complete(node: Any) -> int:
    """In the backward pass of the graph's node: the results whose gradients already count their uses inside."""
    found = vars(node).pop("relayed", None)
    return found.complete if found and found.task == running.backward_task() else 0
