import html
import re

import pytest
import torch
from torch.testing import assert_close

import fuser

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def layer(x):
    y = (x @ x.T).relu() + 1
    return y.logcumsumexp(-1)


def double(x):
    return x * 2 + 1


@pytest.mark.parametrize("wrap", [lambda fn: fn, fuser.compile], ids=["plain", "compiled"])
def test_the_report_says_what_fused_and_why_the_rest_did_not(wrap):
    text = str(fuser.explain(wrap(layer), (torch.randn(3, 4),)))
    assert text.startswith("graphs: 1, groups: 1, kernels: 1, launches: 1, unfused ops: 2\n")
    assert "1 x fn_relu_add_" in text
    assert "aten.mm.default: it is too small to be worth a kernel" in text
    assert "fuser has no rule for it" in text
    assert "return y.logcumsumexp(-1)" in text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "2 x addmm: a kernel is faster than the library"),
        ({"products": "generated"}, "2 x addmm: the options ask for generated products"),
        ({"products": "library"}, "2 x aten.addmm.default: the options ask for the library's products"),
        ({"products": "generated", "eager_rounding": True}, "2 x aten.addmm.default: eager_rounding asks"),
    ],
)
def test_the_report_and_the_page_say_who_does_each_product_and_why(options, expected):
    def twice(x, w):
        return torch.addmm(w[0], torch.addmm(w[0], x, w), w)

    report = fuser.explain(twice, (torch.randn(20, 64), torch.randn(64, 64)), dynamic=False, **options)
    assert expected in str(report)
    assert ("Generated products" in str(report)) == ("aten" not in expected)
    assert expected.partition(": ")[2] in html.unescape(report._page())


def test_a_product_that_becomes_a_plain_sum_is_listed_too():
    report = fuser.explain(torch.bmm, (torch.randn(5, 3, 3), torch.randn(5, 3, 3)), dynamic=False, products="generated")
    assert "1 x bmm: the options ask for generated products" in str(report)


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
    assert re.search(
        r"2.46 MB -> 2.46 MB\n +over \[s0, reduce s1\], \d+ buckets, grid 300 x 1 of 1 warps, \d+ registers", text
    )


def test_bytes_before_fusion_are_those_of_eagers_ops_and_the_costliest_kernel_is_first():
    def fn(small, large):
        return small.exp(), (large * 2 + large).T.relu()

    text = str(fuser.explain(fn, (torch.randn(25), torch.randn(50, 50))))
    assert re.findall(r"\w+: (.*B -> .*B)", text) == ["70 kB -> 20 kB", "200 B -> 200 B"]


def broken(x):
    y = x.sin()
    print(end="")
    return y.cos() if y.sum() > 0 else y.exp()


def test_each_graph_break_has_its_cause_and_line():
    breaks = str(fuser.explain(broken, (torch.ones(3),))).partition("Graph breaks\n")[2].splitlines()
    assert "print" in breaks[0]
    assert breaks[1].endswith('print(end="")')
    assert "Data-dependent branching" in breaks[2]
    assert breaks[3].endswith("if y.sum() > 0 else y.exp()")


def test_the_recompilations_so_far_have_their_causes_and_reports_add_none():
    fast = fuser.compile(double)
    fuser.explain(double, (torch.randn(3, 4, 5),))
    fast(torch.randn(3))
    assert "Recompilations" not in str(fuser.explain(fast, (torch.randn(3, 4),)))
    fast(torch.randn(3).double())
    (cause,) = fuser.explain(fast, (torch.randn(3),)).recompilations
    assert "'x' dtype mismatch" in cause.reason
    assert cause.line.endswith(": double")


def test_a_function_that_has_hit_dynamos_limit_is_still_explained():
    with torch._dynamo.config.patch(recompile_limit=2):
        for rank in (1, 2, 3):
            fuser.compile(double)(torch.ones([2] * rank))
        text = str(fuser.explain(double, (torch.ones(2),)))
    assert text.startswith("graphs: 1,")
    assert "it has hit Dynamo's limit" in text


@pytest.mark.parametrize(
    ("fn", "how", "message"),
    [
        (broken, {"fullgraph": True}, r'print\(end=""\)\n.*print'),
        (lambda x: x @ x.new_ones(5), {}, r"x @ x.new_ones\(5\).*\n.*5"),
    ],
)
def test_a_function_that_cannot_be_traced_gives_the_line_and_the_cause(fn, how, message):
    with pytest.raises(fuser.UsageError, match=rf"cannot trace .*test_report.py:\d+: .*{message}"):
        fuser.explain(fn, (torch.ones(3),), **how)


def test_a_long_report_fits_a_screen():
    lines = "\n ".join(f"x = (x.logcumsumexp(-1) * {n}.5).sum(0, keepdim=True).expand({n + 2}, -1)" for n in range(14))
    exec(f"def fn(x):\n {lines}\n return x", scope := {})
    text = str(fuser.explain(scope["fn"], (torch.randn(3, 4),), dynamic=False, target="interpreter")).splitlines()
    assert 20 < len(text) <= 40
    assert "The HTML form has every row" in text[-1]


def test_the_ir_is_dumped_after_each_pass_though_the_graph_is_in_the_cache(tmp_path):
    for options in ({}, {"dump": tmp_path}):
        torch.compiler.reset()
        fuser.compile(layer, **options)(torch.randn(3, 4))
    dumps = {path.stem[3:]: path.read_text() for path in sorted(tmp_path.glob("graph0/*"))}
    assert {"remove_dead_nodes", "nest_sums", "place_anchors", "write_into_concatenations"} < dumps.keys()
    assert "= call aten.mm.default(v0, v" in dumps["given"]
    assert all("fn_relu_add_" in dumps[stage] for stage in ("groups", "kernels", "loops", "sources", "program"))


def test_the_report_has_the_graph_break_that_a_size_from_data_needs():
    def fn(x):
        return (x * 2)[x > 0].squeeze() + 1

    report = fuser.explain(fn, (torch.tensor([1.0, -1.0, 2.0]),), dynamic=False)
    before = fuser.stats().graphs
    fuser.compile(fn, dynamic=False)(torch.tensor([1.0, -1.0, 2.0]))
    assert len(report.compilations) == fuser.stats().graphs - before > 1


def test_sizes_from_data_count_as_they_were_in_the_call():
    x = torch.ones(20, 16)
    report = str(fuser.explain(lambda x, mask: x[mask].sin() * 2, (x, torch.arange(20) < 12)))
    assert "3.07 kB" in report and "1.54 kB" in report  # two ops, and one kernel, that read and write 12 rows
    assert "2.07 kB" in report  # the mask, and 20 rows and 12
