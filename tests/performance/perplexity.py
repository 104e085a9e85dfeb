"""A language model's perplexity at each width of its weights, beside llama.cpp's Q4_0 rounding of the same weights.

python tests/performance/perplexity.py TEXT_FILE

The text is cut into windows, of which some are taken at even steps. Each rounding is measured in eager, in float32. It
fails if 8 bits raise the perplexity by 1%, or if 4 bits raise it by more than Q4_0 does.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuser


def q4_0(weight):
    """As `quantize_row_q4_0_ref` in llama.cpp."""
    groups = weight.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    codes = (groups * torch.where(scales == 0, 0, 1 / scales) + 8.5).floor().clamp(max=15)
    return ((codes - 8) * scales.half().float()).view_as(weight)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    words = " ".join(arguments.text.read_text(errors="replace").split())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(words, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, arguments.length, arguments.length)
    windows = windows[:: max(len(windows) // arguments.windows, 1)][: arguments.windows]
    matrices = {name: each.clone() for name, each in model.named_parameters() if each.dim() == 2}

    def quantized(bits):
        small = fuser.quantize(model, bits)
        return lambda name: small.get_submodule(name.removesuffix(".weight")).weight

    roundings = {
        "32 bits": matrices.get,
        "16 bits": lambda name: matrices[name].half(),
        "8 bits": quantized(8),
        "4 bits": quantized(4),
        "Q4_0": lambda name: q4_0(matrices[name]),
    }
    found = {}
    for label, rounded in roundings.items():
        for name in matrices:
            model.get_parameter(name).copy_(rounded(name))
        found[label] = float(torch.stack([model(each, labels=each).loss for each in windows[:, None]]).mean().exp())
        print(f"{label:8}{found[label]:8.3f}{found[label] / found['32 bits'] - 1:+9.2%}", flush=True)
    return int(found["8 bits"] >= 1.01 * found["32 bits"] or found["4 bits"] > found["Q4_0"])


if __name__ == "__main__":
    sys.exit(main())
