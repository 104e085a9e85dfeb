import json
import re
import threading

import pytest
import torch

import fuser
from fuser.runtime.python.observing import profiling

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def layer(x, w):
    return (x @ w).tanh()  # "</script>\\


def spans(trace, folder):
    trace.save(folder / "trace.json")
    return [each for each in json.loads((folder / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]


def test_each_instruction_has_its_time_bytes_and_line_and_nothing_is_compiled_for_it(tmp_path):
    fast, w = fuser.compile(layer), torch.randn(8, 16)
    fast(torch.randn(3, 8), w)
    before = fuser.stats().graphs
    with fuser.profile() as trace:
        fast(torch.randn(5, 8), w)
        (thread := threading.Thread(target=fast, args=(torch.randn(7, 8), w))).start()
        thread.join()
    fast(torch.randn(3, 8), w)
    found = spans(trace, tmp_path)
    assert [each["args"]["bytes"] for each in found] == [4 * (40 + 128 + 80), 8 * 80, 4 * (56 + 128 + 112), 8 * 112]
    assert [each["name"][:7] for each in found] == ["aten.mm", "fn_tanh"] * 2
    assert all(each["args"]["line"].endswith('"</script>\\\\') and each["dur"] > 0 for each in found)
    assert len({each["tid"] for each in found}) == 2
    assert "in 4 instructions" in str(trace)
    assert "test_profile.py:15: return (x @ w).tanh()" in str(trace)
    assert fuser.stats().graphs == before


@pytest.mark.parametrize("products", ["generated", "library"])
def test_products_have_their_arithmetic_beside_their_bytes(products, tmp_path):
    text = "y = linear(x, w)\n e = exp(w)\n z = bmm(u, u)\n return y, e, z"
    program = fuser.build(f"graph(x: f32[b, m, k], w: f32[n, k], u: f32[b, 3, 3]):\n {text}", products=products)
    with fuser.profile() as trace:
        program(torch.randn(2, 5, 8), torch.randn(7, 8), torch.randn(2, 3, 3))
    found = [each["args"] for each in spans(trace, tmp_path)]
    assert sorted(each.get("FLOP", 0) for each in found) == [0, 2 * 2 * 3**3, 2 * 2 * 5 * 8 * 7]
    assert all(each["FLOP/s"] > 0 for each in found if "FLOP" in each)
    assert len(re.findall(r"% +\d+\.\d  (fn|aten)", str(trace))) == 2


def test_backward_and_the_blocks_of_a_branch_are_in_it(tmp_path):
    fast = fuser.compile(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.exp, (x,)), dynamic=False)
    with fuser.profile() as trace:
        fast(torch.ones(3, requires_grad=True)).sum().backward()
    names = " ".join(each["name"] for each in spans(trace, tmp_path))
    assert [name for name in ("if", "sin", "cos", "exp") if name in names] == ["if", "sin", "cos"]


def test_when_it_is_off_no_instruction_is_watched_even_after_an_error(monkeypatch):
    program = fuser.build("graph(x: f32[n]):\n y = exp(x)\n return y")
    with pytest.raises(fuser.UsageError), fuser.profile() as trace:
        program(torch.ones(2, 2))
    monkeypatch.setattr(profiling, "Sample", None)
    program(torch.ones(2))
    assert str(trace) == "No compiled code ran."


def test_kernels_have_their_names_in_pytorchs_profiler():
    fast, args = fuser.compile(layer), (torch.randn(3, 8), torch.randn(8, 16))
    fast(*args)
    with torch.profiler.profile() as profile:
        fast(*args)
    assert sum(each.name.startswith("fn_tanh_") for each in profile.events()) == 1
