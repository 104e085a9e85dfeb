"""`fuserc cache`."""

from __future__ import annotations

from argparse import Namespace

from fuser.runtime.errors import UsageError
from fuser.runtime.toolchain.binaries.cache import KINDS, DiskCache, size_limit
from fuser.tools.terminal import in_bytes


def run(arguments: Namespace) -> None:
    if arguments.megabytes is not None and arguments.action != "prune":
        raise UsageError("--megabytes goes with `fuserc cache prune`")
    cache, limit = DiskCache(), size_limit()
    if arguments.action != "show":
        before = cache.files()
        cache.prune(-1 if arguments.action == "clear" else (arguments.megabytes or 0) << 20 or limit)
        gone = [each for each in before if not each.path.exists()]
        print(f"Deleted {len(gone)} files of {in_bytes(sum(each.size for each in gone))}.")
    found = cache.files()
    print(f"{cache.folder}: {in_bytes(sum(each.size for each in found))}, and a limit of {limit >> 20} MiB")
    for kind, what in KINDS.items():
        sizes = [each.size for each in found if each.path.parent.name == kind]
        print(f"{len(sizes):7} {what}, {in_bytes(sum(sizes))}")
