"""An archive as a zip file. Every byte of every member is checked before any is used, and nothing is extracted."""

from __future__ import annotations

import contextlib
import functools
import json
import mmap
import re
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from fuser.runtime.archive import files, tensors
from fuser.runtime.archive.manifest import FORMAT, VERSION, Archive, Manifest, members_of
from fuser.runtime.errors import FuserError, UnsupportedError, UsageError
from fuser.runtime.program import serial

MANIFEST, CHECKSUMS, WEIGHTS = "manifest.json", "checksums.json", "weights.safetensors"
MOST_MANIFEST_BYTES = 16 << 20
MOST_CODE_BYTES = 1 << 30  # all members but the weights, unpacked
BLOCK = 16 << 20  # A checksum covers this many bytes, so that several threads can check the weights.

_HUGE_PAGE = 2 << 20  # Products with weights in such pages took 7% less time.
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra fields
_ZIP64_FIELD_BYTES, _PADDING_FIELD = 20, 0xD935
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, ValueError, RuntimeError, OverflowError


def write(archive: Archive[memoryview], path: files.FileName) -> None:
    manifest = serial.to_json(archive.manifest, indent=1).encode()
    if len(manifest) > MOST_MANIFEST_BYTES or sum(map(len, archive.members.values())) > MOST_CODE_BYTES:
        raise UnsupportedError(f"{path}: too much for one file; export fewer targets or entry points to each")
    members = {MANIFEST: manifest, **dict(sorted(archive.members.items()))}
    checksums = {name: _checksums([content]) for name, content in members.items()}
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as container:
        for name, content in members.items():
            container.writestr(_info(name), content, zipfile.ZIP_DEFLATED)
        info = _info(WEIGHTS)
        padding = -(file.tell() + _LOCAL_HEADER.size + len(WEIGHTS) + _ZIP64_FIELD_BYTES + 4) % tensors.ALIGNMENT
        info.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
        pieces = tensors.pieces(archive.tensors, archive.manifest.weights)
        with container.open(info, "w", force_zip64=True) as member:
            for page in _in_huge_pages(pieces, file.tell()):
                member.write(page)
        checksums[WEIGHTS] = _checksums(pieces)
        container.writestr(_info(CHECKSUMS), json.dumps(checksums), zipfile.ZIP_DEFLATED)


def _in_huge_pages(pieces: Iterable[Any], offset: int) -> Iterator[bytearray]:
    """The pieces, joined and cut again at each multiple of `_HUGE_PAGE` in the file, which is now at `offset`.

    Linux caches a file in pages as large as the writes that made it, so this lets the weights be mapped in huge pages.
    """
    page = bytearray()
    for rest in (memoryview(each) for each in pieces):
        while len(rest) >= (room := _HUGE_PAGE - (offset + len(page)) % _HUGE_PAGE):
            yield (page := page + rest[:room])
            page, offset, rest = bytearray(), offset + len(page), rest[room:]
        page += rest
    yield page


def _info(name: str) -> zipfile.ZipInfo:
    """The date is left at zip's earliest, so that the same archive always gives the same bytes."""
    info = zipfile.ZipInfo(name)
    info.create_system, info.external_attr = 3, 0o100644 << 16
    return info


def _checksums(pieces: Iterable[Any]) -> list[int]:
    """The CRC-32 of each block of the pieces, joined."""
    found, room = [], 0
    for piece in (memoryview(each) for each in pieces):
        while piece:
            if not room:
                found.append(0)
                room = BLOCK
            part, piece = piece[:room], piece[room:]
            found[-1], room = zlib.crc32(part, found[-1]), room - len(part)
    return found


def read(path: files.FileName) -> Archive[memoryview]:
    found = files.existing(path)
    try:
        with found.open("rb") as file:
            return _read(file, str(path))
    except FuserError as error:
        raise type(error)(f"{path}: {error}") from None
    except PermissionError as error:
        raise UsageError(f"{path}: cannot read it: {error.strerror}") from None
    except _ZIP_ERRORS as error:
        raise UsageError(f"{path}: the file is damaged: {' '.join(str(error).split())[:200]}") from None


def _damaged(cause: str) -> UsageError:
    return UsageError(f"the file is damaged or was altered: {cause}")


