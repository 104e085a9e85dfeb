"""A quick slice of `make conformance`, and that the sweep notices what it should."""

import json
from unittest import mock

import pytest
import torch
from conformance import run, table, trial
from conformance.samples import operators

from fuser.aten.rules.registry import RULES

pytest.importorskip("expecttest")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["atan2", "amin", "flip", "nn.functional.binary_cross_entropy"])
def test_a_slice(name):
    pytest.importorskip("triton")
    record = trial.run(name)
    excused = ["tracer"] * (torch.__version__ < "2.14")  # Dynamo 2.11 cannot trace a weighted loss with dynamic sizes.
    assert [each for each in record["samples"] if each["outcome"] not in ("ok", *excused)] == []
    assert {each["mode"].split()[0] for each in record["samples"]} == {"cpu", "ptxsim"}
    assert any(each["gradient"] for each in record["samples"])
    assert table.is_fused(record), record["unfused"]


@pytest.mark.slow
def test_products_are_generated_so_that_a_wrong_one_is_noticed():
    assert {each["outcome"] for each in trial.run("bmm", simulate=False)["samples"]} == {"ok"}
    with mock.patch.dict(RULES, bmm=lambda b, x, y: b.neg(RULES["mm"](b, x, y))):
        assert table.having(trial.run("bmm", simulate=False), "wrong")


def test_an_unfused_op_is_noticed():
    with mock.patch.dict(RULES):
        del RULES["signbit"]
        record = trial.run("signbit", simulate=False)
    assert record["unfused"] == ["aten.signbit.default"]
    assert "| `signbit` | f32 bf16 i64 bool |  | `signbit` |" in table.page([record])


def test_a_wrong_gradient_is_noticed():
    with mock.patch.dict(RULES, tanh_backward=RULES["sigmoid_backward"]):
        record = trial.run("tanh", simulate=False)
    assert {each["why"].partition(":")[0] for each in table.having(record, "wrong")} == {"grads[0]"}
    assert "`tanh` **fails**" in table.page([record])


def test_shards_share_a_log_and_only_faults_are_run_again(tmp_path):
    ran = []

    def pretend(worker, name, settings):
        ran.append(name)
        sample = {"outcome": "wrong" if name == "acos" else "ok", "sample": "", "why": ""}
        return {"op": name, "samples": [sample], "unfused": []}

    with mock.patch.object(run, "run_isolated", pretend):
        failed = [run.main(["-k", "^a", "--log", str(tmp_path), "--shard", each]) for each in ("0/2", "1/2", "0/1")]
    assert (sum(failed[:2]), failed[2]) == (1, 1)
    assert sorted(ran) == sorted([*(name for name in operators() if name.startswith("a")), "acos"])
    assert json.loads((tmp_path / "seed0/abs.json").read_text())["op"] == "abs"
