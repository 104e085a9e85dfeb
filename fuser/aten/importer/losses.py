"""Import a large linear layer and its cross-entropy as the one op of `fuser.aten.chunked_loss`.

The nodes that the op replaces are imported too, as usual. Nothing then reads them, so they are dropped as dead.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fuser.aten.chunked_loss.matching import LossMatch, match_loss, slice_arguments, slices_rows
from fuser.aten.chunked_loss.op import Loss, Operands, linear_cross_entropy
from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.aten.rules.losses import MEAN
from fuser.aten.rules.shapes import slice_backward
from fuser.graph.ir import Value, map_leaves

LEAST_LOGITS = 1 << 25
# Each chunk adds to the weight's whole gradient, so a chunk has at least as many rows as the layer has inputs.
LEAST_ROWS, MOST_CHUNKS = 512, 8


class ChunkedLosses:
    def __init__(self, state: ImportState) -> None:
        self.state = state
        self.supplied: dict[fx.Node, tuple[LossMatch, Loss]] = {}  # by the node of a gradient

    def results_of(self, node: fx.Node) -> Any:
        """What `node` becomes, if it is such a loss or one of its gradients. Otherwise None."""
        if node in self.supplied:
            return self._gradient(node, *self.supplied[node])
        if node.target is torch.ops.aten.nll_loss_forward.default and (match := match_loss(node)):
            chunks = self._chunks(match)
            return self._loss(match, chunks) if chunks > 1 else None
        return None

    def _chunks(self, match: LossMatch) -> int:
        """The example's sizes choose the number, and the result is right at any sizes. Sizes from data get 0."""
        b, values = self.state.b, self.state.values
        tensors = [values[node] for node in (*match.steps, match.x, match.weight, match.bias) if node]
        if not all(self.state.buffers.can_fuse(t.example) and b.is_guarded(*t.pure.shape) for t in tensors):
            return 0
        rows, classes, width = (
            b.example(size) or 0 for size in (*tensors[0].pure.shape, values[match.x].pure.shape[1])
        )
        return min(rows // max(width, LEAST_ROWS), MOST_CHUNKS) if rows * classes >= LEAST_LOGITS else 0

    def _loss(self, match: LossMatch, chunks: int) -> list[Traced]:
        state, node = self.state, match.loss
        (_, targets, _, reduction, ignored), _ = state.arguments(node)
        layer = [given and state.values[given] for given in (match.x, match.weight, match.bias)]
        x, weight, bias = state.buffers.in_memory(layer)
        state.b.device, first = x.device, len(state.graph.nodes)
        state.b.for_c = not state.uses_triton(x.device)
        every_row = state.b.full(targets.pure.shape, True, torch.bool)
        targets, is_picked = self._by_row_of_product(match, targets.pure), None
        if any(map(slices_rows, match.steps)):
            is_picked = self._by_row_of_product(match, every_row)
            targets = state.b.where(is_picked, targets, ignored)
        operands = Operands(x, weight, bias, targets, is_picked, ignored, is_mean=reduction == MEAN)
        loss = linear_cross_entropy(state.b, operands, chunks, {found.part for found in match.gradients.values()})
        state.check_early(node, first)
        self.supplied |= dict.fromkeys(match.gradients, (match, loss))
        return [self._traced(node, *pair) for pair in zip((loss.value, loss.count), node.meta["val"])]

    def _by_row_of_product(self, match: LossMatch, column: Value) -> Value:
        """From one number for each row of the loss to one for each row of the product. Rows sliced off get zero."""
        b, values = self.state.b, self.state.values
        for step in filter(slices_rows, match.steps):
            sliced, whole = (values[node].pure.shape[:-1] for node in (step, step.all_input_nodes[0]))
            dim, *bounds = map_leaves(lambda given: values.get(given, given), slice_arguments(step))
            column = slice_backward(b, b.reshape(column, sliced), whole, dim % (len(whole) + 1), *bounds)
        return b.reshape(column, values[match.x].pure.shape[:1])

    def _gradient(self, node: fx.Node, match: LossMatch, loss: Loss) -> Traced:
        assert match.loss_gradient is not None
        b, (part, is_transposed) = self.state.b, match.gradients[node]
        gradient = loss.derivative(b, part, self.state.values[match.loss_gradient].pure)
        gradient = b.permute(gradient, (1, 0)) if is_transposed else gradient
        return self._traced(
            node, b.reshape(gradient, self.state.buffers.like(node.meta["val"]).shape), node.meta["val"]
        )

    def _traced(self, node: fx.Node, wide: Value, example: torch.Tensor) -> Traced:
        state = self.state
        pure = state.as_traced(state.b.narrow(wide, example.dtype), example)
        return Traced(example, pure, escapes=node in state.escaping, origin=state.b.origin)
