"""Have backward draw the same random numbers as forward did inside a branch or a loop.

PyTorch differentiates a block by running it again, and that would draw a new dropout mask. So where gradients are
needed, a block is given a seed as one more operand, and its draws become plain functions of that seed. A loop's rounds
each get their own.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fuser.aten.importer.sources import users_line
from fuser.frontend.dynamo.corrections.seeded_draws import SeededDraws, mixed, random_bits
from fuser.frontend.dynamo.describing.graphs import fetched
from fuser.frontend.dynamo.nodes import example_of
from fuser.frontend.dynamo.regions import Region
from fuser.graph.calls import draws
from fuser.graph.ir import leaves
from fuser.runtime.errors import UnsupportedError
from fuser.torch_private.fakes import HigherOrderOperator

_MAY_DRAW = re.compile("dropout|^rand|bernoulli|^normal_|^uniform_|^exponential_|gumbel|multi_head_attention_forward")


def with_a_seed(node: fx.Node) -> Region | None:
    """For a node of Dynamo's graph: a branch or a loop that draws random numbers and needs a gradient."""
    tensors = [each for each in leaves(example_of(node)) if isinstance(each, Tensor)]
    if not (_is_a_block_op(node.target) and not node.kwargs and _may_draw(node)):
        return None
    if not any(getattr(example_of(each), "requires_grad", False) for each in node.all_input_nodes):
        return None
    if getattr(node.target, "__name__", "") == "scan" and not any(_is_a_block_op(x.target) for x in _inside(node)):
        return None  # Unlike the others, `scan` saves what it drew and does not run its body again.

    def seeded(*args: Any) -> tuple[Any]:
        return (_call(node.target, torch.randint(1 << 62, (), device=tensors[0].device), *args),)

    return Region([node], [node], seeded, node.args)


def refuse_new_draws(node: fx.Node) -> None:
    """For a node of a backward graph. A random op that is still inside a block is one that no seed replaced."""
    if isinstance(node.target, HigherOrderOperator) and node.target.name().startswith(tuple(_CALLS)):
        for inner in _inside(node):
            if hasattr(inner.target, "tags") and draws(inner.target, inner.args, inner.kwargs):
                raise UnsupportedError(
                    f"fuser cannot differentiate {node.target.name()} with the random op {inner.target} inside, at "
                    f"{users_line(inner) or users_line(node)}: backward would draw other numbers than forward did. "
                    "Draw them outside, and pass them in as an operand"
                )


def _is_a_block_op(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) and target.name() in _CALLS


def _inside(node: fx.Node) -> list[fx.Node]:
    """The nodes of its blocks, at any depth."""
    blocks = (fetched(each) for each in node.all_input_nodes if each.op == "get_attr")
    nodes = [inner for block in blocks if isinstance(block, fx.GraphModule) for inner in block.graph.nodes]
    return [*nodes, *itertools.chain.from_iterable(map(_inside, nodes))]


def _may_draw(node: fx.Node) -> bool:
    calls = (each for each in (node, *_inside(node)) if each.op in ("call_function", "call_method"))
    return any(_MAY_DRAW.search(getattr(each.target, "__name__", str(each.target))) for each in calls)


# Running a block, while it is traced


def _call(op: Any, seed: Tensor, *args: Any) -> Any:
    return _CALLS[op.name()](op, seed, *args)


def _taking_a_seed(block: fx.GraphModule, position: int) -> Callable[..., Any]:
    return lambda *args: _Seeded(block, args[position]).run(*args[:position], *args[position + 1 :])


def _cond(op: Any, seed: Tensor, condition: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
    return op(condition, *(_taking_a_seed(each, len(operands)) for each in (then, otherwise)), (*operands, seed))


def _while_loop(op: Any, seed: Tensor, test: Any, body: Any, carried: Sequence[Any], operands: Sequence[Any]) -> Any:
    count = len(carried)

    def goes_on(*args: Any) -> Any:
        return test(*args[:count], *args[count + 1 :])

    def step(*args: Any) -> Any:
        return *_taking_a_seed(body, count)(*args), args[count] + 1

    return op(goes_on, step, (*carried, seed), operands)[:count]


def _scan(op: Any, seed: Tensor, body: Any, initial: Sequence[Any], rows: Sequence[Tensor], operands: Any) -> Any:
    seeds = random_bits(seed, rows[0].shape[:1])
    return op(_taking_a_seed(body, len(initial) + len(rows)), initial, [*rows, seeds], operands)


def _map(op: Any, seed: Tensor, body: Any, rows: Sequence[Tensor], operands: Any) -> Any:
    return op(_taking_a_seed(body, len(rows)), [*rows, random_bits(seed, rows[0].shape[:1])], operands)


_CALLS: dict[str, Callable[..., Any]] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan, "map_impl": _map}


class _Seeded(fx.Interpreter):
    """Runs a block, and gives each of its random ops and inner blocks a seed derived from the block's own."""

    def __init__(self, block: fx.GraphModule, seed: Tensor) -> None:
        super().__init__(block)
        self.seed, self.numbers = seed, itertools.count(1)

    def next_seed(self) -> Tensor:
        return mixed(mixed(self.seed) + next(self.numbers))

    def run_node(self, n: fx.Node) -> Any:
        if not _may_draw(n):
            return super().run_node(n)
        if _is_a_block_op(n.target) and not n.kwargs:
            return _call(n.target, self.next_seed(), *self.fetch_args_kwargs_from_env(n)[0])
        if isinstance(n.target, HigherOrderOperator):
            return super().run_node(n)
        with SeededDraws(self.next_seed):
            return super().run_node(n)
