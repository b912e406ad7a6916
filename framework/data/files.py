"""Reading users' data files into records."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from framework.errors import InputError, brief, suggest
from framework.generated import GENERATED

Record = dict[str, Any]


def read_records(name: str) -> Iterator[tuple[int, Record]]:
    """Each record with its row number, counted from 1. In JSON Lines that is the line number."""
    if name.startswith("generated:"):
        if name not in GENERATED:
            raise InputError(f"{name} is not a generated data set.{suggest(name, GENERATED)}")
        yield from enumerate(GENERATED[name](), start=1)
        return
    path = Path(name).expanduser()
    readers = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json_lines, ".parquet": _parquet}
    if not path.is_file():
        raise InputError(f"{name} is not a file (looked for {path.absolute()}).")
    if path.suffix.lower() not in readers:
        raise InputError(f"{name} is neither JSON Lines (.jsonl) nor Parquet (.parquet).")
    try:
        yield from readers[path.suffix.lower()](path)
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        raise InputError(f"{name} cannot be read. {brief(error)}") from None


def _parquet(path: Path) -> Iterator[tuple[int, Record]]:
    with pyarrow.parquet.ParquetFile(path) as file:
        yield from enumerate((record for chunk in file.iter_batches() for record in chunk.to_pylist()), start=1)


def _json_lines(path: Path) -> Iterator[tuple[int, Record]]:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        row = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, row {row}: the text is not UTF-8. Save the file as UTF-8.") from None
    # Not `splitlines`, which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else brief(error)
            raise InputError(f"{path}, row {number}: not JSON ({cause}). Each line must be one object.") from None
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {number}: each line must be one JSON object, not {line.strip()[:40]!r}.")
        yield number, record
