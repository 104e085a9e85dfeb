"""Programs that the sweeps found to differ from eager, cut down."""

import random
from unittest import mock

import pytest
import torch
from comparison import on_target
from differential import research
from differential.programs import Line, Program
from differential.verdict import check

from fuser.torch_private.patches import capturing_sizes_from_data

pytestmark = pytest.mark.filterwarnings("ignore")


def counting(*shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).to(dtype).view(shape)


def test_an_exported_result_keeps_the_order_of_an_argument_with_gaps():
    x = counting(300).as_strided((16, 4, 2), (2, 64, 32))
    assert check(Program([{"x0": x}], (Line("v0", "x0.floor()"),), ("v0",), "export"), "cpu").outcome == "ok"


@pytest.mark.parametrize("view", ["v0.flatten()", "v0.flatten().view_as(v0)"])
def test_a_detached_view_of_a_result_needs_no_gradient(view):
    lines, x = (Line("v0", "x0 * 2"), Line("v1", f"{view}.detach()")), counting(3, 2).requires_grad_()
    assert check(Program([{"x0": x}], lines, ("v1", "v0"), "static"), "cpu") == ("ok", "")


@pytest.mark.slow
def test_a_product_of_many_sizes_is_exported():
    lines = Line("v0", "x0.reshape(2, -1)"), Line("v1", "F.pad(v0.flatten(), (0, -v0.numel() % len(x1)))")
    calls = [
        {"x1": torch.ones(length), "x0": counting(*shape).permute(1, 2, 0, 3)}
        for length, shape in ((5, (2, 3, 12, 2)), (2, (3, 4, 24, 14)))
    ]
    program = Program(calls, (*lines, Line("v2", "v1.view(-1, len(x1)).flatten()")), ("v2",), "export")
    assert check(program, "cpu") == ("ok", "")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [123, 138])
def test_a_second_derivative_takes_a_lazily_conjugated_gradient(seed):
    assert research.check(research.of_complex_numbers(random.Random(seed)), "cpu", order=2).outcome == "ok"


def case(name, expression, dynamic=False, target="cpu", **inputs):
    """The last of the statements in `expression` is the result."""
    lines = tuple(Line(f"v{i}", each.strip()) for i, each in enumerate(expression.split(";")))
    return pytest.param(
        Program([inputs], lines, (lines[-1].name,), "dynamic" if dynamic else "static"), target, id=name
    )


def test_a_second_product_that_is_the_same_along_an_axis_of_its_result():
    shuffled = "v0.reshape(-1, 33).T.neg().reshape(-1, 33).T.reshape(99, -1).T.flatten()"
    lines = Line("v0", "two_layers(x0.mT.flatten(0, 1), -x0.mT.flatten(0, 1))"), Line("v1", shuffled)
    x = (counting(33, 33, 1, dtype=torch.float64) % 7 / 4 - 0.75).expand(-1, -1, 3)
    program = Program([{"x0": x}], lines, ("v1",), "static", {"products": "generated"}, unsigned=frozenset(["v1"]))
    assert check(program, "cpu") == ("ok", "")


def test_an_infinite_score_gives_nan_in_half_precision_too():
    x = counting(16, 8, dtype=torch.float16) / 64
    x[1, 2] = torch.inf
    lines, rounded = (Line("v0", "repeated_heads(x0, 1)"),), frozenset(["v0"])
    assert check(Program([{"x0": x}], lines, ("v0",), "static", {"products": "generated"}, rounded), "cpu") == (
        "ok",
        "",
    )


def test_a_nan_that_neither_of_eagers_forms_has_is_wrong():
    program = Program([{"x0": counting(4)}], (Line("v0", "x0.exp()"),), ("v0",), rounded=frozenset(["v0"]))
    with mock.patch("differential.verdict.compiled", return_value=lambda x: (x.exp().where(x > 0, torch.nan),)):
        assert check(program, "cpu").outcome == "wrong"


