"""The training and validation data of a recipe: read, held out, tokenised and checked."""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from framework.data.chat import Chat
from framework.data.corpus import open_corpus
from framework.data.examples import Example
from framework.data.files import Files
from framework.data.limits import Limit, within
from framework.data.prompts import encode_prompts
from framework.data.responses import ResponseEncoder
from framework.data.rows import Row, files_of, is_held_out, read_rows
from framework.errors import InputError
from framework.rewards.builtin import BUILT_IN
from framework.rewards.classifier import pad_id_for
from framework.settings import RewardSettings, Settings
from framework.sources import ModelSource

log = logging.getLogger("windlass")

_TRAIN, _VAL = "data.train_files", "data.val_files"
_ROWS_AT_A_TIME = 256
_SECONDS_BETWEEN_REPORTS = 5.0


class Splits(NamedTuple):
    """A row is a Prompt in the online recipes, and a list of Examples in the others."""

    train: Sequence[Any]
    val: Sequence[Any]


@dataclass(frozen=True)
class Readers:
    """The models that will read the token ids."""

    chat: Chat
    end_ids: frozenset[int]
    policy: ModelSource
    others: list[ModelSource]  # which only training needs


class DataReader:
    """Reads the rows at once, so that a broken file is named before any model is fetched."""

    def __init__(self, settings: Settings, *, trains: bool) -> None:
        self._settings, self._trains, data = settings, trains, settings.data
        objective = settings.algorithm.objective
        keys = [_TRAIN] * (trains or not data.val_files) + [_VAL] * bool(data.val_files)
        self.files = {key: files_of(key, data, are_documents=objective == "pretrain") for key in keys}
        self._rows: dict[str, list[Row]] = {}
        for key, files in self.files.items() if objective != "pretrain" else ():
            self._rows[key] = list(read_rows(files, objective))
            if settings.algorithm.is_online and not settings.reward.is_by_source:
                require_answers(self._rows[key], settings.reward)

    @property
    def rows(self) -> list[Row]:
        """Until they are encoded."""
        return [row for rows in self._rows.values() for row in rows]

    def encode(self, readers: Readers) -> Splits:
        data, found = self._settings.data, {}
        for key, files in self.files.items():
            found[key] = self._encode(files, readers)
            for columns, count in files.tally.layouts.items():
                log.info("%s: %d row(s) in %d file(s), read from %s", key, count["rows"], len(files.names), columns)
            for line in files.tally.lines():
                log.warning("%s", line)
            if not any(found[key]):
                raise InputError(" ".join([f"{key}: no row is left.", *files.tally.lines()]))
        train, val = found.get(_TRAIN, Splits([], []))
        if data.val_share and not (val and (train or not self._trains)):
            raise InputError(
                f"data.val_share={data.val_share} holds out {len(val)} rows and leaves {len(train)}. "
                "Rows that begin with the same prompt go together. Change the share, or give data.val_files."
            )
        return Splits(train if self._trains else [], found[_VAL].train if _VAL in found else val)

    def _encode(self, files: Files, readers: Readers) -> Splits:
        """What is kept, and what is held out."""
        data, objective = self._settings.data, self._settings.algorithm.objective
        share = data.val_share if files.key == _TRAIN else 0.0
        if objective == "pretrain":
            corpus = open_corpus(files, readers.chat.tokenizer, self._offline_limit(readers).tokens, share)
            files.tally = corpus.tally
            _require_known_id(corpus.largest_id, files.key, readers.policy)
            return Splits(corpus.kept, corpus.held_out)
        kept, held_out = list[Row](), list[Row]()
        for row in self._rows.pop(files.key):
            (held_out if is_held_out(row.opening, share) else kept).append(row)
        if files.key == _TRAIN and not self._trains:
            kept = []
        if objective != "rl":
            return Splits(self._examples(kept, files, readers), self._examples(held_out, files, readers))
        return Splits(
            self._prompts(kept, files, readers, files.key == _VAL), self._prompts(held_out, files, readers, True)
        )

    def _prompts(self, rows: list[Row], files: Files, readers: Readers, validates: bool) -> list[Any]:
        settings = self._settings
        group, new_tokens = "rollout", settings.rollout.max_new_tokens
        if validates and settings.val.max_new_tokens:
            group, new_tokens = "val", settings.val.max_new_tokens
        limits = [Limit(settings.data.max_prompt_tokens, "data.max_prompt_tokens")]
        for source in [readers.policy, *(() if validates else readers.others)] if rows else ():
            if context := source.context_tokens():
                room = f"{source} has a context of {context} tokens, and {group}.max_new_tokens takes {new_tokens}"
                if new_tokens >= context:
                    raise InputError(f"{room}, which leaves none for a prompt.")
                limits.append(Limit(context - new_tokens, room))
        prompts = encode_prompts(readers.chat, rows, files.tally)
        prompts = within(readers.chat.tokenizer, prompts, min(limits), settings.data.long_prompts, files.tally)
        if highest := max(prompts, key=lambda prompt: max(prompt.ids), default=None):
            _require_known_id(max(highest.ids), highest.row.place, readers.policy)
        return prompts

    def _examples(self, rows: list[Row], files: Files, readers: Readers) -> list[list[Example]]:
        scores_texts = self._settings.algorithm.objective == "reward_model"
        pad_id = pad_id_for(readers.policy, readers.chat.tokenizer) if scores_texts else None
        limit, when_long = self._offline_limit(readers), self._settings.data.long_rows
        encoder = ResponseEncoder(readers.chat, readers.end_ids, limit, when_long, scores_texts, pad_id)
        examples: list[Example] = []
        reported = time.monotonic()
        for first in range(0, len(rows), _ROWS_AT_A_TIME):
            examples += encoder.encode(rows[first : first + _ROWS_AT_A_TIME], files.tally)
            if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                reported = time.monotonic()
                log.info("Tokenising %s: %d of %d rows", files.key, first, len(rows))
        if highest := max(examples, key=_largest_id, default=None):
            _require_known_id(_largest_id(highest), highest.place, readers.policy)
        return [[example] for example in examples]

    def _offline_limit(self, readers: Readers) -> Limit:
        contexts = [(source.context_tokens(), source) for source in (readers.policy, *readers.others)]
        limits = [Limit(tokens, f"the context of {source}") for tokens, source in contexts if tokens]
        if readers.policy.is_classifier() and not self._trains:
            limits.append(Limit(readers.chat.tokenizer.model_max_length, f"the limit of {readers.policy}"))
        return min([Limit(self._settings.data.max_tokens, "data.max_tokens"), *limits])


def require_answers(rows: Sequence[Row], reward: RewardSettings) -> None:
    """Try each built-in on each row now, so that a row it can't score doesn't end the run hours in."""
    for name, term in reward.terms.items():
        for row in rows if term.function in BUILT_IN else ():
            info = {"finish_reason": "eos", "response_tokens": 1}
            try:
                BUILT_IN[term.function](row.data_source, "", row.answer, info, **term.kwargs)
            except (ValueError, TypeError, ArithmeticError, re.error) as error:
                what = f"{reward.key_of(name)}={term.function} cannot score it"
                raise InputError(
                    f"{row.place}: {'There is no reward' if reward.is_by_source else what}: {error}"
                ) from None


def _largest_id(example: Example) -> int:
    return max(int(ids.max()) for ids in (example.prompt_ids, *example.responses))


def _require_known_id(largest: int, place: str, policy: ModelSource) -> None:
    if largest >= (size := policy.vocabulary_size()):
        raise InputError(f"{place}: it has token id {largest}, and {policy} embeds only {size}.")
