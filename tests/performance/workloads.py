"""Memory-bound workloads in plain PyTorch. Dims: b batch, s sequence, d width, h heads."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from spec import Args, Maker, Workload
from torch import Tensor


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias, approximate="tanh")


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    stream = x + residual
    return rms_norm(stream, weight), stream


def add_layernorm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x + residual, weight.shape, weight, bias)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    scores = (scores * 0.125).masked_fill(mask, float("-inf"))
    return F.softmax(scores, dim=-1, dtype=torch.float32).to(scores.dtype)


def masked_softmax_inputs(m: Maker, b: int, h: int, queries: int, keys: int) -> Args:
    future = torch.ones(queries, keys, dtype=torch.bool, device=m.device).triu(keys - queries + 1)
    padding = torch.arange(keys, device=m.device) >= keys - m.ints(keys // 4, b, 1, 1, 1)
    return m.act(b, h, queries, keys, std=8.0), future | padding


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), ignore_index=-100)


def cross_entropy_inputs(m: Maker, b: int, s: int, vocab: int) -> Args:
    labels = m.ints(vocab, b, s)
    labels[:, -1] = -100
    return m.act(b, s, vocab, std=2.0), labels


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rotate(q.transpose(1, 2), cos, sin), rotate(k.transpose(1, 2), cos, sin)


def rotary_inputs(m: Maker, b: int, s: int, h: int, kv: int, d: int) -> Args:
    angle = m.const(s, d // 2, std=3.0).repeat(1, 2)
    return m.act(b, s, h, d), m.act(b, s, kv, d), angle.cos(), angle.sin()


def qknorm_rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor
) -> tuple[Tensor, Tensor]:
    return rotary(rms_norm(q, q_weight), rms_norm(k, k_weight), cos, sin)


def qknorm_rotary_inputs(m: Maker, b: int, s: int, h: int, kv: int, d: int) -> Args:
    return *rotary_inputs(m, b, s, h, kv, d), m.param(d, mean=1.0), m.param(d, mean=1.0)


def embed_layernorm(
    ids: Tensor, kinds: Tensor, positions: Tensor,
    word: Tensor, kind: Tensor, position: Tensor, weight: Tensor, bias: Tensor,
) -> Tensor:  # fmt: skip
    x = F.embedding(ids, word) + F.embedding(kinds, kind) + F.embedding(positions, position)
    return F.layer_norm(x, weight.shape, weight, bias)


def embed_layernorm_inputs(m: Maker, b: int, s: int, d: int, vocab: int, longest: int) -> Args:
    ids = torch.arange(b * s, device=m.device).view(b, s) * 7919 % vocab  # scattered, evenly used
    indices = ids, m.ints(2, b, s), torch.arange(s, device=m.device)[None]
    tables = m.param(vocab, d), m.param(2, d), m.param(longest, d)
    return *indices, *tables, *affine(m, d)


def groupnorm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


def batchnorm_add_relu(x: Tensor, residual: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.relu(F.batch_norm(x, mean, var, weight, bias, training=True) + residual)


def batchnorm_inputs(m: Maker, b: int, c: int, side: int) -> Args:
    x, residual = m.act(b, c, side, side, mean=0.5), m.act(b, c, side, side)
    weight, bias = affine(m, c)
    with torch.no_grad():  # Stay off ReLU's kink, where one rounding would flip a gradient.
        before = F.batch_norm(x, None, None, weight, bias, training=True) + residual
        residual += 0.25 * (before.abs() < 0.1)
    return x, residual, m.const(c, std=0.1), m.const(c, mean=2.0, std=0.1), weight, bias


def transpose_add(x: Tensor, y: Tensor) -> Tensor:
    return x + y.transpose(1, 2)


def column_stats(x: Tensor) -> tuple[Tensor, Tensor]:
    rows = x.flatten(0, 1)
    return rows.sum(0), rows.square().mean(0)


def mse_loss(prediction: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(prediction, target)


def adamw(params: list[Tensor], grads: list[Tensor], m1: list[Tensor], m2: list[Tensor], step: Tensor) -> None:
    lr, beta1, beta2 = 1e-3, 0.9, 0.95
    step += 1
    torch._foreach_mul_(params, 1 - lr * 0.1)
    torch._foreach_lerp_(m1, grads, 1 - beta1)
    torch._foreach_mul_(m2, beta2)
    torch._foreach_addcmul_(m2, grads, grads, 1 - beta2)
    scale = torch._foreach_sqrt(m2)
    torch._foreach_div_(scale, (1 - beta2**step).sqrt())
    torch._foreach_add_(scale, 1e-8)
    torch._foreach_mul_(scale, (1 - beta1**step) / -lr)
    torch._foreach_addcdiv_(params, m1, scale)


def adamw_inputs(m: Maker, d: int) -> Args:
    params, grads, m1 = (model_tensors(m, d, std) for std in (0.01, 1.0, 0.5))
    m2 = [t.square() + 0.1 for t in model_tensors(m, d, 1.0)]
    return params, grads, m1, m2, torch.full((), 10.0, device=m.device)


def clip_grad_norm(grads: list[Tensor]) -> Tensor:
    norms = [g.float().norm() for g in grads]
    total = torch.stack(norms).norm()
    factor = (1.0 / (total + 1e-6)).clamp(max=1.0)
    for g in grads:
        g.mul_(factor)
    return total


def affine(m: Maker, d: int) -> tuple[Tensor, Tensor]:
    return m.param(d, mean=1.0), m.param(d)


def model_tensors(m: Maker, d: int, std: float) -> list[Tensor]:
    """Twenty tensors shaped like two transformer blocks, an embedding and a small head."""
    block = [(d,), (3 * d, d), (3 * d,), (d, d), (d,), (4 * d, d), (4 * d,), (d, 4 * d)]
    shapes = [(5 * d + 1, d), *block, *block, (d,), (10, d), (10,)]
    return [m.const(*shape, std=std) for shape in shapes]


HIDDEN = {
    "sim": ((2, 48, 4096), (3, 25, 4096)),
    "cpu": ((4, 256, 4096), (3, 300, 4096)),
    "gpu": ((8, 2048, 4096), (6, 3000, 4096)),
}
HEADS = {
    "sim": ((2, 40, 32, 8, 128), (3, 25, 32, 8, 128)),
    "cpu": ((2, 256, 32, 8, 128), (3, 200, 32, 8, 128)),
    "gpu": ((4, 4096, 32, 8, 128), (6, 3000, 32, 8, 128)),
}

WORKLOADS = [
    Workload(
        bias_gelu,
        lambda m, b, s, d: (m.act(b, s, d), m.param(d)),
        sim=((2, 64, 3072), (3, 37, 3072)),
        cpu=((4, 256, 3072), (3, 300, 3072)),
        gpu=((8, 2048, 8192), (6, 3000, 8192)),
    ),
    Workload(
        swiglu,
        lambda m, b, s, d: (m.act(b, s, 2 * d),),
        sim=((2, 16, 5632), (3, 11, 5632)),
        cpu=((2, 256, 5632), (3, 200, 5632)),
        gpu=((4, 2048, 14336), (3, 3000, 14336)),
    ),
    Workload(
        add_rmsnorm,
        lambda m, b, s, d: (m.act(b, s, d), m.act(b, s, d), m.param(d, mean=1.0)),
        **HIDDEN,
        unsaved=("residual",),  # the sum is an output, and stands for both terms
        free_grads=("residual",),
    ),
    Workload(
        add_layernorm,
        lambda m, b, s, d: (m.act(b, s, d), m.act(b, s, d), *affine(m, d)),
        sim=((4, 128, 768), (3, 100, 768)),
        cpu=((8, 512, 768), (12, 300, 768)),
        gpu=((128, 512, 1024), (200, 300, 1024)),
        free_grads=("residual",),
    ),
    Workload(
        masked_softmax,
        masked_softmax_inputs,
        sim=((2, 4, 48, 1024), (3, 4, 33, 900)),
        cpu=((2, 8, 512, 512), (3, 8, 400, 400)),
        gpu=((2, 32, 2048, 2048), (3, 32, 1500, 1500)),
        unsaved=("mask",),  # the output, as large as the scores, is all that backward needs
    ),
    Workload(
        cross_entropy,
        cross_entropy_inputs,
        sim=((2, 5, 50257), (3, 3, 50257)),
        cpu=((2, 48, 50257), (3, 25, 50257)),
        gpu=((2, 2048, 128256), (3, 1500, 128256)),
    ),
    Workload(rotary, rotary_inputs, **HEADS, unsaved=("q", "k")),
    Workload(qknorm_rotary, qknorm_rotary_inputs, **HEADS),
    Workload(
        embed_layernorm,
        embed_layernorm_inputs,
        sim=((4, 96, 768, 300, 128), (3, 100, 768, 300, 128)),
        cpu=((8, 384, 768, 8000, 512), (12, 300, 768, 8000, 512)),
        gpu=((128, 512, 1024, 30522, 512), (200, 300, 1024, 30522, 512)),
        gathered=(("word", "ids"), ("position", "positions")),
    ),
    Workload(
        groupnorm_silu,
        lambda m, b, c, side: (m.act(b, c, side, side, mean=0.5), *affine(m, c)),
        sim=((2, 128, 40), (3, 128, 28)),
        cpu=((2, 320, 64), (3, 320, 56)),
        gpu=((16, 320, 128), (24, 320, 96)),
    ),
    Workload(
        batchnorm_add_relu,
        batchnorm_inputs,
        sim=((8, 64, 28), (5, 64, 28)),
        cpu=((4, 256, 56), (5, 256, 56)),
        gpu=((128, 256, 56), (100, 256, 56)),
        mutates=("mean", "var"),
    ),
    Workload(
        transpose_add,
        lambda m, b, s, d: (m.act(b, s, d), m.act(b, d, s)),
        sim=((2, 192, 1024), (3, 100, 1024)),
        cpu=((4, 512, 1024), (3, 600, 1024)),
        gpu=((8, 2048, 4096), (6, 3000, 4096)),
        backward=False,
    ),
    Workload(
        column_stats,
        lambda m, b, s, d: (m.act(b, s, d, mean=0.5),),
        sim=((4, 128, 768), (3, 100, 768)),
        cpu=((8, 512, 1024), (12, 300, 1024)),
        gpu=((16, 2048, 4096), (12, 3000, 4096)),
        backward=False,
    ),
    Workload(mse_loss, lambda m, b, s, d: (m.act(b, s, d), m.const(b, s, d)), **HIDDEN),
    Workload(
        adamw,
        adamw_inputs,
        sim=((64,),),
        cpu=((256,),),
        gpu=((2048,),),
        backward=False,
        mutates=("params", "m1", "m2", "step"),
    ),
    Workload(
        clip_grad_norm,
        lambda m, d: (model_tensors(m, d, 1.0),),
        sim=((128,),),
        cpu=((512,),),
        gpu=((2048,),),
        backward=False,
        mutates=("grads",),
    ),
]
