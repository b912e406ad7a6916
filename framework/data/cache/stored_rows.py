"""The two cached passes over a data set: reading its rows, which needs no model, and tokenising them."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from framework.data.cache.folders import Cache, Entry, Facts, Progress
from framework.data.cache.keys import key_of, settings_key
from framework.data.cache.store import Store, StoreWriter
from framework.data.examples import Example
from framework.data.prompts import Prompt
from framework.data.readers.files import Files
from framework.data.readers.hub import HUB
from framework.data.readers.tally import Tally
from framework.data.rows import Row, is_held_out, read_documents, read_rows
from framework.errors import InputError

_OF_TOKENISING = ("max_prompt_tokens", "long_prompts", "max_tokens", "long_rows")
_CHUNK_ROWS, _CHUNK_BYTES = 1024, 2**20


class StoredRows(NamedTuple):
    rows: Store  # Rows or the texts of documents, with the column "is_held_out"
    tally: Tally
    digest: str  # covers all the rows
    columns: set[str]  # the names of all columns in the files


class StoredTokens(NamedTuple):
    rows: Store  # Prompts or lists of one Example, with the columns "tokens" and, for pairs, "rejected_tokens"
    tally: Tally
    largest_id: int
    place_of_largest: str


class Check(NamedTuple):
    """A function that raises an error for an unusable row, and a cache key for everything that it depends on."""

    function: Callable[[Row], None]
    key: Any


# A function that tokenises chunks of rows. It may leave rows out, and counts those in the tally.
Encode = Callable[[Iterable[list[Row]], Tally], Iterable[Prompt | Example]]


def open_rows(files: Files, objective: str, held_out_share: float, check: Check | None = None) -> StoredRows:
    """Return the parsed rows. With a transform they are not cached, since no key could cover all that it reads."""
    versions = file_versions(files)

    def build(entry: Entry) -> Facts:
        progress, columns = Progress(), set[str]()
        with reading(files, versions) as tally, StoreWriter(entry, "is_held_out") as writer:
            for row in map("".join, read_documents(files)) if objective == "pretrain" else read_rows(files, objective):
                if isinstance(row, str):
                    writer.add(files.key, row, False)
                else:
                    if check:
                        check.function(row)
                    columns.update(row.columns)
                    writer.add(row.place, row, is_held_out(row.opening, held_out_share))
                progress.report(lambda: f"Reading {files.key}: {files.share_read():.0%}, {writer.rows:,} rows")
        return {"tally": tally, "digest": writer.digest.hexdigest(), "columns": columns}

    def load(entry: Entry, facts: Facts) -> StoredRows:
        return StoredRows(Store(entry), **facts)

    cache = Cache(files.settings.cache_dir)
    if files.settings.transform:
        return cache.private(build, load)
    parts = [files.content_key, files.given, files.names, objective, held_out_share, check and check.key]
    return cache.open(f"rows-{key_of(parts, settings_key(files.settings, *_OF_TOKENISING))}", build, load)


def open_tokens(
    files: Files, stored: StoredRows, numbers: np.ndarray, wanted: int, encode: Encode, encoder_key: Any
) -> StoredTokens:
    """Tokenise the rows with these numbers, in their order, until `wanted` of them are kept."""

    def chunks(writer: StoreWriter) -> Iterator[list[Row]]:
        done, progress = 0, Progress()
        while len(chunk := numbers[done : done + min(_CHUNK_ROWS, wanted - writer.rows)]):
            chunk = chunk[: stored.rows.columns["bytes"][chunk].cumsum().searchsorted(_CHUNK_BYTES) + 1]
            yield [stored.rows[number] for number in chunk.tolist()]
            done += len(chunk)
            progress.report(lambda: f"Tokenising {files.key}: {writer.rows:,} of {wanted:,} rows")

    def build(entry: Entry) -> Facts:
        tally, largest_id, place_of_largest = Tally(), 0, ""
        with StoreWriter(entry, "tokens", "rejected_tokens") as writer:
            for item in encode(chunks(writer), tally):
                if isinstance(item, Prompt):
                    place, largest = item.row.place, max(item.ids, default=0)
                    writer.add(place, item, len(item.ids), 0)
                else:
                    place, largest = item.place, max(int(ids.max()) for ids in (item.prompt_ids, *item.responses))
                    lengths = [len(item.prompt_ids) + len(ids) for ids in item.responses]
                    writer.add(place, [item], *[*lengths, 0][:2])
                if largest > largest_id:
                    largest_id, place_of_largest = largest, place
        return {"tally": tally, "largest_id": largest_id, "place_of_largest": place_of_largest}

    choice = [hashlib.sha256(numbers.tobytes()).hexdigest(), wanted]
    name = f"tokens-{key_of(stored.digest, choice, settings_key(files.settings), encoder_key)}"
    return Cache(files.settings.cache_dir).open(name, build, lambda entry, facts: StoredTokens(Store(entry), **facts))


def digest_of(files: Files) -> str:
    """Return `files.digest`. For a Hub data set it takes a pass over the rows, so it is cached."""
    if not any(name.startswith(HUB) for name in files.names):
        return files.digest
    cache, name = Cache(files.settings.cache_dir), f"digest-{key_of(files.content_key)}"
    return cache.open(name, lambda _: {"digest": files.digest}, lambda _, facts: facts["digest"])


def file_versions(files: Files) -> list[tuple[int, int]]:
    paths = filter(os.path.isfile, map(os.path.expanduser, files.names))
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, paths)]


@contextmanager
def reading(files: Files, versions: list[tuple[int, int]]) -> Iterator[Tally]:
    """Give a pass over the files a tally of its own, and refuse its result if they changed after the key was made."""
    listed, files.tally = files.tally, Tally()
    try:
        yield files.tally
    finally:
        files.tally = listed
    if file_versions(files) != versions:
        raise InputError(f"{files.key}: a file changed while it was read. Start again once it is complete.")


def add_tally(total: Tally, part: Tally) -> None:
    for name, found in vars(part).items():
        known = getattr(total, name)
        if isinstance(found, list):
            known += [line for line in found if line not in known]
            continue
        for phrase, count in found.items():
            known.setdefault(phrase, count | {"rows": 0})["rows"] += count["rows"]
