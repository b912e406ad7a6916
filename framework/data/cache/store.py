"""Rows in a memory-mapped Arrow file: a column that holds each row as bytes, and columns of numbers about them."""

import hashlib
import mmap
from bisect import bisect_right
from collections.abc import Sequence
from itertools import count
from pickle import PicklingError
from typing import Any, Self

import numpy as np
import pyarrow

from framework.data.cache import plain
from framework.data.cache.folders import Entry
from framework.errors import InputError, brief

_FILE = "rows.arrow"
_BATCH_ROWS, _BATCH_BYTES = 1024, 2**22
_READS_BETWEEN_RELEASES = 64


class StoreWriter:
    def __init__(self, entry: Entry, *columns: str) -> None:
        numbers = [(name, pyarrow.int64()) for name in ("bytes", *columns)]
        self._schema, self._is_private = pyarrow.schema([("row", pyarrow.large_binary()), *numbers]), entry.is_private
        self._file = (entry.folder / _FILE).open("wb")
        self._writer = pyarrow.ipc.new_file(self._file, self._schema)
        self._waiting: list[tuple[Any, ...]] = []
        self._waiting_bytes = self.rows = 0
        self.digest = hashlib.sha256()  # covers all rows added so far

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        with self._file, self._writer:
            if error is None and self._waiting:
                self._flush()

    def add(self, place: str, row: Any, *numbers: int) -> None:
        try:
            data = plain.dumps(row, is_trusted=self._is_private)
        except (PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise InputError(f"{place}: the row holds a value that cannot be stored. {brief(error)}") from None
        self.digest.update(data)
        self._waiting.append((data, len(data), *numbers))
        self._waiting_bytes, self.rows = self._waiting_bytes + len(data), self.rows + 1
        if len(self._waiting) >= _BATCH_ROWS or self._waiting_bytes >= _BATCH_BYTES:
            self._flush()

    def _flush(self) -> None:
        """Write the waiting rows. The arrays are made from buffers, because `pyarrow.array` would import pandas."""
        rows, *numbers = zip(*self._waiting, strict=True)
        ends = np.cumsum([0, *numbers[0]], dtype=np.int64)
        columns: list[list[Any]] = [[ends, b"".join(rows)], *([np.array(column, np.int64)] for column in numbers)]
        arrays = [
            pyarrow.Array.from_buffers(kind, len(rows), [None, *map(pyarrow.py_buffer, buffers)])
            for kind, buffers in zip(self._schema.types, columns, strict=True)
        ]
        self._writer.write_batch(pyarrow.RecordBatch.from_arrays(arrays, schema=self._schema))
        self._waiting, self._waiting_bytes = [], 0


class Store(Sequence[Any]):
    """Holds only the columns of numbers in memory, and builds a row each time that it is asked for."""

    def __init__(self, entry: Entry) -> None:
        with (entry.folder / _FILE).open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._entry, self._reads, self._batches = entry, count(1), []
        reader = pyarrow.ipc.open_file(pyarrow.py_buffer(self._map))
        parts = {name: [np.zeros(0, np.int64)] for name in reader.schema.names[1:]}
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)
            self._batches.append(batch["row"])
            for name, arrays in parts.items():
                arrays.append(np.frombuffer(batch[name].buffers()[1], np.int64, len(batch)).copy())
            self._release()
        self.columns = {name: np.concatenate(arrays) for name, arrays in parts.items()}
        self._starts = np.cumsum([0, *map(len, self._batches)]).tolist()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: Any) -> Any:
        if next(self._reads) % _READS_BETWEEN_RELEASES == 0:
            self._release()
        batch, index = locate(self._starts, row)
        try:
            return plain.loads(self._batches[batch][index].as_py(), is_trusted=self._entry.is_private)
        except plain.NotPlain as name:
            raise InputError(f"{self._entry.folder} was altered: a row would call {name}. Delete it.") from None

    def _release(self) -> None:
        """Release the mapped pages to the system's file cache, or they would count as this process's memory."""
        self._map.madvise(mmap.MADV_DONTNEED)


def locate(starts: Sequence[int], row: int) -> tuple[int, int]:
    """Return the part that holds a row, and the row's index in it. `starts` ends with the number of all rows."""
    row = range(starts[-1])[row]
    part = bisect_right(starts, row) - 1
    return part, row - starts[part]
