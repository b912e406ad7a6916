"""An episode's calls to the model, joined into the fewest sequences that train each sampled token once."""

from dataclasses import dataclass, field

import numpy as np

from framework.episodes import TokenSequence
from framework.sampling import Completion


@dataclass
class _Chain:
    """Calls of which each has the ids of the one before as the start of its prompt."""

    ids: list[int]  # all tokens so far
    turns: list[tuple[int, Completion]] = field(default_factory=list)  # each response, after the index of its start

    def sequence(self) -> TokenSequence:
        start = self.turns[0][0]
        size = len(self.ids) - start
        trained_T, log_probs_T, versions_T = np.zeros(size, bool), np.zeros(size, np.float32), np.zeros(size, np.int32)
        for first, completion in self.turns:
            span = slice(first - start, first - start + len(completion.tokens))
            trained_T[span], log_probs_T[span] = True, completion.token_log_probs
            versions_T[span] = completion.token_versions()
        return TokenSequence(self.ids[:start], np.array(self.ids[start:], np.int32), trained_T, log_probs_T, versions_T)


class Transcript:
    def __init__(self) -> None:
        self._chains: list[_Chain] = []  # the one that grew last comes last
        self.turns = 0

    def add(self, prompt_ids: list[int], completion: Completion) -> None:
        """Record one call. It continues the longest sequence that its prompt starts with, or else forks a new one.

        Earlier responses within a fork's prompt are not trained there, since their own sequence trains them.
        """
        continued = (chain for chain in self._chains if prompt_ids[: len(chain.ids)] == chain.ids)
        chain = max(continued, key=lambda chain: len(chain.ids), default=None) or _Chain([])
        chain.ids = [*prompt_ids, *completion.ids]
        chain.turns.append((len(prompt_ids), completion))
        self._chains = [*(other for other in self._chains if other is not chain), chain]
        self.turns += 1

    def sequences(self) -> tuple[TokenSequence, ...]:
        """Return the sequences. The last one holds the episode's last turn."""
        return tuple(chain.sequence() for chain in self._chains)
