"""What AOTAutograd is given in place of a forward and a backward graph.

It does not run them. It reads only their inputs and outputs, to learn how many values of each kind are saved.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from fuser.aten.importer.importer import Importer
from fuser.graph.ir import Opaque, leaves
from fuser.passes.partition.halves import Halves
from fuser.torch_private import fakes


def _compiled_by_fuser() -> None:
    raise AssertionError("a stand-in was run")


def _module(inputs: Iterable[Any], outputs: Iterable[Any]) -> fx.GraphModule:
    """A graph with these example values. An output whose example is an input's is that input's own node."""
    graph = fx.Graph()

    def described(node: fx.Node, example: Any) -> fx.Node:
        node.meta["val"] = example
        return node

    given = {id(each): described(graph.placeholder(f"input{i}"), each) for i, each in enumerate(inputs)}
    made = (
        None if each is None else given.get(id(each)) or described(graph.call_function(_compiled_by_fuser), each)
        for each in outputs
    )
    graph.output(tuple(made))
    return fakes.lazy_module(graph)


def stand_ins(importer: Importer, halves: Halves, results: int) -> tuple[fx.GraphModule, fx.GraphModule]:
    graph = importer.module.graph
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    outputs = [each.meta.get("val") if isinstance(each, fx.Node) else each for each in leaves(graph.output_node().args)]
    primals: Sequence[Any] = inputs[: len(halves.forward.inputs)]

    # One fake scalar stands for the saved tensors and for the gradients. AOTAutograd then believes that they share
    # memory, and so does not mark the saved tensors as free to overwrite, which would forbid `retain_graph=True`.
    anything = fakes.fake_scalar()
    examples: dict[Any, Any] = {each.value: example for each, example in zip(halves.forward.inputs, primals)}
    for node, imported in importer.values.items() if halves.objects else ():
        examples |= {imported: node.meta.get("val")} if isinstance(imported, Opaque) else {}
    tensors, objects = ([examples.get(each, anything) for each in kind] for kind in (halves.tensors, halves.objects))
    symbols = [importer.b.some_symbol] * len(halves.symbols)
    return (
        _module(primals, [*outputs[:results], *tensors, *objects, *symbols]),
        _module(
            [*symbols, *tensors, *objects, *inputs[len(primals) :]],
            [e if e is None else anything for e in outputs[results:]],
        ),
    )
