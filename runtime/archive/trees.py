"""The trees by which a manifest describes an entry point's arguments and result, and the labels of their leaves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fuser.runtime.archive.manifest import Branch, Entry, Fixed, Slot, Tree
from fuser.runtime.program.traversal import parts_of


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


def with_numbers(value: Any, outputs: Sequence[Any]) -> Any:
    """The arguments of a `ViewStep`, with the program's outputs in place of the slots among them."""
    if isinstance(value, tuple | list):
        return [with_numbers(item, outputs) for item in value]
    return outputs[value.position] if isinstance(value, Slot) else value


def fits(case: Entry, operands: int, outputs: int) -> bool:
    """Whether a case's trees make sense for a program with so many operands and outputs. A damaged file's may not."""
    slots = [each.position for each in parts_of(case.parameters) if isinstance(each, Slot)]
    results = [each.position for each in parts_of((case.result, case.edits, case.views)) if isinstance(each, Slot)]
    branches = [each for each in parts_of((case.parameters, case.result)) if isinstance(each, Branch)]
    return (
        sorted(slots) == [*range(len(case.operands))] == [*range(operands)]
        and all(0 <= each < outputs for each in (*results, *(view.output for view in case.views)))
        and all(0 <= view.operand < operands for view in case.views)
        and all(edit.parameter in case.parameters for edit in case.edits)
        and all(
            len(each.keys) == (len(each.children) if each.kind in ("dict", "namedtuple") else 0) for each in branches
        )
    )
