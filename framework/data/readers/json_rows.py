"""JSON Lines and JSON arrays, read a row at a time by the standard library's decoder."""

import json
import re
from collections.abc import Iterator
from typing import Any, Self

from framework.data.nesting import too_deep
from framework.data.readers.text import BLOCK, Text, too_large
from framework.errors import InputError, brief

_OPENING, _AFTER_GAP = re.compile(r"[\s\ufeff]*\["), re.compile(r"[^\s\ufeff,]|\Z")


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
    for key, value in pairs if len(found) < len(pairs) else ():
        if found[key] != value:
            raise ValueError(f"the key {key!r} has two values")
    return found


_DECODER = json.JSONDecoder(parse_float=_Decimal, object_pairs_hook=_object)


def json_rows(text: Text) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object with its number: its place in an array, or else the line on which it starts."""
    buffer, at, line, count = text.read(BLOCK), 0, 1, 0
    end = array.end() if (array := _OPENING.match(buffer)) else 0
    while True:
        start = next(_AFTER_GAP.finditer(buffer, end)).start()
        line, at = line + buffer.count("\n", at, start), start
        place = f"{text.name}, row {(number := count + 1 if array else line)}"
        if buffer[at : at + 1] not in "{":
            break
        try:
            row, end = _DECODER.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or len(buffer) - error.pos < 16:  # the block ends inside the row
                if len(buffer) - at > text.row_limit:
                    raise too_large(place, text.row_limit) from None
                if more := text.read(max(BLOCK, len(buffer) - at)):
                    buffer, at, end = buffer[at:] + more, 0, 0
                    continue
            if at == len(buffer):
                break
            line += buffer.count("\n", at, error.pos)
            cause = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
            raise InputError(f"{place}: not JSON ({cause}).") from None
        except RecursionError:
            raise too_deep(place, "a column") from None
        except ValueError as error:
            raise InputError(f"{place}: not usable JSON ({brief(error)}).") from None
        if end - at > text.row_limit:
            raise too_large(place, text.row_limit)
        count += 1
        yield number, row
    rest = buffer[at:] + text.read()
    if array and not rest:
        raise InputError(f"{text.name}, row {count}: no ] follows it. Was the file cut short?")
    if rest and not (array and rest[0] == "]"):
        raise InputError(f"{place}: each row must be one JSON object, not {rest[:40].splitlines()[0]!r}.")
    if (more_at := next(_AFTER_GAP.finditer(rest, 1)).start()) < len(rest):
        line += rest.count("\n", 0, more_at)
        raise InputError(f"{text.name}, line {line}: there is more after the end of the array.")
