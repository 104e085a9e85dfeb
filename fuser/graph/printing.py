"""A graph as text, for people."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fuser.graph.ir import Graph, Node, OperandRef, Value
from fuser.graph.primitives.dtypes import short_name
from fuser.symbolic.sizes import is_symbolic, show


def typed(value: Value) -> str:
    return f"{short_name(value.dtype)}[{', '.join(map(show, value.shape))}]"


def lines_of(graph: Graph) -> Iterator[str]:
    names: dict[Value, str] = {}

    def spell(item: Any, node: Node | None = None) -> str:
        if isinstance(item, OperandRef) and node and item.position < len(node.inputs):  # It may be malformed.
            item = node.inputs[item.position]
        if isinstance(item, Value):
            return names.setdefault(item, f"v{len(names)}")
        if type(item) in (tuple, list):
            return f"[{', '.join(spell(each, node) for each in item)}]"
        if isinstance(item, dict):
            return f"{{{', '.join(f'{key}: {spell(each, node)}' for key, each in item.items())}}}"
        return show(item) if is_symbolic(item) else repr(item)

    def declared(item: Any) -> str:
        if not isinstance(item, Value):
            return spell(item)
        layout = f" strides {spell(item.strides)}" if item.strides else ""
        return f"{spell(item)}: {typed(item)}{layout}"

    yield from (f"{declared(each.value)} = input {each.label!r}" for each in graph.inputs)
    yield from (f"{declared(each)} = constant" for each in graph.constants)
    for node in graph.nodes:
        if node.op == "call":
            op, operands, attrs = f"call {node.attrs['op']}", node.attrs["args"], node.attrs["kwargs"]
        else:
            op, operands, attrs = node.op, node.inputs, node.attrs
        given = [*(spell(each, node) for each in operands), *(f"{key}={spell(it, node)}" for key, it in attrs.items())]
        line = f"{', '.join(map(declared, node.outputs))} = {op}({', '.join(given)})  # {node.origin.line}"
        yield line.removeprefix(" = ").removesuffix("  # ")
    yield f"return {spell(graph.outputs)}"
