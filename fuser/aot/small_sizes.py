"""Find whether a model takes another path for a size of 0 or 1.

`torch.export` answers the model's questions as if every dynamic size were at least 2, and keeps no guard. Often the
other path is only a short cut, so to refuse those sizes would be too strict. Both are run there, and compared.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fuser.aot import assignments
from fuser.aot.torch_private import pytree
from fuser.frontend.torch_private.fakes import FakeTensor, example_in, expression_of

Change = Callable[[torch.Tensor], torch.Tensor]  # It gives a copy.


@contextlib.contextmanager
def noting_questions() -> Iterator[list[sympy.Basic]]:
    """Collects what was found true of sizes, when code that is not PyTorch's own asked."""
    asked: list[sympy.Basic] = []

    def noting(truth: Callable[[Any], bool]) -> Callable[[Any], bool]:
        def ask(value: Any) -> bool:
            answer = truth(value)
            if not sys._getframe(1).f_code.co_filename.startswith(f"{torch.__path__[0]}/"):
                question = expression_of(value != 0 if isinstance(value, torch.SymInt) else value)[0]
                asked.append(question if answer else sympy.Not(question))
            return answer

        return ask

    with contextlib.ExitStack() as patches:
        for kind in (torch.SymBool, torch.SymInt):
            patches.enter_context(mock.patch.object(kind, "__bool__", noting(kind.__bool__)))
        yield asked


class Trial:
    """A model with its example, and what was exported from them."""

    def __init__(self, module: torch.nn.Module, arguments: Any, program: ExportedProgram) -> None:
        self.module, self.program = module, program
        self.leaves, self.structure = pytree.tree_flatten(arguments)
        self.specs = program.graph_signature.input_specs
        nodes = program.graph.find_nodes(op="placeholder")
        self.traced = [
            node.meta.get("val") for node, spec in zip(nodes, self.specs) if spec.kind == InputKind.USER_INPUT
        ]

    def differs(self, sizes: Mapping[sympy.Symbol, int], state: Sequence[torch.Tensor]) -> bool:
        """`state` is what the model writes; it is put back. Zeros, in it or in the example, could hide a difference."""
        return any(self._differs(sizes, state, change) for change in (torch.clone, _stirred))

    def _differs(self, sizes: Mapping[sympy.Symbol, int], state: Sequence[torch.Tensor], change: Change) -> bool:
        """A model that fails at these sizes tells nothing."""
        weights: Mapping[Any, Any] = self.program.state_dict | self.program.constants

        def model(leaves: list[Any]) -> Any:
            args, kwargs = self.structure.unflatten(leaves)
            with assignments.as_writes(self.module, ""), warnings.catch_warnings(action="ignore"):
                buffers = dict(self.module.named_buffers())  # so that one which it assigns to is put back too
                return torch.func.functional_call(self.module, buffers, args, kwargs)

        def exported(leaves: list[Any]) -> Any:
            given = iter(leaves)
            inputs = (next(given) if each.kind == InputKind.USER_INPUT else weights[each.target] for each in self.specs)
            return self.program.graph_module(*inputs)

        def outcome(run: Callable[[list[Any]], Any]) -> list[Any]:
            leaves = [_cut(*pair, sizes, change) for pair in zip(self.leaves, self.traced)]
            before = [each.clone() for each in state]
            try:
                for each in state:
                    each.copy_(change(each))
                with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
                    results = [*pytree.tree_leaves(run(leaves)), *leaves, *state]
                return [each.clone() if isinstance(each, torch.Tensor) else each for each in results]
            finally:
                for each, old in zip(state, before):
                    each.copy_(old)

        try:
            with torch.no_grad():
                wanted, got = outcome(model), outcome(exported)
        except Exception:
            return False
        return len(wanted) != len(got) or not all(map(_agree, wanted, got))


def trial_of(module: torch.nn.Module, arguments: Any, program: ExportedProgram) -> Trial | None:
    """None if the weights or the example have no data."""
    every = *program.state_dict.values(), *program.constants.values(), *pytree.tree_leaves(arguments)
    lacks_data = any(isinstance(each, FakeTensor) or getattr(each, "is_meta", False) for each in every)
    return None if lacks_data else Trial(module, arguments, program)


def _stirred(x: torch.Tensor) -> torch.Tensor:
    if not x.is_floating_point():
        return x.clone()
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0), device="cpu") + 0.5
    return (x.double() + noise.to(x.device)).to(x.dtype)


def _cut(example: Any, traced: Any, sizes: Mapping[sympy.Symbol, int], change: Change) -> Any:
    def wanted(theirs: Any, usual: Any) -> Any:
        if not isinstance(theirs, torch.SymInt):
            return usual
        expression, environment = expression_of(theirs)
        return int(expression.subs({s: sizes.get(s, example_in(environment, s)) for s in expression.free_symbols}))

    if not isinstance(example, torch.Tensor):
        return wanted(traced, example)
    return change(example[tuple(slice(wanted(each, None)) for each in traced.shape)])


def _agree(a: Any, b: Any) -> bool:
    """But for rounding, which a short cut may do in another order."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and bool(a == b)
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not a.numel() or not a.is_floating_point():
        return a.dtype == b.dtype and torch.equal(a, b)
    slack = torch.finfo(a.dtype).eps ** 0.5 * a.double().nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(a.double(), b.double(), rtol=0, atol=slack, equal_nan=True)
