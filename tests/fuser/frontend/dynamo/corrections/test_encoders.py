"""`nn.TransformerEncoder` and its layer in inference, which treat padding otherwise than in training."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuser

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


@pytest.mark.parametrize("is_nested", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_padded_positions_are_as_in_eager(is_nested):
    encoder = nn.TransformerEncoder(layer(), 2, nn.LayerNorm(8), enable_nested_tensor=is_nested).eval()
    nn.init.normal_(encoder.norm.bias)
    fast, x = fuser.compile(encoder, dynamic=False), torch.randn(3, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [0]])
    for given, mask in ((x, padding), (x, padding.flip(1)), (x.masked_fill(padding[..., None], math.nan), padding)):
        assert_close(*(each(given, src_key_padding_mask=mask) for each in (fast, encoder)), equal_nan=True)


def test_verify_checks_the_encoder_with_its_padding_zeroed():
    encoder, padding = nn.TransformerEncoder(layer(), 1).eval(), torch.arange(5) >= torch.tensor([[5], [2]])
    with torch.no_grad():
        verdict = fuser.verify(encoder, (torch.randn(2, 5, 8),), {"src_key_padding_mask": padding}, dynamic=False)
    assert verdict.ok, verdict


def test_a_query_whose_keys_are_all_hidden_gives_nan():
    model, x, hidden = layer().eval(), torch.randn(2, 5, 8), torch.ones(5, 5).triu().bool()
    assert_close(fuser.compile(model, dynamic=False)(x, hidden), model(x, hidden), equal_nan=True)


@pytest.mark.slow
def test_an_exported_encoder_gives_zeros_for_padding():
    encoder, x = nn.TransformerEncoder(layer(), 2).eval(), torch.randn(2, 5, 8)
    padding = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    assert_close(fuser.export(encoder, (x,), padding)(x, **padding), encoder(x, **padding))
