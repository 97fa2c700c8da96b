"""Edit an archive's manifest, and leave it with a valid checksum."""

import hashlib
import json
import struct
from pathlib import Path

#: Files that earlier releases wrote.
VERSION_1 = Path(__file__).with_name("version_1.structio")
VERSION_2 = Path(__file__).with_name("version_2.structio")
HEADER = struct.Struct("<8sIQ32s")


def manifest_of(data):
    return json.loads(data[HEADER.size : HEADER.size + HEADER.unpack_from(data)[2]])


def with_manifest(data, manifest):
    magic, version, length, _ = HEADER.unpack_from(data)
    text = json.dumps(manifest).encode()
    start = HEADER.pack(magic, version, len(text), hashlib.sha256(text).digest())
    return start + text + data[HEADER.size + length :]


def rewrite_manifest(path, edit):
    data = path.read_bytes()
    edit(manifest := manifest_of(data))
    path.write_bytes(with_manifest(data, manifest))
