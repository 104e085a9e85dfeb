"""The model in the files that are kept for each version of the format. It must not change once a version is released.

`python tests/runtime/archive/kept_file.py` writes the file of the current version, and the list of its names.
Run it with the oldest PyTorch that is supported, so that the tests show its files running under later ones.
"""

import dataclasses
import json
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


def vocabulary():
    """Each name that a file may hold, with what a reader takes for granted about it."""
    from fuser.runtime.archive import manifest
    from fuser.runtime.program import formula, serial

    records = {name: kind for name, kind in serial.record_classes(manifest.__name__).items() if name != "Archive"}
    defaults = {
        f"{name}.{field.name}": "needed" if field.default is dataclasses.MISSING else json_of(field.default)
        for name, kind in records.items()
        for field in dataclasses.fields(kind)
    }
    return defaults | formula._TEMPLATES | dict.fromkeys(formula._CHAINS, "chain")


def json_of(value):
    from fuser.runtime.program import serial

    return serial.to_json(value)


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parents[2]))
    import fuser
    from fuser.runtime.archive.manifest import VERSION

    model, shapes = Model(), {"ids": {0: Dim("length", min=1, max=16)}, "scale": None}
    entry_points = {
        "forward": (model, (torch.arange(3),), {"scale": 0.5}, shapes),
        "settle": (model.settle, (torch.tensor(1),)),
    }
    fuser.export(entry_points, targets=["cpu", "sm_80"]).save(HERE / f"version_{VERSION}.fuser")
    (HERE / f"version_{VERSION}.json").write_text(json.dumps(vocabulary(), indent=0) + "\n")
