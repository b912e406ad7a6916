"""Parquet files and the `datasets` library's data sets, which both come as Arrow tables."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow.parquet

from framework.data.readers.text import too_large

_ROWS_AT_A_TIME = 256
# A row's size is known only once it is unpacked, and a small file can hold one large value many times.
_PARQUET_ROWS_AT_A_TIME = 16
_SUSPECT_COMPRESSION = 50
_ROOM_FOR_PAGE_HEADERS = 2**26
_TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")

Rows = Iterator[tuple[int, dict[str, Any]]]


def parquet_rows(name: str, raw: IO[bytes], row_limit: int) -> Rows:
    file = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
    # Other writers' JSON columns stay text, as they are in a CSV file.
    is_from_datasets = b"huggingface" in (file.schema_arrow.metadata or {})
    return _rows(name, _batches(name, file, row_limit), row_limit, _json_columns(file.schema_arrow, is_from_datasets))


def dataset_rows(name: str, dataset: Any, row_limit: int) -> Rows:
    return _rows(name, _tables(dataset), row_limit, _json_columns(dataset.data.schema, True))


def rows_digest(dataset: Any) -> str:
    """Return a digest of a Dataset's values, however its files divide them. Checkpoints store it."""
    digest = hashlib.sha256()
    for table in _tables(dataset):
        digest.update(json.dumps(table.to_pylist(), sort_keys=True, default=str).encode())
    return digest.hexdigest()


def _tables(dataset: Any) -> Iterator[Any]:
    return dataset.with_format("arrow").iter(_ROWS_AT_A_TIME)


def _batches(name: str, file: Any, row_limit: int) -> Iterator[Any]:
    done = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        columns = [group.column(column) for column in range(group.num_columns)]
        # A long run of one value takes a few bytes in the file, and at least one for each value in memory.
        size = sum(max(column.total_uncompressed_size, column.num_values) for column in columns)
        if size > group.num_rows * row_limit + _ROOM_FOR_PAGE_HEADERS:
            raise too_large(f"{name}, one of rows {done + 1} to {done + group.num_rows}", row_limit)
        is_suspect = size > max(row_limit, _SUSPECT_COMPRESSION * sum(c.total_compressed_size for c in columns))
        yield from file.iter_batches(1 if is_suspect else _PARQUET_ROWS_AT_A_TIME, [index], use_threads=False)
        done += group.num_rows


def _rows(name: str, tables: Iterable[Any], row_limit: int, json_columns: dict[str, Any]) -> Rows:
    done = 0
    for table in tables:
        for index in range(len(table) if table.nbytes > row_limit else 0):
            if table.take([index]).nbytes > row_limit:
                raise too_large(f"{name}, row {done + index + 1}", row_limit)
        for number, filled in enumerate(table.to_pylist(), start=done + 1):
            row = without_filling(filled)
            yield number, row | {column: _decoded(row[column], kind) for column, kind in json_columns.items()}
        done += len(table)


def _json_columns(schema: Any, are_decoded: bool) -> dict[str, Any]:
    return {field.name: field.type for field in schema if are_decoded and "arrow.json" in str(field.type)}


def _decoded(value: Any, kind: Any) -> Any:
    """Decode the JSON text that `datasets` uses for values without a single Arrow type, such as uneven messages."""
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item, getattr(kind, "value_type", None)) for item in value]
    return json.loads(value) if value is not None and getattr(kind, "extension_name", "") == "arrow.json" else value


def without_filling(value: Any, in_tool: bool = False) -> Any:
    """Remove the nulls within tools and tool calls, where Arrow gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {
            key: without_filling(item, in_tool or key in _TOOL_KEYS)
            for key, item in value.items()
            if not (in_tool and item is None)
        }
    return [without_filling(item, in_tool) for item in value] if isinstance(value, list) else value
