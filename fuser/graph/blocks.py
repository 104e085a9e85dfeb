"""Control flow. A branch or a loop is a call that holds closed graphs, so fusion treats it as any other call.

A block's inputs are a loop's carried values, and then what it captures: tensors, symbols and opaque values. Each tensor
that it returns is new memory, or else is the carried input at the same position.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

from fuser.graph.calls import Results, add_copy, append_call
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Graph, GraphInput, Node, Opaque, Value, leaves, map_leaves
from fuser.graph.uses import remove_dead_nodes
from fuser.graph.views import fills_its_span
from fuser.symbolic import sizes


@dataclass(frozen=True, eq=False)
class Subgraph:
    graph: Graph


Closure = tuple[Subgraph, tuple[Any, ...]]  # with the outer graph's value for each thing that the block captures


def close(
    outer: Emitter,
    inner: Emitter,
    carried: int,
    sources: Mapping[Any, Callable[[], Any]],
    is_outer: Callable[[sympy.Symbol], bool],
) -> Closure:
    """Finish a block whose outputs are set. Its first `carried` inputs are a loop's carried values.

    For each other input, `sources` has a function that gives its value in the outer graph. Only the functions of the
    inputs that the block uses are called, so that nothing else is computed or stored for its sake.
    """
    graph = inner.graph
    _separate_outputs(inner, [each.value for each in graph.inputs[:carried]])
    remove_dead_nodes(graph)
    arguments = [(node.inputs, node.attrs.get("args"), node.attrs.get("kwargs")) for node in graph.nodes]
    used = {each for each in leaves([graph.outputs, arguments]) if isinstance(each, Value | Opaque)}
    needed = (
        each for each in graph.inputs[carried:] if each.value in used or not all(map(is_outer, _symbols(each.value)))
    )
    captured = {each: sources[each.value]() for each in needed}
    for key, constant in graph.constants.items():
        if key in used:
            outside = replace(key) if isinstance(key, Value) else Opaque(f"{key.name} {len(outer.graph.constants)}")
            outer.graph.constants[outside] = constant
            captured[GraphInput("a constant", key)] = outside
    graph.inputs, graph.constants = [*graph.inputs[:carried], *captured], {}
    found = _symbols(
        [[each.value for each in graph.inputs], graph.outputs, [(n.attrs, n.outputs) for n in graph.nodes]]
    )
    symbols = sorted(filter(is_outer, found | _symbols(graph.facts.simplify(tuple(found)))), key=sizes.show)
    graph.inputs += [GraphInput(str(each), each) for each in symbols]
    return Subgraph(graph), (*captured.values(), *symbols)


def _separate_outputs(b: Emitter, carried: Sequence[Any]) -> None:
    """Copy each output that shares memory with an input or with an earlier output."""
    taken: set[Value] = set()
    for position, value in enumerate(b.graph.outputs):
        if not isinstance(value, Value) or (position < len(carried) and value is carried[position]):
            continue
        if value.memory.node is None or value.memory in taken:
            b.graph.outputs[position] = value = add_copy(b, value)
        taken.add(value.memory)


def _symbols(tree: Any) -> set[sympy.Symbol]:
    layouts = [(each.shape, each.strides) if isinstance(each, Value) else each for each in leaves(tree)]
    return sizes.symbols_of(list({each for each in leaves(layouts) if sizes.is_symbolic(each)}))


def updates_in_place(body: Graph, carried: Value, result: Value) -> bool:
    """Whether `result` is `carried` with some elements replaced, so that a loop should write only those."""
    root = result
    while root.node and root.op == "scatter":
        root = root.node.inputs[0]
    return root is carried and result is not carried and fills_its_span(carried) and not keeps(body.nodes)


def keeps(nodes: Sequence[Node]) -> bool:
    """Whether one of them may hold on to an operand after it has run, as pushing on a stack does."""
    return any(node.op == "call" and node.attrs["keeps"] for node in nodes)


def write_over(b: Emitter, buffer: Value, value: Value) -> Value:
    return b.append("assign", [buffer, b.relabel(value, buffer.shape)], [replace(buffer, base=buffer.memory)]).output


def add_if(b: Emitter, condition: Any, then: Closure, otherwise: Closure, results: Results, from_data: bool) -> Node:
    reads_back = isinstance(condition, Value)
    return _add(b, "if", condition, (then, otherwise), results, binds=from_data, synchronises=reads_back)


def add_while(
    b: Emitter,
    initial: Sequence[Any],
    condition: Closure,
    body: Closure,
    results: Results,
    from_data: bool,
    history: bool = False,
) -> Node:
    """With `history`, each result has a row for each iteration."""
    graph, reads_back = body[0].graph, isinstance(condition[0].graph.outputs[0], Value)
    changed = {node.inputs[0].memory for node in graph.nodes if node.op == "assign"}
    owns = tuple(position for position, each in enumerate(graph.inputs[: len(initial)]) if each.value in changed)
    how = {"binds": from_data, "synchronises": reads_back, "owns": owns, "history": history}
    return _add(b, "while", tuple(initial), (condition, body), results, **how)


def _add(b: Emitter, name: str, first: Any, closures: Sequence[Closure], results: Results, **attrs: Any) -> Node:
    blocks, captured = zip(*closures)
    inside = [node for block in blocks for node in block.graph.nodes]
    ordered = any(node.op == "require" or (node.op == "call" and node.attrs["ordered"]) for node in inside)
    devices = [each.device for node in inside for each in (*node.inputs, *node.outputs) if each.device.type != "cpu"]
    attrs |= {"device": devices[0]} if devices else {}
    return append_call(
        b, name, (first, *captured), {}, results, blocks=blocks, ordered=ordered, keeps=keeps(inside), **attrs
    )


def with_blocks(graph: Graph) -> Iterator[tuple[Subgraph | None, Graph]]:
    """`graph`, and then a copy of each block in it, at any depth.

    Passes change a graph in place, and forward and backward may share a block. That is why they get copies.
    """
    yield None, graph
    for block in [block for node in graph.nodes if node.op == "call" for block in node.attrs["blocks"]]:
        yield from ((inner or block, each) for inner, each in with_blocks(_copy(block.graph)))


def _copy(graph: Graph) -> Graph:
    copies: dict[Value, Value] = {}

    def copied(item: Any) -> Any:
        if isinstance(item, Value) and item not in copies:
            copies[item] = replace(item, base=copied(item.base))
        return copies[item] if isinstance(item, Value) else item

    inputs = [replace(each, value=copied(each.value)) for each in graph.inputs]
    nodes = [
        replace(n, inputs=map_leaves(copied, n.inputs), outputs=map_leaves(copied, n.outputs)) for n in graph.nodes
    ]
    for node in nodes:
        for value in node.outputs:
            value.node = node
    return replace(graph, inputs=inputs, nodes=nodes, outputs=map_leaves(copied, graph.outputs))