def _read(file: BinaryIO, origin: str) -> Archive[memoryview]:
    is_a_zip = file.read(4) == b"PK\3\4"
    if not zipfile.is_zipfile(file):
        raise UsageError("the file is cut short or damaged" if is_a_zip else "it is not a fuser file")
    container = zipfile.ZipFile(file)
    infos = {info.filename: info for info in container.infolist() if not info.filename.endswith("/")}
    if MANIFEST not in infos:
        is_pt2 = any(name.endswith("/archive_format") for name in infos)
        hint = "; make one from it with `fuserc compile`" if is_pt2 else ""
        raise UsageError(f"it is not a fuser file{hint}")
    _check_limits(infos)
    text = container.read(MANIFEST)
    _check_version(text)
    if absent := {CHECKSUMS, WEIGHTS} - infos.keys():
        raise _damaged(f"it has no {min(absent)}")
    checksums = json.loads(container.read(CHECKSUMS))

    def checked(name: str, content: Any, found: list[int] | None = None) -> Any:
        if not isinstance(checksums, dict) or checksums.get(name) != (found or _checksums([content])):
            raise _damaged(f"{name} does not match its checksum")
        return content

    manifest = _manifest(checked(MANIFEST, text))
    names = members_of(manifest)
    if odd := names ^ (infos.keys() - {MANIFEST, CHECKSUMS, WEIGHTS}):
        name = min(odd)
        raise _damaged(f"{name!r:.200} is {'missing' if name in names else 'not in its manifest'}")
    memory, offset = _weights(container, file, infos[WEIGHTS], manifest)
    with ThreadPoolExecutor() as pool:
        blocks = pool.map(functools.partial(_checksum_of_block, memory, offset), range(0, len(memory), BLOCK))
        members = {name: checked(name, container.read(name)) for name in sorted(names)}
        checked(WEIGHTS, memory, list(blocks))
    return Archive(manifest, members, tensors.split(memory, manifest.weights), origin)


def _checksum_of_block(memory: memoryview, offset: int, block: int) -> int:
    """Checked pages are given back, so that a process holds only the weights that it goes on to read."""
    found, end = 0, min(block + BLOCK, len(memory))
    for start in range(block, end, _HUGE_PAGE):
        found = zlib.crc32(part := memory[start : min(start + _HUGE_PAGE, end)], found)
        if isinstance(pages := memory.obj, mmap.mmap):
            first = (offset + start) // _HUGE_PAGE * _HUGE_PAGE
            with contextlib.suppress(OSError):  # The process may have locked its memory.
                pages.madvise(mmap.MADV_DONTNEED, first, len(part))
    return found


def _check_limits(infos: Mapping[str, zipfile.ZipInfo]) -> None:
    """The sizes come from the zip's directory, so nothing has been unpacked yet."""
    for name in (MANIFEST, CHECKSUMS):
        if name in infos and (size := infos[name].file_size) > MOST_MANIFEST_BYTES:
            raise UsageError(f"its {name} has {size:,} bytes, and the limit is {MOST_MANIFEST_BYTES:,}")
    if (size := sum(info.file_size for name, info in infos.items() if name != WEIGHTS)) > MOST_CODE_BYTES:
        raise UsageError(f"its programs and kernels have {size:,} bytes, and the limit is {MOST_CODE_BYTES:,}")
    if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in infos.values()):
        raise _damaged("a member is neither stored nor deflated")


def _check_version(text: bytes) -> None:
    """Reads only `format` and `version`, the two fields that every later version keeps."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise _damaged(f"{MANIFEST} is not JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise UsageError("it is not a fuser file")
    if type(version := fields.get("version")) is not int or version < 1:
        raise _damaged(f"its format's version is {version!r:.40}")
    if version > VERSION:
        raise UnsupportedError(f"its format is version {version}, newer than this fuser's {VERSION}; upgrade fuser")


def _manifest(text: bytes) -> Manifest:
    try:
        manifest = serial.from_json(text, Manifest)
    except UsageError as error:
        raise _damaged(f"in {MANIFEST}, {error}") from None
    words = [
        *manifest.entries,
        *(w for each in manifest.targets.values() for w in (*each.kernels, *each.instruction_sets)),
    ]
    strange = [word for word in words if not re.fullmatch(r"\w+", word)]
    strange += [name for name in manifest.targets if not re.fullmatch(r"cpu|sm_[0-9]{2,3}", name)]
    strange += {name for each in manifest.entries.values() for case in each.cases for name in case.weights}.difference(
        name for weight in manifest.weights for name in weight.names[:1]
    )
    if strange:
        raise _damaged(f"{MANIFEST} has the name {strange[0]!r:.100}, which stands for nothing")
    for weight in manifest.weights:
        if not weight.names or sorted(weight.order) != [*range(len(weight.shape))] or min(weight.shape, default=0) < 0:
            raise _damaged(f"{MANIFEST} gives the weight {weight.key!r:.100} no name or an impossible layout")
    return manifest


def _weights(
    container: zipfile.ZipFile, file: BinaryIO, info: zipfile.ZipInfo, manifest: Manifest
) -> tuple[memoryview, int]:
    """The member's bytes, and their place in the file. They are mapped, unless misaligned or compressed."""
    if not 8 < info.file_size <= tensors.most_bytes(manifest.weights):
        raise _damaged(f"{WEIGHTS} has {info.file_size:,} bytes, which its manifest does not explain")
    file.seek(info.header_offset)
    start = info.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    if info.compress_type == zipfile.ZIP_STORED and start % tensors.ALIGNMENT == 0:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # The kernel may have no huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
        if start + info.file_size > len(pages):
            raise _damaged(f"{WEIGHTS} runs past the end of the file")
        return memoryview(pages)[start : start + info.file_size], start
    return memoryview(bytearray(container.read(info))), start
