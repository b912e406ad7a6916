"""From rows with responses to examples: the ids of the whole conversation, and which of them are trained."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from framework.data.chat.render import Changes, Chat, Rendered
from framework.data.chat.specials import Spans
from framework.data.chat.turns import Turn
from framework.data.examples import Example
from framework.data.excerpts import enough_characters, without_far_turns
from framework.data.limits import Limit
from framework.data.messages import PREFILL, Messages, common_start, reasoning_of
from framework.data.readers.tally import Tally
from framework.data.rows import Row
from framework.errors import InputError

_PLACEHOLDER = 0  # appended to a scored text, since the output for a token is read at the position before it


class _Tokens(NamedTuple):
    ids: list[int]
    trained: list[bool]


@dataclass(frozen=True)
class ResponseEncoder:
    chat: Chat
    end_ids: frozenset[int]
    limit: Limit
    when_long: str
    scores_texts: bool = False  # for a reward model, which reads each text whole, as it will when it serves
    pad_id: int | None = None  # the reward model's pad token

    def encode(self, rows: Sequence[Row], tally: Tally) -> Iterator[Example]:
        if not self.chat.tokenizer.is_fast:
            raise InputError("model.path: finding a response's tokens needs a tokenizer with a tokenizer.json.")
        rendered = [(row, texts) for row in rows if (texts := self._render(row, tally))]
        if not rendered:
            return
        with_ends = self.scores_texts and not self.chat.has_template
        tokens = iter(self.chat.specials.encode([one.text for _, texts in rendered for one in texts], True, with_ends))
        for row, texts in rendered:
            sequences = [self._tokens(row, *next(tokens), one.turns, len(one.text)) for one in texts]
            if (example := self._example(row, sequences, tally)) is not None:
                yield example

    def _render(self, row: Row, tally: Tally) -> list[Rendered]:
        """Return the whole text and the turns to train for each response, or nothing if the row is dropped."""
        if not any(_said(response).strip() for response in row.responses):
            tally.drop("the assistant says nothing", row.place)
            return []
        if self.when_long == "truncate":
            kept = [r if isinstance(r, str) else without_far_turns(r, self.limit.tokens) for r in row.responses]
            row = replace(row, responses=tuple(kept))
        texts = self.chat.responses(row, changes := Changes(), as_served=self.scores_texts)
        tally.change_in(changes, row.place)
        if not all(one.turns for one in texts):
            tally.drop("a response has no assistant's turn to train", row.place)
            return []
        return [self._start_of(one) for one in texts]

    def _start_of(self, whole: Rendered) -> Rendered:
        """Leave out of a very long text what lies far beyond the limit, so that it is not tokenised."""
        size = enough_characters(self.chat.tokenizer, whole.text, self.limit.tokens)
        if size == len(whole.text):
            return whole
        turns = [Turn(*(min(place, size) for place in turn)) for turn in whole.turns if turn.start < size]
        return Rendered(whole.text[:size], turns)

    def _tokens(self, row: Row, ids: list[int], spans: Spans, turns: list[Turn], size: int) -> _Tokens:
        """Mark the tokens to train, which are those that hold any character of a trained turn."""
        ends = np.maximum.accumulate([end for _, end in spans]).tolist()  # an added token spans (0, 0)
        trained = [False] * len(ids)
        for turn in turns:
            first, after = bisect_right(ends, turn.start), bisect_left(ends, turn.end) + 1
            while after < len(ids) and spans[after][0] < turn.end and spans[after][1]:  # a character of several tokens
                after += 1
            # Plain text may bring its own end token.
            nearby = range(min(after, len(ids)) - self.chat.is_plain(row), bisect_right(ends, turn.limit))
            closer = next((index for index in nearby if ids[index] in self.end_ids), None)
            if closer is None and turn.limit == size and not self.scores_texts:
                ids, trained, closer = [*ids, self._end_id(row)], [*trained, False], len(ids)
            last = min(max(after, bisect_left(ends, turn.closed) + 1), len(ids)) if closer is None else closer + 1
            trained[first:last] = [True] * (last - first)
        start = self.chat.missing_start(row, ids)
        # A text whose turns all lie beyond the limit keeps its full length, so that it is dropped as too long.
        length = len(ids) if self.scores_texts or not any(trained) else len(ids) - _first(trained[::-1])
        return _Tokens(start + ids[:length], [False] * len(start) + trained[:length])

    def _end_id(self, row: Row) -> int:
        if (end_id := self.chat.tokenizer.eos_token_id) is None:
            raise InputError(f"{row.place}: neither the chat template nor the tokenizer has a token to end it with.")
        return end_id

    def _example(self, row: Row, sequences: list[_Tokens], tally: Tally) -> Example | None:
        limit, longest = self.limit.tokens, max(len(sequence.ids) for sequence in sequences)
        if longest > limit and self.when_long == "error":
            raise InputError(
                f"{row.place} has {longest} tokens or more, which is over {self.limit}. "
                "Change the limit, or set data.long_rows=truncate or drop."
            )
        texts = [self._without_padding(sequence.ids[:limit]) for sequence in sequences]
        shared = max(min(common_start(texts[0], texts[-1]), *(_first(s.trained) for s in sequences)), 1)
        masks = [s.trained[shared : len(text)] for s, text in zip(sequences, texts, strict=True)]
        is_pair = len(texts) == 2
        if longest > limit and self.when_long == "drop":
            tally.drop(f"it is over {self.limit}", row.place)
        elif is_pair and sequences[0].ids == sequences[1].ids:
            tally.drop("the chosen and the rejected response are the same", row.place)
        elif (is_pair and texts[0] == texts[1]) or not (self.scores_texts or all(map(any, masks))):
            tally.drop(f"nothing is left to train on within {self.limit}", row.place)
        else:
            if longest > limit:
                tally.change(f"the end is cut to leave {self.limit}", row.place)
            responses = [text[shared:] for text in texts]
            if self.scores_texts:
                masks = [[False] * len(response) + [True] for response in responses]
                responses = [[*response, _PLACEHOLDER] for response in responses]
            characters = [len(_said(response)) for response in row.responses]
            return Example(
                row.place,
                np.array(texts[0][:shared], np.int32),
                tuple(np.array(response, np.int32) for response in responses),
                tuple(np.array(mask, bool) for mask in masks),
                (1 + np.sign(characters[0] - characters[1]).item()) / 2 if is_pair else None,
            )
        return None

    def _without_padding(self, ids: list[int]) -> list[int]:
        """Strip trailing pad tokens, which may be end tokens, since transformers reads the score before them."""
        return ids[: max(len(ids) - _first([token != self.pad_id for token in reversed(ids)]), 1)]


def _first(flags: list[bool]) -> int:
    return flags.index(True) if True in flags else len(flags)


def _said(response: str | Messages) -> str:
    if isinstance(response, str):
        return response
    own = (message for message in response if message["role"] == "assistant")
    return "".join(reasoning_of(m) + m["content"][m.get(PREFILL, 0) :] + str(m.get("tool_calls", "")) for m in own)
