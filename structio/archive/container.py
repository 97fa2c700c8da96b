"""The bytes of an archive: a header, a JSON manifest, and the tensors' memory."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import struct
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from structio.errors import ArchiveError
from structio.program.layout import span

VERSION = 2
MAGIC = b"STRUCTIO"
MAX_MANIFEST_BYTES = 256 << 20
#: The magic, the version, the manifest's length and its SHA-256.
_HEADER = struct.Struct("<8sIQ32s")
DIGEST_BYTES = 32
_WRITE_CHUNK = 16 << 20
#: Small enough to stay in the processor's cache between being read, hashed and copied.
_READ_CHUNK = 1 << 18


def resolve(filename: str | os.PathLike[str], action: str) -> Path:
    """Return the file that a name stands for, or say why one cannot read or write there."""
    if not isinstance(filename, str | bytes | os.PathLike):
        raise ArchiveError(f"Cannot {action} {filename!r}: an archive is named by its path.")
    try:
        path = Path(os.fsdecode(filename)).expanduser().resolve()
        return path / "model.structio" if path.is_dir() else path
    except (OSError, ValueError, RuntimeError) as error:
        why = getattr(error, "strerror", error)
        raise ArchiveError(f"Cannot {action} {os.fsdecode(filename)!r}: {why}.") from error


def suffix_of(filename: object) -> str:
    """Return the ending of a name as it was given, in lower case. What is no name has none."""
    if not isinstance(filename, str | bytes | os.PathLike):
        return ""
    return Path(os.fsdecode(filename)).suffix.lower()


def write(path: Path, manifest: dict[str, object], tensors: Sequence[torch.Tensor]) -> None:
    """Replace `path` in one step, so that it never holds half an archive."""
    sizes = [span(t.shape, t.stride()) * t.element_size() for t in tensors]
    text = json.dumps({**manifest, "blocks": sizes}, separators=(",", ":")).encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise ArchiveError(f"The programs take more than {MAX_MANIFEST_BYTES:,} bytes to describe.")
    with replacing(path) as file:
        file.write(_HEADER.pack(MAGIC, VERSION, len(text), hashlib.sha256(text).digest()))
        file.write(text)
        for tensor in tensors:
            _write_block(file, tensor)


@contextlib.contextmanager
def replacing(path: Path, check: Callable[[Path], None] | None = None) -> Iterator[BinaryIO]:
    """Give a new file, which takes the place of `path` if the block ends without an error.

    `check` may refuse the file by raising. It gets the file once that is closed, since Windows does
    not let a runtime open one that is being written.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if check:
            check(partial)
        os.replace(partial, path)
    except OSError as error:
        raise ArchiveError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _write_block(file: BinaryIO, tensor: torch.Tensor) -> None:
    memory = tensor.detach().as_strided((span(tensor.shape, tensor.stride()),), (1,))
    digest = hashlib.sha256()
    if tensor.numel():
        for part in memory.resolve_conj().view(torch.uint8).split(_WRITE_CHUNK):
            chunk = bytearray(len(part))
            torch.frombuffer(chunk, dtype=torch.uint8).copy_(part)
            digest.update(chunk)
            file.write(chunk)
    file.write(digest.digest())


def read(path: Path) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """Return the manifest, and each tensor's memory as a tensor of bytes."""
    try:
        with open(path, "rb") as file:
            manifest = read_manifest(path, file)
            chunk = memoryview(bytearray(_READ_CHUNK))
            return manifest, [_read_block(path, file, size, chunk) for size in manifest["blocks"]]
    except OSError as error:
        raise ArchiveError(f"Cannot read {path}: {error.strerror}.") from error


def read_manifest(path: Path, file: BinaryIO) -> dict[str, Any]:
    header, total = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
    if not header or not MAGIC.startswith(header[: len(MAGIC)]):
        raise ArchiveError(f"{path} is not a structio archive. Only save() writes those.")
    if len(header) < _HEADER.size:
        raise _damaged(path, "it is cut short")
    _, version, length, digest = _HEADER.unpack(header)
    if not 1 <= version <= VERSION:
        raise ArchiveError(
            f"{path} has format version {version}, and this structio reads versions 1 to "
            f"{VERSION}. Upgrade structio, unless the file is damaged."
        )
    if length > min(total - _HEADER.size, MAX_MANIFEST_BYTES):
        raise _damaged(path, "it is shorter than its header says")
    text = file.read(length)
    if hashlib.sha256(text).digest() != digest:
        raise _damaged(path, "its manifest fails its checksum")
    manifest: dict[str, Any] = json.loads(text)
    sizes = manifest["blocks"]
    expected = file.tell() + sum(sizes) + DIGEST_BYTES * len(sizes)
    if total != expected or min(sizes, default=0) < 0:
        raise _damaged(path, f"it has {total:,} bytes where it should have {expected:,}")
    return manifest


def _read_block(path: Path, file: io.BufferedReader, size: int, chunk: memoryview) -> torch.Tensor:
    block = torch.empty(size, dtype=torch.uint8, device="cpu")
    digest = hashlib.sha256()
    for start in range(0, size, _READ_CHUNK):
        part = block[start : start + _READ_CHUNK]
        piece = chunk[: len(part)]
        file.readinto(piece)
        digest.update(piece)
        part.copy_(torch.frombuffer(piece, dtype=torch.uint8))
    if file.read(DIGEST_BYTES) != digest.digest():
        raise _damaged(path, "a tensor fails its checksum")
    return block


def _damaged(path: Path, how: str) -> ArchiveError:
    return ArchiveError(f"{path} is damaged: {how}. Save or copy it again.")
