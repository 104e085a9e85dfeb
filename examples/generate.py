"""Generate text with a compiled language model, and compare it with eager's. Needs `transformers`.

python examples/generate.py [--model openai-community/gpt2] [--tokens 40] [PROMPT]
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuser

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="A compiler fuses operators because")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=40)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
prompt = tokenizer(arguments.prompt, return_tensors="pt").to(device)


def generate(label: str) -> str:
    start = time.perf_counter()
    tokens = model.generate(
        **prompt, max_new_tokens=arguments.tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    text = tokenizer.decode(tokens[0])
    print(f"{label}: {time.perf_counter() - start:.2f} s")
    return text


eager = generate("eager")

start = time.perf_counter()
fuser.compile_generator(model)
print(f"compiling: {time.perf_counter() - start:.2f} s")
fused = generate("fuser")

print(f"\n{fused}\n\n{fuser.stats()}\nsame text as eager: {fused == eager}")
sys.exit(fused != eager)
