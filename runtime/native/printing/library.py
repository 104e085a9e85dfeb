"""Print all of a library that is particular to its model: the executor, and the tables that describe it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from fuser.runtime.archive import tensors
from fuser.runtime.archive.manifest import Entry, Obstacle, Operand, Slot, Weight
from fuser.runtime.archive.trees import labelled_results
from fuser.runtime.native import distribution
from fuser.runtime.native.printing.blocks import draws_a_seed
from fuser.runtime.native.printing.entries import NUMBER_TYPES, EntryPrinter
from fuser.runtime.native.printing.formulas import literal
from fuser.runtime.native.printing.kernels import KernelFunctions
from fuser.runtime.native.printing.launches import Launcher
from fuser.runtime.native.printing.memory import CallMemory
from fuser.runtime.native.printing.opening import Opening
from fuser.runtime.native.printing.source import dtype_fields, sizes, string
from fuser.runtime.program.records import Program, walk
from fuser.runtime.program.values import DType

Programs = Mapping[str, Sequence[Program]]  # for each entry point, those of its cases


def print_executor(
    entries: Mapping[str, Entry], programs: Programs, weights: Sequence[Weight], launcher: Launcher
) -> str:
    """Raises `Unprintable`."""
    kernels = KernelFunctions(launcher, memory := CallMemory())
    opening = Opening(kernels)
    printer, functions, described, printed = EntryPrinter(kernels, opening, weights), [], [], []
    for number, (name, entry) in enumerate(entries.items()):
        functions += printer.print(f"entry_{number}", entry, programs[name])
        described.append(_description(name, entry, programs[name]))
        labels = [each.label for each in entry.operands]
        printed.append(f"{{entry_{number}, {_strings(map(repr, labels))}, {string(', '.join(labels))}}}")
    has_state = any(each.is_state for each in weights)
    description = f"{_table('fuser_entry', described)}, {len(entries)}, {len(weights)}, {has_state:d}"
    fields = {
        "entries": _table("fz_entry", printed),
        "weights": _table("fz_weight", _weights(weights)),
        "weights_opening": string(distribution.opening(weights)),
        "fold": "fold",
        "folded_bytes": opening.nbytes,
        "arena_count": len(memory.arenas),
        "cell_count": memory.cells,
    }
    fold = opening.function.defined("void fold(fz_run *run)")
    return "\n".join(
        [launcher.definitions(), *kernels.definitions, fold, *functions, _library(launcher, description, fields)]
    )


def print_refusal(obstacles: Sequence[Obstacle], launcher: Launcher) -> str:
    """For a library that only holds the kernels."""
    reason = (
        f"the model cannot run without PyTorch, which it needs for {', '.join(dict.fromkeys(o.op for o in obstacles))}"
    )
    return "\n".join([launcher.definitions(), _library(launcher, "NULL, 0, 0, 0", {"obstacle": string(reason)})])


def _library(launcher: Launcher, description: str, fields: Mapping[str, object]) -> str:
    whole = f"{{FUSER_VERSION, {launcher.device_type}, {string(launcher.target)}, {description}}}"
    lines = "".join(f"    .{name} = {value},\n" for name, value in {"description": whole, **fields}.items())
    return f"const fz_library fz_this_library = {{\n{lines}}};\n"


def _table(c_type: str, rows: Iterable[str]) -> str:
    joined = ",\n        ".join(rows)
    return f"({c_type} const[]){{\n        {joined}}}" if joined else "NULL"


def _strings(texts: Iterable[str]) -> str:
    return _table("const char *", map(string, texts))


def _description(name: str, entry: Entry, programs: Sequence[Program]) -> str:
    count, labels = max(len(each.outputs) for each in programs), dict[int, str]()
    for case in reversed(entry.cases):
        labels |= {leaf.position: label for label, leaf in labelled_results(case).items() if isinstance(leaf, Slot)}
    is_random = any(draws_a_seed(each) for program in programs for each in walk(program.instructions))
    operands = _table("fuser_operand", (_operand(each, i in entry.written) for i, each in enumerate(entry.operands)))
    results = _strings(labels.get(position, "") for position in range(count))
    return f"{{{string(name)}, {operands}, {results}, {len(entry.operands)}, {count}, {is_random:d}}}"


def _operand(operand: Operand, is_written: bool) -> str:
    if isinstance(operand.example, tuple):
        kind, example = "FUSER_TENSOR", f"{sizes(operand.example)}, 0"
    else:
        kind, example = "FUSER_NUMBER", f"NULL, {literal(float(operand.example)).text}"
    dtype = dtype_fields(operand.dtype if isinstance(operand.dtype, DType) else NUMBER_TYPES[operand.dtype])
    texts = f"{string(operand.label)}, {string('[' + ', '.join(map(str, operand.shape)) + ']')}"
    return f"{{{texts}, {kind}, {dtype}, {len(operand.shape)}, {is_written:d}, {example}}}"


def _weights(weights: Sequence[Weight]) -> Iterable[str]:
    offsets, firsts = tensors.offsets(each for each in weights if not each.is_blank), dict[str, int]()
    for number, each in enumerate(weights):
        state = firsts.setdefault(each.key, number) if each.is_state else -1
        alignment = min(each.dtype.itemsize, 8)
        place = f"{offsets.get(each.key, 0)}, {each.nbytes}"
        yield f"{{{string(repr(each.names[0]))}, {place}, {alignment}, {state}, {each.is_blank:d}}}"
