"""Compile a small transformer, and print what fused, the error against eager, and the time beside eager."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import fuser

VOCABULARY, WIDTH, HEADS, LAYERS = 512, 128, 4, 4


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * value)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.register_buffer("frequencies", torch.logspace(0, -4, WIDTH // HEADS // 2))

    def forward(self, tokens: Tensor) -> Tensor:
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * self.frequencies
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        return self.head(self.norm(x)).log_softmax(-1)


def milliseconds(model: Callable[[Tensor], Tensor], tokens: Tensor) -> float:
    start = time.perf_counter()
    model(tokens)
    if tokens.is_cuda:
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Transformer().to(device).eval()
    batches = [torch.randint(VOCABULARY, shape, device=device) for shape in ((2, 32), (8, 100), (16, 128))]

    fast = fuser.compile(model)
    seconds, built = milliseconds(fast, batches[0]) / 1000, fuser.stats()
    print(fuser.explain(model, (batches[0],)))
    print(f"\nThe first call took {seconds:.1f} s on {device}: {built}\n")

    print("batch x length   largest error   eager ms   fuser ms")
    for tokens in batches:
        error = (fast(tokens) - model(tokens)).abs().max().item()
        # The two are timed alternately, so that a busy machine slows both alike.
        pairs = [(milliseconds(model, tokens), milliseconds(fast, tokens)) for _ in range(9)]
        eager, fused = map(statistics.median, zip(*pairs))
        print(f"{tokens.shape[0]:5} x {tokens.shape[1]:<6} {error:15.1e} {eager:10.2f} {fused:10.2f}")


if __name__ == "__main__":
    main()
