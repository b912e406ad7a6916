"""CSV and TSV as spreadsheets save them. Every cell is text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice

from framework.data.tally import Tally
from framework.data.text import Text, too_large
from framework.errors import InputError

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # splits nothing: where semicolons separate, a spreadsheet does not quote commas
_HEAD_LINES = 50
_TOTAL, _FIGURE = re.compile(r"(?i)\s*(grand )?total:?\s*"), re.compile(r"[-\d\s.,]*")


def table_rows(text: Text, known: Collection[str], tally: Tally) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with the line on which it starts. `known` has the lower-case names by which to tell the header."""
    csv.field_size_limit(max(text.row_limit, csv.field_size_limit()))
    lines = text.lines()
    head = list(islice(lines, _HEAD_LINES))
    skipped, delimiter = _header_by_names(head, known) or _header_by_width(head)
    if title := next((line.strip() for line in head[:skipped] if line.strip(f"{_DELIMITERS} \n")), None):
        tally.notes.append(f"{text.name}: the {skipped} line(s) above the header are left out: {title[:60]!r}.")
    first = "".join(head[skipped : skipped + 1])
    is_spaced = 0 < first.count(f"{delimiter} ") == first.count(delimiter)  # as when a table is typed
    reader = csv.reader(chain(head[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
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


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _header_by_names(head: list[str], known: Collection[str]) -> tuple[int, str] | None:
    """The number of lines above the header, and the delimiter. It is the first line with a name that we know."""
    found = []
    for index, line in enumerate(head):
        if "".join(head[:index]).count('"') % 2 == 0:  # not within a cell
            counts = {d: sum(cell.strip().lower() in known for cell in _cells(line, d)) for d in _DELIMITERS}
            delimiter = max(counts, key=lambda d: (counts[d], len(_cells(line, d))))
            found += [(index, delimiter, counts[delimiter])] * (counts[delimiter] > 0)
    if not found:
        return None
    index, delimiter, names = found[0]
    cells = _cells(head[index], delimiter)
    if _filled(cells) == 1 and found[1:]:  # a title such as "Conversations", if a whole table follows it
        below, its_delimiter, _ = found[1]
        width, *others = (len(row) for row in csv.reader(head[below:], delimiter=its_delimiter) if row)
        is_next = not "".join(head[index + 1 : below]).strip(f"{_DELIMITERS} \n")
        if is_next and _filled(_cells(head[below], its_delimiter)) > 1 and set(others) == {width}:
            return below, its_delimiter
    if names == 1 and any(_filled(_cells(line, delimiter)) >= max(_filled(cells), 2) for line in head[:index]):
        return None  # more likely a row under a header of other names
    return index, delimiter if len(cells) > 1 else _ONE_COLUMN


def _header_by_width(head: list[str]) -> tuple[int, str]:
    """The delimiter that gives the most rows of one width, and the first line that fills that width."""
    best, found = 0, (0, _ONE_COLUMN)
    for delimiter in _DELIMITERS:
        rows = [cells for cells in csv.reader(head, delimiter=delimiter) if cells]
        for width, count in Counter(map(len, rows)).most_common(1):
            # An index column has no name.
            wide = (n for n, line in enumerate(head) if _is_header(line, delimiter, width))
            if width > 1 and count > best and (index := next(wide, None)) is not None:
                best, found = count, (index, delimiter)
    return found


def _is_header(line: str, delimiter: str, width: int) -> bool:
    cells = _cells(line, delimiter)
    return len(cells) == width and _filled(cells) >= 2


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
