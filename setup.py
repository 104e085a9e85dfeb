"""Installs the top-level folders `runtime/` and `symbolic/` inside `fuser`. All else is in pyproject.toml.

In a checkout, `fuser/runtime` and `fuser/symbolic` are symbolic links to them. The build does not rely on those links,
since a zip of the repository, or git with `core.symlinks=false`, turns them into plain files.
"""

from setuptools import find_packages, setup

INSIDE_FUSER = ("runtime", "symbolic")

packages = set(find_packages(include=["fuser", "fuser.*"]))
for folder in INSIDE_FUSER:
    packages.update(f"fuser.{name}" for name in find_packages(include=[folder, f"{folder}.*"]))

setup(packages=sorted(packages), package_dir={f"fuser.{folder}": folder for folder in INSIDE_FUSER})
