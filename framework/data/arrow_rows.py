"""Parquet files and Hub data sets, which both come as Arrow tables."""

import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow.parquet

from framework.data.text import too_large
from framework.errors import InputError, brief

HUB = "hub:"
_ROWS_AT_A_TIME = 256
_TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")


def parquet_rows(name: str, raw: IO[bytes], row_limit: int) -> Iterator[tuple[int, dict[str, Any]]]:
    file = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
    return _rows(name, file.iter_batches(_ROWS_AT_A_TIME, use_threads=False), row_limit)


def load_from_hub(name: str, default_splits: tuple[str, ...]) -> Any:
    """The split that `hub:OWNER/NAME[:CONFIG][@SPLIT]` names, mapped from the library's cache."""
    import datasets  # it takes a second, which runs on files are spared

    if not (parts := re.fullmatch(r"([^:@]+)(?::([^@]+))?(?:@(.+))?", name.removeprefix(HUB))):
        raise InputError(f"{name} is not hub:OWNER/NAME[:CONFIG][@SPLIT].")
    path, config, split = parts.groups()
    try:
        found = datasets.load_dataset(path, config, split=split)
    except Exception as error:  # the library's, the Hub client's or the file system's
        raise InputError(f"{name} cannot be loaded. {brief(error)}") from None
    if split is not None:
        return found
    if (split := next((split for split in default_splits if split in found), None)) is None:
        raise InputError(f"{name} has the splits {', '.join(found)}. Name one, as in {name}@{next(iter(found))}.")
    return found[split]


def hub_rows(name: str, dataset: Any, row_limit: int) -> Iterator[tuple[int, dict[str, Any]]]:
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
