"""The structure of an exported program's arguments and result, with none of the model's classes in it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch.export.graph_signature import ConstantArgument, InputKind

from fuser.frontend.export.model_facts import class_name
from fuser.frontend.export.tracing.capture import Captured
from fuser.runtime.archive.manifest import Branch, Edit, Fixed, Slot, Tree
from fuser.runtime.archive.trees import label_of
from fuser.runtime.python.support.conversions import to_plain
from fuser.torch_private import exported_programs


class Signature(NamedTuple):
    parameters: dict[str, Tree]
    by_position: int
    labels: list[str]  # of the operands: the leaves of the arguments that are not constants
    result: Tree
    edits: tuple[Edit, ...]


def signature_of(captured: Captured) -> Signature:
    program = captured.program
    user = (each.arg for each in program.graph_signature.input_specs if each.kind == InputKind.USER_INPUT)
    arguments = enumerate(user)
    labels: list[str] = []

    def argument(label: str) -> Tree:
        position, each = next(arguments)
        if position not in captured.operands:
            assert isinstance(each, ConstantArgument)
            return Fixed(to_plain(each.value))
        labels.append(label)
        return Slot(len(labels) - 1)

    args, kwargs = exported_programs.parameters_of(program)
    trees = {name: _tree(spec, name, argument) for name, spec in (args | kwargs).items()}
    # An argument that the example gave by name can come by position, as long as the model would take it there.
    following = itertools.takewhile(kwargs.__contains__, (captured.positional or ())[len(args) :])
    ordered = [*args, *following]
    outputs: Iterator[Tree] = map(Slot, itertools.count())
    result = _tree(program.call_spec.out_spec, "", lambda label: next(outputs))

    def parameter(position_or_keyword: int | str) -> str:
        return list(args)[position_or_keyword] if isinstance(position_or_keyword, int) else position_or_keyword

    edits = []
    if captured.edits:
        result, stored = _children(result)
        for ((argument_key, path), action, key), value in zip(captured.edits, _children(stored), strict=True):
            edits.append(Edit(parameter(argument_key), path, action, key, value))
    for argument_key, path in captured.open_lists:
        trees[parameter(argument_key)] = _opened(trees[parameter(argument_key)], path)
    return Signature({name: trees[name] for name in (*ordered, *kwargs)}, len(ordered), labels, result, tuple(edits))


def _children(tree: Tree) -> tuple[Tree, ...]:
    assert isinstance(tree, Branch)
    return tree.children


def _opened(tree: Tree, path: Sequence[int]) -> Tree:
    """The tree, in which the list at `path` may have any length."""
    assert isinstance(tree, Branch)
    if not path:
        return replace(tree, takes_any_length=True)
    children = list(tree.children)
    children[path[0]] = _opened(children[path[0]], path[1:])
    return replace(tree, children=tuple(children))


def _tree(spec: Any, label: str, leaf: Any) -> Tree:
    if spec.is_leaf():
        return leaf(label)
    specs = exported_programs.children_of(spec)
    kind, keys, name = _kind(spec.type, spec.context, len(specs))
    children = (_tree(each, label_of(label, key), leaf) for key, each in zip(keys or itertools.count(), specs))
    if not (kind == "dict" and isinstance(spec.type, type) and dataclasses.is_dataclass(spec.type)):
        return Branch(kind, tuple(children), tuple(keys), name)
    absent = tuple(each.name for each in dataclasses.fields(spec.type) if each.name not in keys)
    return Branch(kind, tuple(children), tuple(keys), class_name(spec.type), absent=absent)


def _kind(type_: Any, context: Any, count: int) -> tuple[Any, Sequence[Any], str]:
    """A class is a dict of its fields if PyTorch knows their names, and otherwise a tuple of them."""
    if type_ in (tuple, list):
        return type_.__name__, (), ""
    for each in (context, type_):
        if isinstance(each, type) and issubclass(each, tuple) and (fields := getattr(each, "__match_args__", ())):
            return "namedtuple", fields, each.__name__
    for keys in (context, *(context if isinstance(context, list | tuple) else ())):
        is_plain = isinstance(keys, list) and all(isinstance(key, str | int) for key in keys)
        if isinstance(keys, list) and len(keys) == count and (is_plain or type_ is dict):
            return "dict", keys, ""
    return "tuple", (), ""
