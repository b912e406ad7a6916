"""The training and validation data of a recipe: read, held out, tokenised and checked."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from framework.agents.offer import Offer
from framework.agents.prompts import encode_agent_prompts
from framework.data.cache.keys import template_key, tokenizer_key
from framework.data.cache.stored_rows import Check, Encode, StoredRows, add_tally, open_rows, open_tokens
from framework.data.chat.render import Chat
from framework.data.corpus import open_corpus
from framework.data.examples import Example
from framework.data.limits import Limit, within
from framework.data.mixing import Joined, Mixture, Selected, candidates, quotas
from framework.data.prompts import Prompt, encode_prompts
from framework.data.readers.files import Files
from framework.data.readers.hub import pin
from framework.data.readers.tally import Tally
from framework.data.responses import ResponseEncoder
from framework.data.rows import Row, files_of
from framework.errors import InputError
from framework.models.sources import ModelSource
from framework.rewards.builtin import BUILT_IN
from framework.rewards.classifier import pad_id_for, template_kwargs
from framework.rewards.code_tests import read_tests
from framework.settings.schema import RewardSettings, Settings

log = logging.getLogger("windlass")

_TRAIN, _VAL = "data.train_files", "data.val_files"


class Splits(NamedTuple):
    """The training and validation rows.

    A row is a Prompt in the online recipes, and a list of Examples in the others.
    """

    train: Joined
    val: Joined


@dataclass(frozen=True)
class Readers:
    """The models that will read the token ids."""

    chat: Chat
    end_ids: frozenset[int]
    policy: ModelSource
    others: list[ModelSource]  # the models that read only training rows
    offer: Offer | None = None  # what an agent adds to the prompts


class _Entry(NamedTuple):
    """One of the entries that data.weights mixes, or else all the files of a setting."""

    files: Files
    stored: StoredRows | None  # None for documents, which are packed as they are read


class DataReader:
    """The run's data. Its rows are read at once, so that a broken file is named before any model is fetched."""

    def __init__(
        self, settings: Settings, *, trains: bool, scores: bool = False, commits: dict[str, str] | None = None
    ) -> None:
        """Read and check the rows. If `scores` is set, a row that no reward can score is refused.

        `commits` pins each Hub data set to the commit that an earlier start of the run read.
        """
        self._settings, self._trains = settings, trains
        data, self.commits = pin(settings.data, commits)
        objective, reward = settings.algorithm.objective, settings.reward
        keys = [_TRAIN] * (trains or not data.val_files) + [_VAL] * bool(data.val_files)
        self.files = {key: files_of(key, data, are_documents=objective == "pretrain") for key in keys}
        check = None
        if settings.algorithm.is_online and ((scores and settings.scores_by_source) or not reward.is_by_source):
            checked = (*BUILT_IN, "code")
            built_in = [[term.function, term.kwargs] for term in reward.terms.values() if term.function in checked]
            check = Check(partial(require_answer, reward=reward), built_in) if built_in else None
        agent = settings.agent
        layout = "episodes" if agent.environment or agent.program else "tools" if agent.tools else objective
        self.columns = set[str]()  # the names of all columns in the data files
        self._entries: dict[str, list[_Entry]] = {key: [] for key in keys}
        for key, files in self.files.items():
            is_mixed = key == _TRAIN and data.weights
            for own in [replace(files, given=(name,)) for name in files.given] if is_mixed else [files]:
                stored = None if objective == "pretrain" else open_rows(own, layout, self._share(key), check)
                self._entries[key].append(_Entry(own, stored))
                if stored:
                    add_tally(files.tally, stored.tally)
                    self.columns |= stored.columns

    def encode(self, readers: Readers) -> Splits:
        data, found = self._settings.data, {}
        encode = self._documents if self._settings.algorithm.objective == "pretrain" else self._rows
        for key, files in self.files.items():
            found[key] = Splits(*map(Joined, encode(key, readers)))
            for columns, count in files.tally.layouts.items():
                log.info(
                    "%s: %d row(s) in %d file(s), read from %s",
                    key,
                    count["rows"],
                    len(files.names),
                    columns.strip() or "no column",
                )
            for line in files.tally.lines():
                log.warning("%s", line)
            if not any(found[key]) and (self._trains or key == _VAL):
                raise InputError(" ".join([f"{key}: no row is left.", *files.tally.lines()]))
        train, val = found[_TRAIN].train if self._trains else Joined([]), found[_VAL if data.val_files else _TRAIN].val
        if data.val_share and not (val and (train or not self._trains)):
            raise InputError(
                f"data.val_share={data.val_share} holds out {len(val)} rows and leaves {len(train)}. "
                "Rows that begin with the same prompt go together. Change the share, or give data.val_files."
            )
        return Splits(self._mixed(train) if data.weights and self._trains else train, val)

    def _share(self, key: str) -> float:
        return self._settings.data.val_share if key == _TRAIN else 0.0

    def _mixed(self, train: Joined) -> Mixture:
        data = self._settings.data
        for name, rows in zip(data.train_files, train.entries, strict=True):
            if not rows:
                raise InputError(f"data.weights gives {name} a share, but none of its rows is left to train on.")
        return Mixture(train.entries, data.weights, self._settings.run.seed if data.shuffle else None)

    def _capped(self, numbers: list[np.ndarray], *, validates: bool) -> list[tuple[np.ndarray, int]]:
        """Return each entry's candidate rows, in the order in which they are tried, and how many of them to keep."""
        data, sizes = self._settings.data, list(map(len, numbers))
        name, weights = ("max_val_rows", ()) if validates else ("max_rows", data.weights)
        wanted = quotas(sizes, getattr(data, name), weights)
        if wanted != sizes:
            log.info("data.%s takes %d of %d rows.", name, sum(wanted), sum(sizes))
        return [(candidates(own, count, data.shuffle), count) for own, count in zip(numbers, wanted, strict=True)]

    def _documents(self, key: str, readers: Readers) -> Iterator[list[Sequence[Any]]]:
        """Yield the entries' training rows, and then their validation rows."""
        corpora, max_tokens = [], self._offline_limit(readers).tokens
        for entry in self._entries[key]:
            corpora.append(corpus := open_corpus(entry.files, readers.chat.tokenizer, max_tokens, self._share(key)))
            add_tally(self.files[key].tally, corpus.tally)
            _require_known_id(corpus.largest_id, key, readers.policy)
        kept, held_out = [corpus.kept for corpus in corpora], [corpus.held_out for corpus in corpora]
        for validates, entries in enumerate(([], kept) if key == _VAL else (kept if self._trains else [], held_out)):
            capped = self._capped([np.arange(len(rows)) for rows in entries], validates=bool(validates))
            yield [
                rows if wanted == len(rows) else Selected(rows, numbers[:wanted])
                for rows, (numbers, wanted) in zip(entries, capped, strict=True)
            ]

    def _rows(self, key: str, readers: Readers) -> Iterator[list[Sequence[Any]]]:
        """Yield the entries' training rows, and then their validation rows."""
        entries = [(files, stored) for files, stored in self._entries.pop(key) if stored]
        tokenizer, arguments = readers.chat.tokenizer, template_kwargs(self._settings, readers.policy)
        chat_key = [tokenizer_key(tokenizer), template_key(tokenizer.chat_template), arguments]
        for validates in (False, True):
            found: list[Sequence[Any]] = [()] * len(entries)
            are_val = [stored.rows.columns["is_held_out"] | (key == _VAL) for _, stored in entries]
            numbers = [np.flatnonzero(is_val == validates) for is_val in are_val] if validates or self._trains else []
            for index, (own, wanted) in enumerate(self._capped(numbers, validates=validates)):
                if wanted:
                    encode, encoder_key = self._encoder(readers, validates)
                    tokens = open_tokens(*entries[index], own, wanted, encode, [chat_key, encoder_key])
                    add_tally(self.files[key].tally, tokens.tally)
                    _require_known_id(tokens.largest_id, tokens.place_of_largest, readers.policy)
                    found[index] = tokens.rows
            yield found

    def _encoder(self, readers: Readers, validates: bool) -> tuple[Encode, list[Any]]:
        """Return the function that tokenises rows, and what the cache key needs besides chat and data settings."""
        chat, data, objective = readers.chat, self._settings.data, self._settings.algorithm.objective
        limit = self._prompt_limit(readers, validates) if objective == "rl" else self._offline_limit(readers)
        scores_texts = objective == "reward_model"
        pad_id = pad_id_for(readers.policy, chat.tokenizer) if scores_texts else None

        def prompts(chunks: Iterable[list[Row]], tally: Tally) -> Iterator[Prompt]:
            encode: Any = partial(encode_agent_prompts, readers.offer) if readers.offer else encode_prompts
            encoded = (prompt for rows in chunks for prompt in encode(chat, rows, tally, limit.tokens))
            return within(chat.tokenizer, encoded, limit, data.long_prompts, tally)

        def examples(chunks: Iterable[list[Row]], tally: Tally) -> Iterator[Example]:
            encoder = ResponseEncoder(chat, readers.end_ids, limit, data.long_rows, scores_texts, pad_id)
            return (example for rows in chunks for example in encoder.encode(rows, tally))

        key = [objective, limit, sorted(readers.end_ids), pad_id, readers.offer]
        return prompts if objective == "rl" else examples, key

    def _prompt_limit(self, readers: Readers, validates: bool) -> Limit:
        settings = self._settings
        group, new_tokens = "rollout", settings.rollout.max_new_tokens
        if validates and settings.val.max_new_tokens:
            group, new_tokens = "val", settings.val.max_new_tokens
        limits = [Limit(settings.data.max_prompt_tokens, "data.max_prompt_tokens")]
        for source in [readers.policy, *(() if validates else readers.others)]:
            if context := source.context_tokens():
                room = f"{source} has a context of {context} tokens, and {group}.max_new_tokens takes {new_tokens}"
                if new_tokens >= context:
                    raise InputError(f"{room}, which leaves none for a prompt.")
                limits.append(Limit(context - new_tokens, room))
        return min(limits)

    def _offline_limit(self, readers: Readers) -> Limit:
        contexts = [(source.context_tokens(), source) for source in (readers.policy, *readers.others)]
        limits = [Limit(tokens, f"the context of {source}") for tokens, source in contexts if tokens]
        if readers.policy.is_classifier() and not self._trains:
            limits.append(Limit(readers.chat.tokenizer.model_max_length, f"the limit of {readers.policy}"))
        return min([Limit(self._settings.data.max_tokens, "data.max_tokens"), *limits])


def require_answer(row: Row, reward: RewardSettings) -> None:
    """Try each built-in reward on the row now, so that a row which it can't score doesn't end the run hours later."""
    for name, term in reward.terms.items():
        try:
            if term.function == "code":
                read_tests(row.answer, row.extra_info)
            elif term.function in BUILT_IN:
                info = {"finish_reason": "eos", "response_tokens": 1}
                BUILT_IN[term.function](row.data_source, "", row.answer, info, **term.kwargs)
        except (ValueError, TypeError, ArithmeticError, re.error) as error:
            what = f"{reward.key_of(name)}={term.function} cannot score it"
            raise InputError(f"{row.place}: {'There is no reward' if reward.is_by_source else what}: {error}") from None


def _require_known_id(largest: int, place: str, policy: ModelSource) -> None:
    if largest >= (size := policy.vocabulary_size()):
        raise InputError(f"{place}: it has token id {largest}, and {policy} embeds only {size}.")
