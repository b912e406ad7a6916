"""From the names in `data.train_files` and `data.val_files` to a stream of records."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow

from framework.data.nesting import require_shallow
from framework.data.readers.arrow_rows import Rows, dataset_rows, parquet_rows, rows_digest
from framework.data.readers.generated import GENERATED
from framework.data.readers.hub import HUB, commit_of, hub_name, is_saved, load_split
from framework.data.readers.json_rows import json_rows
from framework.data.readers.listing import FORMATS, expand, format_of, is_dataset
from framework.data.readers.objects import object_rows, objects_digest
from framework.data.readers.tables import table_rows
from framework.data.readers.tally import Tally
from framework.data.readers.text import Text, too_large
from framework.data.readers.transform import Transform
from framework.errors import InputError, brief
from framework.given import GIVEN, given_object, is_given
from framework.settings.schema import DataSettings


class Record(NamedTuple):
    place: str  # the file and the row's number, for messages
    source: str  # the file's name without its endings
    values: dict[str, Any]


class LongText(NamedTuple):
    """A text file that is one document, and too large to be held whole."""

    blocks: Iterator[str]


@dataclass
class Files:
    """The files of one split. Folders and patterns are expanded in the order of their names."""

    key: str  # the setting that names them
    given: Sequence[str]
    settings: DataSettings
    known_columns: Collection[str]
    are_documents: bool = False  # whether a text file is one row; otherwise each line is a row

    def __post_init__(self) -> None:
        self.tally = Tally()
        self._limit = int(self.settings.max_row_mib * 2**20)
        self._transform = Transform(self.settings.transform) if self.settings.transform else None
        self._index, self._share_of_file = 0, lambda: 0.0
        listed = [expand(self.key, given, self.tally, are_documents=self.are_documents) for given in self.given]
        self.names = [name for names in listed for name in names]
        self._commits = {name: commit_of(name, self.settings) for name in self.names if name.startswith(HUB)}
        self._datasets: dict[str, Any] = {}
        self._contents: dict[str, Any] = {}

    def records(self) -> Iterator[Record]:
        empty = []
        for index, name in enumerate(self.names):
            self._index, source, is_empty = index, _source(name), True
            with self._open(name) as rows:
                for number, values in rows:
                    place, is_empty = f"{name}, row {number}", False
                    yield from (Record(place, source, row) for row in self._transformed(values, place))
            if is_empty and name in self.given:
                raise InputError(f"{name} has no rows.")
            empty += [name] * is_empty
        if empty:
            self.tally.notes.append(f"{len(empty)} file(s) have no rows, such as {empty[0]}.")

    def share_read(self) -> float:
        """Return how far `records` has come, as if all files had one size."""
        return (self._index + self._share_of_file()) / len(self.names)

    @cached_property
    def digest(self) -> str:
        """Return a digest of the sources' content and of the transform's file, which does not depend on their paths.

        Checkpoints store it, so the way that it is made must not change.
        """
        return self._digest_with(self._content)

    @cached_property
    def former_digest(self) -> str:
        """Return the digest that release 0.1.0 stored.

        It differs only for a Hub data set, where it depends on the commit.
        """
        return self._digest_with(lambda name: self._dataset(name)._fingerprint)

    @cached_property
    def content_key(self) -> str:
        """Return a key that changes with `digest`, but needs no pass over a Hub data set with a known commit."""
        return self._digest_with(lambda name: [name, self.key, self._commits[name] or self._content(name)])

    def _digest_with(self, of_hub: Callable[[str], Any]) -> str:
        parts: list[Any] = [self.settings.transform and self.settings.transform.rpartition(":")[2]]
        for name in [*self.names, *([str(self._transform.file)] if self._transform else [])]:
            parts.append(of_hub(name) if name.startswith(HUB) else self._content(name))
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def _content(self, name: str) -> Any:
        if name in GENERATED:
            return GENERATED[name]()
        if name not in self._contents:
            with _reading(name):
                if is_given(name):
                    self._contents[name] = objects_digest(name, given_object(name), self._limit)
                elif is_dataset(name):
                    self._contents[name] = rows_digest(self._dataset(name))
                else:
                    with Path(name).expanduser().open("rb") as raw:
                        self._contents[name] = [format_of(name), hashlib.file_digest(raw, "sha256").hexdigest()]
        return self._contents[name]

    def _dataset(self, name: str) -> Any:
        if name not in self._datasets:
            splits = ("train",) if self.key == "data.train_files" else ("validation", "test")
            self._datasets[name] = load_split(name, self._commits.get(name), splits)
        return self._datasets[name]

    @contextmanager
    def _open(self, name: str) -> Iterator[Rows]:
        if name in GENERATED:
            yield enumerate(GENERATED[name](), start=1)
        elif is_given(name):
            with _reading(name):
                yield self._counted(object_rows(name, given := given_object(name), self._limit), len(given))
        elif is_dataset(name):
            with _reading(name):
                yield self._counted(dataset_rows(name, dataset := self._dataset(name), self._limit), len(dataset))
        else:
            with _reading(name), Path(name).expanduser().open("rb") as raw:
                size = max(os.fstat(raw.fileno()).st_size, 1)
                self._share_of_file = lambda: 1.0 if raw.closed else raw.tell() / size
                yield self._rows(name, raw)

    def _counted(self, rows: Rows, total: int) -> Rows:
        number = 0
        self._share_of_file = lambda: number / total
        for number, values in rows:
            yield number, values

    def _rows(self, name: str, raw: IO[bytes]) -> Rows:
        kind = format_of(name) or ("text" if self.are_documents else None)
        if kind is None:
            raise InputError(f"{name} does not end in one of {', '.join(FORMATS)}, with or without .gz.")
        if kind == "parquet":
            return parquet_rows(name, raw, self._limit)
        text = Text(name, raw, self._limit, self.tally)
        if kind == "json":
            return json_rows(text)
        if kind == "table":
            return table_rows(text, self.known_columns, self.tally)
        if self.are_documents and self.settings.text_documents == "file":
            return self._document(text)
        return ((number, {"text": line.rstrip()}) for number, line in enumerate(text.lines(), 1) if line.strip())

    def _document(self, text: Text) -> Rows:
        start = text.read(self._limit + 1)
        if len(start) > self._limit:
            if self._transform:
                raise too_large(f"{text.name}, which data.transform would be given whole", self._limit)
            yield 1, {"text": LongText(_blocks(text, start))}
        elif start:
            yield 1, {"text": start}

    def _transformed(self, values: dict[str, Any], place: str) -> list[dict[str, Any]]:
        rows = self._transform.apply(values, place) if self._transform else [values]
        if not rows:
            self.tally.drop("data.transform left it out", place)
        for row in rows:
            require_shallow(row, place)
        return rows


def _blocks(text: Text, start: str) -> Iterator[str]:
    with _reading(text.name):
        yield from chain([start], iter(text.read, ""))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, OverflowError, RecursionError, zlib.error, pyarrow.ArrowException) as error:
        raise InputError(f"{name} cannot be read. {brief(error)}") from None


def _source(name: str) -> str:
    if is_given(name):
        return name.removeprefix(GIVEN)
    if name.startswith(HUB):
        return hub_name(name).repository
    if is_saved(folder := Path(name).expanduser().absolute()):  # a split is named after its DatasetDict
        return (folder.parent if is_saved(folder.parent) else folder).name
    return Path(name.removesuffix(".gz")).stem
