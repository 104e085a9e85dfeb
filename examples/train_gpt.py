"""Train a small GPT on Python's own documentation, with its model and its AdamW compiled, beside an eager copy."""

import argparse
import copy
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import fuser

WIDTH, HEADS, LENGTH, BATCH = 96, 4, 64, 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, text):
        logits = self.blocks(self.tokens(text[:, :-1]) + self.positions) @ self.tokens.weight.T
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def train(model, batches, wrap):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    forward, step = wrap(model), wrap(optimizer.step)
    for batch in batches:
        start = time.perf_counter()
        loss = forward(batch)
        loss.backward()
        step()
        optimizer.zero_grad()
        yield loss.item(), time.perf_counter() - start


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
steps = parser.parse_args().steps

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
windows = torch.tensor(list("".join(topics.values()).encode()), device=device).unfold(0, LENGTH + 1, 1)
batches = windows[torch.randint(len(windows), (steps, BATCH))]
model = GPT().to(device)
twin = copy.deepcopy(model)

print("step   fuser's loss     ms   eager's loss     ms")
gaps = []
runs = train(model, batches, lambda fn: fuser.compile(fn, dynamic=False)), train(twin, batches, lambda fn: fn)
for number, ((ours, our_time), (eagers, eager_time)) in enumerate(zip(*runs), 1):
    gaps.append(abs(ours - eagers))
    if number == 1 or number % 20 == 0:
        print(f"{number:4} {ours:14.4f} {1e3 * our_time:6.0f} {eagers:14.4f} {1e3 * eager_time:6.0f}")
print(f"greatest difference in loss: {max(gaps):.1e}")
