"""The lines of the rollouts' and validations' files, which callbacks see too."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from framework.episodes import Episode, TokenSequence

_NO_TOKENS = TokenSequence([], *[np.zeros(0, int)] * 4)  # stands for the sequences of an episode that failed


def finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON lacks, with null."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }


class Records(Sequence[dict[str, Any]]):
    """One record per result, or per sequence of an episode. Each record is built when it is read, to save memory."""

    def __init__(self, results: Sequence[Episode | Mapping[str, Any]]) -> None:
        self._results = results

    @cached_property
    def _lines(self) -> list[tuple[Any, TokenSequence | None]]:
        return [
            (result, sequence)
            for result in self._results
            for sequence in (result.sequences or [_NO_TOKENS] if isinstance(result, Episode) else [None])
        ]

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[line] for line in range(len(self))[index]]
        result, sequence = self._lines[index]
        return finite(result if sequence is None else _record(result, sequence))


def _record(episode: Episode, sequence: TokenSequence) -> dict[str, Any]:
    record = {
        "group": episode.group,
        "episode": episode.index,
        "row": episode.prompt.row.place,
        "prompt": episode.prompt.text,
        "response": episode.shown_text,
        "prompt_ids": sequence.prompt_ids,
        "response_ids": sequence.ids_T.tolist(),
        "trained": sequence.trained_T.astype(int).tolist(),
        "score": episode.score,
        "reward": finite(episode.scored.fields | episode.scored.parts) if episode.scored else {},
        "finish_reason": episode.finish_reason,
    }
    if talk := episode.conversation:
        record |= {"messages": talk.messages, "turns": talk.turns, "end": talk.end}
    return record | ({"error": episode.failure.message} if episode.failure else {})
