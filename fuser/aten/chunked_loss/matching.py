"""Find a linear layer whose logits go only to a cross-entropy.

The pattern is matched on forward's ATen nodes, where `F.linear` and `x @ w.T`, `cross_entropy` and `log_softmax` with
`nll_loss`, autocast and writes in place have all come down to the same few ops:

    mm or addmm  ->  views, casts, slices of rows, the bias  ->  _log_softmax  ->  nll_loss_forward

If the graph has gradients, autograd has traced those of the same ops. They are followed only to learn which nodes the
op's own derivative must supply, and that nothing else, such as a hook, wants the logits' gradient.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.aten.chunked_loss.op import GradientOf
from fuser.aten.rules.losses import MEAN, SUM
from fuser.torch_private import operators
from fuser.torch_private.fakes import OpOverload

_TYPES = torch.float32, torch.bfloat16  # In float16, unscaled gradients would lose what a GradScaler keeps.
_ALIASES = ("detach", "alias")
_KEEPING_ROWS = ("view", "_unsafe_view", "unsqueeze", "squeeze", "clone", "_to_copy", *_ALIASES)  # and their order
_ASKING_ABOUT_LAYOUT = ("sym_size", "sym_numel", "sym_stride", "sym_storage_offset", "_assert_tensor_metadata")


class Gradient(NamedTuple):
    part: GradientOf
    is_transposed: bool = False


@dataclass
class LossMatch:
    loss: fx.Node
    steps: list[fx.Node]  # from the loss's first operand back to the product, which is last
    x: fx.Node
    weight: fx.Node  # [width, classes]
    bias: fx.Node | None
    loss_gradient: fx.Node | None = None
    gradients: dict[fx.Node, Gradient] = field(default_factory=dict)  # the nodes that the op's derivative supplies


def name_of(node: Any) -> str:
    op = getattr(node, "target", None)
    return operators.names_of(op)[0] if isinstance(op, OpOverload) and op.namespace == "aten" else ""


def match_loss(loss: fx.Node) -> LossMatch | None:
    """`loss` is an `nll_loss_forward`."""
    _, targets, class_weights, reduction, _ = loss.args
    if class_weights is not None or reduction not in (MEAN, SUM) or _example(loss.args[0]).dim() != 2:
        return None
    if (match := _forward(loss)) is None or not _has_plain_types(match, _example(targets)):
        return None
    if any("recompute" in node.meta for node in (loss, *match.steps)):  # A checkpoint decides what is kept.
        return None
    return match if _add_gradients(match) else None


def _example(node: Any) -> torch.Tensor:
    return node.meta["val"]


def _same_sizes(a: Any, b: Any) -> bool:
    """As expressions. Comparing with `==` would add a guard."""
    return list(map(str, a)) == list(map(str, b))


def _keeps_columns(node: fx.Node) -> bool:
    """Whether its result has the same last dimension as its first operand."""
    return _same_sizes(_example(node).shape[-1:], _example(node.args[0]).shape[-1:])


def slices_rows(node: fx.Node) -> bool:
    """For a `slice` or a `slice_backward`: whether it leaves out anything, as `logits[:, :-1]` does."""
    is_slice = name_of(node) in ("slice", "slice_backward")
    return is_slice and not _same_sizes(_example(node).shape, _example(node.args[0]).shape)


def slice_arguments(node: fx.Node) -> tuple[Any, ...]:
    """The dimension, the start, the end and the step."""
    given = node.args[2:] if name_of(node) == "slice_backward" else node.args[1:]
    return (*given, *(0, None, None, 1)[len(given) :])


def _forward(loss: fx.Node) -> LossMatch | None:
    steps: list[fx.Node] = []
    node: Any = loss.args[0]
    bias, has_softmax = None, False
    while (name := name_of(node)) not in ("mm", "addmm"):
        if name == "_log_softmax" and not has_softmax and node.args[1] in (-1, _example(node).dim() - 1):
            has_softmax = True
        elif name == "add" and has_softmax and bias is None and _adds_a_bias(node):
            bias = node.args[1]
        elif not (name in _KEEPING_ROWS or (name == "slice" and has_softmax)) or not _keeps_columns(node):
            return None
        steps.append(node)
        node = node.args[0]
    *added, x, weight = node.args
    if not has_softmax or node.kwargs or (added and bias):
        return None
    bias = added[0] if added else bias
    if bias and not _same_sizes(_example(bias).shape, _example(weight).shape[1:]):
        return None
    return LossMatch(loss, [*steps, node], x, weight, bias)


def _adds_a_bias(node: fx.Node) -> bool:
    if node.kwargs or len(node.args) != 2:
        return False
    scores, bias = (getattr(operand, "meta", {}).get("val") for operand in node.args)
    return isinstance(scores, torch.Tensor) and isinstance(bias, torch.Tensor) and bias.dim() == 1 < scores.dim()


def _has_plain_types(match: LossMatch, targets: torch.Tensor) -> bool:
    product = _example(match.steps[-1])
    factors = [_example(node) for node in (match.x, match.weight)]
    others = [_example(node) for node in (*match.steps, match.bias) if node]
    is_added_by_library = name_of(match.steps[-1]) == "addmm"
    return (
        product.dtype in _TYPES
        and targets.dtype == torch.int64
        and all(factor.dtype == product.dtype for factor in factors)
        and not (is_added_by_library and _example(match.bias).dtype != product.dtype)
        and all(tensor.dtype in (product.dtype, torch.float32) for tensor in others)
        and all(tensor.device == product.device for tensor in (*factors, *others, targets))
    )


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """The users that need its elements. For a `detach` or an `alias`, which autograd adds, that one's readers."""
    for user in node.users:
        if name_of(user) in _ALIASES:
            yield from _readers(user)
        elif name_of(user) not in _ASKING_ABOUT_LAYOUT:
            yield user


