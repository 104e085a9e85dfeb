import pytest
import torch
from torch.testing import assert_close

import fuser

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def layer(x):
    y = (x @ x.T).relu() + 1
    return y.sort().values


def double(x):
    return x * 2 + 1


@pytest.mark.parametrize("wrap", [lambda fn: fn, fuser.compile], ids=["plain", "compiled"])
def test_the_report_says_what_fused_and_why_the_rest_did_not(wrap):
    text = str(fuser.explain(wrap(layer), (torch.randn(3, 4),)))
    assert text.startswith("graphs: 1, groups: 1, kernels: 1, launches: 1, unfused ops: 2\n")
    assert "1 x fn_relu_add_" in text
    assert "aten.mm.default: a library does it best" in text
    assert "fuser has no rule for it" in text
    assert "return y.sort().values" in text


def test_reports_neither_use_up_dynamos_limit_nor_change_what_it_compiles_later():
    fast, x = torch.compile(double, backend="fuser"), torch.randn(3, 4)
    with torch._dynamo.config.patch(recompile_limit=3):
        fast(x)
        for rows in range(5, 9):
            assert len(fuser.explain(double, (torch.randn(rows, 2),), dynamic=False).groups) == 1
            assert len(fuser.explain(double, (torch.randn(rows, 4),)).groups) == 1
        before = fuser.stats().graphs
        fast(x)
        assert fuser.stats().graphs == before
        # Only the rows have changed in these calls, so Dynamo keeps the columns static until the last.
        for shape, graphs in [((6, 4), 1), ((7, 4), 1), ((7, 5), 2)]:
            assert_close(fast(x := torch.randn(shape)), double(x))
            assert fuser.stats().graphs == before + graphs


def test_a_tensor_in_place_of_the_tuple_is_refused():
    with pytest.raises(fuser.UsageError, match="'args' is a Tensor; expected a tuple"):
        fuser.explain(double, torch.randn(1, 3))


def test_the_report_gives_each_launchs_bytes_and_grid():
    pytest.importorskip("triton")
    text = str(fuser.explain(lambda x: x.softmax(1), (torch.randn(300, 1024),), target="sm_90"))
    assert "2,457,600 bytes, grid 300 x 1 of 1 warps" in text
