"""Parquet files and Hub data sets, which both come as Arrow tables."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow.parquet

from framework.data.text import too_large

_ROWS_AT_A_TIME = 256
_TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")


def parquet_rows(name: str, raw: IO[bytes], row_limit: int) -> Iterator[tuple[int, dict[str, Any]]]:
    file = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
    return _rows(name, file.iter_batches(_ROWS_AT_A_TIME, use_threads=False), row_limit)


def rows_digest(dataset: Any) -> str:
    """Return a digest of a Dataset's values, whatever files and types hold them. Checkpoints store it."""
    digest = hashlib.sha256()
    for table in dataset.with_format("arrow").iter(_ROWS_AT_A_TIME):
        digest.update(json.dumps(table.to_pylist(), sort_keys=True, default=str).encode())
    return digest.hexdigest()


def dataset_rows(name: str, dataset: Any, row_limit: int) -> Iterator[tuple[int, dict[str, Any]]]:
    return _rows(name, dataset.with_format("arrow").iter(_ROWS_AT_A_TIME), row_limit)


def _rows(name: str, tables: Iterable[Any], row_limit: int) -> Iterator[tuple[int, dict[str, Any]]]:
    done = 0
    for table in tables:
        for index in range(len(table) if table.nbytes > row_limit else 0):
            if table.take([index]).nbytes > row_limit:
                raise too_large(f"{name}, row {done + index + 1}", row_limit)
        yield from enumerate((_without_filling(row, False) for row in table.to_pylist()), start=done + 1)
        done += len(table)


def _without_filling(value: Any, in_tool: bool) -> Any:
    """Arrow gives each object the keys of all others in its column, as nulls. In a tool they would become text."""
    if isinstance(value, dict):
        return {
            key: _without_filling(item, in_tool or key in _TOOL_KEYS)
            for key, item in value.items()
            if not (in_tool and item is None)
        }
    return [_without_filling(item, in_tool) for item in value] if isinstance(value, list) else value
