"""Checksums that show whether a file has changed since it was written."""

import zlib
from pathlib import Path
from typing import TypedDict


class Checksum(TypedDict):
    bytes: int
    crc32: int


def checksum(file: Path) -> Checksum:
    size = crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return Checksum(bytes=size, crc32=crc)
