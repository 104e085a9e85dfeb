"""Have backward draw the same random numbers as forward did inside a branch or a loop.

PyTorch differentiates a block by running it again, and that would draw a new dropout mask. So where gradients are
needed, a block is given a seed as one more operand, and its draws become plain functions of that seed. A loop's rounds
each get their own.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fuser.aten.importer.sources import users_line
from fuser.frontend.dynamo.describing.graphs import fetched
from fuser.frontend.dynamo.regions import Region, example_of
from fuser.graph.calls import draws
from fuser.graph.ir import leaves
from fuser.runtime.errors import UnsupportedError
from fuser.torch_private.fakes import HigherOrderOperator, TorchDispatchMode
from fuser.torch_private.operators import is_composite

_MAY_DRAW = re.compile("dropout|^rand|bernoulli|^normal_|^uniform_|^exponential_|gumbel|multi_head_attention_forward")
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)


def with_a_seed(node: fx.Node) -> Region | None:
    """For a node of Dynamo's graph."""
    tensors = [each for each in leaves(example_of(node)) if isinstance(each, Tensor)]
    if not (_is_a_block_op(node.target) and not node.kwargs and _may_draw(node)):
        return None
    if not any(getattr(example_of(each), "requires_grad", False) for each in node.all_input_nodes):
        return None
    if getattr(node.target, "__name__", "") == "scan" and not any(_is_a_block_op(x.target) for x in _inside(node)):
        return None  # Alone of these ops, it saves what its rounds drew.

    def seeded(*args: Any) -> tuple[Any]:
        return (_call(node.target, torch.randint(1 << 62, (), device=tensors[0].device), *args),)

    return Region([node], [node], seeded, node.args)


def refuse_new_draws(node: fx.Node) -> None:
    """For a node of a backward graph."""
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
    seeds = _bits(seed, rows[0].shape[:1])
    return op(_taking_a_seed(body, len(initial) + len(rows)), initial, [*rows, seeds], operands)


def _map(op: Any, seed: Tensor, body: Any, rows: Sequence[Tensor], operands: Any) -> Any:
    return op(_taking_a_seed(body, len(rows)), [*rows, _bits(seed, rows[0].shape[:1])], operands)


_CALLS: dict[str, Callable[..., Any]] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan, "map_impl": _map}


class _Seeded(fx.Interpreter):
    def __init__(self, block: fx.GraphModule, seed: Tensor) -> None:
        super().__init__(block)
        self.seed, self.numbers = seed, itertools.count(1)

    def next_seed(self) -> Tensor:
        return _mixed(_mixed(self.seed) + next(self.numbers))

    def run_node(self, n: fx.Node) -> Any:
        if not _may_draw(n):
            return super().run_node(n)
        if _is_a_block_op(n.target) and not n.kwargs:
            return _call(n.target, self.next_seed(), *self.fetch_args_kwargs_from_env(n)[0])
        if isinstance(n.target, HigherOrderOperator):
            return super().run_node(n)
        with _Drawing(self.next_seed):
            return super().run_node(n)


class _Drawing(TorchDispatchMode):
    """Any random op that it does not know stays as it is."""

    def __init__(self, next_seed: Callable[[], Tensor]) -> None:
        super().__init__()
        self.next_seed = next_seed

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if kwargs.get("generator") is not None or not draws(op, args, kwargs):
            return op(*args, **kwargs)
        if is_composite(op):  # It arrives whole where autograd is off, and in steps elsewhere.
            with self:
                return op.decompose(*args, **kwargs)
        if name == "native_dropout":
            x, p, _ = args
            keep = self.uniform(x) >= p
            return x * keep * (0.0 if p == 1 else 1 / (1 - p)), keep
        if name in ("rand", "randn", "rand_like", "randn_like"):
            like = (torch.empty_like if name.endswith("_like") else torch.empty)(*args, **kwargs)
            return like.copy_(self.normal(like) if name.startswith("randn") else self.uniform(like))
        if name.rstrip("_") not in _DISTRIBUTIONS or name == "normal":
            return op(*args, **kwargs)
        drawn = (_Drawing.flip if name == "bernoulli_" else _DISTRIBUTIONS[name.rstrip("_")])(self, *args)
        return (args[0] if name.endswith("_") else torch.empty_like(args[0])).copy_(drawn)

    def uniform(self, like: Tensor) -> Tensor:
        """In [0, 1), with as many bits as the type of `like` holds exactly."""
        dtype = like.dtype if like.is_floating_point() else torch.float32
        count = 1 - int(math.log2(torch.finfo(dtype).eps))
        whole = _bits(self.next_seed().to(like.device), like.shape) & ((1 << count) - 1)
        return whole.to(torch.promote_types(dtype, torch.float32)) * 2.0**-count

    def fine(self, like: Tensor) -> Tensor:
        """Uniform, and at least as fine as float32."""
        return self.uniform(like.new_empty(like.shape, dtype=torch.promote_types(like.dtype, torch.float32)))

    def normal(self, like: Tensor) -> Tensor:
        """By Box and Muller's method."""
        return (-2 * torch.log1p(-self.fine(like))).sqrt() * torch.cos(2 * math.pi * self.fine(like))

    def flip(self, like: Tensor, p: Any = 0.5) -> Tensor:
        return self.fine(like) < p


_DISTRIBUTIONS: dict[str, Callable[..., Tensor]] = {  # with the ops' own arguments
    "bernoulli": lambda mode, x, p=None: mode.flip(x, x if p is None else p),
    "uniform": lambda mode, x, low=0.0, high=1.0: mode.uniform(x) * (high - low) + low,
    "normal": lambda mode, x, mean=0.0, std=1.0: mode.normal(x) * std + mean,
    "exponential": lambda mode, x, rate=1.0: torch.log1p(-mode.fine(x).clamp(min=2.0**-25)) / -rate,
}


def _bits(seed: Tensor, shape: Sequence[Any]) -> Tensor:
    """64 for each element: the outputs of SplitMix64, in order."""
    positions = torch.arange(math.prod(shape), device=seed.device)
    return _mixed(seed + positions.view(shape) * _GOLDEN)


def _mixed(bits: Tensor) -> Tensor:
    def folded(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & ((1 << 64 - shift) - 1))

    bits = folded(bits, 30) * (0xBF58476D1CE4E5B9 - (1 << 64))
    return folded(folded(bits, 27) * (0x94D049BB133111EB - (1 << 64)), 31)
