"""`fuserc run`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fuser.frontend.loading import load
from fuser.runtime.archive import files
from fuser.runtime.archive.manifest import Entry, Slot
from fuser.runtime.archive.trees import labelled_results
from fuser.runtime.errors import FuserError, UsageError
from fuser.runtime.loading import arrays, optional_torch, safetensors_files
from fuser.runtime.loading.instance import Instance, entry_of
from fuser.tools.cli.user_code import imported


def run(arguments: Namespace) -> None:
    if arguments.output is not None:
        for other in filter(None, (arguments.file, arguments.weights)):
            if files.writable(arguments.output) == files.path_of(other).resolve():
                raise UsageError(f"{arguments.output}: the results would replace the model")
    program = loaded(arguments)
    entry, call = entry_of(program, arguments.entry)
    operands = operands_in(arguments.inputs, entry)
    with in_one_line(arguments.inputs or arguments.file):
        entry, outputs = call(operands)
    named = labelled_results(entry)
    written = ((each.label, value) for each, value in zip(entry.operands, operands) if each.is_written)
    results = {f"input.{label}" if label in named else label: value for label, value in written}
    for label, leaf in named.items():
        results[label] = outputs[leaf.position] if isinstance(leaf, Slot) else leaf.value
    found = {label: array for label, value in results.items() if (array := _as_array(value)) is not None}
    if arguments.output is not None:
        safetensors_files.write(found, arguments.output)
    for label, array in found.items():
        print(f"{label}: {arrays.element_type(array.dtype)}{list(array.shape)}")


def _as_array(value: Any) -> np.ndarray | None:
    if optional_torch.is_tensor(value):
        return optional_torch.tensor_calls().array_of(value)
    return np.asarray(value) if isinstance(value, np.ndarray | int | float) else None


def loaded(arguments: Namespace) -> Instance:
    for name in arguments.imports:
        imported(name)
    return load(arguments.file, arguments.target, arguments.device, arguments.weights)


def operands_in(path: str | None, entry: Entry) -> list[Any]:
    """Arrays and numbers. The file has a number as a tensor of one element."""
    given, labels = {} if path is None else safetensors_files.read(path), [each.label for each in entry.operands]
    if given.keys() != set(labels):
        found = "there is no --inputs" if path is None else f"{path}: it holds {sorted(given)}"
        raise UsageError(f"{found}, but the program takes {labels}")
    return [
        array.item() if isinstance(each.dtype, str) and array.size == 1 else arrays.aligned_copy(array)
        for each, array in zip(entry.operands, map(given.__getitem__, labels))
    ]


@contextmanager
def in_one_line(inputs: str) -> Iterator[None]:
    """Report an error such as an index out of range in one line, which names the inputs that caused it."""
    try:
        yield
    except (UsageError, IndexError, RuntimeError, ArithmeticError, MemoryError) as error:
        kind = UsageError if isinstance(error, UsageError) else FuserError
        message = ", ".join([str(error), *getattr(error, "__notes__", ())])
        raise kind(f"{inputs}: {' '.join(message.split())}") from None