def _unaliased(node: Any) -> Any:
    while name_of(node) in _ALIASES:
        node = node.args[0]
    return node


def _add_gradients(match: LossMatch) -> bool:
    """Whether the op's derivative can stand in for all that reads the logits, apart from the loss itself."""
    inside = {match.loss, *match.steps}
    others = {user for step in match.steps for user in _readers(step)} - inside
    outside = {name_of(user): user for user in others}
    if not outside:
        return True
    if len(others) != 2 or outside.keys() != {"nll_loss_backward", "_log_softmax_backward_data"}:
        return False
    of_loss, of_softmax = outside["nll_loss_backward"], outside["_log_softmax_backward_data"]
    softmax = next(step for step in match.steps if name_of(step) == "_log_softmax")
    grad, scores, targets, *settings, total = of_loss.args
    total = _unaliased(total)
    is_their_gradient = (
        _unaliased(scores) is _unaliased(match.loss.args[0])
        and _unaliased(targets) is _unaliased(match.loss.args[1])
        and tuple(settings) == match.loss.args[2:]
        and (getattr(total, "target", None), getattr(total, "args", None)) == (operator.getitem, (match.loss, 1))
        and _unaliased(of_softmax.args[1]) is softmax
        and of_softmax.args[2] == softmax.args[1]
        and _leads_only_to(of_loss, of_softmax)
        and of_loss > match.loss
    )
    match.loss_gradient = grad  # type: ignore[assignment]
    return is_their_gradient and _follow(match, of_softmax, [step for step in match.steps if slices_rows(step)])


def _leads_only_to(node: fx.Node, end: fx.Node) -> bool:
    """As its first operand, and through nothing but views and casts."""
    while len(readers := list(_readers(node))) == 1 and _unaliased(readers[0].args[0]) is node:
        node = readers[0]
        if node is end:
            return True
        if name_of(node) not in _KEEPING_ROWS or not _keeps_columns(node) or _example(node).dtype not in _TYPES:
            break
    return False


def _follow(match: LossMatch, slope: fx.Node, slices: list[fx.Node]) -> bool:
    """Record what is computed from `slope`, the logits' gradient. `slices` are forward's that it has yet to undo."""
    product = _example(match.steps[-1])
    if _example(slope).dtype not in (product.dtype, torch.float32) or _example(slope).device != product.device:
        return False
    for user in _readers(slope):
        name = name_of(user)
        if name == "slice_backward" and slices_rows(user):
            is_known = bool(slices) and _undoes(user, slices[0]) and _follow(match, user, slices[1:])
        elif name in (*_KEEPING_ROWS, "slice_backward"):
            is_known = _keeps_columns(user) and _follow(match, user, slices)
        elif name == "sum":
            is_known = _sums_rows(user)
            match.gradients[user] = Gradient(GradientOf.BIAS)
        else:
            is_known = (
                not slices and _same_sizes(_example(slope).shape, product.shape) and _add_products(match, slope, user)
            )
        if not is_known:
            return False
    return True


def _undoes(backward: fx.Node, forward: fx.Node) -> bool:
    """Equal shapes on both sides, and the same start and step, mean the same rows."""

    def place(node: fx.Node) -> list[Any]:
        dim, start, _, step = (getattr(given, "meta", {}).get("val", given) for given in slice_arguments(node))
        return [dim % _example(node).dim(), start or 0, step]

    return (
        _same_sizes(_example(backward).shape, _example(forward.args[0]).shape)
        and _same_sizes(_example(backward.args[0]).shape, _example(forward).shape)
        and _same_sizes(place(backward), place(forward))
    )


def _sums_rows(node: fx.Node) -> bool:
    rank = _example(node.args[0]).dim()
    dims: Any = node.args[1] if len(node.args) > 1 else None
    return not node.kwargs and bool(dims) and sorted(dim % rank for dim in dims) == list(range(rank - 1))


def _matrix(node: Any) -> tuple[fx.Node, bool]:
    """The node that `node` is, but for transposes, and whether it is that one's transpose."""
    is_transposed = False
    while name_of(node := _unaliased(node)) == "t":
        node, is_transposed = node.args[0], not is_transposed
    return node, is_transposed


def _add_products(match: LossMatch, slope: fx.Node, user: fx.Node) -> bool:
    """Whether `user` is a product that gives the gradient of the input or of the weight, or leads only to such."""
    if name_of(user) == "t":
        return all(_add_products(match, slope, reader) for reader in _readers(user))
    if name_of(user) != "mm" or any(_example(factor).dtype != _example(match.x).dtype for factor in user.args):
        return False
    (x, x_flipped), (weight, weight_flipped) = _matrix(match.x), _matrix(match.weight)
    known = {
        ((slope, False), (weight, not weight_flipped)): Gradient(GradientOf.INPUT),
        ((weight, weight_flipped), (slope, True)): Gradient(GradientOf.INPUT, is_transposed=True),
        ((slope, True), (x, x_flipped)): Gradient(GradientOf.WEIGHT),
        ((x, not x_flipped), (slope, False)): Gradient(GradientOf.WEIGHT, is_transposed=True),
    }
    if gradient := known.get((_matrix(user.args[0]), _matrix(user.args[1]))):
        match.gradients[user] = gradient
    return gradient is not None
