"""Tell a file's format by its first bytes, and find its description without reading the rest."""

import json
import mmap
import os
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from structio.archive.container import MAGIC, MAX_MANIFEST_BYTES, resolve
from structio.errors import ArchiveError
from structio.exporting.description import DESCRIPTION
from structio.inspecting.archives import archive_lines
from structio.inspecting.text import description_lines, printable, weight_lines
from structio.program.serial import require

_CUT_SHORT = "it is cut short"
_TOO_LONG = "its description is too long"


def summary(filename: str) -> str:
    """Return the text that describes a file, or raise an `ArchiveError` of one line."""
    path = resolve(filename, "read")
    if os.path.isdir(filename) and not os.path.exists(path):
        raise ArchiveError(f"{filename} is a folder with no {path.name} in it.")
    if os.path.exists(path) and not os.path.isfile(path):  # Opening a pipe could wait for ever.
        raise ArchiveError(f"{path} is not a regular file.")
    try:
        with open(path, "rb") as file:
            return "\n".join(map(printable, _lines(path, file)))
    except ArchiveError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise ArchiveError(f"Cannot read {path}: {error.strerror}.") from error
        why = str(error) if type(error) in (ValueError, zipfile.BadZipFile) else repr(error)
        raise ArchiveError(
            f"{path} is damaged, or structio did not write it: {why:.200}."
        ) from error


def _lines(path: Path, file: BinaryIO) -> Iterator[str]:
    start, size = file.read(16), os.fstat(file.fileno()).st_size
    file.seek(0)
    if not start:
        raise ArchiveError(f"{path} is empty.")
    if MAGIC.startswith(start[: len(MAGIC)]):
        yield f"{path.name}: a structio archive of {size:,} bytes"
        yield from archive_lines(path, file)
        return
    for signature, (kind, find) in _FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            if (text := find(file)) is None:
                raise ArchiveError(
                    f"{path} has no description. It is cut short, or structio's export() did not "
                    "write it."
                )
            description = json.loads(text)
            yield f"{path.name}: {kind} of {size:,} bytes"
            yield from description_lines(description)
            if "weights" in description:
                yield from weight_lines(description["weights"])
            else:
                yield from ("", "This file does not list its checks or weights. Export it again.")
            return
    raise ArchiveError(f"{path} is neither a structio archive nor a .onnx, .pt2 or .pte file.")


def _mapped(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _in_pt2(file: BinaryIO) -> bytes | None:
    require(zipfile.is_zipfile(file), _CUT_SHORT)
    with zipfile.ZipFile(file) as package:
        for entry in package.infolist():
            if entry.filename.endswith(f"/extra/{DESCRIPTION}.json"):
                require(entry.file_size <= MAX_MANIFEST_BYTES, _TOO_LONG)
                with package.open(entry) as member:
                    return member.read(entry.file_size)
    return None


def _in_onnx(file: BinaryIO) -> bytes | None:
    """Read an entry of the model's `metadata_props`. ONNX's own parser would load every weight."""
    metadata_props, key, value = 14, 1, 2
    with _mapped(file) as data:
        # Every field is visited first, so that a file which is cut short is noticed.
        for entry in [at for n, at in _fields(data, slice(0, len(data))) if n == metadata_props]:
            parts = dict(_fields(data, entry))
            require(entry.stop - entry.start <= MAX_MANIFEST_BYTES, _TOO_LONG)
            if parts.keys() == {key, value} and data[parts[key]] == DESCRIPTION.encode():
                return data[parts[value]]
    return None


def _fields(data: mmap.mmap, message: slice) -> Iterator[tuple[int, slice]]:
    """Yield the number and the place of each string or inner message of a protocol buffer."""
    at = message.start

    def varint() -> int:
        nonlocal at
        number = 0
        for shift in range(0, 70, 7):
            require(at < message.stop, _CUT_SHORT)
            byte, at = data[at], at + 1
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return number

    while at < message.stop:
        number, wire_type = divmod(varint(), 8)
        require(number and wire_type in (0, 2), "it is not an ONNX model")
        value = varint()
        if wire_type == 2:
            require(at + value <= message.stop, _CUT_SHORT)
            yield number, slice(at, at + value)
            at += value


def _in_pte(file: BinaryIO) -> bytes | None:
    """Read the text that a method returns. ExecuTorch's own parser would load every weight."""
    with _mapped(file) as data:

        def number(at: int, kind: str = "<I") -> int:
            require(0 <= at <= len(data) - struct.calcsize(kind), _CUT_SHORT)
            return int(struct.unpack_from(kind, data, at)[0])

        def field(table: int, index: int) -> int:
            """Follow a field of a FlatBuffers table to the table, vector or string it names."""
            layout = table - number(table, "<i")
            at = table + number(layout + 4 + 2 * index, "<H")
            return at + number(at)

        def items(vector: int) -> Iterator[int]:
            return (at + number(at) for at in range(vector + 4, vector + 4 + 4 * number(vector), 4))

        def string(at: int) -> bytes:
            require(number(at) <= MAX_MANIFEST_BYTES, _TOO_LONG)
            require(at + 4 + number(at) <= len(data), _CUT_SHORT)
            return data[at + 4 : at + 4 + number(at)]

        # An optional header gives the start and the length of the weights, which come last.
        if data[8:10] == b"eh" and number(12) >= 32:
            require(number(24, "<Q") + number(32, "<Q") <= len(data), _CUT_SHORT)
        execution_plan, name, values, content, string_val = 1, 0, 2, 1, 0
        for method in items(field(number(0), execution_plan)):
            if string(field(method, name)) == DESCRIPTION.encode():
                for value in items(field(method, values)):
                    return string(field(field(value, content), string_val))
    return None


#: By how a file starts, what it is and the function that finds its description.
_FORMATS: dict[bytes, tuple[str, Callable[[BinaryIO], bytes | None]]] = {
    rb"PK\x03\x04": ("a .pt2 file", _in_pt2),
    rb"....ET\d\d": ("a .pte file", _in_pte),
    rb"\x08": ("a .onnx file", _in_onnx),
}
