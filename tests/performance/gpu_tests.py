"""The pytest plugin by which `gpu.py` chooses and orders the GPU's tests, and learns of each outcome at once.

It appends to the file `--journal`, since a pytest that is killed writes no report: first the tests that the stage has,
and then each outcome. Tests that the journal shows to have passed are left out.
"""

from __future__ import annotations

import itertools
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

# The least tried first: each of these runs code that nothing but a GPU does. The kernels have all run under ptxsim.
RISKIEST = ("tests/runtime/toolchain/", "tests/runtime/", "tests/fuser/frontend/export/", "tests/models/")
GOOD = ("passed", "skipped", "xfailed")


def read(journal: Path) -> tuple[list[str] | None, dict[str, dict[str, Any]]]:
    """The tests of the stage, if they have been collected, and the last record of each that has ended."""
    lines = journal.read_text().splitlines() if journal.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("}")]
    planned = next((each["planned"] for each in reversed(records) if "planned" in each), None)
    return planned, {each["test"]: each for each in records if "test" in each}


def riskiest_first(names: list[str]) -> list[str]:
    """After those, the files take turns, so that a run which is cut short has seen something of each."""
    first = list(dict.fromkeys(name for folder in RISKIEST for name in names if name.startswith(folder)))
    files = defaultdict(list)
    for name in names:
        if name not in first:
            files[name.partition("::")[0]].append(name)
    return [*first, *filter(None, itertools.chain(*itertools.zip_longest(*files.values())))]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path)
    parser.addoption("--sample", type=int, default=1)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(config))


class Journal:
    def __init__(self, config: pytest.Config) -> None:
        self.path, self.sample = config.getoption("journal"), config.getoption("sample")
        self.is_worker = hasattr(config, "workerinput")

    def write(self, **record: Any) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """A worker that replaces a crashed one must collect the same, so the outcomes are those from before the run."""
        by_name = {item.nodeid: item for item in items}
        planned, (_, before) = riskiest_first(list(by_name))[:: self.sample], read(self.path.with_suffix(".before"))
        self.write(planned=planned)
        items[:] = [by_name[name] for name in planned if before.get(name, {}).get("outcome") not in GOOD]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.write(test=report.nodeid, outcome="failed", why=report.longreprtext[-1500:])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.is_worker:
            return
        if report.failed:
            self.write(test=report.nodeid, outcome="failed", why=report.longreprtext[-1500:])
        elif report.when == "call" or report.skipped:
            self.write(test=report.nodeid, outcome="xfailed" if hasattr(report, "wasxfail") else report.outcome)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self) -> None:
        """After a fault on the device, every later test in this process would fail. So pytest-xdist gets a new one."""
        import torch

        try:
            if self.is_worker and torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError as error:
            os.write(2, f"{error}\n".encode())
            os._exit(1)
