"""With products="auto", a GPU kernel's launch chooses between its own products and the library's.

Most operands are small whole numbers, whose sums are exact in any order.
"""

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.aten.rules import product_choice
from fuser.graph import products
from fuser.runtime.program.records import Call, Launch
from fuser.runtime.python.gpu import tuning

pytestmark = pytest.mark.parametrize("target", ["ptxsim", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
slow, bf16 = pytest.mark.slow, torch.bfloat16


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(product_choice, "LEAST_WORK", 1)
    monkeypatch.setattr(products, "MOST_ROWS_FOR_A_DECODED_WEIGHT", 24)


def whole(*shape, dtype=bf16):
    return torch.randint(-1, 2, shape).to(dtype)


def weight(target, tensor):
    """A parameter, whose sizes are static."""
    return torch.nn.Parameter(tensor.to(target.device), requires_grad=False)


def work_of(target, compiled, *args):
    """Check a call. Returns the library's products, and how many kernels the simulator ran."""
    compiled.check(*args)
    start = target.gpu and len(target.gpu.launches)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*args)
    calls = [each.name[6:] for each in profile.events() if each.name in ("aten::mm", "aten::addmm", "aten::bmm")]
    return calls, target.gpu and len(target.gpu.launches) - start


def int4(x, codes, scales):
    return F.linear(x, ((torch.cat((codes & 15, codes >> 4), -1).to(x.dtype) - 8) * scales).flatten(1))


def rotary(x, w, bias):
    q = F.linear(x, w, bias).unflatten(-1, (-1, 16)).transpose(0, 1)
    return q * 2 + torch.cat((-q[..., 8:], q[..., :8]), -1)


def with_both(x, w, bias):
    return (y := F.linear(x, w, bias)), y.relu()


W, BIAS = (32, 40), (32,)
CASES = {  # a function, its weights or their shapes, the library's products, and the kernels around those
    "linear": (F.linear, [W, BIAS], ["addmm"], 0),
    "gated": (lambda x, w, v: F.linear(x, w).relu() * F.linear(x, v), [W, W], ["mm", "mm"], 1),
    "int4": (int4, [torch.randint(256, (32, 5, 4), dtype=torch.uint8), (32, 5, 1)], ["mm"], 1),
    "rotary": (rotary, [(48, 40), (48,)], ["addmm"], 1),
    "stored and used": (with_both, [W, BIAS], ["addmm"], 1),
    "transposed": (lambda x, w, bias: F.linear(x, w, bias).T.contiguous(), [W, BIAS], ["addmm"], 0),
    "computed input": (lambda x, w, v: F.linear(x.abs(), w) + F.linear(x.abs(), v), [W, W], ["mm", "mm"], 2),
    "cast bias": (lambda x, w, bias: F.linear(x, w, bias.to(bf16)), [W, torch.arange(32.0)], ["addmm"], 1),
    "flipped": (lambda x, w: F.linear(x.flip(0), w[:, 2:42]), [(32, 44)], ["mm"], 1),
    "batched": (lambda x, w: x.unflatten(1, (2, 20)).transpose(0, 1) @ w, [(2, 20, 32)], ["bmm"], 0),
    "lookup": (lambda x, table, codes: x @ table[codes.long()], [(3,), whole(40, 32, dtype=torch.int8)], ["mm"], 1),
}


@pytest.mark.parametrize("name", [*list(CASES)[:4], *(pytest.param(each, marks=slow) for each in list(CASES)[4:])])
def test_a_kernel_made_for_few_rows_calls_the_library_for_many(target, name):
    fn, weights, calls, kernels = CASES[name]
    held = [weight(target, whole(*each) if type(each) is tuple else each) for each in weights]
    compiled = target.compile(lambda x: fn(x, *held), dynamic=None)
    with_rows = {rows: whole(rows, 40) for rows in (5, 37)}
    assert work_of(target, compiled, with_rows[5])[0] == []
    assert work_of(target, compiled, with_rows[37]) == (calls, target.gpu and kernels)
    assert len(compiled.report.compilations) == 1
    assert "calls the library with more rows" in str(compiled.report)


def test_a_bad_index_in_an_operand_is_still_caught(target):
    if target.name == "cuda":
        pytest.skip("a device assert spoils the process")
    table, codes = weight(target, whole(3)), weight(target, torch.full((40, 32), 5, dtype=torch.int8))
    with pytest.raises(Exception, match="out of"):
        target.compile(lambda x: x @ table[codes.long()], dynamic=None)(whole(37, 40))


@pytest.mark.needs_values
@pytest.mark.parametrize("addend", ["row", "matrix", "scaled row"])
def test_a_sum_is_not_rounded_before_its_addend(target, addend):
    """Each sum is 257, which bfloat16 rounds to 256."""
    w = weight(target, torch.tensor([256, 1, 0, 0, 0, 0, 0, 0], dtype=bf16).repeat(32, 1))

    def fn(x):
        other = x[:, :1] * -w[:, 0] if addend == "matrix" else -w[:, 0] if addend == "row" else w[:, 0]
        return torch.addmm(other, x, w.T, beta=-1 if addend == "scaled row" else 1)

    compiled = target.compile(fn, dynamic=None)
    for rows in (5, 37):
        assert compiled(torch.ones(rows, 8, dtype=bf16)).unique().tolist() == [1]


def test_a_large_dense_product_is_one_call_with_its_bias(target):
    report = target.check(
        F.linear, whole(37, 40), whole(*W), whole(*BIAS), dynamic=None, unfused=["aten.addmm.default"]
    )
    instructions = report.compilations[0].program.instructions
    assert [each.op for each in instructions if isinstance(each, Call | Launch)] == ["aten.addmm.out"]


def test_the_option_generated_never_calls_the_library(target):
    compiled = target.compile(lambda x, w: x @ w, dynamic=None, products="generated")
    assert [work_of(target, compiled, whole(rows, 40), whole(40, 32))[0] for rows in (5, 37)] == [[], []]


@pytest.mark.parametrize("winner", ["library", "generated"])
def test_autotune_times_a_large_product_beside_the_library(target, winner, monkeypatch, tmp_path):
    class Clock(tuning.Clock):
        def card(self):
            return str(tmp_path)

        def is_capturing(self):
            return False

        def milliseconds(self, work):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                work()
            return 1 if any(each.name == "aten::addmm" for each in profile.events()) == (winner == "library") else 2

    monkeypatch.setattr(tuning, "Clock", Clock)
    monkeypatch.setattr(tuning, "REPEATS", 1)
    compiled = target.compile(lambda *args: F.linear(*args).relu(), autotune=True)
    calls, _ = work_of(target, compiled, whole(37, 40), whole(*W), whole(*BIAS))
    assert calls == ["addmm"] * (winner == "library")
    assert "timed beside the library" in str(compiled.report)


def test_an_exported_file_has_the_bucket(target, tmp_path):
    layer, x = torch.nn.Linear(40, 32, dtype=bf16).requires_grad_(False), whole(37, 40)
    for each in layer.parameters():
        each.copy_(whole(*each.shape))
    rows = [{0: torch.export.Dim("rows", min=2, max=99)}]
    fuser.export(torch.nn.Sequential(layer, torch.nn.ReLU()), (x[:5],), None, rows, "sm_90").save(tmp_path / "m.fuser")
    program = fuser.load(tmp_path / "m.fuser", target="sm_90")
    for count, calls in (5, 0), (37, 1):
        with (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
            fuser.profile() as trace,
        ):
            result = program(x[:count].to(target.device))
        torch.testing.assert_close(result.cpu(), layer(x[:count]).relu())
        assert sum(each.name == "aten::addmm" for each in profile.events()) == calls
        assert "in 1 instructions" in str(trace)
