"""Export a language model with its KV cache, and generate text from the file alone. Exporting needs `transformers`.

python examples/export_llm.py [--target sm_90 --target cpu] [--output llm.fuser] [PROMPT]
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuser

CONTEXT = 256


class LayerCache(torch.nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, heads, CONTEXT, width), persistent=False)
        self.register_buffer("values", torch.zeros(1, heads, CONTEXT, width), persistent=False)


class Cache:
    """Stands in for Hugging Face's cache during one call. Each attention layer calls `update` with its new rows."""

    def __init__(self, layers: torch.nn.ModuleList, positions: torch.Tensor) -> None:
        self.layers, self.positions = layers, positions

    def update(self, keys: torch.Tensor, values: torch.Tensor, index: int, *_: object, **__: object) -> tuple:
        layer = self.layers[index]
        return layer.keys.index_copy_(2, self.positions, keys), layer.values.index_copy_(2, self.positions, values)


class Decoder(torch.nn.Module):
    """Keeps the cache in buffers. The model writes to them, so each instance of the program gets its own copy."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        config = model.config
        self.model = model
        self.caches = torch.nn.ModuleList(
            LayerCache(config.num_key_value_heads, config.head_dim) for _ in range(config.num_hidden_layers)
        )
        self.register_buffer("length", torch.tensor(0), persistent=False)

    def prompt(self, tokens: torch.Tensor) -> torch.Tensor:
        self.length.zero_()
        return self.step(tokens)

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Add the tokens to the cache, and return the logits of the next token."""
        positions = self.length + torch.arange(tokens.shape[1])
        self.length.add_(tokens.shape[1])
        visible = (torch.arange(CONTEXT) <= positions[:, None])[None, None]
        result = self.model(tokens, visible, positions[None], Cache(self.caches, positions), logits_to_keep=1)
        return result.logits[:, -1]


def export(model: torch.nn.Module, path: str, targets: list[str] | None) -> None:
    decoder, length = Decoder(model), torch.export.Dim("length", min=1, max=CONTEXT)
    entry_points = {
        "prompt": (decoder.prompt, (torch.ones(1, 8, dtype=torch.int64),), None, [{1: length}]),
        "step": (decoder.step, (torch.ones(1, 1, dtype=torch.int64),)),
    }
    fuser.export(entry_points, targets=targets).save(path)


def generate(program, tokens: torch.Tensor, count: int, end: int) -> list[int]:
    request = program.instance()  # Each instance has its own cache.
    made = [request.prompt(tokens).argmax(-1, keepdim=True)]
    while len(made) < count and made[-1] != end:
        made.append(request.step(made[-1]).argmax(-1, keepdim=True))
    return [token.item() for token in made]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="A compiler fuses operators because")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one of the Llama family")
parser.add_argument("--output", default="llm.fuser")
parser.add_argument("--target", action="append")
parser.add_argument("--tokens", type=int, default=40)
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokens, end = tokenizer(arguments.prompt, return_tensors="pt").input_ids, tokenizer.eos_token_id
if not 0 < tokens.shape[1] <= CONTEXT - arguments.tokens:
    parser.error(f"the prompt must have a token, and with the new ones at most {CONTEXT}")

start = time.perf_counter()
eager = model.generate(tokens, max_new_tokens=arguments.tokens, do_sample=False, pad_token_id=end)[0].tolist()
print(f"eager generated in {time.perf_counter() - start:.2f} s")

start = time.perf_counter()
export(model, arguments.output, arguments.target)
del model
print(f"exported in {time.perf_counter() - start:.2f} s")

start = time.perf_counter()
program = fuser.load(arguments.output)
print(f"loaded in {time.perf_counter() - start:.2f} s")

start = time.perf_counter()
fused = tokens[0].tolist() + generate(program, tokens, arguments.tokens, end)
print(f"the file generated in {time.perf_counter() - start:.2f} s")

print(f"\n{tokenizer.decode(fused)}\n\nsame text as eager: {fused == eager}")
sys.exit(fused != eager)
