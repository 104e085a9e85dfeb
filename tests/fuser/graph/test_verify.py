"""Each rule of the verifier, broken in one op of a graph that passes."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from graph_text import graph_of, nodes
from torch._higher_order_ops.associative_scan import associative_scan

import fuser
from fuser.assembly.dumps import Dump
from fuser.graph.ir import OperandRef
from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.graph.primitives.kinds import KIND_OF
from fuser.graph.verify import verify
from fuser.options import Options
from fuser.passes.anchors import place_anchors
from fuser.passes.in_place import write_scatters_in_place
from fuser.passes.prices import CPU_PRICES
from fuser.pipeline import run_passes
from fuser.runtime.errors import CompilerError
from fuser.symbolic.shape_or_data import ShapeOrData


def every_op():
    return graph_of(
        "x: f32[4, 6], h: bf16[4, 6], i: i64[3], k: i32[4], v: f32[n], w: f32[m]",
        "a = exp(x)",
        "b = mul(a, x)",
        "c = lt(b, x)",
        "d = where(c, a, b)",
        "e = permute(d, [1, 0])",
        "f = reshape(e, [3, 8])",
        "g = slice(f, 1, 0, 6)",
        "j = concat([g, x], 0)",
        "l = index_select(j, 0, i)",
        "o = index_add(x, 0, i, l)",
        "p = cumsum(o, 1)",
        "q = unfold(p, 1, 2, 2)",
        "r = sum(h, axes=[1])",
        "s = mm(p, e)",
        "t = arange(20)",
        "u = remainder(k, k)",
        "y = permute(x, [1, 0])",
        "z = concat([v, w], 0)",
        "rows = reshape(z, [-1, 2])",
        "one = full([2], 1.0)",
        "return q, r, s, t, u, y, rows, one",
    )


def with_an_assignment():
    graph = graph_of("x: f32[4, 6], i: i64[3], v: f32[3, 6]", "y = index_add(x, 0, i, v)", "return y")
    place_anchors(graph, CPU_PRICES)
    write_scatters_in_place(graph)
    return graph


def with_a_product():
    signature = "x: f32[5, 6], w: f32[6, 7], h: bf16[6, 7], long: f32[9, 7], line: f32[6]"
    return graph_of(signature, "y = mm(x, w)", "return y", products="generated")


def with_attention():
    statements = "s = mm(q, k)", "e = exp(s)", "y = mm(e, v)", "return y"
    graph = graph_of("q: f32[40, 16], k: f32[16, 40], v: f32[40, 16]", *statements, products="generated")
    run_passes(graph, Options(), {}, Dump(""))
    return graph


def with_sequences():
    def fn(x, weights, ends):
        states = associative_scan(torch.add, x.sort().values, 0, combine_mode="generic").sum(2)
        return F.grouped_mm(layer(states[:, None])[0][:, 0], weights, offs=ends)

    layer, ends = torch.nn.RNN(4, 4), torch.tensor([1, 3], dtype=torch.int32)
    with torch.no_grad():
        report = fuser.explain(fn, (torch.randn(3, 4, 2), torch.randn(2, 4, 4), ends), dynamic=False)
    return report.compilations[0].graph


def test_these_graphs_pass_and_have_every_op_that_is_not_elementwise():
    graphs = every_op(), with_an_assignment(), with_a_product(), with_attention(), with_sequences()
    for graph in graphs:
        verify(graph)
    assert KIND_OF.keys() - {node.op for graph in graphs for node in graph.nodes} <= ELEMENTWISE.keys()


def attribute(**changes):
    return lambda node, given: setattr(node, "attrs", {**node.attrs, **changes})


def result(**changes):
    def change(node, given):
        for name, value in changes.items():
            setattr(node.outputs[0], *(("sizes", ShapeOrData(value)) if name == "shape" else (name, value)))

    return change


def operand(position, name):
    """`name` is an input's, or "pure" for the graph's first pure value."""

    def change(node, given):
        node.inputs = (*node.inputs[:position], given[name], *node.inputs[position + 1 :])

    return change


def field(name, value):
    return lambda node, given: setattr(node, name, value(node) if callable(value) else value)


def on_integers(node, given):
    node.inputs[0].dtype = node.output.dtype = torch.int32


def with_an_integer_operand(node, given):
    given["h"].dtype = torch.int8
    node.inputs = node.inputs[0], given["h"]


def with_an_offset_and_two_operands(node, given):
    node.inputs, node.attrs = node.inputs * 2, {"offset": 1}


FAULTS = [
    ("exp", field("op", "expo"), "no such op"),
    ("exp", field("inputs", lambda node: node.outputs), "operand 0 is not defined before"),
    ("exp", field("outputs", lambda node: node.inputs), "already defined"),
    ("exp", result(node=None), "names another op"),
    ("exp", field("inputs", lambda node: node.inputs * 2), "has 2 operands, and takes 1"),
    ("exp", field("outputs", ()), "has 0 results, and gives 1"),
    ("exp", result(strides=(6, 1)), "pure value has strides"),
    ("exp", result(shape=(4, 7)), r"an operand has shape \[4, 6\]; expected \[4, 7\]"),
    ("exp", result(dtype=torch.float64), "result differs in type"),
    ("exp", on_integers, "only floats"),
    ("mul", with_an_integer_operand, "operands differ in type"),
    ("lt", result(dtype=torch.float32), "has type f32; expected bool"),
    ("select", operand(0, "x"), "its condition has type f32"),
    ("narrow", result(dtype=torch.int16), "not in half precision"),
    ("narrow", operand(0, "k"), "its operand has type i32"),
    ("checked", operand(1, "k"), "its condition has type i32"),
    ("iota", result(shape=(4, 5)), "one dimension"),
    ("full", field("attrs", {}), "lacks the attribute 'value'"),
    ("broadcast", attribute(steps=(1,)), "one step for each dimension"),
    ("broadcast", attribute(steps=(1, 1)), "has shape"),
    ("reshape", result(shape=(5, 5)), "number of elements"),
    ("permute", attribute(axes=(1, 1)), "not a permutation"),
    ("permute", attribute(axes=(0, 1)), "has shape"),
    ("slice", attribute(axis=2), "axis is out of range"),
    ("slice", attribute(axis=0), "has shape"),
    ("window", result(shape=(4, 3)), "wrong number of dimensions"),
    ("concat", field("inputs", lambda node: node.inputs[:1]), "takes at least 2"),
    ("concat", operand(1, "h"), "a piece has type bf16"),
    ("concat", operand(1, "v"), "a piece has the wrong number of dimensions"),
    ("concat", result(shape=(8, 6)), r"expected \[7, 6\]"),
    ("gather", attribute(axes=(None,)), "what each dimension of its table follows"),
    ("gather", attribute(axes=(None, 2)), "out of range"),
    ("gather", attribute(axes=(None, None)), "one index for each"),
    ("gather", operand(1, "k"), "an index has type i32"),
    ("gather", operand(1, "i"), "an index has shape"),
    ("reduce", attribute(kind="mean"), "no such kind"),
    ("reduce", attribute(axes=(1, 0)), "in range and in order"),
    ("reduce", attribute(axes=(0,)), "has shape"),
    ("reduce", operand(0, "h"), "its operand has type bf16; expected f32"),
    ("scan", result(shape=(4,)), "has shape"),
    ("contract", operand(1, "h"), "its second operand has type bf16"),
    ("contract", result(dtype=torch.float64), "does not follow from its operands"),
    ("contract", operand(1, "line"), "does not multiply matrices"),
    ("contract", operand(1, "long"), "its second operand has shape"),
    ("contract", result(shape=(4, 7)), "its first operand has shape"),
    ("contract", field("attrs", {}), "lacks the attribute 'tf32'"),
    ("scatter", attribute(combine="prod"), "no such way to combine"),
    ("scatter", operand(0, "h"), "fewer than 32 bits"),
    ("scatter", operand(2, "h"), "its source has type bf16"),
    ("scatter", operand(2, "x"), "a step of its route"),
    ("scatter", attribute(route=()), "the end of its route"),
    ("scatter", field("inputs", lambda node: node.inputs[::2]), "one index for each"),
    ("store", result(strides=None), "not new, dense memory"),
    ("store", result(strides=(1,) * 9), "one stride for each dimension"),
    ("view", operand(0, "pure"), "views a pure value"),
    ("view", result(base=None), "not the memory that it views"),
    ("view", operand(1, "h"), "has shape"),
    ("view", with_an_offset_and_two_operands, "cannot have an offset"),
    ("aten.mm.default", operand(0, "pure"), "an operand is a pure value"),
    ("aten.mm.default", attribute(args=(OperandRef(0), OperandRef(2))), "operand that it does not have"),
    ("aten.mm.default", attribute(paths=()), "one path for each result"),
    ("attention", field("outputs", lambda node: (replace(node.outputs[0]),)), "not those that its body writes"),
    ("require", field("attrs", {}), "lacks the attribute 'condition'"),
    ("assign", operand(0, "pure"), "overwrites a pure value"),
    ("assign", result(base=None), "not the memory that it overwrites"),
    ("assign", field("attrs", {}), "indices but no route"),
    ("assign", attribute(combine="prod"), "no such way to combine"),
]


@pytest.mark.parametrize(("op", "change", "problem"), FAULTS, ids=[f"{op}: {problem}" for op, _, problem in FAULTS])
def test_a_fault_is_shown_on_the_op_that_has_it(op, change, problem):
    graph = {"assign": with_an_assignment, "contract": with_a_product, "attention": with_attention}.get(op, every_op)()
    given = {each.label: each.value for each in graph.inputs}
    given["pure"] = next((node.output for node in graph.nodes if node.outputs and not node.output.is_buffer), None)
    node = nodes(graph, op)[0]
    node.origin = node.origin._replace(line="the faulty line")
    change(node, given)
    with pytest.raises(CompilerError, match=rf"after a pass:(?s:.*)the faulty line\n    \^ .*{problem}"):
        verify(graph, "a pass")


def test_a_result_must_be_a_buffer_that_the_graph_defines():
    graph = graph_of("x: f32[4]", "y = exp(x)", "return y")
    (buffer,) = graph.outputs
    for wrong, problem in (buffer.node.inputs[0], "a pure value"), (replace(buffer), "never defined"):
        with pytest.raises(CompilerError, match=rf"return \[v\d\]\n    \^ a result is {problem}"):
            verify(replace(graph, outputs=[wrong]))


def test_sizes_that_may_be_equal_are_no_fault():
    graph = graph_of("x: f32[n], y: f32[m]", "z = exp(x)", "return z")
    x, y = (each.value for each in graph.inputs)
    nodes(graph, "exp")[0].inputs = (y,)
    verify(graph)
    graph.facts = graph.facts.with_range(x.shape[0], 0, 3).with_range(y.shape[0], 4, 9)
    with pytest.raises(CompilerError, match="has shape"):
        verify(graph)
