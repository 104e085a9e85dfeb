"""Which kernels attention becomes, and that the rewrites on the way keep eager's values."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.frontend.dynamo.aot.stages import compile_traced
from fuser.frontend.dynamo.compile import compile_with
from fuser.fusion.plan import Fused
from fuser.options import Options
from fuser.runtime.python.executor import Executor

LENGTH = 72


def tensors(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def heads(*more):
    return tensors(*[(2, 3, LENGTH, 8)] * 3, *more)


def trained(function, *args, dynamic=False, **options):
    """Compare results and gradients with eager's. Returns the kernels of forward, and those of backward."""
    compilations, settings = [], Options.read(options)

    def runner(compilation, is_backward):
        compilations.append(compilation)
        return Executor(compilation.program, trust_inputs=not is_backward).consume

    torch.compiler.reset()
    compiled = compile_with(lambda m, given: compile_traced(m, given, settings, runner), function, dynamic, True, {})
    got, want = compiled(*args), function(*args)
    torch.testing.assert_close(got, want, equal_nan=True)
    if wanted := [each for each in args if each.requires_grad]:
        seed = torch.randn_like(want)
        ours, theirs = (torch.autograd.grad(result, wanted, seed) for result in (got, want))
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    return [[step for step in each.plan.steps if isinstance(step, Fused)] for each in compilations]


def walks(kernels):
    return sum(step.group.is_attention for step in kernels)


def largest(*halves):
    buffers = [buffer for kernels in halves for step in kernels for buffer in step.results]
    return max(buffer.numel for buffer in buffers)


def plain(q, k, v):
    return (q @ k.mT * 0.3).softmax(-1) @ v


def written_out(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def never_shifted(q, k, v):
    weights = (q @ k.mT).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def keys_first(q, k, v):
    return torch.einsum("bkqh,bhkd->bhqd", torch.einsum("bhqd,bhkd->bkqh", q, k).softmax(1), v)


def without_softmax(q, k, v):
    return torch.sigmoid(q @ k.mT) @ v


@pytest.mark.parametrize("attention", [plain, written_out, never_shifted, keys_first, without_softmax])
def test_forward_is_one_walk_and_backward_is_two(attention):
    forward, backward = trained(attention, *heads())
    assert (len(forward), walks(forward), walks(backward)) == (1, 1, 2)
    assert largest(forward, backward) < LENGTH * LENGTH


def with_a_sink(q, k, v, sinks):
    count = q.shape[2]
    scores = q @ k.mT + q.new_full((count, count), -math.inf).triu(0)  # The first row sees only its sink.
    joined = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, count, -1)], -1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def test_a_sink_is_a_number_for_each_row():
    forward, backward = trained(with_a_sink, *heads((3,)))
    assert (walks(forward), walks(backward)) == (1, 2)
    assert largest(forward, backward) < LENGTH * LENGTH


@pytest.mark.parametrize("queries", [1, LENGTH])
def test_the_gradient_of_a_maximum_stays_where_it_does_not_cancel(queries):
    def unnormalised(q, k, v):
        scores = q @ k.mT
        return (scores - scores.amax(-1, keepdim=True)).exp() @ v

    trained(unnormalised, *tensors((2, 3, queries, 20), *[(2, 3, LENGTH, 20)] * 2))


def test_a_rounding_error_is_not_taken_for_a_gradient_that_cancels():
    def weighted_by_the_error(q, k, u):
        scores = q @ k.mT
        return (scores - scores.amax(-1, keepdim=True)) * (u - u.bfloat16().double())

    trained(weighted_by_the_error, *heads()[:2], torch.randn(2, 3, LENGTH, LENGTH, dtype=torch.float64))


def test_exponentials_that_a_mask_multiplies_are_not_scaled_by_a_hidden_score():
    def attention(q, k, v, shown):
        weights = (q @ k.mT + torch.where(shown, -400, 400)).exp() * shown
        return weights / weights.sum(-1, keepdim=True) @ v

    trained(attention, *(each.detach() for each in heads()), torch.ones(LENGTH, LENGTH).tril().bool())


@pytest.mark.parametrize("batch", [1, 2])
def test_layers_that_share_a_table_each_add_to_its_gradient_as_they_walk(batch):
    def layers(q, k, v, table):
        distances = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        bias = F.embedding(distances.clamp(-8, 7) + 8, table).permute(2, 0, 1)[None]
        for _ in range(2):
            q = (q @ k.mT + bias).softmax(-1) @ v
        return q

    forward, backward = trained(layers, *tensors(*[(batch, 3, LENGTH, 8)] * 3, (16, 3)))
    assert (walks(forward), walks(backward)) == (2, 4)
    assert largest(forward, backward) < LENGTH * LENGTH


def test_biases_of_every_shape_get_their_gradients_in_the_two_walks():
    def biased(q, k, v, for_each_pair, for_each_head, for_each_key):
        return (q @ k.mT * for_each_head + for_each_pair + for_each_key).softmax(-1) @ v

    forward, backward = trained(biased, *heads((3, LENGTH, LENGTH), (3, 1, 1), (2, 1, 1, LENGTH)))
    assert walks(backward) == 2
    assert largest(forward, backward) == 3 * LENGTH * LENGTH


def test_weights_that_are_masked_after_the_softmax_take_a_second_walk_and_lose_their_nan():
    def masked_twice(q, k, v):
        hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(0)
        return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0) @ v

    (forward,) = trained(masked_twice, *(each.detach() for each in heads()))
    assert walks(forward) == 2


def test_the_layout_that_follows_is_written_by_the_same_kernel():
    (forward,) = trained(lambda *qkv: plain(*qkv).transpose(1, 2).flatten(2), *(each.detach() for each in heads()))
    assert len(forward) == 1


def test_weights_that_something_else_reads_are_stored_and_the_report_says_why():
    def returning(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert "scores are stored, since they are a result" in " ".join(
        str(fuser.explain(returning, tuple(heads()))).split()
    )


def test_the_library_keeps_attention_if_it_is_asked_to():
    forward, backward = trained(plain, *heads(), products="library")
    assert walks(forward) == walks(backward) == 0


def test_a_network_of_two_layers_is_not_attention():
    forward, backward = trained(lambda x, a, b: (x @ a).relu() @ b, *tensors((300, 16), (16, 64), (64, 16)))
    assert walks(forward) == walks(backward) == 0


@pytest.mark.parametrize(
    "reduced", [lambda y: y.relu().sum(0), lambda y: y.amin(1), lambda y: y.logsumexp(1), lambda y: y.square().mean()]
)
def test_a_product_that_is_only_reduced_is_never_written(reduced):
    x, w = (each.detach() for each in tensors((100, 24), (24, 90)))
    (forward,) = trained(lambda x, w: reduced(x @ w), x, w)
    assert walks(forward) == 1
    assert largest(forward) <= 100


def test_a_product_whose_variance_is_taken_is_written_and_not_computed_twice():
    x, w = (each.detach() for each in tensors((100, 24), (24, 90)))
    (forward,) = trained(lambda x, w: (x @ w).var(1), x, w)
    assert walks(forward) == 0
