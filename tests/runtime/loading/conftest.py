import pytest
import torch
from torch.export import Dim

import fuser


class Service(torch.nn.Module):
    """An entry point for each way in which a call can meet its caller."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.arange(24.0).view(6, 4), requires_grad=False)
        self.register_buffer("total", torch.ones(4))

    def lookup(self, batch, *, twice=False):
        rows = self.table[batch["ids"]] * batch["scale"][:, None]
        return {"rows": rows * (1 + twice), "more": (rows.shape[0], None)}

    def add(self, x):
        self.total += x
        return self.total.clone()

    def double(self, x, y):
        x.mul_(2)
        return y.T[1:]

    def double_if_long(self, x, y):
        return x.mul_(2) + y if x.shape[0] > 4 else x + y

    def negate(self, x, n):
        return -x, n + 1

    def noise(self, x):
        return torch.rand_like(x)


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A standalone file."""
    model, rows = Service(), {0: Dim("rows", min=2, max=32)}
    batch = {"ids": torch.arange(3), "scale": torch.ones(3)}
    entries = {
        "lookup": (model.lookup, (batch,), {"twice": True}, {"batch": dict.fromkeys(batch, rows), "twice": None}),
        "add": (model.add, (torch.ones(4),)),
        "double": (model.double, (torch.ones(4), torch.ones(2, 3))),
        "double_if_long": (model.double_if_long, (torch.ones(3), torch.ones(3)), None, [rows, rows]),
        "negate": (model.negate, (torch.ones(4).bfloat16(), 7), None, [None, Dim.DYNAMIC]),
        "noise": (model.noise, (torch.ones(4),)),
    }
    fuser.export(entries, targets="cpu", standalone=True).save(path := tmp_path_factory.mktemp("service") / "s.fuser")
    return path
