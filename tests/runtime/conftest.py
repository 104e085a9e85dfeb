import importlib
import json
import os
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import fuser


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 50)
        self.head.weight = self.embed.weight
        self.spare = nn.Parameter(torch.ones(3))
        self.register_buffer("offset", torch.randn(16), persistent=False)

    def forward(self, ids):
        return {"logits": self.head(self.norm(self.embed(ids) + self.offset))}


@pytest.fixture(scope="session")
def tied():
    torch.manual_seed(0)
    return Tied().requires_grad_(False)


@pytest.fixture(scope="session")
def export_tied(tied):
    shapes = [{0: Dim("length", min=1, max=32)}]
    return lambda targets="cpu", **options: fuser.export(tied, (torch.arange(3),), None, shapes, targets, **options)


@pytest.fixture(scope="session")
def saved(export_tied, tmp_path_factory):
    export_tied(products="library").save(path := tmp_path_factory.mktemp("saved") / "tied.fuser")
    return path


@pytest.fixture(scope="session")
def repack(saved):
    """Writes the saved file again with another tool, with changes to its members. None removes one."""
    with zipfile.ZipFile(saved) as original:
        members = {name: original.read(name) for name in original.namelist()}

    def write(changes, with_checksums=True):
        new = {name: content for name, content in (members | changes).items() if content is not None}
        if with_checksums:
            new["checksums.json"] = json.dumps({name: [zlib.crc32(content)] for name, content in new.items()})
        with zipfile.ZipFile(path := saved.with_name("changed.fuser"), "w", zipfile.ZIP_DEFLATED) as container:
            for name, content in new.items():
                container.writestr(name, content)
        return path

    write.members = members
    return write


@pytest.fixture
def numpy_alone(tmp_path, checkout):
    """Runs a Python that can import only its own library, NumPy and fuser, and has no compiler and no home."""
    (packages := tmp_path / "packages").mkdir()
    for package in [*Path(np.__file__).parents[1].glob("numpy*"), checkout / "fuser"]:
        (packages / package.name).symlink_to(package)
    nowhere = str(tmp_path / "nowhere")
    variables = {"PYTHONPATH": str(packages), "PATH": "", "HOME": nowhere, "FUSER_CACHE_DIR": nowhere}

    def run(*words, also=(), **more):
        """`also` names more packages that it can import."""
        for name in also:
            (packages / name).symlink_to(Path(importlib.import_module(name).__file__).parent)
        command = [sys.executable, "-S", *map(str, words)]
        result = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables | more, capture_output=True, text=True
        )
        assert not os.path.exists(nowhere)
        return result.returncode, result.stdout + result.stderr

    return run
