"""Rules on the use of PyTorch that import-linter cannot state, since it sees all of torch as one module."""

import ast
import functools
import re

import pytest

# PyTorch's internals whose names have no underscore.
INTERNALS = re.compile(
    r"^torch\.fx\.experimental\b|\.node\.(expr|hint)$|\.(shape_env|fake_mode|py_impl|py_kernels|var_to_range|next_id"
    r"|suppress_guards|deferred_runtime_asserts|__tensor_flatten__|__tensor_unflatten__|maybe_clear_saved_tensors)$"
)
# Names with an underscore that belong to Python, to SymPy's protocol for printing, or to an op such as `aten._to_copy`.
NOT_PYTORCHS_PRIVATE = re.compile(r"\._(replace|asdict|fields|make|sympystr)$|^(sys|os)\.|^(torch\.ops|aten)\.")
TRITONS_ADAPTER = "runtime/toolchain/triton/"  # the one place for Triton's private names
PATCHING = re.compile(r"^unittest\b|\btorch_private\.per_thread\b|config\.patch$|\.(py_impl|addFilter)$")


@functools.cache
def sources(checkout):
    paths = (path for package in ("fuser", "runtime", "symbolic") for path in (checkout / package).rglob("*.py"))
    return {path.relative_to(checkout).as_posix(): ast.parse(path.read_text()) for path in paths}


def dotted(node):
    """Such as "a.b.c". Anything but a name at its start is "?"."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def is_call_of(node, *functions):
    return isinstance(node, ast.Call) and dotted(node.func) in functions and len(node.args) > 1


@functools.cache
def names_used(tree):
    """What is imported, and each attribute, whether it is written out or given to `getattr` and its like."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            found.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            found.add(dotted(node))
        elif is_call_of(node, "getattr", "hasattr", "setattr") and isinstance(node.args[1], ast.Constant):
            found.add(f"{dotted(node.args[0])}.{node.args[1].value}")
    return found


def names_defined(tree):
    """Functions, classes, variables and attributes of `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and dotted(node.value) == "self":
            yield node.attr


def private_names(tree, our_attributes):
    """An attribute with an underscore is taken to be PyTorch's unless it is among those that our classes have."""
    for name in names_used(tree):
        last = name.rpartition(".")[2]
        is_foreign = "." in name and re.match(r"_[^_]", last) and last not in our_attributes
        is_private = is_foreign or re.match(r"torch(\.\w+)*\._[^_]", name)
        if INTERNALS.search(name) or (is_private and not NOT_PYTORCHS_PRIVATE.search(name)):
            yield name


def attributes_of_classes(trees):
    classes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return {name for node in classes for name in names_defined(node)}


def patches(tree):
    """Uses of a tool for patching, and assignments to an attribute of anything that was imported from torch."""
    yield from filter(PATCHING.search, names_used(tree))
    of_torch = {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and re.match(r"torch\b", node.module or ""):
            of_torch.update(alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Import):
            of_torch.update(alias.asname for alias in node.names if re.match(r"torch\b", alias.name))
    for node in ast.walk(tree):
        is_assigned = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        changed = dotted(node) if is_assigned else dotted(node.args[0]) if is_call_of(node, "setattr") else ""
        if changed.partition(".")[0] in of_torch:
            yield changed


def test_the_product_never_uses_inductor(checkout):
    names = (name for tree in sources(checkout).values() for name in names_used(tree))
    assert not [name for name in names if name.startswith("torch._inductor")]


def test_pytorchs_private_names_stay_in_torch_private(checkout):
    outside = {path: tree for path, tree in sources(checkout).items() if not path.startswith("fuser/torch_private/")}
    ours = attributes_of_classes(outside.values())
    found = {(path, name) for path, tree in outside.items() for name in private_names(tree, ours)}
    assert not {(path, name) for path, name in found if TRITONS_ADAPTER not in path or name.startswith("torch")}


def test_every_patch_of_pytorch_is_in_one_module(checkout):
    allowed = ("fuser/torch_private/patches.py", "fuser/torch_private/per_thread.py")
    found = {(path, name) for path, tree in sources(checkout).items() if path not in allowed for name in patches(tree)}
    assert found == {
        # These two only undo what a failed tracing has left changed.
        ("fuser/torch_private/state.py", "forward_ad._current_level"),
        ("fuser/torch_private/state.py", "eager_transforms.JVP_NESTING"),
        # It replaces Python's clocks and random numbers, and nothing of PyTorch's.
        ("fuser/frontend/export/state/outside.py", "fuser.torch_private.per_thread.wrapped"),
    }


def test_torch_private_imports_nothing_else_of_ours(checkout):
    inside = (tree for path, tree in sources(checkout).items() if path.startswith("fuser/torch_private/"))
    names = {name for tree in inside for name in names_used(tree)}
    assert not [name for name in names if re.match(r"fuser\b(?!\.torch_private)", name)]


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("import torch._dynamo", True),
        ("from torch.fx.experimental import proxy_tensor", True),
        ("torch._C.DispatchKey", True),
        ("tensor._version", True),
        ("f(x)._is_view()", True),
        ("getattr(op, '_schema', None)", True),
        ("size.node.hint", True),
        ("mode.shape_env", True),
        ("op.py_impl(key)", True),
        ("node.meta['val']", False),
        ("torch.ops.aten._to_copy.default", False),
        ("torch.__version__", False),
        ("other._ours", False),
    ],
)
def test_the_search_for_private_names(source, is_private):
    assert any(private_names(ast.parse(source), {"_ours"})) == is_private


@pytest.mark.parametrize(
    ("source", "is_a_patch"),
    [
        ("torch.SymInt.__bool__ = f", True),
        ("from torch import fx; setattr(fx.Node, name, f)", True),
        ("import torch.nn.functional as F; F.relu = f", True),
        ("from unittest import mock", True),
        ("torch.compiler.config.patch(x=1)", True),
        ("from torch import fx; node.target = fx.Node", False),
    ],
)
def test_the_search_for_patches(source, is_a_patch):
    assert any(patches(ast.parse(source))) == is_a_patch
