"""The cache of packed documents for pre-training: written once, then mapped into memory."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from framework.data.chat import start_ids
from framework.data.documents import Packer, Part, parts_of, tokenised
from framework.data.examples import Example
from framework.data.files import Files
from framework.data.rows import is_held_out, read_documents
from framework.data.tally import Tally
from framework.errors import InputError, brief
from framework.locks import Held, Lock

log = logging.getLogger("windlass")

_VERSION = 1  # part of the key: raise it whenever the same input would give other files
_SPLITS = ("kept", "held_out")
# All tokens; where each sequence ends among the tokens; where each row ends among the sequences. Both start with 0.
_ARRAYS = {"tokens": np.int32, "sequences": np.int64, "rows": np.int64}
_SECONDS_BETWEEN_REPORTS = 5.0


class PackedRows(Sequence[list[Example]]):
    def __init__(self, folder: Path, split: str, lead_tokens: int) -> None:
        files = {name: folder / f"{split}.{name}" for name in _ARRAYS}
        self.tokens, self.sequence_ends, self._row_ends = (
            np.memmap(file, _ARRAYS[name], "r") if file.stat().st_size else np.zeros(0, _ARRAYS[name])
            for name, file in files.items()
        )
        self._lead = lead_tokens

    def __len__(self) -> int:
        return len(self._row_ends) - 1

    def __getitem__(self, row: Any) -> Any:
        if not 0 <= row < len(self):
            raise IndexError(row)
        examples = []
        for index in range(self._row_ends[row], self._row_ends[row + 1]):
            ids = np.array(self.tokens[self.sequence_ends[index] : self.sequence_ends[index + 1]])
            prompt, response = ids[: self._lead], ids[self._lead :]
            examples.append(Example(f"packed row {row + 1}", prompt, (response,), (np.ones(len(response), bool),)))
        return examples


class Corpus(NamedTuple):
    kept: PackedRows
    held_out: PackedRows
    tally: Tally
    largest_id: int


class _Writer:
    def __init__(self, folder: Path, split: str, stack: ExitStack) -> None:
        self._files = {name: stack.enter_context((folder / f"{split}.{name}").open("wb")) for name in _ARRAYS}
        self.tokens = self._sequences = self.largest_id = 0
        self._append("sequences", [0])
        self._append("rows", [0])

    def write(self, row: list[np.ndarray]) -> None:
        tokens = np.concatenate(row)
        self._append("tokens", tokens)
        self._append("sequences", self.tokens + np.cumsum([len(sequence) for sequence in row]))
        self.tokens, self._sequences = self.tokens + len(tokens), self._sequences + len(row)
        self._append("rows", [self._sequences])
        self.largest_id = max(self.largest_id, int(tokens.max()))

    def sync(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def _append(self, name: str, values: Any) -> None:
        self._files[name].write(np.asarray(values, _ARRAYS[name]).tobytes())


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "windlass"


def open_corpus(files: Files, tokenizer: Any, max_tokens: int, held_out_share: float) -> Corpus:
    if tokenizer.eos_token_id is None:
        raise InputError("model.path: the tokenizer has no end token to close documents with.")
    lead_tokens = max(len(start_ids(tokenizer)), 1)
    if max_tokens <= lead_tokens:
        raise InputError(f"data.max_tokens={max_tokens} leaves no token to train on.")
    root = Path(files.settings.cache_dir or default_cache()).expanduser().absolute()
    folder = root / _key(files, tokenizer, max_tokens, held_out_share)
    try:
        if _manifest(folder) is None:
            root.mkdir(parents=True, exist_ok=True)
            with closing(_lock(folder)):
                if _manifest(folder) is None:
                    _build(folder, files, tokenizer, max_tokens, held_out_share)
        manifest = _manifest(folder)
        assert manifest is not None
        kept, held_out = (PackedRows(folder, split, lead_tokens) for split in _SPLITS)
    except OSError as error:
        raise InputError(f"data.cache_dir: cannot keep the tokens in {root}. {brief(error)}") from None
    log.info("%s: %d tokens, cached in %s", files.key, len(kept.tokens) + len(held_out.tokens), folder)
    return Corpus(kept, held_out, Tally(**manifest["tally"]), manifest["largest_id"])


def _key(files: Files, tokenizer: Any, max_tokens: int, held_out_share: float) -> str:
    if tokenizer.is_fast:  # the two entries that are left out hold the options of the latest call
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = [type(tokenizer).__name__, tokenizer.get_vocab(), str(tokenizer.init_kwargs)]
    data = files.settings
    parts = [_VERSION, files.digest, rules, start_ids(tokenizer), tokenizer.eos_token_id]
    parts += [tokenizer.split_special_tokens, max_tokens, held_out_share, data.columns.text, data.text_documents]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _manifest(folder: Path) -> dict[str, Any] | None:
    """None unless the cache is whole."""
    try:
        manifest = json.loads((folder / "manifest.json").read_text())
        return manifest if all((folder / n).stat().st_size == size for n, size in manifest["bytes"].items()) else None
    except (FileNotFoundError, ValueError):
        return None


def _lock(folder: Path) -> Lock:
    has_said = False
    while True:
        try:
            return Lock(folder.with_suffix(".lock"))
        except Held as holder:
            if not has_said:
                log.info("Waiting for another run that is tokenising the same documents: %s.", holder)
            has_said = True
            time.sleep(1)


def _build(folder: Path, files: Files, tokenizer: Any, max_tokens: int, held_out_share: float) -> None:
    """Under another name, which it loses only when all is on the disk."""
    partial = folder.with_suffix(".partial")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        writers = [_Writer(partial, split, stack) for split in _SPLITS]
        start, end_id = start_ids(tokenizer), tokenizer.eos_token_id
        packers = [Packer(max_tokens, start, writer.write) for writer in writers]
        for part, ids in tokenised(tokenizer, _parts(files, writers)):
            packer, other = packers[:: -1 if is_held_out(part.text, held_out_share) else 1]
            other.close_document()
            if not part.before and ids[: len(start)] == start:  # the text brings its own start token
                ids = ids[len(start) :]
            packer.extend([*ids, end_id] if part.is_last and ids[-1:] != [end_id] else ids)
            if part.is_last:
                packer.close_document()
        for packer, writer in zip(packers, writers, strict=True):
            packer.flush()
            writer.sync()
        manifest = {
            "bytes": {file.name: file.stat().st_size for file in partial.iterdir()},
            "largest_id": max(writer.largest_id for writer in writers),
            "tally": asdict(files.tally),
        }
        (partial / "manifest.json").write_text(json.dumps(manifest))
        partial.rename(folder)


def _parts(files: Files, writers: list[_Writer]) -> Iterator[Part]:
    """With a report of progress now and then."""
    reported = time.monotonic()
    for blocks in read_documents(files):
        for part in parts_of(blocks):
            yield part
            if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                reported, millions = time.monotonic(), sum(writer.tokens for writer in writers) / 1e6
                log.info("Tokenising %s: %.0f%%, %.1f million tokens", files.key, 100 * files.share_read(), millions)
