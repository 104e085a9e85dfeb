"""The trees by which a manifest describes an entry point's arguments and result, and the labels of their leaves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from fuser.runtime.archive.manifest import Branch, Entry, Fixed, Slot, Tree


def operand_name(position: int) -> str:
    """What the formulas in `Entry.when` and `Entry.requires` call an operand."""
    return f"x{position}"


def label_of(parent: str, key: object) -> str:
    return f"{parent}.{key}"


def keys_of(branch: Branch) -> Iterable[Any]:
    return branch.keys or range(len(branch.children))


def leaves_of(tree: Tree, label: str) -> Iterator[tuple[str, Slot | Fixed]]:
    if isinstance(tree, Branch):
        for key, child in zip(keys_of(tree), tree.children):
            yield from leaves_of(child, label_of(label, key))
    else:
        yield label, tree


def labelled_results(entry: Entry) -> dict[str, Slot | Fixed]:
    """A lone result is labelled "output", a tuple's first item "output.0", and a field by its name: "logits"."""
    prefix = "output." if isinstance(entry.result, Branch) and entry.result.keys else ""
    found = {label.removeprefix(prefix): leaf for label, leaf in leaves_of(entry.result, "output")}
    for number, edit in enumerate(entry.edits):  # What the model stores in an argument, as "stored.0.batch.x".
        label = f"stored.{number}.{edit.parameter}"
        found.update(leaves_of(edit.value, label if edit.key is None else label_of(label, edit.key)))
    return found
