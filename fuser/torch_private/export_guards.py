"""Decide which questions about sizes leave a guard while a model is exported.

Each guard narrows the sizes that a trace serves, so fewer guards mean fewer traces. An op often asks about a size only
to choose between two ways that give the same result, and such a question needs no guard.
"""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental import symbolic_shapes

_TORCH = torch.__path__[0] + os.sep
_PLUMBING = tuple(_TORCH + each for each in ("__init__.py", "fx/experimental/sym", "fx/experimental/recording.py"))


def _asker(frame: FrameType | None) -> str:
    """Who asks about a size: the "model", an op's "check" of its operands, or an "op" that chooses how to work."""
    is_a_truth_test = False
    while frame and frame.f_code.co_filename.startswith((*_PLUMBING, __file__)):
        if frame.f_code.co_name == "expect_true":
            return "check"
        is_a_truth_test |= frame.f_code.co_name == "__bool__"
        frame = frame.f_back
    file = frame.f_code.co_filename if frame else ""
    folder = os.path.dirname(file.removeprefix(_TORCH)) if file.startswith(_TORCH) else ""
    if folder.startswith("_dynamo/variables"):  # Dynamo is tracing a branch of `torch.cond`, which is the model's code.
        return "model"
    return "model" if is_a_truth_test and not folder.startswith(("_", "fx", "utils", "export")) else "op"


def _recorded_op(frame: FrameType | None) -> fx.Node | None:
    """The node of the op that is being put in the graph, if there is one.

    Its frame must not be kept. While that holds the result, `zeros_like` and its kin return an untraced copy of it.
    """
    while frame and frame.f_code.co_name != "proxy_call":
        frame = frame.f_back
    return next(iter(reversed(frame.f_locals["proxy_mode"].tracer.graph.nodes))) if frame else None


def picks_a_layout(guard: sympy.Basic) -> bool:
    """PyTorch asks whether a size is 0 or 1 to take a short cut, and the long way serves those sizes too."""
    if not (isinstance(guard, sympy.Ne) and guard.rhs in (0, 1)):
        return False
    has_remainder = any(type(each).__name__.endswith("Mod") for each in sympy.preorder_traversal(guard))
    terms = sympy.Add.make_args(guard.lhs)
    return not has_remainder and not any(each.free_symbols and each.could_extract_minus_sign() for each in terms)


class ExportShapeEnv(symbolic_shapes.ShapeEnv):
    """PyTorch's record of symbols and guards, less the guards whose answers cannot change a result."""

    def __init__(self) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False, tracked_fakes=[], trace_asserts=True)
        self.ops_are_kept_whole = False
        self.models_answers: list[sympy.Basic] = []
        # For a trace that fails: the last answer, and those that the last op was given with no guard.
        self.last_answer: sympy.Basic = sympy.true
        self.unguarded: list[sympy.Basic] = []
        self._last_op: fx.Node | None = None

    def evaluate_expr(self, orig_expr: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_question = isinstance(hint, bool) and bool(orig_expr.free_symbols)
        if not is_question or self._needs_a_guard(
            orig_expr if hint else sympy.Not(orig_expr), hint is kwargs.get("fallback_value")
        ):
            return super().evaluate_expr(orig_expr, hint, *args, **kwargs)
        with self.suppress_guards():
            return super().evaluate_expr(orig_expr, hint, *args, **kwargs)

    def _needs_a_guard(self, answer: sympy.Basic, is_general: bool) -> bool:
        """`is_general`: it is the answer that PyTorch takes for any size that it cannot know."""
        self.last_answer, asker = answer, _asker(sys._getframe(1))
        if asker == "model":
            self.models_answers.append(answer)
        if asker != "op":
            return True
        if is_general or picks_a_layout(answer):
            return False
        if not (op := self.ops_are_kept_whole and _recorded_op(sys._getframe(1))):
            return True
        self.unguarded, self._last_op = [*(self.unguarded if op is self._last_op else ()), answer], op
        return False

    def create_unspecified_symint_and_symbol(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = isinstance(value, torch.SymInt)
        return value if is_ours else super().create_unspecified_symint_and_symbol(value, *args, **kwargs)

    def produce_guards(self, *args: Any, **kwargs: Any) -> list[str]:
        """`torch.export` would refuse a guard that does not hold for the whole of a range."""
        self.dim_constraints = symbolic_shapes.DimConstraints({}, {}, set(), {})
        return []
