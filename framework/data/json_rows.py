"""JSON Lines and JSON arrays, told apart by their content and read a row at a time."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, Self

from framework.data.text import BLOCK, Text, too_large
from framework.errors import InputError, brief

_SPACE = re.compile(r"[\s\ufeff]*")


class _Decimal(float):
    """A number that prints as the file has it, so that `1.50` can stay that text."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)  # reward processes import nothing of ours


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise ValueError(f"the key {key!r} has two values")
    return found


class _Scanner:
    def __init__(self, text: Text) -> None:
        self._text, self._buffer, self._at, self.line = text, "", 0, 1
        self._decoder = json.JSONDecoder(parse_float=_Decimal, object_pairs_hook=_object)

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def row(self, number: int) -> dict[str, Any]:
        place, limit = f"{self._text.name}, row {number}", self._text.row_limit
        if self.peek() != "{":
            start = self._buffer[self._at : self._at + 40].partition("\n")[0]
            found = f"not {start!r}" if start else "but the file ends"
            raise InputError(f"{place}: each row must be one JSON object, {found}.")
        while True:
            try:
                row, end = self._decoder.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                # JSON has no line break inside a value, so a fault before one is not for lack of the rest.
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                may_be_cut = self._buffer.find("\n", error.pos) < 0
                if may_be_cut and len(self._buffer) - self._at > limit:
                    raise too_large(place, limit) from None
                if not (may_be_cut and self._refill()):
                    cause = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
                    raise InputError(f"{place}: not JSON ({cause}).") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{place}: not usable JSON ({brief(error)}).") from None
        if end - self._at > limit:
            raise too_large(place, limit)
        self._advance(end)
        return row

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _refill(self) -> bool:
        if more := self._text.read(max(BLOCK, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def json_rows(text: Text) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its number: its place in an array, or else the line on which it starts."""
    scanner = _Scanner(text)
    if not scanner.skip("["):
        while scanner.peek():
            yield scanner.line, scanner.row(scanner.line)
            scanner.skip(",")
        return
    for number in count(1):
        if scanner.skip("]"):
            break
        yield number, scanner.row(number)
        if not scanner.skip(",") and scanner.peek() != "]":
            raise InputError(f"{text.name}, row {number}: neither a comma nor ] follows it. Was the file cut short?")
    if scanner.peek():
        raise InputError(f"{text.name}, line {scanner.line}: there is more after the end of the array.")
