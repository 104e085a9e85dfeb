"""Trace a model as a GPU user's PyTorch would, with no GPU.

Fake CUDA tensors take PyTorch's CUDA branches. The choice of an attention kernel asks the driver, so it is made here.
"""

import contextlib
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode

aten = torch.ops.aten


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if attn_mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    # The memory-efficient kernel wants each row of its bias aligned.
    length = attn_mask.shape[-1]
    bias = torch.nn.functional.pad(attn_mask, (0, 8 - length % 8))[..., :length].expand(*query.shape[:3], length)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, False, 0.0, is_causal, scale=scale)[0]


def fake(value):
    if not isinstance(value, torch.Tensor):
        return value
    dtype = torch.bfloat16 if value.is_floating_point() else value.dtype
    tensor = torch.empty_strided(value.shape, value.stride(), dtype=dtype, device="cuda:0")
    return torch.nn.Parameter(tensor) if isinstance(value, torch.nn.Parameter) else tensor


@contextlib.contextmanager
def on_fake_cuda(model, inputs):
    """Moves `model` for good, in bfloat16, and yields the moved inputs."""
    functional = torch.nn.functional
    with FakeTensorMode(), mock.patch.object(functional, "scaled_dot_product_attention", attention):
        for module in model.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                setattr(module, name, fake(tensor))
        yield {name: fake(value) for name, value in inputs.items()}
