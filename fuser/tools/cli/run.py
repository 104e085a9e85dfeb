"""`fuserc run`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch

from fuser.frontend.loading import load
from fuser.runtime.archive import files
from fuser.runtime.archive.manifest import Entry, Slot
from fuser.runtime.archive.trees import labelled_results
from fuser.runtime.errors import FuserError, UnsupportedError, UsageError
from fuser.runtime.python.loading.instance import Instance, entry_of
from fuser.runtime.python.loading.weights import read_safetensors
from fuser.tools.cli.user_code import imported


def run(arguments: Namespace) -> None:
    if arguments.output is not None:
        for other in filter(None, (arguments.file, arguments.weights)):
            if files.writable(arguments.output) == files.path_of(other).resolve():
                raise UsageError(f"{arguments.output}: the results would replace the model")
    program = loaded(arguments)
    entry, call = entry_of(program, arguments.entry)
    operands = operands_in(arguments.inputs, entry, program.device)
    with in_one_line(arguments.inputs or arguments.file):
        entry, outputs = call(operands)
    named = labelled_results(entry)
    written = ((each.label, value) for each, value in zip(entry.operands, operands) if each.is_written)
    results = {f"input.{label}" if label in named else label: value for label, value in written}
    for label, leaf in named.items():
        results[label] = outputs[leaf.position] if isinstance(leaf, Slot) else leaf.value
    tensors = {
        label: _as_tensor(value) for label, value in results.items() if isinstance(value, torch.Tensor | int | float)
    }
    if arguments.output is not None:
        try:
            content = safetensors.torch.save(tensors)
        except KeyError as error:
            raise UnsupportedError(f"{arguments.output}: safetensors cannot hold a result of {error}") from None
        with files.replacing(arguments.output) as file:
            file.write(content)
    for label, tensor in tensors.items():
        print(f"{label}: {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}")


def _as_tensor(value: Any) -> torch.Tensor:
    """A copy on the CPU, since safetensors refuses tensors that share memory."""
    tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return tensor.to("cpu", copy=True).contiguous()


def loaded(arguments: Namespace) -> Instance:
    for name in arguments.imports:
        imported(name)
    return load(arguments.file, arguments.target, arguments.device, arguments.weights)


def operands_in(path: str | None, entry: Entry, device: torch.device) -> list[Any]:
    """A number is given as a tensor of one element."""
    given, labels = {} if path is None else read_safetensors(path), [each.label for each in entry.operands]
    if given.keys() != set(labels):
        found = "there is no --inputs" if path is None else f"{path}: it holds {sorted(given)}"
        raise UsageError(f"{found}, but the program takes {labels}")
    operands: list[Any] = [given[each] for each in labels]
    return [
        tensor.item() if isinstance(each.dtype, str) and tensor.numel() == 1 else tensor.to(device)
        for each, tensor in zip(entry.operands, operands)
    ]


@contextmanager
def in_one_line(inputs: str) -> Iterator[None]:
    """Report an error such as an index out of range in one line, which names the inputs that caused it."""
    try:
        yield
    except (UsageError, IndexError, RuntimeError, ArithmeticError) as error:
        kind = UsageError if isinstance(error, UsageError) else FuserError
        message = ", ".join([str(error), *getattr(error, "__notes__", ())])
        raise kind(f"{inputs}: {' '.join(message.split())}") from None
