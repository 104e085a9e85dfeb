from graph_text import graph_of


def test_an_op_that_nothing_reads_is_dropped_unless_it_has_an_effect():
    graph = graph_of("x: f32[4]", "a = exp(x)", "b = sin(x)", 'print("{}", b)', "c = cos(x)", "return c")
    assert [node.op for node in graph.nodes] == ["sin", "store", "call", "cos", "store"]
