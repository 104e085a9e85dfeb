"""What forward saves for backward, for how long, and what happens if that changes in between."""

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fuser


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def saved_by(fn, *args):
    """The shapes of the saved tensors that take memory of their own, once the gradients are seen to be eager's."""
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(id(t), t), lambda t: t):
        got = fuser.compile(fn, dynamic=False, fullgraph=True)(*args)
    seed, wanted = torch.randn_like(got), [each for each in args if each.requires_grad]
    assert_close(*(torch.autograd.grad(each, wanted, seed) for each in (got, fn(*args))), rtol=1e-4, atol=1e-4)
    held = {each.untyped_storage().data_ptr() for each in (*args, got)}
    return sorted(tuple(t.shape) for t in saved.values() if t.untyped_storage().data_ptr() not in held)


def test_a_pointwise_chain_is_recomputed():
    assert saved_by(lambda x, y: F.gelu(x * y + 1).sin().exp(), *leaves((8, 9), (8, 9))) == []


def test_a_reduction_is_saved_and_its_operand_recomputed():
    shapes = saved_by(lambda x, w: F.layer_norm(x.tanh(), [9], w), *leaves((8, 9), 9))
    assert [torch.Size(each).numel() for each in shapes] == [8, 8]


def test_a_product_is_saved_and_the_activation_after_it_is_not():
    assert saved_by(lambda x, w: F.silu(x @ w).cos(), *leaves((8, 9), (9, 7))) == [(8, 7)]


def block(x, w):
    return ((x @ w).tanh() @ w.t()).sin()


def test_a_checkpoint_saves_nothing_from_inside():
    assert saved_by(block, *leaves((8, 9), (9, 7))) == [(8, 7), (8, 9)]
    assert saved_by(lambda x, w: checkpoint(block, x, w, use_reentrant=False), *leaves((8, 9), (9, 7))) == []


def test_a_checkpoints_policy_is_followed():
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.tanh.default else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    def selective(x, w):
        return checkpoint(block, x, w, use_reentrant=False, context_fn=contexts)

    assert saved_by(selective, *leaves((8, 9), (9, 7))) == [(8, 7)]


def gate(x, w):
    result = (x.clone() * w).sigmoid()
    x.add_(1)
    return result


def gate_in_a_checkpoint(x, w):
    result = checkpoint(lambda y: (y * w).sigmoid(), x.clone(), use_reentrant=False)
    x.add_(1)
    return result


def gate_through_a_view(x, w):
    result = (x[1].clone() * w).sigmoid()
    x.t()[2:].mul_(3)
    return result


def gate_before_a_library_call(x, w):
    result = (x.clone() @ w).sigmoid()
    x[0] = 5
    return result


@pytest.mark.parametrize("fn", [gate, gate_in_a_checkpoint, gate_through_a_view, gate_before_a_library_call])
def test_backward_never_reads_an_input_that_forward_overwrote(fn):
    x, (w,) = torch.randn(4, 6), leaves(6)
    ours, theirs = x.clone(), x.clone()
    assert_close(torch.autograd.grad(fuser.compile(fn)(ours, w).sum(), w), torch.autograd.grad(fn(theirs, w).sum(), w))
    assert_close(ours, theirs)


def test_nor_one_that_it_overwrote_through_another_input():
    def fn(x, part, w):
        result = (x.clone() * w).sigmoid()
        part.add_(1)
        return result

    x, (w,) = torch.randn(4, 6), leaves(6)
    pairs = (fuser.compile(fn, dynamic=False), x.clone()), (fn, x.clone())
    assert_close(*(torch.autograd.grad(run(each, each[1:3], w).sum(), w) for run, each in pairs))


def test_a_caller_may_reuse_an_input_that_eager_does_not_save():
    def fn(x, w):
        return (x + w).sigmoid().square()

    x, (w,) = torch.randn(4, 6), leaves(6)
    want, got = fn(x, w), fuser.compile(fn)(x, w)
    x.zero_()
    assert_close(*(torch.autograd.grad(each.sum(), w) for each in (got, want)))


@pytest.mark.parametrize("changed", ["input", "result"])
@pytest.mark.parametrize("how", [lambda fn: fn, fuser.compile], ids=["eager", "compiled"])
def test_a_saved_tensor_that_is_changed_in_place_raises(how, changed):
    x, (w,) = torch.randn(4, 6), leaves(6)
    result = how(lambda x, w: (x * w).exp())(x, w)
    with torch.no_grad():
        {"input": x, "result": result}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_retained_graph_gives_the_same_gradients_again():
    x, w = leaves((8, 9), (9, 7))
    loss = fuser.compile(block)(x, w).sum()
    want = torch.autograd.grad(block(x, w).sum(), [x, w])
    for retain in (True, True, False):
        assert_close(torch.autograd.grad(loss, [x, w], retain_graph=retain), want)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_saved_tensors_are_freed_as_backward_goes():
    storages, alive = [], []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket is torch.ops.aten.mm:
                alive.append(sum(not each.expired() for each in storages))
            return op(*args, **(kwargs or {}))

    def layers(x, w):
        for _ in range(4):
            x = (x @ w).tanh()
        return x.sum()

    def pack(t):
        storages.extend([StorageWeakRef(t.untyped_storage())] * (t.shape == (8, 5) and t is not x))
        return t.detach()

    x, w = leaves((8, 5), (5, 5))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        loss = fuser.compile(layers, dynamic=False)(x, w)
    with Spy():
        loss.backward()
    assert len(storages) == 4
    assert alive == sorted(alive, reverse=True)
    assert {3, 2, 1, 0} <= {*alive, 3}


def test_a_checkpoint_computes_attention_again():
    def attend(x):
        return F.scaled_dot_product_attention(x.sin(), x, x).tanh()

    assert saved_by(lambda x: checkpoint(attend, x, use_reentrant=False), *leaves((2, 2, 5, 8))) == []


@torch.library.custom_op("saving::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


same.register_fake(torch.empty_like)
same.register_autograd(lambda ctx, gradient: gradient)
either_wrapper = pytest.mark.parametrize("first", [torch.clone, same], ids=["ours", "PyTorch's"])


@either_wrapper
def test_a_write_to_a_returned_view_of_saved_memory_is_noticed(first):
    def fn(x, w, b, target):
        logits = F.linear(first(x), w, b)
        return F.cross_entropy(logits.flatten(0, 1), target), logits

    loss, logits = fuser.compile(fn, dynamic=False)(*leaves((2, 3, 6), (9, 6), 9), torch.arange(6))
    logits.div_(0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@either_wrapper
def test_a_result_that_eager_does_not_take_for_a_view_can_be_written_to(first):
    def fn(x, w):
        return F.linear(first(x), w)

    args = leaves((2, 4, 6), (9, 6))
    fast = fuser.compile(fn, dynamic=False)
    assert_close(*(torch.autograd.grad(each(*args).relu_().square().sum(), args) for each in (fast, fn)))


class Stateful(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, total):
        ctx.scale, ctx.total = scale, total
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        ctx.total.add_(gradient.sum())
        return gradient * ctx.scale + ctx.total, None, None


def test_a_custom_backward_sees_its_state_as_it_is_then():
    def outcome(fn):
        (x,), scale, total = leaves(3), torch.ones(()), torch.full((), 100.0)
        loss = fn(x, scale, total).sum() + fn(x, scale, total).sum()
        scale.fill_(5), total.zero_()
        loss.backward()
        return x.grad, total

    def fn(x, scale, total):
        return Stateful.apply(x, scale, total)

    assert_close(outcome(fuser.compile(fn, fullgraph=True)), outcome(fn))
