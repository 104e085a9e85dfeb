import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fuser

SAVED = Path(__file__).with_name("version_1.txt")
TEXT = SAVED.read_text()


def uncommented(text):
    return re.sub("  #.*", "", str(text))


def test_text_of_version_1_prints_back_and_runs():
    graph = fuser.parse(SAVED)
    assert uncommented(graph) == uncommented(TEXT)
    x, weight = torch.randn(3, 8), torch.randn(8).bfloat16()
    a, b = F.layer_norm(x, [8], weight.float(), eps=1e-6).chunk(2, -1)
    expected = F.gelu(a, approximate="tanh") * 0.5, b.sum(1, True, dtype=torch.float64) + 2, 16
    assert_close(fuser.build(graph)(x, weight, 0.5, 2), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("  %", "\t%").replace(", ", ",\t"),
        lambda text: "\n# a comment\n\n" + text.replace("\n", "  \n\n  # return (\n"),
        lambda text: text.rstrip().removeprefix("version 1\n").replace("\n  ", "\n"),
        lambda text: text.replace("(x: f32", "(\n  x: Float32").replace("gelu(", "GELU (").replace("true", "True"),
        lambda text: text.replace("graph", "Graph").replace("return", "RETURN").replace("axes=", "Axes\u00a0= "),
    ],
)
def test_however_it_is_saved_it_is_the_same_graph(retype, tmp_path):
    (path := tmp_path / "graph.txt").write_bytes(retype(TEXT).encode())
    assert fuser.parse(retype(TEXT)) == fuser.parse(path) == fuser.parse(TEXT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1, column 1: expected 'dim' or 'graph', but found the end of the text"),
        ("version 2\ngraph(", "line 1, column 9: this text has version 2"),
        ("graph(x: f33[n]):", "line 1, column 10: expected a type"),
        ("graph(x: f32[n])\n", "line 1, column 17: expected ':', but found the end of the line"),
        ("graph(x: f32[n]):\n  y = exp(x)\n", "expected a statement or 'return', but found the end of the text"),
        ("graph(x: f32[n]):\n  y = exp(X)\n  return y", "line 2, column 11: X is not defined; did you mean x?"),
        (
            "graph(x: f32[n]):\n  y = sofmax(x)\n  return y",
            "line 2, column 7: unknown op 'sofmax'; did you mean 'softmax'",
        ),
        ("graph(x: f32[n]):\n  y = exp(x\n  return y", "line 3, column 3: expected ',' or ')', but found 'return'"),
        ("graph(x: f32[n]):\n  x = exp(x)\n  return x", "line 2, column 3: x is already the name of a value"),
        (
            "graph(x: f32[n]):\n  y, z = exp(x)\n  return y",
            "line 2, column 3: exp gives 1 results here, but 2 are named",
        ),
        (
            "graph(x: f32[3], y: f32[4]):\n\tz = add(x, y)\n\treturn z",
            "line 2, column 6: add(x: f32[3], y: f32[4]): sizes 3",
        ),
        ("graph(x: f32[n * n]):\n  return x", "line 2, column 3: no input's size tells the dimension n"),
        ("graph(x: f32[n]):\n  return x\n  return x", "line 3, column 3: expected the end of the text"),
        ("dim n: most=3\n", "line 1, column 8: expected 'min' or 'max' or 'multiple_of'"),
        ("graph(x: f32[" + "(" * 100_000, "may nest 32 deep at most"),
        ("graph(x: f32[n" + " + 1" * 100_000, "may nest 32 deep at most"),
        ("graph(x: f32[" + "9" * 10_000, "line 1, column 14: expected a number of at most 63 bits"),
        ("#" * (1 << 24) + "\n", "16,777,216 characters at most"),
    ],
    ids=range(18),
)
def test_a_mistake_is_located_and_explained(text, message):
    with pytest.raises(fuser.UsageError, match=re.escape(message)):
        fuser.parse(text)


def test_a_file_that_is_missing_or_not_text_is_named(tmp_path):
    (tmp_path / "wide.txt").write_text(TEXT, encoding="utf-16")
    for name in ("wide.txt", "missing.txt"):
        with pytest.raises(fuser.UsageError, match=f"{name}: cannot read it as UTF-8"):
            fuser.parse(tmp_path / name)


def test_a_size_error_at_run_time_quotes_the_line():
    program = fuser.build("graph(x: f32[n], y: f32[k]):\n  z = add(x, y)\n  return z")
    with pytest.raises(fuser.UsageError, match=re.escape("at line 2: z = add(x, y)")):
        program(torch.ones(3), torch.ones(4))


pieces = re.findall(r"\w+|.|\n", uncommented(TEXT))


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.integers(0, len(pieces) - 1), st.integers(0, 2), st.sampled_from([*dict.fromkeys(pieces), ""]))
def test_damaged_text_is_refused_clearly_or_round_trips(start, removed, inserted):
    try:
        graph = fuser.parse("".join([*pieces[:start], inserted, *pieces[start + removed :]]))
    except fuser.UsageError as error:
        assert re.match(r"line \d+, column \d+: ", str(error))
    else:
        assert fuser.parse(str(graph)) == graph
