from graph_text import after, graph_of, is_unchanged_by, nodes

from fuser.passes.cleanup import pass_floats_as_arguments, unify_sizes


def test_sizes_that_must_be_equal_get_one_name_and_the_inputs_keep_their_own():
    graph = after(graph_of("x: f32[2, n], y: f32[3, m]", "z = concat([x, y], 0)", "return z"), unify_sizes)
    x, y = graph.inputs
    assert x.value.shape[1] == y.value.shape[1]
    assert x.declared[1] != y.declared[1]


def test_sizes_that_may_broadcast_stay_apart():
    graph = after(graph_of("x: f32[n], y: f32[m]", "z = add(x, y)", "return z"), unify_sizes)
    assert len({each.value.shape for each in graph.inputs}) == 2


def test_the_users_float_becomes_an_argument_but_a_rules_own_does_not():
    graph = graph_of("x: f32[n]", "y = mul(x, 0.25)", "return y")
    (constant,) = nodes(graph, "full")
    constant.origin = constant.origin._replace(floats=(0.5,))
    assert is_unchanged_by(graph, pass_floats_as_arguments)
    constant.origin = constant.origin._replace(floats=(0.25,))
    assert after(graph, pass_floats_as_arguments).floats == {constant.attrs["value"]: 0.25}
