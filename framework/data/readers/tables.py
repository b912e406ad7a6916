"""CSV and TSV as spreadsheets save them. Every cell is text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any

from framework.data.readers.tally import Tally
from framework.data.readers.text import Text, too_large
from framework.errors import InputError

_DELIMITERS = "\t;,|"
_HEAD_LINES = 50
_TOTAL, _FIGURE = re.compile(r"(?i)\s*(grand )?total:?\s*"), re.compile(r"[-\d\s.,]*")


def table_rows(text: Text, known: Collection[str], tally: Tally) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row with the line on which it starts. `known` has the lower-case names that mark the header."""
    csv.field_size_limit(max(text.row_limit, csv.field_size_limit()))
    lines = text.lines()
    head = list(islice(lines, _HEAD_LINES))
    skipped = _lines_above_header(head, known)
    if title := next((line.strip() for line in head[:skipped] if line.strip(f"{_DELIMITERS} \n")), None):
        tally.notes.append(f"{text.name}: the {skipped} line(s) above the header are left out: {title[:60]!r}.")
    reader = csv.reader(
        chain(head[skipped:], lines), strict=True, **_dialect("".join(head[skipped : skipped + 1]), known)
    )
    delimiter = reader.dialect.delimiter
    header: list[str] = []
    while True:
        number = skipped + reader.line_num + 1
        place = f"{text.name}, row {number}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(place, text.row_limit) from None
            raise InputError(
                f'{place}: its quotes do not pair up ({error}). A cell with a quote is written "say ""hi""".'
            ) from None
        if cells is None:
            return
        if sum(map(len, cells)) > text.row_limit:
            raise too_large(place, text.row_limit)
        if not _filled(cells):
            continue
        if not header:
            header = _checked_header(cells, place)
        elif [cell.strip() for cell in cells] == header:
            tally.drop("it repeats the header", place)
        elif _TOTAL.fullmatch(cells[0]) and all(_FIGURE.fullmatch(cell) for cell in cells[1:]) and cells[1:]:
            tally.drop("it is a spreadsheet's total", place)
        else:
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                tally.change("a quoted cell has tabs and line breaks, so a stray quote may have joined rows", place)
            yield number, _row(header, cells, place, delimiter)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _dialect(header: str, known: Collection[str]) -> dict[str, Any]:
    """Return the csv options for a header, preferring the delimiter that gives the most known column names."""
    sniffer, line = csv.Sniffer(), header[:1000]
    names = {d: [cell.strip().lower() for cell in line.split(d)] for d in _DELIMITERS}
    sniffer.preferred = sorted(names, key=lambda d: (-sum(name in known for name in names[d]), -len(names[d])))
    try:
        found = sniffer.sniff(line, _DELIMITERS)
    except csv.Error:  # a single column, in which a spreadsheet may not have quoted the commas
        return {"delimiter": "\x1f"}
    return {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}


def _lines_above_header(head: list[str], known: Collection[str]) -> int:
    """Find the header: the first line with a known column's name, or else the first as wide as the table."""
    title = wide = None
    for index, line in enumerate(head):
        dialect = _dialect(line, known)
        cells, *below = csv.reader(head[index:], **dialect)
        # an odd number of quotes means that the line is within a cell
        if not _filled(cells) or "".join(head[:index]).count('"') % 2:
            continue
        names, is_wide = sum(cell.strip().lower() in known for cell in cells), _filled(cells) > 1
        if title is not None:
            return index if names and is_wide and {len(row) for row in below if row} == {len(cells)} else title
        if (
            names == 1 and wide is not None and _dialect(head[wide], known)["delimiter"] in line
        ):  # this is a data row under a header with unknown names
            return wide
        if names and is_wide:
            return index
        widths = Counter(len(row) for row in csv.reader(head, **dialect) if row)
        if names:  # it may be a title such as "Conversations"
            title = index
        elif wide is None and is_wide and widths[len(cells)] == max(2, *widths.values()):
            wide = index
    return title or wide or 0


def _checked_header(cells: list[str], place: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InputError(f"{place}: the header has {count} columns called {name!r}.")
    return header


def _row(header: list[str], cells: list[str], place: str, delimiter: str) -> dict[str, str]:
    width = max(index for index, name in enumerate(header, start=1) if name)
    if len(cells) < width or _filled(cells[len(header) :]):
        raise InputError(
            f"{place}: it has {len(cells)} cell(s), and the header {len(header)}. "
            f"A cell that holds {delimiter!r} or a line break has to be in double quotes."
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