CASES = [
    case("a running sum of one truth value", "x0.any(0); v0.cumsum_(0)", x0=counting(4)),
    case(
        "a result beside a transform's wrappers",
        "torch.func.jvp(lambda x: x * 2, (x0 * 1,), (x0 / 2,))[1]; v0.sum(); (v0, v1)[0]",
        x0=counting(4).requires_grad_(),
    ),
    case("a sum of one negative zero", "x0.sum(1)", x0=-torch.zeros(3, 1)),
    case("a sum of two negative zeros", "x0.sum(1)", x0=-torch.zeros(3, 2, 4)),
    case("the gradient of overlapping windows", "(x0 * 2).unfold(1, 2, 1)", x0=counting(2, 4).requires_grad_()),
    case("a view of a written input with gaps", "x0.add_(1); x0.chunk(2)[1]", True, x0=counting(20)[4::2]),
    case(
        "a view of an input that is written in training", "x0.mul_(x1); x0[len(x0) // 2 :]", True,
        x0=counting(20)[4::2], x1=counting(8).requires_grad_(),
    ),
    case("filling a permuted tensor", "x0.index_fill(0, torch.zeros(1).long(), 1)", x0=counting(4, 2, 3)[::2].mT),
    case("a number added under vmap", "torch.vmap(lambda t: t + 1)(x0)", x0=counting(2)),
    case("no elements divided by zero", "x0[x0 > 9]; (torch.arange(len(v0)) % len(v0)).sum()", x0=counting(3)),
    case(
        "only a view of a broadcast input", "x0[len(x1) :]", True,
        x0=counting(6, 1).expand(6, 5).requires_grad_(), x1=counting(3),
    ),
    case("joining an empty slice", "torch.cat([x1[len(x0) :], x0], 1)", True, x0=counting(3, 2), x1=counting(4)[:3]),
    case("floats past 16 bits", "x0.short()", x0=torch.tensor([4e4, -7e4, 3e9, -3e9])),
    case("dropped integers", "torch.ops.aten.native_dropout_backward(x0, x0 > 1, 0.5)", x0=torch.arange(4)),
    case("unique columns", "x0.unique(dim=1) + x0.unique_consecutive(dim=-1)", x0=counting(3, 4)),
    case(
        "the gradient of filling a 0-d tensor", "x0.index_fill(0, torch.zeros(1).long(), x1)",
        x0=counting().requires_grad_(), x1=counting().requires_grad_(),
    ),
    case("a scan in place of a permuted tensor", "x0 * 0.5; v0.cumsum_(1); v1.relu()", x0=counting(3, 4).T),
    case("a fill in place of a permuted view", "x0.T; v0.masked_fill_(v0 > 2, 1); v1 + 1", True, x0=counting(3, 4)),
    case(
        "adding rows to a permuted tensor", "x0 / 4; v0.index_add_(0, torch.arange(3), v0 + 1); v1.movedim(0, 2) * 2",
        x0=counting(3, 4, 2).mT.requires_grad_(),
    ),
    case(
        "an overflow that cancels",
        "x0 * x0 - x0 * x0; torch.stack([v0.isnan(), v0.isfinite(), (v0 + 1).float().isnan()])",
        x0=torch.tensor([2.0, 300.0]).half(),
    ),
    case(
        "a tangent that needs a gradient", "torch.func.jvp(lambda t: t * 2, (x0 * 1,), (x0 / 2,))[1]; v0.sum(0)",
        x0=counting(2, 3).requires_grad_(),
    ),
    case(
        "contiguous operands with a permuted result", "x0 - x1",
        x0=counting(33).as_strided((1, 1, 33), (1, 33, 1)), x1=counting(33, 1),
    ),
    case("a write to one window that is longer than its step", "x0.unfold(1, 3, 2); v0.add_(1)", x0=counting(2, 4)),
    case("padding that cuts by a size", "F.pad(x0, (1 - len(x1), -1))", True, x0=counting(3, 11, 5).mT, x1=counting(4)),
    case("a permuted write under vmap", "torch.vmap(lambda t: (t * 2).T.cumsum_(1) + 1)(x0)", x0=counting(2, 3, 4)),
]  # fmt: skip


@pytest.mark.parametrize(("program", "target"), CASES)
def test_matches_eager(program, target):
    if target == "triton":
        pytest.importorskip("triton")
    with on_target(simulated=target == "triton"), capturing_sizes_from_data():
        assert check(program, target) == ("ok", "")
