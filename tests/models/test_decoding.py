"""One step of decoding with a static cache."""

import pytest
import torch
from attending import shapes_in_memory
from torch.testing import assert_close

import fuser

transformers = pytest.importorskip("transformers")

from models.fake_cuda import attention, fake  # noqa: E402
from models.zoo import MODELS  # noqa: E402


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_step_allocates_nothing_the_size_of_its_cache(name):
    model, prompt = MODELS[name].random(layers=1), torch.randint(1, 200, (2, 5))
    ours, theirs = (transformers.StaticCache(config=model.config, max_cache_len=1000) for _ in range(2))

    def step(tokens, cache):
        return model(tokens, past_key_values=cache, use_cache=True).logits

    compiled = fuser.compile(step, dynamic=False, fullgraph=True)
    step(prompt, ours), step(prompt, theirs)
    for token in prompt.split(1, dim=1)[:3]:
        assert_close(compiled(token.clone(), ours), step(token, theirs))
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(token.clone(), ours)
    sizes = [each.nbytes() for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    assert 0 < max(sizes) < ours.layers[0].keys.nbytes / 8


def grouped(attend):
    def fn(query, key, value, mask):
        key, value = (each[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for each in (key, value))
        return attend(query, key, value, mask)

    return fn


def operands(queries, masks, batch=2):
    return (
        torch.randn(batch, 6, queries, 8),
        torch.randn(batch, 2, 16, 8),
        torch.randn(batch, 2, 16, 8),
        torch.randn(batch, masks, 1, 16),
    )


@pytest.mark.parametrize(("queries", "masks", "batch"), [(1, 1, 2), (1, 1, 1), (1, 6, 2), (2, 1, 2)])
def test_repeated_heads_are_read_in_place(queries, masks, batch):
    fn, args = grouped(torch.nn.functional.scaled_dot_product_attention), operands(queries, masks, batch)
    assert_close(fuser.compile(fn, dynamic=False, products="generated")(*args), fn(*args))
    report = fuser.explain(fn, args, dynamic=False, products="generated")
    assert list(shapes_in_memory(report)) == [(batch, 6, queries, 8)]


def test_so_they_are_in_the_graph_of_a_gpu():
    args = operands(1, 1)
    with torch._subclasses.FakeTensorMode():
        report = fuser.explain(
            grouped(attention), list(map(fake, args)), dynamic=False, target="sm_90", products="generated"
        )
    assert list(shapes_in_memory(report)) == [(2, 6, 1, 8)]
