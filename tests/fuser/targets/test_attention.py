"""Attention that is written out in plain PyTorch, against eager: results, and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

from fuser.fusion.plan import Fused

slow = pytest.mark.slow
bf16, f16, f32, f64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
ERRORS = {f64: 1e-11, f32: 2e-5, f16: 3e-3, bf16: 2e-2}  # of a result, beside its greatest element


def heads(queries=70, keys=90, depth=16, width=None, batch=(1, 2), dtype=bf16):
    shapes = (queries, depth), (keys, depth), (keys, depth if width is None else width)
    return [torch.randn(*batch, *shape).to(dtype) for shape in shapes]


def results_of(fn, args, gradients):
    args = [each.detach().requires_grad_(gradients and each.is_floating_point() and each.dim() > 0) for each in args]
    result = fn(*args)
    if not gradients:
        return [result]
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(result)
    wanted = [each for each in args if each.requires_grad]
    return [result, *torch.autograd.grad(result, wanted, seed, allow_unused=True, materialize_grads=True)]


def compare(compiled, *args, gradients=True, exactly_as_eager=False):
    """The oracle is eager in float64, or in the given types where its rounding is part of the meaning."""
    target = compiled.target
    got = results_of(compiled.run, target.place(args), gradients)
    want = results_of(compiled.original, target.place(args, widen=not exactly_as_eager), gradients)
    for ours, theirs in zip(got, want, strict=True):
        greatest = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        allowed = ERRORS[args[0].dtype] * max(greatest, 1)
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=allowed, equal_nan=True)


def check(target, fn, *args, walks=True, dynamic=False, **how):
    compiled = target.compile(fn, dynamic, products="generated")
    compare(compiled, *args, **how)
    for compilation in compiled.report.compilations if walks else ():
        assert any(isinstance(step, Fused) and step.group.is_attention for step in compilation.plan.steps)
    return compiled


def behind(q, k):
    """How far each key lies before each query. The last query is at the last key."""
    queries, keys = (torch.arange(each.shape[-2], device=q.device) for each in (q, k))
    return queries[:, None] + (k.shape[-2] - q.shape[-2]) - keys


def plain(q, k, v):
    return (q @ k.mT * 0.25).softmax(-1) @ v


def causal(q, k, v):
    return (q @ k.mT / 4).masked_fill(behind(q, k) < 0, -math.inf).softmax(-1) @ v


def soft_capped(q, k, v):
    scores = torch.where(behind(q, k) >= 0, 5 * torch.tanh(q @ k.mT * 0.05), -math.inf)
    return F.softmax(scores, -1, dtype=torch.promote_types(v.dtype, f32)).to(v.dtype) @ v


def window_with_slopes(q, k, v, slopes):
    distance = behind(q, k)
    scores = q @ k.mT * 0.25 - slopes[:, None, None] * distance
    return scores.masked_fill((distance < 0) | (distance >= 40), -math.inf).softmax(-1) @ v


def relative_bias(q, k, v, table):
    return (q @ k.mT * 0.25 + F.embedding(behind(q, k).clamp(-8, 7) + 8, table).permute(2, 0, 1)).softmax(-1) @ v


def logarithmic_buckets(q, k, v, table):
    distance = behind(q, k)
    far = 4 + (torch.log(distance.clamp(min=1).float() / 4) * 1.3).long()
    bias = table[torch.where(distance < 4, distance.clamp(min=0), far.clamp(max=7))].permute(2, 0, 1)
    return (q @ k.mT * 0.25 + bias).masked_fill(distance < 0, -math.inf).softmax(-1) @ v


def repeated_heads(q, k, v):
    """With the layout that a model's projections give, before and after."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return causal(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)).transpose(1, 2).flatten(2)


def written_out(q, k, v):
    scores = torch.einsum("bhqd,bhkd->bqkh", q, k) * 0.25
    weights = (scores - scores.amax(2, keepdim=True)).exp()
    return torch.einsum("bqkh,bhkd->bqhd", weights / weights.sum(2, keepdim=True), v)


