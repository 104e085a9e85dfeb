"""`generate()` with a cache of keys and values."""

import pytest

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
