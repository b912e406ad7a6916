"""Rows that were passed from Python: dicts, a data frame or a `datasets.Dataset`."""

import datetime
import hashlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import pyarrow

from framework.data.nesting import require_shallow
from framework.data.readers.arrow_rows import Rows, dataset_rows, rows_digest, without_filling
from framework.data.readers.text import too_large
from framework.errors import InputError

# The repr of each of these shows its whole value, and is the same in every process.
_SCALARS = (str, int, float, bool, type(None), bytes, Decimal, Fraction, UUID)
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_TAKES = "It takes a list of dicts, a datasets.Dataset, a data frame or a path."


def as_rows(argument: str, data: Any) -> Any:
    """Return a Dataset or a list, either of which can be read many times. An iterator is read to its end."""
    # with_transform applies only on iteration, so such a Dataset is read into a list below.
    if _is_a(data, "datasets", "Dataset") and data.format["type"] != "custom":
        return data
    if _is_a(data, "pandas", "DataFrame"):
        if not data.columns.is_unique:
            raise InputError(f"{argument} has two columns called {data.columns[data.columns.duplicated()][0]!r}.")
        rows = data.astype(object).where(data.notna(), None).to_dict("records")
        return [without_filling(_checked(row, f"{argument}, row {n}")) for n, row in enumerate(rows, start=1)]
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):  # a table of Polars or Arrow
        return list(map(without_filling, pyarrow.table(data).to_pylist()))
    if isinstance(data, Mapping):
        hint = "Choose one split" if _is_a(data, "datasets", "DatasetDict") else "Give a dict for each row"
        raise InputError(f"{argument} is a mapping with the keys {list(data)[:10]}. {_TAKES} {hint}.")
    if not isinstance(data, Iterable):
        raise InputError(f"{argument} is of type {type(data).__name__}. {_TAKES}")
    return list(data)


def object_rows(name: str, rows: Any, row_limit: int) -> Rows:
    """Yield a copy of each row, so that a transform cannot change the caller's."""
    if not isinstance(rows, list):
        yield from dataset_rows(name, rows, row_limit)
        return
    for number, row in enumerate(rows, start=1):
        row = _checked(row, place := f"{name}, row {number}")
        if len(repr(row)) > row_limit:
            raise too_large(place, row_limit)
        yield number, row


def objects_digest(name: str, rows: Any, row_limit: int) -> str:
    """Return a digest of the rows' values. Checkpoints store it, so the way that it is made must not change."""
    if not isinstance(rows, list):
        return rows_digest(rows)
    digest = hashlib.sha256()
    for _, row in object_rows(name, rows, row_limit):
        digest.update(ascii(row).encode())
    return digest.hexdigest()


def _is_a(value: Any, module: str, name: str) -> bool:
    """Check a type without importing its library, which the caller has done if the value is of that type."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _checked(row: Any, place: str) -> dict[str, Any]:
    if not isinstance(row, Mapping) or not all(isinstance(column, str) for column in row):
        raise InputError(f"{place}: each row must be a dict with text as its keys, not {row!r:.80}.")
    require_shallow(row, place)
    return {str(column): _plain(value, f"{place}: the column {column!r}") for column, value in row.items()}


def _plain(value: Any, place: str) -> Any:
    """Return a copy made of built-in types, in which arrays and tensors are lists."""
    if type(value) in _SCALARS or isinstance(value, _TIMES):
        return value
    if isinstance(value, Mapping):
        return {_plain(key, place): _plain(item, place) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), place)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(_plain(item, place) for item in value)
    raise InputError(
        f"{place} holds a value of type {type(value).__name__}. A row holds text, numbers, dates, lists and dicts."
    )