def with_a_sink(q, k, v, sinks):
    scores = torch.cat([q @ k.mT * 0.25, sinks[:, None, None].expand(*q.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :-1] @ v


def sigmoid(q, k, v):
    return torch.bmm(torch.sigmoid(torch.bmm(q, k.mT) * 0.25).tril(), v)


def rotated(q, k, v, cos, sin):
    return plain(q * cos + torch.cat((-q[..., 8:], q[..., :8]), -1) * sin, k, v)


def two_products(q, k, v, more_q, more_k):
    return ((q @ k.mT + more_q @ more_k.mT) * 0.2).softmax(-1) @ v


def added(q, k, v, mask):
    return (q @ k.mT * 0.25 + mask.detach()).softmax(-1) @ v


def filled(fill):
    return lambda q, k, v, hidden: (q @ k.mT * 0.25).masked_fill(hidden, fill).softmax(-1) @ v


def documents(q, k, v, ids):
    return filled(-math.inf)(q, k, v, (ids[:, None] != ids) | (behind(q, k) < 0))


def cached(q, k, v, lengths, fill=-math.inf):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    return filled(fill)(q, k, v, torch.arange(k.shape[-2], device=k.device) >= lengths[:, None, None, None])


def over_a_grid(q, k, v):
    """The keys are part of an image, so their two axes cannot be joined. Its columns are masked."""
    columns = torch.arange(k.shape[-2] - 1, device=k.device).repeat(k.shape[-3])
    k, v = (each[..., 1:, :].flatten(-3, -2) for each in (k, v))
    return filled(-math.inf)(q, k, v, columns > torch.arange(q.shape[-2], device=q.device)[:, None] + 200)


def numbers(*shape, dtype=bf16):
    return torch.randn(shape).to(dtype)


def long_heads(dtype=bf16):
    """Enough keys that a walk has steps of every kind."""
    return heads(80, 400, batch=(1, 1), dtype=dtype)


SPELLINGS = {
    "causal": lambda: (causal, *heads(330, 330, batch=(1, 1))),
    "relative_bias": lambda: (relative_bias, *heads(300, 330, batch=(2, 1)), numbers(16, 1)),
}
MORE_SPELLINGS = {
    "repeated_heads": lambda: (repeated_heads, *(numbers(1, 70, count, 16) for count in (6, 2, 2))),
    "plain": lambda: (plain, *long_heads()),
    "soft_capped": lambda: (soft_capped, *long_heads(f16)),
    "window_with_slopes": lambda: (window_with_slopes, *heads(150, 150), torch.tensor([0.25, 0.0625], dtype=bf16)),
    "logarithmic_buckets": lambda: (logarithmic_buckets, *heads(330, 330, batch=(1, 1)), numbers(8, 1)),
    "written_out": lambda: (written_out, *heads(dtype=f32)),
    "with_a_sink": lambda: (with_a_sink, *heads(), numbers(2)),
    "sigmoid": lambda: (sigmoid, *heads(90, 90, batch=(2,))),
    "rotated": lambda: (rotated, *heads(), numbers(70, 16), numbers(70, 16)),
    "two_products": lambda: (two_products, *heads(), numbers(1, 2, 70, 8), numbers(1, 1, 90, 8)),
    "documents": lambda: (documents, *heads(330, 330, batch=(1, 1)), torch.arange(330) // 100),
    "bias_for_all_of_a_batch": lambda: (
        lambda q, k, v, bias: (q @ k.mT * 0.25 + bias).softmax(-1) @ v,
        *heads(batch=(2, 2)),
        numbers(2, 70, 90),
    ),
    "table_with_indices_in_memory": lambda: (
        lambda q, k, v, table, places: (q @ k.mT * 0.25 + table[places].permute(2, 0, 1)).softmax(-1) @ v,
        *heads(batch=(2, 2)),
        numbers(30, 2),
        torch.randint(30, (70, 90)),
    ),
    "over_a_grid": lambda: (over_a_grid, numbers(1, 40, 16), numbers(1, 3, 331, 16), numbers(1, 3, 331, 16)),
    "over_a_narrow_grid": lambda: (
        lambda q, k, v: plain(q, *(each[..., 1:, :].flatten(-3, -2) for each in (k, v))),
        *(numbers(2, 40, 16), numbers(2, 11, 8, 16), numbers(2, 11, 8, 16)),
    ),
    "no_batch": lambda: (causal, *heads(batch=())),
    "float64": lambda: (causal, *heads(dtype=f64)),
    "negative_scale": lambda: (lambda q, k, v: (q @ k.mT * -0.25).softmax(-1) @ v, *long_heads()),
}


@pytest.mark.parametrize("name", [*SPELLINGS, *(pytest.param(name, marks=slow) for name in MORE_SPELLINGS)])
def test_spellings(target, name):
    check(target, *(SPELLINGS | MORE_SPELLINGS)[name]())


@pytest.mark.parametrize("name", ["repeated_heads", "soft_capped", "written_out", "with_a_sink", "sigmoid"])
def test_spellings_with_no_gradients(target, name):
    check(target, *MORE_SPELLINGS[name](), gradients=False)


@slow
def test_dropout_keeps_the_same_weights_in_forward_and_backward(target):
    """With the identity for values, the result shows the weights that were kept."""
    q, k, _ = heads(40, 48, dtype=f32)
    args = target.place([q, k, torch.eye(48).expand(1, 2, 48, 48).contiguous()])
    compiled = target.compile(lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v, products="generated")
    got = results_of(compiled.run, args, gradients=True)
    kept = got[0] != 0
    assert 0.4 < kept.float().mean() < 0.6
    want = results_of(lambda q, k, v: ((q @ k.mT).softmax(-1) * kept * 2) @ v, args, gradients=True)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "reduced",
    [
        lambda y: y.logsumexp(1),
        *(pytest.param(each, marks=slow) for each in (lambda y: y.relu().sum(0), lambda y: y.amin(1), torch.mean)),
    ],
)
def test_a_product_that_is_only_reduced(target, reduced):
    check(target, lambda x, w: reduced(x @ w), numbers(100, 24), numbers(24, 330), gradients=False)


@slow
@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_in_tritons_interpreter(target):
    check(target, relative_bias, *heads(40, 330, batch=(1, 1)), numbers(16, 1))


# Sizes


@pytest.mark.parametrize(
    ("depth", "width", "dtype"),
    [
        (72, 40, bf16),
        *(pytest.param(*each, marks=slow) for each in [(5, 3, f16), (16, 1, bf16), (500, 300, bf16), (200, 136, f32)]),
    ],
)
def test_widths(target, depth, width, dtype):
    q, k, v = heads(40, 70, depth, width, batch=(2,), dtype=dtype)
    check(target, causal, q * (16 / depth) ** 0.5, k, v)


@pytest.mark.parametrize("queries", [2, pytest.param(40, marks=slow)])
def test_a_result_that_is_spread_over_more_columns(target, queries):
    def spread(q, k, v, gains):
        attended = plain(q, k, v)
        return attended[..., None] * gains, gains[:, None] + attended[..., None, :]

    def repeated(q, k, v):
        return plain(q.repeat_interleave(3, -2), k, v).unflatten(-1, (4, 4)).permute(0, 3, 1, 2).flatten()

    q, k, v = heads(queries, 40, batch=(2,), dtype=f32)
    target.check(spread, q, k, v, torch.randn(3))
    target.check(repeated, q, k, v)


@slow
@pytest.mark.parametrize("sizes", [(0, 20), (20, 0), (1, 20), (20, 1), (1, 1), (20, 20, 0, 16), (20, 20, 16, 0)])
def test_sizes_of_0_and_1(target, sizes):
    check(target, plain, *heads(*sizes), walks=False)


@pytest.mark.parametrize(("queries", "keys"), [(20, 0), (20, 1), (0, 20)])
def test_lengths_of_0_and_1_with_no_gradients(target, queries, keys):
    check(target, plain, *heads(queries, keys), walks=False, gradients=False)


@pytest.mark.parametrize("gradients", [False, pytest.param(True, marks=slow)])
def test_one_compilation_serves_every_size(target, gradients):
    compiled = check(target, causal, *heads(70, 90, 24, 40, (2, 3)), dynamic=True, gradients=gradients)
    count = len(compiled.report.compilations)
    for sizes in [(3, 700, 24, 40), *([(33, 35, 13, 150), (20, 300, 72, 128)] if gradients else [])]:
        compare(compiled, *heads(*sizes, batch=(2, 2)), gradients=gradients)
    assert len(compiled.report.compilations) == count


@slow
def test_misaligned_and_transposed_operands(target):
    q, k, v = heads()
    compiled = check(target, causal, q, k.mT.contiguous().mT, v)
    compare(compiled, torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q), k.mT.contiguous().mT, v)


@pytest.mark.parametrize("fill", [-math.inf, pytest.param(-1e9, marks=slow)])
def test_one_token_attends_to_a_cache_that_is_partly_filled_or_empty(target, fill):
    args = numbers(3, 4, 1, 32), numbers(3, 1, 1100, 32), numbers(3, 1, 1100, 32), torch.tensor([1100, 130, 0])
    check(target, lambda *args: cached(*args, fill), *args, gradients=False)
    assert not target.gpu or "split_attention" in target.gpu.launches[-1].name


# Bad input


def with_hidden_rows():
    """Causal, with padding at the front. So the first rows are wholly hidden, as are the first and the last steps."""
    positions = torch.arange(400)
    return (positions[:330, None] < positions) | (positions < 70)


@pytest.mark.parametrize(
    ("fill", "gradients"),
    [(-math.inf, False), *(pytest.param(fill, True, marks=slow) for fill in (-math.inf, -1e9, -50.0))],
)
def test_rows_that_a_mask_in_memory_wholly_hides(target, fill, gradients):
    check(target, filled(fill), *heads(330, 400, batch=(1,)), with_hidden_rows(), gradients=gradients)


@pytest.mark.parametrize(
    ("dtype", "gradients"), [(bf16, False), *(pytest.param(dtype, True, marks=slow) for dtype in (bf16, f32))]
)
def test_an_added_least_float_hides_unless_it_covers_the_row(target, dtype, gradients):
    mask = torch.zeros(330, 400, dtype=dtype).masked_fill(with_hidden_rows(), torch.finfo(dtype).min)
    check(target, added, *heads(330, 400, batch=(1,), dtype=dtype), mask, gradients=gradients)


def test_a_maximum_that_is_subtracted_before_the_softmax_cancels_a_wholly_hidden_rows_fill(target):
    def attention(q, k, v, hidden):
        scores = (q @ k.mT / 4).masked_fill(hidden, torch.finfo(f32).min)
        return (scores - scores.amax(-1, keepdim=True).detach() + behind(q, k) / 64).softmax(-1) @ v

    check(target, attention, *heads(330, 400, batch=(1,), dtype=f32), with_hidden_rows(), gradients=False)


def two_softmaxes(scores, hidden):
    return (scores := scores.masked_fill(hidden, -math.inf)).softmax(-1) - 0.5 * (scores * 2).softmax(-1)


def multiplied_by_its_mask(scores, hidden):
    return (weights := (scores * 0.25).exp() * ~hidden) / weights.sum(-1, keepdim=True)


def divided_by_a_tensor(scores, hidden):
    return scores.relu() * ~hidden / hidden.sum()


@pytest.mark.parametrize(
    "weights",
    [two_softmaxes, *(pytest.param(each, marks=slow) for each in (multiplied_by_its_mask, divided_by_a_tensor))],
)
def test_a_wholly_hidden_row_in_a_walk_that_has_no_maximum(target, weights):
    args = *heads(330, 400, batch=(1,), dtype=f32), with_hidden_rows()
    check(target, lambda q, k, v, hidden: weights(q @ k.mT, hidden) @ v, *args, gradients=False)


@slow
@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_rows_that_a_formula_wholly_hides(target, fill):
    check(target, lambda q, k, v: filled(fill)(q, k, v, behind(q, k) < 0), *heads(400, 330, batch=(1,)))


@slow
def test_a_hole_between_the_first_keys_and_a_window(target):
    def attention(q, k, v):
        keys = torch.arange(k.shape[-2], device=k.device)
        return filled(-math.inf)(q, k, v, (behind(q, k) < 0) | ((behind(q, k) > 100) & (keys > 3)))

    check(target, attention, *heads(70, 1500, batch=(1,)))


def test_huge_values_in_hidden_keys_and_huge_scores(target):
    q, k, v = long_heads()
    k[..., 370:, :], v[..., 370:, :] = 1e30, -3e38
    compiled = check(target, cached, q, k, v, torch.tensor([370]), gradients=False)
    compare(compiled, q * 2**20, k * 2**20, v, torch.tensor([370]), gradients=False)


@slow
def test_huge_scores_have_finite_gradients(target):
    q, k, v = long_heads()
    compiled = target.compile(causal, products="generated")
    got, want = (results_of(fn, target.place([q * 2**15, k * 2**15, v]), True) for fn in (compiled.run, causal))
    assert all(each.isfinite().all() for each in (*got, *want))


@slow
def test_a_nan_in_a_query_reaches_what_it_does_in_eager(target):
    q, k, v = heads(330, 330, batch=(1,))
    q[0, 5, 0] = math.nan
    compiled = target.compile(causal, products="generated")
    (result, _, _, of_values), want = (results_of(fn, target.place([q, k, v]), True) for fn in (compiled.run, causal))
    assert torch.equal(result.isnan(), want[0].isnan())
    assert torch.equal(of_values.isnan(), want[3].isnan())


@slow
@pytest.mark.parametrize("target", ["native", "ptxsim"], indirect=True)
def test_an_index_outside_its_table_fails(target):
    compiled = target.compile(
        lambda q, k, v, t: (q @ k.mT + t[behind(q, k).abs()]).softmax(-1) @ v, products="generated"
    )
    compare(compiled, *long_heads(), numbers(400), gradients=False)
    with pytest.raises(Exception, match=r"(?i)index"):
        compiled(*long_heads(), numbers(399))
