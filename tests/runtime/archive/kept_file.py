"""The model in the files that are kept for each version of the format. It must not change once a version is released.

`python tests/runtime/archive/kept_file.py` writes the file of the current version.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

HERE = Path(__file__).resolve().parent


class Model(nn.Module):
    """Tied weights, state, a branch, a loop, a size from data, libraries and nested results."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.zeros(10))
        self.requires_grad_(False)
        for each in self.parameters():
            each.copy_(torch.arange(each.numel()).mul(7).remainder(11).view_as(each) / 8 - 0.5)

    def forward(self, ids, *, scale):
        x = F.layer_norm(self.embed(ids), [8])[None, None]
        logits = self.head(F.scaled_dot_product_attention(x, x, x, is_causal=True)[0, 0]) * scale
        self.seen.add_(logits[-1])
        return {"logits": logits, "length": (ids.shape[0], None)}

    def settle(self, steps):
        x = torch.cond(steps > 2, lambda x: x + 1, lambda x: x - 1, (self.seen,))
        _, x = torch.while_loop(lambda i, x: i > 0, lambda i, x: (i - 1, x / 2), (steps, x))
        return (x > 0).nonzero(), x


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parents[2]))
    import fuser
    from runtime.archive.manifest import VERSION

    model, shapes = Model(), {"ids": {0: Dim("length", min=1, max=16)}, "scale": None}
    entry_points = {
        "forward": (model, (torch.arange(3),), {"scale": 0.5}, shapes),
        "settle": (model.settle, (torch.tensor(1),)),
    }
    fuser.export(entry_points, targets=["cpu", "sm_80"]).save(HERE / f"version_{VERSION}.fuser")
