"""The most used architectures export with no op that needs PyTorch, and match eager at every size."""

import pytest
from models.popular import POPULAR
from torch.testing import assert_close

import fuser
from fuser.runtime.toolchain.c import processors

QUICK = "vit"


@pytest.fixture(autouse=True)
def one_instruction_set(monkeypatch):
    """The widest that runs here. Building the others too would take three times as long."""
    flags = processors.instruction_sets()[processors.supported()[-1]]
    monkeypatch.setattr(processors, "instruction_sets", lambda *machine: {"baseline": flags})


@pytest.mark.parametrize(
    "name", [name if name == QUICK else pytest.param(name, marks=pytest.mark.slow) for name in POPULAR]
)
def test_it_is_standalone_and_matches_eager(name):
    architecture = POPULAR[name]
    model = architecture.model()
    program = fuser.export(model, *architecture.example(), targets="cpu", standalone=True)
    for inputs in architecture.calls():
        assert_close(program(**inputs), model(**inputs))
