"""Let a custom op or a Triton kernel write its operands in place, where tracing has made it copy them first.

Tracing wraps such an op so that it returns changed copies of its `bases`, after its own results. A base needs no copy
if nothing else reads it, and it is either the graph's own or an input that ends up with the changed values anyway.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from fuser.graph.ir import leaves

WRAPPER = "auto_functionalized_v2"
TRITON_WRAPPER = "triton_kernel_wrapper_functional"
_COPY = torch.ops.aten.copy_.default


def _bases(call: fx.Node) -> dict[Any, Any]:
    """The tensors that a wrapped op writes, each under the key of its changed copy among the results."""
    given: Any = call.kwargs
    if (name := getattr(call.target, "__name__", "")) == TRITON_WRAPPER:
        return {each: given["kwargs"][each] for each in given["tensors_to_clone"]}
    bases = given["_all_bases"] if name == WRAPPER else ()
    return dict(enumerate(bases, len(call.meta["val"]) - len(bases))) if bases else {}


def _source(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The wrapped op and the base, if `node` is that base's changed copy."""
    base = _bases(node.all_input_nodes[0]).get(node.args[1]) if node.target is operator.getitem else None
    return base and (node.all_input_nodes[0], base)


def _is_read_only_by(base: fx.Node, call: fx.Node) -> bool:
    """Whether `call` is its one reader, and takes it only once. A kernel that gets it twice may rely on the copy."""
    is_alone = all(user is call or (user.target is _COPY and user.args[1] is not base) for user in base.users)
    return is_alone and sum(each is base for each in leaves(call.kwargs)) == 1


def _is_written_back(given: fx.Node) -> bool:
    """Whether a chain of wrapped ops leads from this input back to it, with no other reader on the way."""
    copies = [user for user in given.users if user.target is _COPY and user.args[0] is given]
    node: Any = copies[0].args[1] if len(copies) == 1 else None
    while isinstance(node, fx.Node) and (found := _source(node)) and _is_read_only_by(found[1], found[0]):
        node = found[1]
    return node is given and copies[0].args[1] is not given


def has_gradients(graph: fx.Graph) -> bool:
    """Whether it is a joint graph. Backward may then want the old values, so an input cannot be written in place."""
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def has_nothing_to_copy(copy: fx.Node) -> bool:
    """Whether the input that it writes has been changed in place."""
    target = copy.all_input_nodes[0]
    return target.op == "placeholder" and _is_written_back(target) and not has_gradients(copy.graph)


def written_in_place(call: fx.Node) -> list[bool]:
    """For each tensor that the wrapped op writes, whether it needs no copy."""

    def is_free(base: fx.Node | None) -> bool:
        if base is None or not _is_read_only_by(base, call):
            return False
        if getattr(base.target, "__name__", "").startswith(("empty", "new_empty")):
            return True
        is_dead = _is_written_back(base) if base.op == "placeholder" else _source(base) is not None
        return is_dead and not has_gradients(call.graph)

    return list(map(is_free, _bases(call).values()))
