"""Models whose attention is written out, compiled as they are. None may keep a number for each query and key."""

import copy

import pytest
import torch
from attending import shapes_in_memory, walks
from models.test_architectures import TOKENS, distance, from_transformers, step, without_dropout

from fuser.frontend.dynamo.aot.stages import compile_traced
from fuser.frontend.dynamo.compile import compile_with
from fuser.kernel.attention.skipping import skipping_of
from fuser.kernel.attention.walk import as_walk
from fuser.kernel.leaves import kernel_of
from fuser.options import Options
from fuser.runtime.python.executor import Executor
from fuser.tools.explaining.report import Report

pytestmark = pytest.mark.slow
LENGTH, HEADS = 37, 3  # No other size is a multiple of the length.
EAGER = {"attn_implementation": "eager"}


def text(**more):
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [11]])).long()
    return {"input_ids": torch.randint(3, 97, (2, LENGTH)), "attention_mask": mask, "use_cache": False, **more}


def gemma2():
    sizes = {"hidden_size": 48, "intermediate_size": 48, "head_dim": 16, "num_hidden_layers": 2, "sliding_window": 9}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": 1}
    return from_transformers("Gemma2ForCausalLM", **sizes, **heads, **TOKENS, **EAGER), text(), 2


def gpt2():
    sizes = {"n_embd": 48, "n_head": HEADS, "n_layer": 2, "n_positions": 64}
    return from_transformers("GPT2LMHeadModel", **sizes, **TOKENS, **EAGER), text(), 2


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": HEADS, "num_layers": 2, "num_decoder_layers": 1}
    model = from_transformers("T5ForConditionalGeneration", **sizes, **TOKENS, **EAGER)
    return model, text(decoder_input_ids=torch.randint(3, 97, (2, LENGTH))), 4


def swin():
    """Its windows have 25 positions, and the second layer's are shifted."""
    sizes = {"image_size": 20, "patch_size": 2, "embed_dim": 48, "depths": [2], "num_heads": [HEADS], "window_size": 5}
    model = from_transformers("SwinModel", drop_path_rate=0.0, **sizes, **EAGER)
    return model, {"pixel_values": torch.randn(2, 3, 20, 20)}, 2


def recorded(model):
    """The compiled model, and a report that gets each graph as it is compiled."""
    report = Report()

    def runner(compilation, is_backward):
        report.compilations.append(compilation)
        return Executor(compilation.program, trust_inputs=not is_backward).consume

    def backend(module, inputs):
        return compile_traced(module, inputs, Options(), runner)

    return compile_with(backend, model, False, True, {}), report


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("make", [gemma2, gpt2, t5, swin])
def test_it_trains_with_no_scores_in_memory(make):
    model, inputs, count = make()
    twin = copy.deepcopy(model := without_dropout(model).train())
    fast, report = recorded(model)
    (ours, _), (theirs, _) = step(fast, model, inputs), step(twin, twin, inputs)
    assert max(distance(ours[kind], theirs[kind]) for kind in ("results", "gradients")) < 1e-4

    pairs = 25 * 25 if make is swin else LENGTH * LENGTH
    assert walks(report) == [count, 2 * count]
    large = {shape for shape in shapes_in_memory(report) if torch.Size(shape).numel() % (HEADS * pairs) == 0}
    assert large <= {(HEADS, 25, 25)}  # Swin's bias, which all windows of all images share


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_padded_batch_gives_tiles_to_skip(implementation):
    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": HEADS}
    model, inputs = from_transformers("BertModel", **sizes, **TOKENS, attn_implementation=implementation).eval(), text()
    fast, report = recorded(model)
    with torch.no_grad():
        torch.testing.assert_close(fast(**inputs)[0], model(**inputs)[0])
    (group,) = (fused.group for _, fused in report.groups if fused.group.is_attention)
    assert skipping_of(as_walk(kernel_of(group.canonical()))).hidden is not None
