"""`fuserc inspect`."""

from __future__ import annotations

import dataclasses
import difflib
import json
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fuser.runtime.archive import container, files
from fuser.runtime.archive.manifest import Archive, Entry, Fixed, Target, obstacles_of, source_member
from fuser.runtime.archive.trees import labelled_results, leaves_of
from fuser.runtime.errors import UsageError
from fuser.runtime.program.values import PlainValue


def run(arguments: Namespace) -> None:
    archive = container.read(arguments.file)
    targets = {name: each for name, each in archive.manifest.targets.items() if arguments.target in (None, name)}
    if arguments.target and not targets:
        held = ", ".join(archive.manifest.targets)
        raise UsageError(f"{archive.origin}: it has no target {arguments.target}; it has {held}")
    if arguments.source is None:
        found = _summary(archive, targets) | {"bytes": files.path_of(arguments.file).stat().st_size}
        print(json.dumps(found, indent=2) if arguments.json else "\n".join(_lines(archive.origin, found)))
    else:
        sources = _sources(archive, targets, arguments.source.strip())
        titled = (f"{'//' if name.endswith('.c') else '#'} {name}\n{text}" for name, text in sources.items())
        print(json.dumps(sources, indent=2) if arguments.json else "\n".join(titled))


def _sources(archive: Archive[memoryview], targets: Mapping[str, Target], start: str) -> dict[str, str]:
    kernels = [(target, name) for target, each in targets.items() for name in each.kernels]
    members = [source_member(target, name) for target, name in kernels if name.startswith(start.lower())]
    if not members:
        nearest = difflib.get_close_matches(start, [name for _, name in kernels], n=1, cutoff=0)
        hint = "".join(f"; did you mean {each}?" for each in nearest)
        raise UsageError(f"{archive.origin}: it has no kernel whose name begins {start!r}{hint}")
    return {name: archive.members[name].decode(errors="replace") for name in members}


def _summary(archive: Archive[memoryview], targets: Mapping[str, Target]) -> dict[str, Any]:
    manifest = archive.manifest
    return {
        "version": manifest.version,
        "built_with": manifest.built_with,
        "standalone": not any(map(obstacles_of, targets.values())),
        "entries": {name: _entry(each) for name, each in manifest.entries.items()},
        **({"generation": dataclasses.asdict(manifest.generation)} if manifest.generation else {}),
        "targets": {
            name: {
                "platform": each.platform,
                "instruction_sets": each.instruction_sets,
                "kernels": list(each.kernels),
                "operators": list(each.operators),
                "standalone": not obstacles_of(each),
                "obstacles": [{"op": obstacle.op, "line": obstacle.line} for obstacle in obstacles_of(each)],
            }
            for name, each in targets.items()
        },
        "weights": [
            {
                "names": each.names,
                "dtype": str(each.dtype),
                "shape": each.shape,
                "bytes": each.nbytes,
                "is_stored": each.key in archive.tensors or each.is_blank,
                "is_state": each.is_state,
            }
            for each in manifest.weights
        ],
    }


def _shown(constant: object) -> str:
    return str(constant) if isinstance(constant, PlainValue) else repr(constant)


def _entry(entry: Entry) -> dict[str, Any]:
    leaves = (pair for name, tree in entry.parameters.items() for pair in leaves_of(tree, name))
    return {
        "inputs": {
            each.label: {"dtype": str(each.dtype), "shape": each.shape, "is_written": position in entry.written}
            for position, each in enumerate(entry.operands)
        },
        "fixed": {label: _shown(leaf.value) for label, leaf in leaves if isinstance(leaf, Fixed)},
        "dimensions": entry.dimensions,
        "conditions": entry.conditions,
        "cases": len(entry.cases),
        "results": list(labelled_results(entry)),
    }


def _places(obstacles: Iterable[Mapping[str, str]]) -> Iterator[str]:
    """Each op once, with the first of the user's lines that has it."""
    lines: dict[str, dict[str, None]] = {}
    for each in obstacles:
        lines.setdefault(each["op"], {})[each["line"]] = None
    for op, (first, *others) in lines.items():
        yield op + (f", at {first}" if first else "") + (f" and {len(others)} more" if others else "")


def _lines(origin: str, found: Mapping[str, Any]) -> Iterator[str]:
    versions = ", ".join(map(" ".join, found["built_with"].items()))
    yield f"{origin}: {found['bytes']:,} bytes, format version {found['version']}, built with {versions}"
    if model := found.get("generation"):
        texts = (f", {each.replace('_', ' ')}" for each in ("tokenizer", "chat_template") if model[f"has_{each}"])
        yield f"language model: max_length {model['max_length']}, max_batch {model['max_batch']}{''.join(texts)}"
    for name, entry in found["entries"].items():
        cases = f", in {entry['cases']} cases" if entry["cases"] > 1 else ""
        yield f"\nentry point {name}{cases}"
        for label, each in entry["inputs"].items():
            shape = "" if each["dtype"] in ("int", "float", "stack") else f"[{', '.join(map(str, each['shape']))}]"
            yield f"  input   {label}: {each['dtype']}{shape}{', written' if each['is_written'] else ''}"
        yield from (f"  fixed   {label} = {value}" for label, value in entry["fixed"].items())
        for label, (least, most) in entry["dimensions"].items():
            yield f"  size    {label}: {least}..{'' if most is None else most}"
        yield from (f"  where   {each}" for each in entry["conditions"])
        yield f"  results {', '.join(entry['results'])}"
    for name, target in found["targets"].items():
        platform = f" ({target['platform']}: {', '.join(target['instruction_sets'])})" if name == "cpu" else ""
        verdict = "standalone: it runs with no PyTorch" if target["standalone"] else "not standalone: it needs PyTorch"
        yield f"\ntarget {name}{platform}, {verdict}"
        yield from (f"  kernel  {each}" for each in target["kernels"])
        yield from (f"  op      {each}" for each in _places(target["obstacles"]))
    weights = found["weights"]
    yield (
        f"\n{len(weights)} weights of {sum(each['bytes'] for each in weights):,} bytes: "
        f"{sum(len(each['names']) > 1 for each in weights)} tied, {sum(each['is_state'] for each in weights)} written, "
        f"{sum(not each['is_stored'] for each in weights)} left out"
    )
