"""The package, installed outside the checkout. It borrows this environment's dependencies."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECK = """
import fuser
assert fuser.__file__.startswith(__import__("sys").prefix), fuser.__file__
assert fuser.stats().kernels_compiled
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_first_example_runs(source, checkout, tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    env["FUSER_CACHE_DIR"] = str(tmp_path / "cache")
    run(sys.executable, "-m", "venv", "environment")
    python = tmp_path / "environment" / "bin" / "python"
    package = f"git+{checkout.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", checkout, "clone")
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", "./clone")
        (package,) = (tmp_path / "wheels").iterdir()
    run(python, "-m", "pip", "install", "--no-deps", package)

    # Named in a .pth file, a folder comes after the environment's own, and its .pth files are not run.
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    example = re.search(r"^```python\n(.*?)^```", (checkout / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert example, "README.md has no python block"
    (tmp_path / "example.py").write_text(example[1] + CHECK)
    run(python, "example.py")
