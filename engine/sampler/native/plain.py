"""Decoding with the model's own attention and cache, for a model that the fast path declines."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Any

from torch import Tensor

from engine.progress import note_progress
from engine.sampler.interface import ADVANCE_TOKENS
from engine.sampler.native.cache import longs
from engine.sampler.tokens import Response, choose_for

# A model returns its cache under the name by which it takes it. One that returns none computes all tokens each time.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class PlainDecoding:
    """Decodes one prompt's samples together, so nothing is padded. Tokens are chosen just as on the fast path."""

    def __init__(self, model: Any, most_running: int, count: Callable[[Response, range, bool], None]) -> None:
        self._model, self._most_running, self._count = model, most_running, count
        arguments = inspect.signature(model.forward).parameters
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in arguments else {})
        self._takes_positions = "position_ids" in arguments
        self._waiting: OrderedDict[int, Response] = OrderedDict()
        self._running: dict[int, Response] = {}
        self._rows: list[Response] = []  # finished responses keep their rows until all have finished
        self._tokens: list[list[int]] = []  # by row
        self._cache: dict[str, Any] = {}

    @property
    def running(self) -> int:
        return len(self._rows)

    def add(self, key: int, response: Response) -> None:
        self._waiting[key] = response

    def remove(self, key: int) -> None:
        self._waiting.pop(key, None)
        self._running.pop(key, None)

    def note_new_weights(self) -> None:
        """Do nothing, since no response ever gets another's cache."""

    def advance(self, version: int) -> list[int]:
        """Decode a few tokens, and return the keys of the responses that have ended."""
        ended = []
        for _ in range(ADVANCE_TOKENS):
            if not self._running:
                self._admit()
            if not self._running:
                break
            self._decode(version)
            for key in [key for key, response in self._running.items() if response.completion]:
                del self._running[key]
                ended.append(key)
        return ended

    def _admit(self) -> None:
        def is_like_first(item: tuple[int, Response]) -> bool:
            first = next(iter(self._waiting.values()))
            return (item[1].length, item[1].request.prompt_ids) == (first.length, first.request.prompt_ids)

        self._running = dict(takewhile(is_like_first, islice(self._waiting.items(), self._most_running)))
        for key in self._running:
            del self._waiting[key]
        self._rows, self._cache = list(self._running.values()), {}
        self._tokens = [response.tokens() for response in self._rows]

    def _decode(self, version: int) -> None:
        length, live = len(self._tokens[0]), set(self._running.values())
        first = length - 1 if self._cache else 0
        inputs = {"input_ids": self._longs([row[first:] for row in self._tokens])}
        if self._takes_positions:  # some models, such as Bamba, count from 0 whatever their cache holds
            inputs["position_ids"] = self._longs([range(first, length)] * len(self._tokens))
        output = self._model(**inputs, **self._cache, **self._options)
        self._cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        seeds_B, index_B = self._longs([(response.request.seed, len(response.ids)) for response in self._rows]).T
        tokens, log_probs = (
            column.tolist() for column in choose_for(self._rows, output.logits[:, -1], seeds_B, index_B)
        )
        for response, row, token, log_prob in zip(self._rows, self._tokens, tokens, log_probs, strict=True):
            row.append(token)
            if response in live:
                self._count(response, range(first, length - 1), False)
                self._count(response, range(length - 1, length), True)
                response.extend([token], [log_prob], version)
        note_progress()

    def _longs(self, values: list[Any]) -> Tensor:
        return longs(values, self._model.device)
