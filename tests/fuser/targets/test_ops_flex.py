"""`flex_attention`, against its own eager form."""

import functools

import pytest
import torch
from attending import checked, scores_in_memory, walks
from torch.export import Dim
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.testing import assert_close

import fuser

QUERIES, KEYS = 37, 41
natively = pytest.mark.parametrize("target", ["native"], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture
def gradients_on_the_cpu(monkeypatch):
    """PyTorch refuses them up front, though its eager form has them."""
    monkeypatch.setattr(flex, "_validate_device", lambda *operands: None)


def operands(shared=4, batch=2, queries=QUERIES, keys=KEYS, dtype=torch.float32, grad=False):
    shapes = (2, queries, 4, 16), (batch, keys, shared, 16), (batch, keys, shared, 24)
    return [torch.randn(shape, dtype=dtype).transpose(1, 2).requires_grad_(grad) for shape in shapes]


def window(batch, head, query, key):
    return (key < query) & (query - key <= 20)  # It hides the whole first row.


def blocks(mask_mod, batch=None, queries=QUERIES, keys=KEYS, device="cpu"):
    return create_block_mask(mask_mod, batch, None, queries, keys, device=device, BLOCK_SIZE=16)


def generated(target, fn, *args, **how):
    report = checked(target, fn, *args, **how)
    assert not report.unfused, str(report)
    assert not scores_in_memory(report, QUERIES, KEYS)
    return report


def test_a_soft_cap_in_a_window_with_grouped_heads(target):
    mask = create_block_mask(window, None, None, QUERIES, KEYS, device=target.device)

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda score, *_: 5 * (score / 5).tanh(), mask, enable_gqa=True)

    assert walks(generated(target, fn, *operands(shared=2))) == [1]


@natively
def test_with_no_block_mask(target):
    assert walks(generated(target, functools.partial(flex_attention, scale=0.4), *operands())) == [1]


SCORES = {
    "slopes": (lambda t: lambda s, b, h, i, j: s + t[h] * (j - i), (4,)),
    "a number": (lambda t: lambda s, b, h, i, j: s * t, ()),
    "distances": (lambda t: lambda s, b, h, i, j: s + t[(i - j).clamp(-5, 4), h], (10, 4)),
    "keys": (lambda t: lambda s, b, h, i, j: torch.where(j % 3 == 0, s, s.sigmoid() + t[b, j]), (2, 50)),
}


@natively
@pytest.mark.usefixtures("gradients_on_the_cpu")
@pytest.mark.parametrize(
    "name", ["distances", *(pytest.param(name, marks=pytest.mark.slow) for name in SCORES if name != "distances")]
)
def test_captured_tensors_get_gradients(target, name):
    (score_mod, shape), mask = SCORES[name], blocks(window)

    def fn(q, k, v, table):
        return flex_attention(q, k, v, score_mod(table), mask)

    assert walks(generated(target, fn, *operands(grad=True), torch.randn(shape, requires_grad=True))) == [1, 2]


@natively
def test_documents_and_a_table_that_is_indexed_step_by_step(target):
    documents, table = torch.randint(3, (2, KEYS)).sort().values, torch.randn(4, QUERIES, KEYS)
    mask = blocks(lambda b, h, i, j: documents[b][i] == documents[b, j], batch=2)
    generated(target, lambda *qkv: flex_attention(*qkv, lambda s, b, h, i, j: s + table[h][i][j], mask), *operands())


@pytest.mark.slow
@pytest.mark.usefixtures("gradients_on_the_cpu")
def test_the_log_sum_exp_has_a_gradient_and_keys_may_serve_the_whole_batch(target):
    mask = create_block_mask(lambda b, h, i, j: j <= i + b, 2, None, QUERIES, KEYS, device=target.device)

    def fn(q, k, v):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=True, return_aux=AuxRequest(lse=True))

    generated(target, fn, *operands(shared=2, batch=1, grad=True))


@natively
def test_the_greatest_scores(target):
    def fn(q, k, v):
        mask = (*flex._create_empty_block_mask(q, k).as_tuple()[:-1], window)
        return torch.ops.higher_order.flex_attention(q, k, v, lambda score, *_: score * 2, mask, 0.25, {})

    generated(target, fn, *operands(), like=torch.compile(fn, backend="eager"))


@natively
def test_blocks_that_are_not_listed_are_hidden_as_in_pytorchs_compiled_form(target):
    counts, indices = torch.tensor([[[1, 0, 2]]]).int(), torch.tensor([[[[1, 0, 2], [0, 1, 2], [2, 0, 1]]]]).int()
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16, mask_mod=window, seq_lengths=(QUERIES, KEYS))
    listed = torch.tensor([[0, 1, 0], [0, 0, 0], [1, 0, 1]]).bool()
    same = blocks(lambda b, h, i, j: window(b, h, i, j) & listed[i // 16, j // 16])
    ours, theirs = (functools.partial(flex_attention, block_mask=each) for each in (mask, same))
    generated(target, ours, *operands(), like=theirs)


@natively
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float64, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("gradients_on_the_cpu")
def test_other_types(target, dtype):
    def fn(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + (j - i) / 64)

    generated(target, fn, *operands(dtype=dtype, grad=True))


def test_heads_of_one_feature(target):
    checked(target, flex_attention, *(each[..., :1] for each in operands()))


@natively
def test_dynamic_lengths(target):
    compiled = target.compile(lambda q, k, v, mask: flex_attention(q, k, v, block_mask=mask), dynamic=True)
    for queries, keys in (100, 75), (140, 55):
        args, mask = operands(queries=queries, keys=keys), blocks(window, None, queries, keys)
        assert_close(compiled.run(*args, mask), flex_attention(*args, block_mask=mask))
    assert walks(compiled.report) == [1]


@natively
def test_a_function_that_is_not_elementwise_runs_unfused_and_the_report_says_why(target):
    table = torch.randn(4, 3)
    report = checked(target, lambda *qkv: flex_attention(*qkv, lambda s, b, h, i, j: s + table[h].sum()), *operands())
    assert "uses sum" in report.unfused[-1].attrs["reason"]


def test_verify_raises_no_alarm():
    mask, slopes = blocks(window), torch.rand(4)

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask).tanh()

    assert (verdict := fuser.verify(fn, operands(), dynamic=False)), verdict


class Biased(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes, self.mask = torch.nn.Parameter(torch.rand(4)), blocks(window)

    def forward(self, q, k, v):
        mask = self.mask if self.training else None
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - self.slopes[h] * (i - j).abs(), mask)


@pytest.mark.parametrize("is_masked", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_it_is_exported(is_masked):
    model, args = Biased().train(is_masked), [each.contiguous() for each in operands()]
    shapes = None if is_masked else ({2: Dim("queries")}, *[{2: Dim("keys")}] * 2)
    program = fuser.export(model, args, dynamic_shapes=shapes, targets=["cpu"])
    assert not any("attention" in name for name in program._archive.manifest.targets["cpu"].operators)
    args = args if is_masked else [each.contiguous() for each in operands(queries=5, keys=90)]
    with torch.no_grad():
        assert_close(program(*args), model(*args))
