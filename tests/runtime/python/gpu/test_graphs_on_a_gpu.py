"""The values that CUDA graphs give. tests/cudahost/faults.py checks the host's side of the same with no GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fuser

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("fresh_dynamo")]


@pytest.mark.parametrize("calls", [1, 2])
def test_training_on_graphs_gives_eagers_gradients(calls):
    """With two calls to one backward, the second finds the graph's memory still on loan."""
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh()).cuda()
    fast, weights = fuser.compile(model, cuda_graphs=True), list(model.parameters())
    for _ in range(6):
        batches = [torch.randn(32, 64, device="cuda") for _ in range(calls)]
        got, want = (
            torch.autograd.grad(sum(each(x).square().mean() for x in batches), weights) for each in (fast, model)
        )
        assert_close(got, want)


def test_attentions_backward_drops_what_its_forward_did_at_every_step():
    """The result is linear in the values. So under one mask, its sum is the values times their gradient."""

    def attend(q, v):
        return F.scaled_dot_product_attention(q * 2, q, v, dropout_p=0.5).sum()

    fast, q = fuser.compile(attend, cuda_graphs=True), torch.randn(2, 4, 64, 64, device="cuda") / 4
    v = nn.Parameter(torch.randn_like(q))
    for _ in range(6):
        total = fast(q, v)
        assert_close((torch.autograd.grad(total, v)[0] * v).sum(), total, rtol=1e-3, atol=1e-2)


def test_a_graph_outlives_the_others_and_a_failed_capture():
    weight, x = nn.Parameter(torch.randn(64, 64, device="cuda"), False), torch.randn(8, 64, device="cuda")
    layer = fuser.compile(lambda x: (x @ weight).tanh(), cuda_graphs=True)
    eigenvalues = fuser.compile(lambda x: torch.linalg.eigh(x @ x.T)[0] + 1, cuda_graphs=True)
    for rows in range(16, 200, 8):
        for given in [x, torch.randn(rows, 64, device="cuda")] * 3:
            assert_close(layer(given), (given @ weight).tanh())
        torch.cuda.empty_cache()
    with pytest.warns(UserWarning, match="could not be captured"):
        got = [eigenvalues(x) for _ in range(3)]
    assert_close(got, [torch.linalg.eigh(x @ x.T)[0] + 1] * 3)
    assert_close(layer(given := torch.randn_like(x)), (given @ weight).tanh())


def test_threads_replay_on_streams_of_their_own():
    text = "graph(x: f32[m, 64], w: f32[64, 64]):\n p = mm(x, w)\n y = softmax(p)\n return y"
    program, w = fuser.build(text, cuda_graphs=True), torch.randn(64, 64, device="cuda") / 8
    batches = [torch.randn(500, 64, device="cuda") for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in batches]

    def call(x, stream, times):
        with torch.cuda.stream(stream):
            return [program(x, w) for _ in range(times)]

    torch.cuda.synchronize()
    for x, stream in zip(batches, streams):  # Each is captured here, and replayed by a thread below.
        call(x, stream, 2)
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(call, batches, streams, [20, 20]))
    torch.cuda.synchronize()
    assert_close(got, [[(x @ w).softmax(-1)] * 20 for x in batches])
