"""`fuserc library`."""

from __future__ import annotations

import shlex
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

from fuser.runtime.archive import container, files
from fuser.runtime.archive.manifest import Archive, native_member, obstacles_of
from fuser.runtime.errors import UnsupportedError, UsageError, unknown_here
from fuser.runtime.loading import weights
from fuser.runtime.native import distribution

EXAMPLE = Path(__file__).with_name("example")
_SIGNATURE = b"Written by `fuserc library`"  # in the first line of each of the example's files


def run(arguments: Namespace) -> None:
    archive = container.read(arguments.file)
    target = _standalone_target(archive, arguments.target)
    if arguments.weights is not None:
        archive = weights.replaced(archive, arguments.weights)
    weights.check_complete(archive, "--weights")
    contents: dict[str, Sequence[bytes | memoryview]] = {
        "libmodel.so": [archive.members[native_member(target)]],
        "fuser.h": [distribution.header().encode()],
        "model.weights": distribution.weights_file(archive.tensors, archive.manifest.weights),
        **{name: [(EXAMPLE / name).read_bytes()] for name in ("example.c", "Makefile")},
    }
    _write(contents, arguments.output)
    print(f"{arguments.output}: {', '.join(contents)}, for {target} on {archive.manifest.targets[target].platform}")
    print(f"Build the example with: make -C {shlex.quote(arguments.output)}")


def _standalone_target(archive: Archive[memoryview], wanted: str | None) -> str:
    targets, held = archive.manifest.targets, ", ".join(archive.manifest.targets)
    if wanted in (None, "auto") and len(targets) != 1 and "cpu" not in targets:
        raise UsageError(f"{archive.origin}: choose a target with --target; it has {held}")
    name = wanted if wanted not in (None, "auto") else "cpu" if "cpu" in targets else held
    if name is None or name not in targets:
        raise UsageError(f"{archive.origin}: it has no target {name}; it has {held}")
    if obstacles := obstacles_of(targets[name]):
        ops = ", ".join(dict.fromkeys(each.op for each in obstacles))
        raise UnsupportedError(
            f"{archive.origin}: its target {name} is not standalone, because of {ops}; export it with --standalone"
        )
    if (interface := targets[name].interface) != distribution.INTERFACE:
        raise unknown_here(f"{archive.origin}: its library has version {interface} of the C interface")
    return name


def _write(contents: Mapping[str, Sequence[bytes | memoryview]], output: str) -> None:
    if not output:
        raise UsageError("-o is empty; expected a folder's name")
    folder = files.path_of(output)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (folder / "example.c", folder / "Makefile"):
            if path.exists() and _SIGNATURE not in path.read_bytes().partition(b"\n")[0]:
                raise UsageError(f"{path}: it would be replaced, and fuserc did not write it; choose another folder")
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"{output}: cannot write into it: {cause}") from None
    for name, pieces in contents.items():
        with files.replacing(folder / name) as file:
            file.writelines(pieces)
