"""Import the libraries' ops that `scaled_dot_product_attention` is traced to. Backward goes the way of its forward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState, is_view
from fuser.aten.rules import Unfusible
from fuser.aten.rules.attention import Change, MaskedAttention, dropping
from fuser.aten.rules.attention_choice import AttentionCall, Library, reason_to_generate
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.torch_private import operators

aten = torch.ops.aten


class _Op(NamedTuple):
    library: Library
    backward: Any
    log_of_nothing: float = 0.0  # its log-sum-exp for a query from which all keys are hidden


_OPS: dict[Any, _Op] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _Op(
        Library.CPU, aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    ),
    aten._scaled_dot_product_flash_attention.default: _Op(
        Library.FLASH, aten._scaled_dot_product_flash_attention_backward.default, math.inf
    ),
    aten._scaled_dot_product_efficient_attention.default: _Op(
        Library.EFFICIENT, aten._scaled_dot_product_efficient_attention_backward.default
    ),
    aten._scaled_dot_product_cudnn_attention.default: _Op(
        Library.CUDNN, aten._scaled_dot_product_cudnn_attention_backward.default
    ),
}


def _aliases(node: fx.Node) -> Iterator[fx.Node]:
    yield node
    for user in filter(is_view, node.users):
        yield from _aliases(user)


def _readers(nodes: set[fx.Node]) -> set[fx.Node]:
    return {user for node in nodes for user in node.users} - nodes


class LibraryAttention:
    """After the result and the log-sum-exp, a forward op returns state for its own backward, such as random seeds."""

    def __init__(self, state: ImportState) -> None:
        self.state = state
        self.backwards: dict[fx.Node, tuple[_Op, Change, str]] = {}  # each with its forward's dropout and reason
        self.never_made: set[fx.Node] = set()  # that state, where forward is generated
        self.unpadded: dict[Value, Value] = {}  # for each log-sum-exp

    def takes(self, node: fx.Node) -> bool:
        return node.target in _OPS or node in self.backwards or node in self.never_made

    def results_of(self, node: fx.Node) -> Any:
        """Raises `Unfusible` if the library is to run it."""
        if node in self.never_made:
            return None
        args, kwargs = self.state.arguments(node)
        names = (each.name for each in operators.schema_of(node.target).arguments)
        given = dict(zip(names, args)) | kwargs
        self.state.work_on(given["query"].example.device)
        if not all(self.state.buffers.can_fuse(each.example) for each in given.values() if isinstance(each, Traced)):
            raise Unfusible("kernels do not handle its operands' type or device")
        given = {name: each.pure if isinstance(each, Traced) else each for name, each in given.items()}
        call = AttentionCall(
            given["query"], given["key"], given["value"], given.get("attn_mask", given.get("attn_bias"))
        )
        if node in self.backwards:
            return self._backward(node, call, args[0].pure, given)
        return self._forward(node, call, given)

    def _attention(self, op: _Op, call: AttentionCall, given: dict[str, Any]) -> MaskedAttention:
        """FlashAttention's causal mask ends at the last key, while the others' starts at the first."""
        diagonal = sizes.sub(call.k.shape[-2], call.q.shape[-2]) if op.library is Library.FLASH else 0
        return MaskedAttention(
            self.state.b, call, given.get("scale"), diagonal if given.get("is_causal") else None, is_grouped=True
        )

    def _forward(self, node: fx.Node, call: AttentionCall, given: dict[str, Any]) -> list[Any]:
        b, op, examples = self.state.b, _OPS[node.target], node.meta["val"]
        reason = reason_to_generate(b, call, Library.CPU if b.for_c else op.library)
        tensors = (item for item in node.users if item.args[1] not in (0, 1) and torch.is_tensor(item.meta.get("val")))
        private = {each for item in tensors for each in _aliases(item)}
        if any(reader.target is not op.backward for reader in _readers(private)):
            raise Unfusible("its backward is in another graph, and needs what only the library returns")
        if op.library is Library.CPU and given.get("dropout_p"):
            raise Unfusible("eager refuses dropout in this op")
        b.origin = b.origin._replace(reason=reason)
        attention = self._attention(op, call, given)
        drop = dropping(b, attention.shape, given.get("dropout_p", 0))
        result, _, log_sum_exp = attention.forward(attention.scores(), drop)

        saved = private.union(*(_aliases(item) for item in node.users if item.args[1] == 1))
        self.backwards |= {each: (op, drop, reason) for each in _readers(saved) if each.target is op.backward}
        self.never_made |= private
        log_sum_exp = b.where(b.eq(log_sum_exp, -math.inf), op.log_of_nothing, log_sum_exp)
        shape, padded = self.state.buffers.like(examples[1]).shape, log_sum_exp
        if op.library is Library.EFFICIENT:  # It pads each row, or else returns empty ones.
            padded = b.pad(padded, 2, 0, sizes.sub(shape[-1], padded.shape[-1]), math.inf) if shape[-1] != 0 else padded
        made = self.state.results(node, [result, b.reshape(padded, shape)])
        self.unpadded[made[1].pure] = log_sum_exp
        return [*made, *(None if torch.is_tensor(each) else b.scalar(each) for each in examples[2:])]

    def _backward(self, node: fx.Node, call: AttentionCall, grad: Value, given: dict[str, Any]) -> list[Any]:
        b, (op, drop, reason) = self.state.b, self.backwards[node]
        b.origin = b.origin._replace(reason=reason)
        log_sum_exp = self.unpadded.get(given["logsumexp"]) or b.slice(given["logsumexp"], 2, 0, call.q.shape[-2])
        *gradients, of_scores = self._attention(op, call, given).backward(grad, given["out"], log_sum_exp, drop)
        if op.library is Library.EFFICIENT:
            gradients.append(b.narrow(of_scores, (call.mask or call.q).dtype))
        return self.state.results(node, gradients)
