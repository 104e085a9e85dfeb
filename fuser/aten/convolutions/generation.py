"""Replace the calls of forward convolutions with primitives, where that is the choice."""

from __future__ import annotations

from fuser.aten.convolutions.arguments import Convolution, convolution_of, is_convolution
from fuser.aten.convolutions.choice import reason_to_generate
from fuser.aten.convolutions.forms import Convolver
from fuser.aten.convolutions.padding import with_all_padding
from fuser.aten.rules.registry import Unfusible
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.uses import live_nodes
from fuser.options import Options
from fuser.passes.convolutions import prefer_channels_last
from fuser.passes.rewriting import Examples, Rewriter


def generate_convolutions(graph: Graph, options: Options, examples: Examples) -> None:
    """A call's result becomes a store with the same strides, which only unfused ops and the caller read."""
    if not (chosen := _chosen(graph, options)):
        return
    b = Rewriter(graph)
    convolver, pure = Convolver(b, graph, options, examples), dict[Value, Value]()
    for node in graph.nodes:
        if node in chosen:
            convolution, reason = chosen[node]
            b.origin = node.origin._replace(reason=reason)
            for demand in convolution.demands():
                b.require_at_most(*demand)
            pure[node.output] = convolver.convolve(with_all_padding(graph, convolution))
            b.redefine(node.output, b.store(pure[node.output], node.output.strides))
            continue
        if KIND_OF[node.op] is not Kind.NON_FUSIBLE:
            targets = node.inputs[: node.op == "assign"]
            node.inputs = (*targets, *(pure.get(value, value) for value in node.inputs[len(targets) :]))
        b.keep(node)
    graph.nodes = b.graph.nodes
    prefer_channels_last(graph, pure.values())


def _chosen(graph: Graph, options: Options) -> dict[Node, tuple[Convolution, str]]:
    """The calls to replace, with the reasons. Each of the others is given its reason too."""
    found = {}
    for call in filter(is_convolution, live_nodes(graph)):
        try:
            if not (convolution := convolution_of(call)):
                raise Unfusible("eager refuses the ranks of its arguments")
            found[call] = convolution, reason_to_generate(graph, convolution, options)
        except Unfusible as reason:
            call.attrs = {**call.attrs, "reason": str(reason)}
    return found
