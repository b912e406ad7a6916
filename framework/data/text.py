"""A text file as a stream: unzipped, decoded, with one kind of line end, and never in memory whole."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator
from typing import IO, cast

from framework.data.tally import Tally
from framework.errors import InputError

BLOCK = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
_WESTERN = re.compile("[\x80-\u017f\u2000-\u2bff\U0001f000-\U0001faff]")  # which Windows-1252 gives by no accident


def too_large(place: str, limit: int) -> InputError:
    return InputError(f"{place}: the row is over {limit / 2**20:g} MiB (data.max_row_mib).")


class Text:
    def __init__(self, name: str, raw: IO[bytes], row_limit: int, tally: Tally) -> None:
        self.name, self.row_limit, self._line = name, row_limit, 1
        is_zipped = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if is_zipped else raw
        self._encoding = _encoding(name, stream, tally)
        stream.seek(0)
        # A byte that can't be decoded is let through, so that its row can be named.
        self._stream = io.TextIOWrapper(stream, self._encoding, "surrogateescape")

    def read(self, characters: int = BLOCK) -> str:
        return self._checked(self._stream.read(characters))

    def lines(self) -> Iterator[str]:
        while line := self._stream.readline(self.row_limit + 1):
            if len(line) > self.row_limit:
                raise too_large(f"{self.name}, row {self._line}", self.row_limit)
            yield self._checked(line).lstrip("\ufeff")  # files that were joined keep their byte-order marks

    def _checked(self, text: str) -> str:
        if not text.isascii() and (bad := _UNDECODED.search(text)):
            line = self._line + text.count("\n", 0, bad.start())
            raise InputError(
                f"{self.name}, line {line}: byte {ord(bad[0]) & 0xFF:#x} does not fit the encoding of the rest, "
                f"{self._encoding}. Save the whole file as UTF-8."
            )
        self._line += text.count("\n")
        return text


def _encoding(name: str, stream: IO[bytes], tally: Tally) -> str:
    """Unicode, unless the first bytes beyond ASCII can only be Windows-1252."""
    block = stream.read(BLOCK)
    if (encoding := json.detect_encoding(block)) != "utf-8":
        return encoding
    if b"\0" in block[:4096]:
        raise InputError(f"{name} is not a text file. Export a workbook as CSV, and unpack any archive but gzip.")
    while block and block.isascii():
        block = stream.read(BLOCK)
    more = stream.read(4096)
    sample = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(block := block + more, final=not more)
    wrong, right = (len(pattern.findall(sample)) for pattern in (_UNDECODED, _DECODED_BEYOND_ASCII))
    if not wrong or right > wrong or _WESTERN.search(sample) or not (bad := re.search(rb"[\x80-\xff]", block)):
        return "utf-8"
    if re.search(rb"[\x80-\xff]{6}", block):  # a whole word, so another script
        raise InputError(f"{name} is neither Unicode nor Windows-1252. Save it as UTF-8.")
    example = block[max(bad.start() - 15, 0) : bad.start() + 15].decode("cp1252", "replace")
    tally.notes.append(f"{name} is not UTF-8, and is read as Windows-1252: {example!r}.")
    return "cp1252"
