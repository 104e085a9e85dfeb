import pytest
import torch

import fuser


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def shipped(tmp_path):
    """Exports, saves and loads."""

    def ship(*args, targets="cpu", target=None, **kwargs):
        fuser.export(*args, targets=targets, **kwargs).save(tmp_path / "model.fuser")
        return fuser.load(tmp_path / "model.fuser", target)

    return ship
