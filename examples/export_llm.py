"""Export a language model, generate text from the file alone, and compare it with eager's. Needs `transformers`.

python examples/export_llm.py [--weight-bits 8] [--target sm_90 --target cpu] [--output llm.fuser] [PROMPT]
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuser

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="A compiler fuses operators because")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--weight-bits", type=int, choices=(4, 8))
parser.add_argument("--output", default="llm.fuser")
parser.add_argument("--target", action="append")
parser.add_argument("--tokens", type=int, default=40)
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
if arguments.weight_bits:
    model = fuser.quantize(model, arguments.weight_bits)
fuser.export_generator(model, targets=arguments.target, tokenizer=tokenizer).save(arguments.output)

text = fuser.load(arguments.output).generate(arguments.prompt, max_new_tokens=arguments.tokens)

prompt = tokenizer(arguments.prompt, return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=arguments.tokens, do_sample=False)
eager = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
print(f"{arguments.prompt}{text}\n\nsame text as eager: {text == eager}")
sys.exit(text != eager)
