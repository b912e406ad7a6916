"""A text file as a stream: unzipped, decoded, with one kind of line end, and never in memory whole."""

import gzip
import io
import re
from collections.abc import Iterator
from typing import IO, cast

from framework.data.readers.tally import Tally
from framework.errors import InputError

BLOCK = 2**20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
_UNDECODED = re.compile("[\udc80-\udcff]")
# Windows-1252 decodes nearly any bytes. This is what it makes of UTF-8, and of a word in another script.
_LATER_BYTE = f"[{bytes(range(0x80, 0xC0)).decode('cp1252', 'ignore')}]"
_GARBLED = re.compile(f"[\udc80-\udcff]|[Â-ÅÎ-Ñ\xd7-Ù]{_LATER_BYTE}|[àáâ-çê-í]{_LATER_BYTE}{{2}}|ðŸ|[^\0-\x7f]{{6}}")


def too_large(place: str, limit: int) -> InputError:
    return InputError(f"{place}: the row is over {limit / 2**20:g} MiB (data.max_row_mib).")


class Text:
    def __init__(self, name: str, raw: IO[bytes], row_limit: int, tally: Tally) -> None:
        self.name, self.row_limit, self._line = name, row_limit, 1
        is_zipped = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if is_zipped else raw
        # ASCII does not reveal the encoding
        while (sample := stream.read(4096)).isascii() and sample and b"\0" not in sample:
            self._line += sample.count(b"\n")
        self._encoding = _encoding(sample := sample + stream.read(4096))
        if self._encoding in ("utf-8", "cp1252") and stream.tell() == len(sample) and b"\0" in sample[:4096]:
            raise InputError(f"{name} is not a text file. Export a workbook as CSV, and unpack any archive but gzip.")
        if self._encoding == "cp1252":
            self._not_utf_8 = f"{self._undecoded(sample.decode(errors='surrogateescape'))} is not UTF-8"
            tally.notes.append(f"{self._not_utf_8}, so the file is read as Windows-1252.")
        stream.seek(0)
        # A byte that can't be decoded is let through, so that its line can be named.
        self._stream, self._line = io.TextIOWrapper(stream, self._encoding, "surrogateescape"), 1

    def read(self, characters: int = BLOCK) -> str:
        return self._checked(self._stream.read(characters))

    def lines(self) -> Iterator[str]:
        while line := self._stream.readline(self.row_limit + 1):
            if len(line) > self.row_limit:
                raise too_large(f"{self.name}, row {self._line}", self.row_limit)
            yield self._checked(line).lstrip("\ufeff")  # files that were joined keep their byte-order marks

    def _checked(self, text: str) -> str:
        if self._encoding == "cp1252" and _GARBLED.search(text):
            raise InputError(f"{self._not_utf_8}, and the file is neither Unicode nor Windows-1252. Save it as UTF-8.")
        if not text.isascii() and (byte := self._undecoded(text)):
            raise InputError(f"{byte} is not {self._encoding}. Save the whole file as UTF-8.")
        self._line += text.count("\n")
        return text

    def _undecoded(self, text: str) -> str | None:
        if bad := _UNDECODED.search(text):
            line = self._line + text.count("\n", 0, bad.start())
            return f"{self.name}, line {line}: byte {ord(bad[0]) & 0xFF:#x}"
        return None


def _encoding(sample: bytes) -> str:
    if not sample:
        return "utf-8"
    import chardet  # imported here, so that ASCII files can be read without it

    found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False)
    return found["encoding"] or "utf-8"
