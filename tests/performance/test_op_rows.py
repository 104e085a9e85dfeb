"""The benchmark of single ops covers every op that is fused."""

import importlib
from pathlib import Path

import pytest

from fuser.aten.rules.registry import RULES


@pytest.fixture
def ops(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("ops")


def test_every_rule_has_a_row_in_the_benchmark(ops, monkeypatch):
    assert ops.forgotten() == []
    monkeypatch.setitem(RULES, "new_op", RULES["neg"])
    assert ops.forgotten() == ["new_op"]
