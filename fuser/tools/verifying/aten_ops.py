"""The reference for a value that the ATen graph also has: eager's own ops, run on the kernel's actual operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.state import is_view
from fuser.graph.ir import leaves
from fuser.tools.verifying.judging import Precision, widened
from fuser.torch_private import operators

aten = torch.ops.aten


def callable_of(node: fx.Node) -> Any:
    """`view` becomes `reshape`, since the program's tensor may have other strides than eager's would."""
    return aten.reshape.default if node.target in (aten.view.default, aten._unsafe_view.default) else node.target


def _is_repeatable(node: fx.Node) -> bool:
    """Whether it depends on its operands' values alone, and changes nothing."""
    if node.op != "call_function":
        return False
    if (schema := operators.schema_of(node.target)) is None:
        return not hasattr(node.target, "namespace")  # Python's arithmetic, and not a higher-order op
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not (is_random or schema.is_mutable or "as_strided" in schema.name or "empty" in schema.name)


@dataclass(frozen=True)
class AtenOps:
    """A piece of the ATen graph that can be run again: its inputs, its nodes and its results."""

    given: Sequence[fx.Node]
    nodes: Sequence[fx.Node]  # in order
    results: Sequence[fx.Node]

    def values(self, operands: Sequence[Any], precision: Precision = None) -> dict[fx.Node, Any]:
        found = dict(zip(self.given, precision(operands) if precision else operands))
        for node in self.nodes:
            arguments = fx.node.map_arg((node.args, node.kwargs), found.__getitem__)
            args, kwargs = widened(arguments) if precision else arguments
            result = callable_of(node)(*args, **kwargs)
            found[node] = precision(result) if precision else result
        return found

    def __call__(self, operands: Sequence[Any], precision: Precision) -> torch.Tensor:
        return self.values(operands, precision)[self.results[0]]

    def one_by_one(self, operands: Sequence[Any]) -> Iterator[tuple[AtenOps, list[Any]]]:
        """Each op that computes a tensor, with eager's values for its operands."""
        values = self.values(operands)
        for node in self.nodes:
            if not is_view(node) and any(map(torch.is_tensor, leaves(values[node]))):
                yield AtenOps(node.all_input_nodes, [node], [node]), [values[each] for each in node.all_input_nodes]


def ops_behind(results: Sequence[fx.Node], is_given: Callable[[fx.Node], bool]) -> AtenOps | None:
    """The ops between the nodes that are given and `results`. None if one of them cannot be run again."""
    given, nodes, pending = dict[fx.Node, None](), set[fx.Node](), list(results)
    while pending:
        if is_given(node := pending.pop()):
            given[node] = None
        elif not _is_repeatable(node):
            return None
        elif node not in nodes:
            nodes.add(node)
            pending += reversed(node.all_input_nodes)
    return AtenOps(list(given), sorted(nodes), results)
