"""`fuser.quantize`. The oracle is the original model, given the weights that the integers stand for."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import fuser


class ScaledEmbedding(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 3


class Model(nn.Module):
    """No width but one is a multiple of a group."""

    def __init__(self):
        super().__init__()
        self.words, self.biases = ScaledEmbedding(50, 40), nn.Embedding(50, 1)
        self.up, self.down, self.head = Conv1D(64, 40), nn.Linear(64, 40), nn.Linear(40, 50, bias=False)
        self.attention = nn.MultiheadAttention(40, 2)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        x = self.down(self.up(self.words(tokens)).tanh()) + self.biases(tokens)
        return self.head(self.attention(x, x, x, need_weights=False)[0])


TOKENS = torch.arange(12).view(3, 4)
LAYERS = "words", "up", "down", "head", "attention.out_proj"


@pytest.mark.parametrize(("bits", "error"), [(4, 0.1), (8, 0.007)])
def test_the_copy_computes_with_rounded_weights_and_the_original_is_left(bits, error):
    model = Model().eval()
    before, small = model(TOKENS), fuser.quantize(model, weight_bits=bits)
    assert torch.equal(model(TOKENS), before)
    for name in LAYERS:
        theirs, ours = model.get_submodule(name), small.get_submodule(name)
        assert isinstance(ours, type(theirs)) and f"{name}.weight" not in small.state_dict()
        assert ours.matrix.codes.shape[1:] == (2, 4 * bits) and ours.matrix.scales.dtype == torch.float16
        assert (ours.weight - theirs.weight).norm() < error * theirs.weight.norm()
        theirs.weight.data.copy_(ours.weight)
    torch.testing.assert_close(small(TOKENS), model(TOKENS))
    assert torch.equal(small.biases.weight, model.biases.weight) and small.biases.weight is not model.biases.weight


def test_it_compiles():
    small = fuser.quantize(Model().eval(), weight_bits=4)
    with torch.no_grad():
        torch.testing.assert_close(fuser.compile(small, fullgraph=True)(TOKENS), small(TOKENS))


def test_tied_weights_stay_tied_in_copies_and_other_dtypes():
    small = fuser.quantize(Model().eval())
    for other in (pickle.loads(pickle.dumps(small)), copy.deepcopy(small).double()):
        assert other.head.matrix.codes is other.words.matrix.codes
        torch.testing.assert_close(other(TOKENS).float(), small(TOKENS))


def test_a_weight_that_another_kind_of_module_shares_is_left():
    model = nn.ModuleList([nn.Linear(32, 8), nn.EmbeddingBag(8, 32)])
    model[1].weight = model[0].weight
    small = fuser.quantize(model)
    assert small[0].weight is small[1].weight and torch.equal(small[0].weight, model[0].weight)


def test_four_bits_are_closer_than_llama_cpps_rounding():
    layer = nn.Linear(256, 64)
    groups = nn.init.normal_(layer.weight).detach().view(-1, 32)
    scales = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8).half().float()
    theirs = (groups / scales).round().clamp(-8, 7) * scales
    assert (fuser.quantize(layer, 4).weight.view(-1, 32) - groups).norm() < (theirs - groups).norm()


@pytest.mark.parametrize("value", [0.0, 1e-30])
def test_a_group_too_small_for_a_scale_becomes_zeros(value):
    layer = nn.Linear(32, 2)
    nn.init.constant_(layer.weight, value)
    assert not fuser.quantize(layer, 4).weight.any()


def test_an_embedding_refuses_the_indices_that_eager_does():
    small = fuser.quantize(nn.Embedding(5, 32))
    for index in (-1, 5):
        with pytest.raises(IndexError):
            small(torch.tensor([index]))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e9])
def test_a_weight_that_no_scale_can_hold_is_refused(value):
    model = Model()
    model.down.weight.data[3, 5] = value
    with pytest.raises(fuser.UnsupportedError, match="the weight of down cannot be quantised"):
        fuser.quantize(model)


def test_mistakes_are_named():
    wrapped = nn.Linear(32, 2)
    wrapped.forward = functools.wraps(forward := wrapped.forward)(lambda x: forward(x))
    for arguments, message in [
        ((nn.Linear(32, 2), 3), "'weight_bits' is 3; expected 4 or 8"),
        ((torch.tanh,), "expected a module"),
        ((nn.Linear(32, 2, device="meta"),), "has no values yet"),
        ((wrapped,), "quantize the model first"),
    ]:
        with pytest.raises(fuser.UsageError, match=message):
            fuser.quantize(*arguments)
