"""Rules on imports that import-linter cannot state, since it sees all of torch as one module."""

import ast
import re

ADAPTERS = {
    "torch_private",
    "torch_private.py",
    "operators.py",
}  # The last serves graphs that are built without Dynamo.


def names_used(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def uses(checkout, pattern):
    paths = (path for package in ("fuser", "runtime", "symbolic") for path in (checkout / package).rglob("*.py"))
    return {(path, name) for path in paths for name in names_used(path) if re.match(pattern, name)}


def test_the_product_never_uses_inductor(checkout):
    assert not uses(checkout, r"torch\._inductor")


def test_private_torch_names_stay_in_the_adapters(checkout):
    found = uses(checkout, r"torch(?!\.ops\b)(\.\w+)*\._[A-Za-z]")
    assert not {(path, name) for path, name in found if ADAPTERS.isdisjoint(path.parts[-2:])}
