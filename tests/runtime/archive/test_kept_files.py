"""A file of each version of the format goes on loading. None of them is ever written again after its release."""

import contextlib
import importlib
import json
import re
import runpy
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.runtime.archive import manifest
from fuser.runtime.program import serial
from fuser.runtime.toolchain.c import processors

HERE = Path(__file__).parent


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize("version", range(1, manifest.VERSION + 1))
def test_it_runs_as_its_model_does(version, target):
    if target == "cpu" and processors.platform_name() != "Linux x86_64":
        pytest.skip("its C kernels are for Linux x86_64")
    if target != "cpu":
        pytest.importorskip("triton")
    model, ids = runpy.run_path(str(HERE / "kept_file.py"))["Model"](), torch.tensor([3, 1, 4, 1, 5])
    with contextlib.nullcontext() if target == "cpu" else importlib.import_module("ptxsim").device(arch=90):
        loaded = fuser.load(HERE / f"version_{version}.fuser", target)
        for each in (ids, ids[:1]):
            result = loaded(each, scale=0.5)
            assert_close(result["logits"], model(each, scale=0.5)["logits"])
            assert result["length"] == (len(each), None)
        for steps, shift in [(0, -1), (3, 1)]:
            want = (model.seen + shift) / 2**steps
            assert_close(loaded.settle(torch.tensor(steps)), ((want > 0).nonzero(), want))


def test_the_specification_names_every_record(checkout):
    records = set(serial.record_classes(manifest.__name__))
    assert records - {*re.findall(r"`(\w+)`", (checkout / "docs/internals/file-format.md").read_text())} == {"Archive"}


def test_no_name_or_default_of_this_version_changes_and_a_new_field_has_a_default():
    kept = json.loads((HERE / f"version_{manifest.VERSION}.json").read_text())
    now = runpy.run_path(str(HERE / "kept_file.py"))["vocabulary"]()
    assert kept.items() <= now.items()
    records = {name.partition(".")[0] for name in kept}
    assert not [
        name for name in now.keys() - kept.keys() if name.partition(".")[0] in records and now[name] == "needed"
    ]


def test_it_is_read_planned_and_written_again_with_no_pytorch(run_script, tmp_path):
    script = f"""
        import sys

        sys.modules["torch"] = sys.modules["sympy"] = None  # Importing either now fails.
        from fuser.runtime.archive import container
        from fuser.runtime.plan.checker import check_plan
        from fuser.runtime.plan.planner import main_device, plan_program
        from fuser.runtime.program import records, serial
        from fuser.tools.cli.main import main

        path = {str(HERE / "version_1.fuser")!r}
        archive = container.read(path)
        for name, text in archive.members.items():
            if name.startswith("programs/"):
                program = serial.from_json(text, records.Program)
                check_plan(plan_program(program, main_device(program)))
                assert serial.to_json(program).encode() == text
        container.write(archive, {str(tmp_path / "again.fuser")!r})
        sys.exit(main(["inspect", path]))
    """
    assert "input   ids: int64[length]" in run_script(script)
    with zipfile.ZipFile(HERE / "version_1.fuser") as kept, zipfile.ZipFile(tmp_path / "again.fuser") as again:
        assert {name: again.read(name) for name in again.namelist()} == {
            name: kept.read(name) for name in kept.namelist()
        }
