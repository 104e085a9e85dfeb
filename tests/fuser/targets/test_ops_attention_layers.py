"""PyTorch's transformer layers, which in inference are each traced as one op."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.parametrize("target", ["native"], indirect=True)

PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


def only_libraries_are_left(report):
    """Products and attention this small stay with the library. A reason may go on to say why scores are stored."""
    reasons = {node.attrs["reason"].partition(";")[0] for node in report.unfused}
    return reasons == {"it is too small to be worth a kernel"}


@pytest.mark.parametrize(
    ("settings", "masks", "dynamic"),
    [({}, (None, PADDING), None), ({"norm_first": True, "activation": "gelu"}, (FUTURE, PADDING), False)],
)
def test_an_encoder_layer_is_opened(target, settings, masks, dynamic):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **settings).eval()
    x = torch.randn(2, 5, 8)
    assert only_libraries_are_left(target.check(lambda *args: layer(*args), x, *masks, dynamic=dynamic, unfused=None))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo 2.11 traces the path of training, with other strides")
def test_self_attention_is_opened(target):
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def attend(x, padding, future):
        each_head = layer(x, x, x, attn_mask=future, average_attn_weights=False)
        return layer(x, x, x, padding), each_head, layer(x, x, x, need_weights=False)

    assert only_libraries_are_left(target.check(attend, torch.randn(2, 5, 8), PADDING, FUTURE, unfused=None))
