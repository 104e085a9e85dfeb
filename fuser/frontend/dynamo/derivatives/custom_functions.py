"""Keep the user's own backward functions differentiable while a higher derivative is traced, or refuse them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.sources import users_line
from fuser.aten.user_scans import SCAN
from fuser.frontend.dynamo.derivatives.hidden_modes import hidden_in
from fuser.frontend.dynamo.derivatives.subject import refusal
from fuser.graph.ir import leaves
from fuser.torch_private import fakes, retracing, running


class EagerInterpreter(fx.Interpreter):
    """Runs Dynamo's graph so that autograd records what it would have for the user's code.

    A checkpoint only decides what is saved, so its block is simply run.
    """

    def __init__(self, module: fx.GraphModule, is_backward: bool = False) -> None:
        super().__init__(module)
        self.is_backward, self.extra_traceback = is_backward, False

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = target.name() if isinstance(target, fakes.HigherOrderOperator) else ""
        if name == "tag_activation_checkpoint":
            return EagerInterpreter(args[0], self.is_backward).run(*args[1:])
        if name == "autograd_function_apply":
            return _UsersFunction.apply(kwargs, *args)
        if self.is_backward and target is retracing.SET_GRAD_MODE:  # Dynamo has traced it as for a first derivative.
            return None
        return target(*args, **kwargs)


class _UsersFunction(torch.autograd.Function):
    """PyTorch's own stand-in for a traced `autograd.Function` hides from autograd what it saves."""

    @staticmethod
    def forward(ctx: Any, notes: Any, forward: fx.GraphModule, backward: fx.GraphModule, *args: Any) -> Any:
        results, saved = EagerInterpreter(forward).run(*args)
        ctx.block, ctx.others = backward, {i: each for i, each in enumerate(saved) if not torch.is_tensor(each)}
        ctx.save_for_backward(*(None if i in ctx.others else each for i, each in enumerate(saved)))
        ctx.mark_dirty(*(results[i] for i in notes.get("dirty_idx", ())))
        ctx.mark_non_differentiable(*(results[i] for i in notes["non_differentiable_idx"]))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        for node in ctx.block.graph.nodes:
            if retracing.is_once_differentiable(node):
                raise refusal(f"a function's backward is marked with @once_differentiable, at {users_line(node)}")
            is_arithmetic = node.op.startswith("call_") and node.target is not retracing.SET_GRAD_MODE
            if is_arithmetic and (reason := hidden_in(node)):
                raise refusal(f"a function's backward {reason}, at {users_line(node)}")
        saved = [ctx.others.get(i, each) for i, each in enumerate(ctx.saved_tensors)]
        return None, None, None, *leaves(EagerInterpreter(ctx.block, is_backward=True).run(*gradients, *saved))


class NoConstantsMode(fakes.TorchDispatchMode):
    """Refuses what a backward function computes with autograd switched off, since no traced graph would show that."""

    supports_higher_order_operators = True

    def __init__(self, mark: Any) -> None:
        super().__init__()
        self.harmless = mark, torch.ops.aten.detach.default, SCAN  # That one's own autograd function has run first.

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if isinstance(op, fakes.HigherOrderOperator):
            raise refusal(f"it goes through the op {op.name()}")
        result = op(*args, **(kwargs or {}))
        if not torch.is_grad_enabled() and op not in self.harmless and any(map(torch.is_tensor, leaves(result))):
            raise refusal(f"{running.backward_node().name()} computes {op} under torch.no_grad or @once_differentiable")
        return result
