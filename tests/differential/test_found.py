"""Programs that the sweeps found to differ from eager, cut down."""

import pytest
import torch
from comparison import on_target
from differential.programs import Line, Program
from differential.verdict import check

pytestmark = pytest.mark.filterwarnings("ignore")


def counting(*shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).to(dtype).view(shape)


def case(name, expression, dynamic=False, target="cpu", **inputs):
    """The last of the statements in `expression` is the result."""
    lines = tuple(Line(f"v{i}", each.strip()) for i, each in enumerate(expression.split(";")))
    return pytest.param(Program([inputs], lines, (lines[-1].name,), dynamic), target, id=name)


CASES = [
    case("a sum of one negative zero", "x0.sum(1)", x0=-torch.zeros(3, 1)),
    case("the gradient of overlapping windows", "(x0 * 2).unfold(1, 2, 1)", x0=counting(2, 4).requires_grad_()),
    case("a view of a written input with gaps", "x0.add_(1); x0.chunk(2)[1]", True, x0=counting(20)[4::2]),
    case(
        "a view of an input that is written in training", "x0.mul_(x1); x0[len(x0) // 2 :]", True,
        x0=counting(20)[4::2], x1=counting(8).requires_grad_(),
    ),
]  # fmt: skip


@pytest.mark.parametrize(("program", "target"), CASES)
def test_matches_eager(program, target):
    if target == "triton":
        pytest.importorskip("triton")
    with on_target(simulated=target == "triton"):
        assert check(program, target) == ("ok", "")
