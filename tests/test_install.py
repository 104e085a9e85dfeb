"""Each way to get fuser adds only that name, and works in a project that has its own `runtime` and `symbolic`.

The environments here borrow this one's dependencies. They install the last commit, and not uncommitted changes.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

LINKS = ("runtime", "symbolic")
CHECK = """
import importlib.util, pathlib, sys
import runtime, symbolic

assert runtime.OWNER == symbolic.OWNER == "the user"
assert pathlib.Path(fuser.__file__).is_relative_to(sys.argv[1]), fuser.__file__
from fuser.frontend.dynamo.cache.source_digest import source_files

assert {"runtime", "symbolic"} <= {path.parent.name for path in source_files()}
assert fuser.stats().kernels_compiled
assert "<html" in fuser.explain(torch.sin, (torch.ones(3),))._page()
"""


class Project:
    """A user's folder, with modules whose names are those of our top-level folders."""

    def __init__(self, folder, checkout):
        self.folder, self.checkout = folder / "project", checkout
        self.folder.mkdir()
        for name in LINKS:
            (self.folder / f"{name}.py").write_text('OWNER = "the user"\n')
        self.env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.env["FUSER_CACHE_DIR"] = str(folder / "cache")

    def run(self, *command, cwd=None):
        result = subprocess.run(command, cwd=cwd or self.folder, env=self.env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def new_environment(self):
        """Its Python, and its site-packages."""
        environment = self.folder.with_name("environment")
        self.run(sys.executable, "-m", "venv", "--without-pip", environment)
        python = environment / "bin" / "python"
        site = Path(self.run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
        # Named in a .pth file, a folder comes after the environment's own, and its .pth files are not run.
        (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        return python, site

    def clone(self, *settings):
        self.run("git", "clone", "--quiet", *settings, self.checkout, clone := self.folder.with_name("clone"))
        return clone

    def run_the_readmes_example(self, python, home):
        readme = (self.checkout / "README.md").read_text()
        example = re.search(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
        assert example, "README.md has no python block"
        (self.folder / "example.py").write_text(example[1] + CHECK)
        self.run(python, "example.py", home)


@pytest.fixture
def project(tmp_path, checkout):
    return Project(tmp_path, checkout)


def wheel_of(project, python, source):
    wheels = project.folder.with_name("wheels")
    project.run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", wheels, source)
    (wheel,) = wheels.iterdir()
    return wheel


def sdist_of(project, python, clone):
    project.run(python, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=clone)
    (sdist,) = (clone / "dist").iterdir()
    with tarfile.open(sdist) as members:
        assert not [member for member in members if member.issym() or member.islnk()]
    return sdist


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "wheel from a tree without links"])
def test_an_install_holds_every_source_file_under_the_one_name(source, project):
    python, site = project.new_environment()
    clone = project.clone("--config", f"core.symlinks={source != 'wheel from a tree without links'}")
    if source == "git":
        package = f"git+{clone.as_uri()}"
    else:
        package = wheel_of(project, python, sdist_of(project, python, clone) if source == "sdist" else clone)
    project.run(python, "-m", "pip", "install", "--no-deps", "--no-compile", "--ignore-installed", package)

    (about,) = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {"fuser", about.name, "dependencies.pth"}
    assert (about / "top_level.txt").read_text().split() == ["fuser"]
    tracked = set(project.run("git", "ls-files", "fuser", *LINKS, cwd=clone).splitlines())
    expected = {name.removeprefix("fuser/") for name in tracked} - set(LINKS)
    assert {str(path.relative_to(site / "fuser")) for path in site.glob("fuser/**/*") if path.is_file()} == expected
    assert "usage: fuserc" in project.run(python.with_name("fuserc"), "--help")
    project.run_the_readmes_example(python, site)


@pytest.mark.slow
@pytest.mark.parametrize("has_links", [True, False])
def test_an_editable_install_adds_only_the_one_name(has_links, project):
    (python, _), clone = project.new_environment(), project.clone("--config", f"core.symlinks={has_links}")
    project.run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", "--editable", clone)
    found = f"from importlib.util import find_spec; print([find_spec(name) for name in {LINKS}])"
    assert project.run(python, "-c", found, cwd=python.parent) == "[None, None]"
    project.run_the_readmes_example(python, clone)


@pytest.mark.slow
def test_a_checkout_runs_with_nothing_installed(project):
    (python, _), clone = project.new_environment(), project.clone()
    project.env["PYTHONPATH"] = str(clone)
    project.run_the_readmes_example(python, clone)


def test_a_checkout_whose_links_are_plain_files_says_so(checkout, tmp_path):
    (tmp_path / "fuser").mkdir()
    shutil.copy(checkout / "fuser" / "__init__.py", tmp_path / "fuser")
    for name in LINKS:
        (tmp_path / "fuser" / name).write_text(f"../{name}")
    command = [sys.executable, "-S", "-E", "-c", "import fuser"]
    error = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "should be symbolic links" in error
    assert "pip install ." in error
