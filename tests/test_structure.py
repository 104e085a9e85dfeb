"""Rules on the source as a whole that import-linter cannot state."""

import ast
import graphlib
import re
from collections import defaultdict

import pytest


@pytest.fixture
def modules(checkout):
    """The text of each module, by the name under which it is imported."""
    found = {}
    for folder, package in [("fuser", "fuser"), ("runtime", "fuser.runtime"), ("symbolic", "fuser.symbolic")]:
        for path in (checkout / folder).rglob("*.py"):
            name = ".".join([package, *path.relative_to(checkout / folder).with_suffix("").parts])
            found[name.removesuffix(".__init__")] = path.read_text()
    return found


def test_no_two_classes_have_one_name(modules):
    """If one is a saved record, rename the other, since a record's name is its tag in the file format."""
    homes = defaultdict(list)
    for module, text in modules.items():
        for name in re.findall(r"^ *class (\w+)[(:\[]", text, re.MULTILINE):
            homes[name].append(module)
    assert "Kernel" in homes
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}


def imported_by(text, modules):
    """Imports inside a function and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)


def test_no_modules_import_each_other_in_a_circle(modules):
    """import-linter compares the children of a package, and so misses a circle through the package's `__init__.py`."""
    imports = {module: set(imported_by(text, modules)) for module, text in modules.items()}
    assert "fuser.runtime.errors" in imports["fuser"]
    graphlib.TopologicalSorter(imports).prepare()  # It raises an error that lists the circle.
