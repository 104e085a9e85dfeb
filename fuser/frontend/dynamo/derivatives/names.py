"""Name the tensors of a traced forward pass, so that a later tracing of the same graph can ask for them.

A name is a digest of how the tensor is computed. Tensors with the same name have the same elements in row-major order,
but perhaps not the same shape. Where the two tracings differ, the names differ, and the tensor is computed afresh.
"""

from __future__ import annotations

import hashlib
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.importer import Importer
from fuser.aten.importer.joint_graph import phase_of
from fuser.graph.ir import Phase, Value, leaves
from fuser.torch_private import aot_autograd, fakes, operators

# Whether a reshape is a view or a copy, and how often a tensor is detached, varies between tracings.
_KEEP_ELEMENTS = ("view", "_unsafe_view", "reshape", "clone", "alias", "detach", "squeeze", "unsqueeze")


def input_name(position: int) -> str:
    return f"input {position}"


def keeps_elements(node: fx.Node) -> bool:
    if not isinstance(node.target, fakes.OpOverload) or node.target.namespace != "aten":
        return False
    name, overload = operators.names_of(node.target)
    return name in _KEEP_ELEMENTS and overload != "dtype"


def _of_backward(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    late = set[fx.Node]()
    for node in nodes:
        if phase_of(node) is Phase.BACKWARD or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    return late


def results_read(joint: fx.Graph, count: int) -> set[int]:
    """Those of a joint graph's first `count` outputs whose elements its backward pass reads."""

    def source(node: fx.Node) -> fx.Node:
        while keeps_elements(node):
            node = node.all_input_nodes[0]
        return node

    late = _of_backward(node for node in joint.nodes if node.op != "output")
    read = {source(each) for node in late for each in node.all_input_nodes}
    results = list(leaves(joint.output_node().args))[:count]
    return {position for position, each in enumerate(results) if isinstance(each, fx.Node) and source(each) in read}


def named_values(importer: Importer) -> Iterator[tuple[str, Value, bool]]:
    """What the tensors of an imported joint graph's forward pass have become, as `recall_of` takes them."""
    nodes = [each for each in importer.module.graph.nodes if not aot_autograd.is_a_token(each)]
    late = _of_backward(nodes)
    for node, name in names_of([each for each in nodes if each not in late]).items():
        if isinstance(traced := importer.values.get(node), Traced):
            is_read = not late.isdisjoint(node.users)
            yield from ((name, value, is_read) for value in (traced.pure, traced.buffer) if value is not None)


def names_of(forward: Sequence[fx.Node]) -> dict[fx.Node, str]:
    """`forward` begins with the graph's inputs.

    Ops of one kind, such as two dropouts of one tensor, are told apart by their order. The name also has their number,
    so that no name is found if a tracing has dropped one of them.
    """
    kinds: dict[fx.Node, str] = {}
    for position, node in enumerate(forward):
        if isinstance(node.meta.get("val"), torch.Tensor | tuple | list):
            kinds[node] = _inherited(node, position, kinds) or _kind(node, kinds)
    names: dict[fx.Node, str] = {}
    own = [node for node in kinds if _inherited(node, 0, kinds) is None]
    counts, seen = Counter(kinds[node] for node in own), Counter[str]()
    for position, node in enumerate(forward):
        if (kind := kinds.get(node)) is None:
            continue
        if (name := _inherited(node, position, names)) is None:
            seen[kind] += 1
            name = f"{kind} {seen[kind]}/{counts[kind]}"
        names[node] = name
    return names


def _inherited(node: fx.Node, position: int, known: dict[fx.Node, str]) -> str | None:
    """The name of a node that computes nothing."""
    if node.op == "placeholder":
        return input_name(position)
    if node.target is operator.getitem and (whole := known.get(node.all_input_nodes[0])):
        return f"{whole}[{node.args[1]}]"
    return known.get(node.all_input_nodes[0]) if keeps_elements(node) else None


def _kind(node: fx.Node, kinds: dict[fx.Node, str]) -> str:
    def spelled(operand: fx.Node) -> Any:
        """Each tracing has symbols of its own, so only a size that has turned out to be constant is spelled."""
        size = operand.meta.get("val")
        constant = isinstance(size, torch.SymInt) and fakes.expression_of(size)[0].is_Integer
        return int(size) if constant else kinds.get(operand, "?")  # type: ignore[arg-type]

    op = "constant" if node.op == "get_attr" else str(node.target)
    text = repr((op, *fx.node.map_arg((node.args, dict(node.kwargs)), spelled)))
    return hashlib.blake2b(text.encode(), digest_size=10).hexdigest()
