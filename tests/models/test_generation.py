"""`generate()` with a cache of keys and values."""

import copy

import pytest
import torch

import fuser

pytest.importorskip("transformers")

from models.zoo import MODELS, padded_tokens


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_matches_eager_and_compiles_once_for_the_prompt_and_once_for_the_rest(cache):
    model = MODELS["llama"].random(layers=1)
    prompts = [padded_tokens(batch, length, model.config.vocab_size, left=True) for batch, length in ((2, 9), (3, 14))]

    def generate():
        how = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
        return [model.generate(**prompt, **how, cache_implementation=cache).tolist() for prompt in prompts]

    want, before = generate(), fuser.stats()
    model.forward = fuser.compile(model.forward)
    assert generate() == want
    assert fuser.stats().graphs == before.graphs + 2


def ordinary_requests(model):
    """One token or many, one sequence or several, padded or not."""
    results = []
    for batch, length, padding in [(1, 5, 0), (1, 1, 0), (3, 7, 2), (2, 1, 0), (2, 2, 0), (1, 4, 1), (4, 30, 0)]:
        tokens = torch.arange(batch * length).view(batch, length) % 40 + 3
        mask = torch.ones_like(tokens)
        mask[0, :padding] = 0
        how = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
        results.append(model.generate(tokens, attention_mask=mask, **how).tolist())
    return results


def test_a_compiled_models_own_generate_takes_four_traces():
    model = MODELS["llama"].random(layers=1)
    want, before = ordinary_requests(model), fuser.stats()
    assert ordinary_requests(fuser.compile(model)) == want
    assert fuser.stats().graphs == before.graphs + 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_after_compile_generator_nothing_is_traced_or_built(name):
    model = MODELS[name].random(layers=1)
    want, before = ordinary_requests(model), fuser.stats()
    assert fuser.compile_generator(model) is model
    warm = fuser.stats()
    assert warm.graphs == before.graphs + 4
    assert ordinary_requests(model) == want
    assert (fuser.stats().graphs, fuser.stats().kernels_compiled) == (warm.graphs, warm.kernels_compiled)


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return x * self.scale + torch.compiler.is_compiling()

    def encode(self, numbers):
        return self(torch.tensor(numbers)).tolist()

    def decode(self, x):
        return x / self.scale


def test_other_methods_use_the_compiled_forward_or_say_that_they_do_not():
    fast = fuser.compile(model := Embedder())
    other = copy.deepcopy(fast)
    other.scale.fill_(3)
    assert [each.encode([1.0, 2.0]) for each in (fast, other, model)] == [[3, 5], [4, 7], [2, 4]]
    with pytest.raises(TypeError):
        fast.encode()
    assert "forward" not in vars(model)
    with pytest.warns(UserWarning, match="`decode` did not call the model's `forward`, so it ran in eager"):
        assert fast.decode(torch.tensor(4.0)) == 2
