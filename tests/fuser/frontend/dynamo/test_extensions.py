"""Registered decompositions, and users' own Triton kernels."""

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.aten.tracing import decompositions


@torch.library.custom_op("fuser_tests::gate", mutates_args=())
def gate(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x * x.sigmoid() * scale, x.sum(-1)


gate.register_fake(lambda x, scale: (torch.empty_like(x), x.new_empty(x.shape[:-1])))
gate.register_autograd(lambda ctx, first, second: (first * 7, None))


def gated(x):
    first, second = gate(x + 1, 2.0)
    return first - second[:, None], first


@pytest.fixture(autouse=True)
def nothing_stays_registered():
    yield
    decompositions.REGISTERED.clear()


def steps(x, scale):
    return torch.nn.functional.silu(x).mul_(scale), x.reshape(x.shape[0], -1).sum(1)


@torch.enable_grad()
def test_a_decomposed_op_fuses_keeps_its_own_gradient_and_is_not_needed_by_an_export(tmp_path):
    x = torch.randn(3, 5)
    assert len(fuser.explain(gated, (x,)).unfused) == 1
    assert fuser.register_decomposition(gate)(steps) is steps
    report = fuser.explain(gated, (x,))
    assert (len(report.groups), report.unfused) == (1, [])
    assert "gate(x + 1, 2.0)" in "".join(
        node.origin.line for node in report.groups[0][1].nodes if node.origin.op == "silu"
    )

    fast = fuser.compile(gated)
    for x in (torch.randn(3, 5, requires_grad=True), torch.randn(4, 9, requires_grad=True)):
        ours, theirs = fast(x), gated(x)
        assert_close(ours, theirs)
        assert_close(torch.autograd.grad(ours[1].sum(), x), torch.autograd.grad(theirs[1].sum(), x))
    fuser.export(gated, (x.detach(),), targets=["cpu"]).save(tmp_path / "gated.fuser")
    assert b"fuser_tests.gate" not in (tmp_path / "gated.fuser").read_bytes()


@pytest.mark.parametrize("declined", [lambda x, scale: NotImplemented, gate], ids=["NotImplemented", "itself"])
def test_a_decomposition_may_leave_the_op_as_it_is(declined):
    fuser.register_decomposition(torch.ops.fuser_tests.gate)(declined)
    assert_close(fuser.compile(gated)(x := torch.randn(3, 5)), gated(x))
    assert len(fuser.explain(gated, (x,)).unfused) == 1


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x, scale: (x, x.sum(0)), r"gives .*float32\[5\].* expected .*float32\[3\]"),
        (lambda x, scale: x, "expected"),
        (lambda x, scale: (x.add_(1), x.sum(1)), "writes to an argument"),
        (lambda x: x, "cannot be traced: TypeError"),
    ],
)
def test_a_decomposition_that_does_not_fit_is_refused_with_the_line(wrong, message):
    fuser.register_decomposition(gate)(wrong)
    with pytest.raises(fuser.UsageError, match=rf"at .*test_extensions.py.*{message}"):
        fuser.compile(gated)(torch.randn(3, 5))


def test_verify_finds_a_decomposition_that_gives_other_values():
    fuser.register_decomposition(gate)(lambda x, scale: steps(x, 1.0))
    assert str(fuser.verify(gated, (torch.randn(3, 5),))).startswith("Wrong: the kernel")


@pytest.mark.parametrize(
    "op", [torch.relu, torch.ops.aten.add_.Tensor, torch.ops.aten.view, torch.ops.aten.linear.default]
)
def test_what_cannot_be_decomposed_is_refused(op):
    with pytest.raises(fuser.UsageError, match=r"cannot decompose|already defined"):
        fuser.register_decomposition(op)


def test_the_cache_never_hides_a_decomposition_of_one_of_pytorchs_ops():
    x = torch.randn(3, 5)
    for expected, function in ((x.sin(), None), (x.cos(), torch.cos), (x.exp(), torch.exp)):
        if function:
            fuser.register_decomposition(torch.ops.aten.sin)(function)
        torch.compiler.reset()
        assert_close(fuser.compile(lambda x: x.sin())(x), expected)
