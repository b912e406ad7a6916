"""The packed documents of pre-training, which are written to the cache once and then mapped into memory."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from framework.data.cache.folders import Cache, Entry, Facts, Progress
from framework.data.cache.keys import key_of, settings_key, tokenizer_key
from framework.data.cache.stored_rows import add_tally, file_versions, open_rows, reading
from framework.data.chat.specials import Specials, start_ids
from framework.data.documents import Packer, Part, parts_of, tokenised
from framework.data.examples import Example
from framework.data.readers.files import Files
from framework.data.readers.tally import Tally
from framework.data.rows import is_held_out, read_documents
from framework.errors import InputError

log = logging.getLogger("windlass")

_SPLITS = ("kept", "held_out")
# The arrays hold all tokens, each sequence's end in the tokens, and each row's end in the sequences. The last two start
# with 0.
_ARRAYS = {"tokens": np.int32, "sequences": np.int64, "rows": np.int64}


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

    def _append(self, name: str, values: Any) -> None:
        self._files[name].write(np.asarray(values, _ARRAYS[name]).tobytes())


class _Packing:
    """Sends the parts of documents to the kept or the held-out rows, between a start token and an end token."""

    def __init__(self, tokenizer: Any, max_tokens: int, held_out_share: float, writers: list[_Writer]) -> None:
        self._tokenizer, self._share, self._start = tokenizer, held_out_share, start_ids(tokenizer)
        self._packers = [Packer(max_tokens, self._start, writer.write) for writer in writers]
        self._special_ids, self._spelled = Specials(tokenizer).ids, Counter[int]()

    def add(self, part: Part, ids: list[int]) -> None:
        packer, other = self._packers[:: -1 if is_held_out(part.text, self._share) else 1]
        other.close_document()
        end = [self._tokenizer.eos_token_id] if part.is_last else []
        if not part.before and ids[: len(self._start)] == self._start:  # the text brings its own start token
            ids = ids[len(self._start) :]
        if ids[-1:] == end:
            ids = ids[:-1]
        self._spelled.update(filter(self._special_ids.__contains__, ids))
        packer.extend(ids + end)
        if part.is_last:
            packer.close_document()

    def finish(self, tally: Tally) -> None:
        for packer in self._packers:
            packer.flush()
        for token, count in self._spelled.most_common(3):
            tally.notes.append(
                f"The documents spell the special token {self._tokenizer.convert_ids_to_tokens(token)} {count} "
                "time(s), and it becomes that token (data.special_tokens_as_text=true keeps it as text)."
            )


def open_corpus(files: Files, tokenizer: Any, max_tokens: int, held_out_share: float) -> Corpus:
    if tokenizer.eos_token_id is None:
        raise InputError("model.path: the tokenizer has no end token to close documents with.")
    lead_tokens = max(len(start_ids(tokenizer)), 1)
    if max_tokens <= lead_tokens:
        raise InputError(f"data.max_tokens={max_tokens} leaves no token to train on.")
    versions, as_text = file_versions(files), files.settings.special_tokens_as_text
    transformed = open_rows(files, "pretrain", 0.0) if files.settings.transform else None

    def build(entry: Entry) -> Facts:
        with reading(files, versions) as tally, ExitStack() as stack:
            writers, progress = [_Writer(entry.folder, split, stack) for split in _SPLITS], Progress()

            def describe() -> str:
                share = "" if transformed else f"{files.share_read():.0%}, "
                return f"Tokenising {files.key}: {share}{sum(one.tokens for one in writers) / 1e6:.1f} million tokens"

            documents = ([text] for text in transformed.rows) if transformed else read_documents(files)
            packing = _Packing(tokenizer, max_tokens, held_out_share, writers)
            encode = partial(tokenizer, split_special_tokens=True) if as_text else tokenizer
            for part, ids in tokenised(encode, (part for blocks in documents for part in parts_of(blocks))):
                packing.add(part, ids)
                progress.report(describe)
            packing.finish(tally)
        return {"tally": tally, "largest_id": max(writer.largest_id for writer in writers)}

    def load(entry: Entry, facts: Facts) -> Corpus:
        kept, held_out = (PackedRows(entry.folder, split, lead_tokens) for split in _SPLITS)
        log.info("%s: %d tokens, in %s", files.key, len(kept.tokens) + len(held_out.tokens), entry.folder)
        if transformed:
            add_tally(facts["tally"], transformed.tally)
        return Corpus(kept, held_out, **facts)

    content = transformed.digest if transformed else [files.content_key, [Path(n).suffixes for n in files.names]]
    key = key_of(content, tokenizer_key(tokenizer), max_tokens, held_out_share, settings_key(files.settings))
    # A corpus may be too large for the temporary folder, so a folder that the user chose for it is not replaced.
    cache = Cache(files.settings.cache_dir, is_required=files.settings.cache_dir is not None)
    return cache.open(f"corpus-{key}", build, load)
