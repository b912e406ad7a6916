"""From documents to packed rows of token ids, in memory that does not grow with the corpus."""

import re
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

# A document is tokenised and held out in parts of about this many characters.
_PART_CHARACTERS = 8192
_CHARACTERS_AT_A_TIME = 2**20
_CONTEXT_CHARACTERS = 16
_ROWS_AT_A_TIME = 256
# Tokenizers don't join the end of a word with the white space after it.
_WORD_END = re.compile(r"\w(?=\s)")


class Part(NamedTuple):
    text: str
    before: str  # the end of the document's previous part
    is_last: bool


def parts_of(blocks: Iterable[str]) -> Iterator[Part]:
    """Cut a text into parts that do not depend on how it is divided into blocks."""
    rest, before = "", ""
    for block in blocks:
        rest, at = rest + block, 0
        while len(rest) - at > 2 * _PART_CHARACTERS:
            found = _WORD_END.search(rest, at + _PART_CHARACTERS, at + 2 * _PART_CHARACTERS)
            end = found.end() if found else at + 2 * _PART_CHARACTERS
            yield Part(rest[at:end], before, False)
            at, before = end, rest[end - _CONTEXT_CHARACTERS : end]
        rest = rest[at:]
    yield Part(rest, before, True)


def tokenised(tokenizer: Any, parts: Iterable[Part]) -> Iterator[tuple[Part, list[int]]]:
    """Tokenise many parts at a time, which the tokenizer spreads over all cores."""
    chunk, characters = [], 0
    for part in parts:
        chunk.append(part)
        characters += len(part.text) + 100  # a short text costs memory too
        if characters >= _CHARACTERS_AT_A_TIME:
            yield from _tokenised(tokenizer, chunk)
            chunk, characters = [], 0
    yield from _tokenised(tokenizer, chunk)


def _tokenised(tokenizer: Any, parts: list[Part]) -> Iterator[tuple[Part, list[int]]]:
    """Tokenise each part after the end of the one before, so that it is not treated as the start of a text."""

    def encode(texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return tokenizer(texts, **options)["input_ids"] if texts else []

    wholes, leads = encode([part.before + part.text for part in parts]), encode([part.before for part in parts])
    for part, whole, lead in zip(parts, wholes, leads, strict=True):
        yield part, whole[len(lead) :] if whole[: len(lead)] == lead else encode([part.text])[0]


class Packer:
    """Cuts documents into sequences of at most `max_tokens`, and packs those into rows of at most as many.

    A sequence begins with tokens that are read and not trained: the tokenizer's start token, or without one the token
    that ended the sequence before. So cutting a document loses none of its tokens.
    """

    def __init__(self, max_tokens: int, start_ids: list[int], write: Callable[[list[np.ndarray]], None]) -> None:
        self._max_tokens, self._start_ids, self._write = max_tokens, start_ids, write
        self._open = list(start_ids)
        self._waiting: list[np.ndarray] = []
        self._waiting_tokens = 0

    def extend(self, ids: list[int]) -> None:
        tokens, at, lead = self._open + ids, 0, list[int]()
        while len(lead) + len(tokens) - at > self._max_tokens:
            end = at + self._max_tokens - len(lead)
            self._add(lead + tokens[at:end])
            at, lead = end, self._start_ids or tokens[end - 1 : end]
        self._open = lead + tokens[at:]

    def close_document(self) -> None:
        if len(self._open) > max(len(self._start_ids), 1):
            self._add(self._open)
        self._open = list(self._start_ids)

    def flush(self) -> None:
        """Pack the waiting sequences into rows by best fit, longest first."""
        rows: list[list[np.ndarray]] = []
        rooms: list[tuple[int, int]] = []  # (free tokens, row), in order
        for sequence in sorted(self._waiting, key=len, reverse=True):
            if (found := bisect_left(rooms, (len(sequence), 0))) < len(rooms):
                room, row = rooms.pop(found)
            else:
                room, row = self._max_tokens, len(rows)
                rows.append([])
            rows[row].append(sequence)
            insort(rooms, (room - len(sequence), row))
        for sequences in rows:
            self._write(sequences)
        self._waiting, self._waiting_tokens = [], 0

    def _add(self, sequence: list[int]) -> None:
        self._waiting.append(np.array(sequence, np.int32))
        self._waiting_tokens += len(sequence)
        if self._waiting_tokens >= _ROWS_AT_A_TIME * self._max_tokens:
            self.flush()
