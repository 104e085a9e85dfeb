import pytest
import torch
import torch.nn.functional as F
from graph_text import after, graph_of, is_unchanged_by, nodes, stored
from torch.testing import assert_close

import fuser
from fuser.passes.convolutions import FORWARD, channels_last, fold_batch_norms, run_channels_last

SETTINGS = "[1, 1], [1, 1], [1, 1], false, [0, 0], 1"


def chain(count, dtype="f32", batch=2, ending="", results=""):
    """Convolutions `c0`, `c1`... with a relu after each."""
    layers = (f"c{i} = convolution(x{i}, w, none, {SETTINGS})\nx{i + 1} = relu(c{i})" for i in range(count))
    return f"x0: {dtype}[{batch}, 4, 6, 6], w: {dtype}[4, 4, 3, 3]", *layers, ending, f"return {results or f'x{count}'}"


def is_channels_last(value):
    return value.strides == channels_last(value.shape)


@pytest.mark.parametrize("batch", [2, "n"])
def test_three_convolutions_run_channels_last_with_no_copy_between_them(batch):
    graph = after(graph_of(*chain(3, batch=batch)), run_channels_last)
    assert all(is_channels_last(value) for call in nodes(graph, FORWARD) for value in (*call.inputs, call.output))
    assert stored(graph).count("input") == 2 and "call" not in stored(graph)
    assert not is_channels_last(graph.outputs[0])


@pytest.mark.parametrize(("count", "dtype", "ahead_of_time"), [(2, "f32", False), (1, "f32", True), (3, "f64", False)])
def test_fewer_or_in_another_type_are_left_alone(count, dtype, ahead_of_time):
    graph = after(graph_of(*chain(count, dtype)), run_channels_last, ahead_of_time)
    assert not any(is_channels_last(value) for call in nodes(graph, FORWARD) for value in (*call.inputs, call.output))


def test_in_training_weights_are_not_copied_even_when_the_halves_come_again():
    graph = after(after(graph_of(*chain(3)), run_channels_last, False, True), run_channels_last)
    assert {tuple(map(is_channels_last, call.inputs)) for call in nodes(graph, FORWARD)} == {(True, False)}


def test_a_built_graph_gets_it_and_results_views_and_other_calls_see_eagers_strides():
    signature, *statements = chain(3, batch="n", ending="v = reshape(c1, [-1, 6])\np = mm(v, m)", results="c2, p")
    text = "\n".join([f"graph({signature}, m: f32[6, 2]):", *statements])
    x, w, m = torch.randn(3, 4, 6, 6), torch.randn(4, 4, 3, 3), torch.randn(6, 2)
    c1 = F.conv2d(F.conv2d(x, w, padding=1).relu(), w, padding=1)
    expected = F.conv2d(c1.relu(), w, padding=1), c1.reshape(-1, 6) @ m
    assert_close(fuser.build(fuser.parse(text))(x, w, m), expected, rtol=1e-4, atol=1e-3, check_stride=True)


def normalised(frozen="w var scale", results="y"):
    graph = graph_of(
        "x: f32[2, 4, 6, 6], w: f32[4, 4, 3, 3], bias: f32[4], mean: f32[4], var: f32[4], scale: f32[4], shift: f32[4]",
        f"c = convolution(x, w, bias, {SETTINGS})",
        "y = batch_norm(c, mean, var, scale, shift)",
        f"return {results}",
    )
    graph.frozen = {each.value: True for each in graph.inputs if each.label in frozen.split()}
    return graph


def test_a_frozen_batch_norms_scale_goes_into_the_weight():
    graph = after(normalised(), fold_batch_norms)
    (call,) = nodes(graph, FORWARD)
    assert [value.node.inputs[0].op for value in call.inputs[1:]] == ["mul"]
    assert [node.op for node in graph.nodes if call.output in node.inputs] == ["add"]


@pytest.mark.parametrize("case", [{"frozen": "w var"}, {"frozen": "var scale"}, {"results": "y, c"}])
def test_not_if_the_scale_or_the_weight_can_change_or_the_convolution_has_another_use(case):
    assert is_unchanged_by(normalised(**case), fold_batch_norms)
