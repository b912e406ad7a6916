"""From rows with responses to examples: the ids of the whole conversation, and which of them are trained."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framework.data.chat import Chat, Turn, common_start
from framework.data.examples import Example
from framework.data.messages import Messages
from framework.data.limits import Limit
from framework.data.rows import Row
from framework.data.tally import Tally
from framework.errors import InputError

_PLACEHOLDER = 0  # follows a text that is scored: the position before a token is the one that is read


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
    pad_id: int | None = None  # of the reward model

    def encode(self, rows: Sequence[Row], tally: Tally) -> Iterator[Example]:
        if not self.chat.tokenizer.is_fast:
            raise InputError("model.path: finding a response's tokens needs a tokenizer with a tokenizer.json.")
        rendered = [(row, texts) for row in rows if (texts := self._render(row, tally))]
        if not rendered:
            return
        encoded = self.chat.tokenizer(
            [text for _, texts in rendered for text, _ in texts],
            add_special_tokens=self.scores_texts and not self.chat.has_template,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        tokens = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        for row, texts in rendered:
            sequences = [self._tokens(row, *next(tokens), turns, len(text)) for text, turns in texts]
            if (example := self._example(row, sequences, tally)) is not None:
                yield example

    def _render(self, row: Row, tally: Tally) -> list[tuple[str, list[Turn]]]:
        """For each response, the whole text and the turns to train. Nothing, if the row is dropped."""
        if not any(_said(response).strip() for response in row.responses):
            tally.drop("the assistant says nothing", row.place)
            return []
        if self.chat.has_template:
            prompt, *responses = self.chat.conversations(row, tally)
            texts = [self.chat.turns(row, prompt, response) for response in responses]
        else:
            start = self.chat.plain(row)
            wholes = [f"{start}{response}" for response in row.responses]
            texts = [(text, [Turn(len(start), len(text), len(text), len(text))]) for text in wholes]
        if not all(turns for _, turns in texts):
            tally.drop("a response has no assistant's turn to train", row.place)
            return []
        return texts

    def _tokens(self, row: Row, ids: list[int], spans: list[tuple[int, int]], turns: list[Turn], size: int) -> _Tokens:
        """A token that holds any character of a turn belongs to it."""
        ends = np.maximum.accumulate([end for _, end in spans]).tolist()  # an added token spans (0, 0)
        trained = [False] * len(ids)
        for turn in turns:
            first, after = bisect_right(ends, turn.start), bisect_left(ends, turn.end) + 1
            while after < len(ids) and spans[after][0] < turn.end and spans[after][1]:  # a character of several tokens
                after += 1
            # Plain text may bring its own end token.
            nearby = range(min(after, len(ids)) - (not self.chat.has_template), bisect_right(ends, turn.limit))
            closer = next((index for index in nearby if ids[index] in self.end_ids), None)
            if closer is None and turn.limit == size and not self.scores_texts:
                ids, trained, closer = [*ids, self._end_id(row)], [*trained, False], len(ids)
            elif closer is None and after in nearby and ids[after] in self.chat.special_ids:
                closer = after  # a template may end earlier turns with another token than the last
            last = min(max(after, bisect_left(ends, turn.closed) + 1), len(ids)) if closer is None else closer + 1
            trained[first:last] = [True] * (last - first)
        if self.scores_texts:
            return _Tokens(ids, trained)
        start, length = self.chat.missing_start(ids), len(ids) - _first(trained[::-1])
        return _Tokens(start + ids[:length], [False] * len(start) + trained[:length])

    def _end_id(self, row: Row) -> int:
        if (end_id := self.chat.tokenizer.eos_token_id) is None:
            raise InputError(f"{row.place}: neither the chat template nor the tokenizer has a token to end it with.")
        return end_id

    def _example(self, row: Row, sequences: list[_Tokens], tally: Tally) -> Example | None:
        limit, longest = self.limit.tokens, max(len(sequence.ids) for sequence in sequences)
        if longest > limit and self.when_long == "error":
            raise InputError(
                f"{row.place} has {longest} tokens, which is over {self.limit}. "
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
        """transformers reads a score at the last token that isn't the pad token, which may also be the end token."""
        return ids[: max(len(ids) - _first([token != self.pad_id for token in reversed(ids)]), 1)]


def _first(flags: list[bool]) -> int:
    return flags.index(True) if True in flags else len(flags)


def _said(response: str | Messages) -> str:
    if isinstance(response, str):
        return response
    return "".join(m["content"] + str(m.get("tool_calls", "")) for m in response if m["role"] == "assistant")
