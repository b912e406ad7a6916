"""DAPO's dynamic sampling (Yu et al. 2025): a group whose episodes all score the same is replaced by another row's."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from framework.episodes import Episode, scored_groups
from framework.errors import RunError
from framework.metrics import Metrics
from framework.settings.schema import AlgorithmSettings

log = logging.getLogger("windlass")


@dataclass(frozen=True, kw_only=True)
class DynamicSampling:
    settings: AlgorithmSettings
    run_seed: int
    row_count: int  # the number of training rows

    def refill(
        self,
        step: int,
        rows: list[int],
        episodes: list[Episode],
        play: Callable[[list[int]], list[Episode]],
        metrics: Metrics,
    ) -> tuple[list[Episode], list[list[Episode]]]:
        """Return all episodes that were sampled, and the groups to train on. `play` samples and scores further rows.

        The further rows are picked at random, and keep their own turn in the epoch.
        """
        kept, rounds = self._differing(episodes), 0
        first = rows[0] // self.row_count * self.row_count  # with data.weights, rows' numbers go on through the epochs
        shuffled = first + np.random.default_rng([self.run_seed, step, 1]).permutation(self.row_count)
        spare = shuffled[~np.isin(shuffled, rows)]
        while len(kept) < len(rows) and rounds < self.settings.refill_rounds and len(spare):
            more, spare = np.split(spare, [2 * (len(rows) - len(kept))])
            fresh = [replace(one, group=episodes[-1].group + 1 + one.group) for one in play(more.tolist())]
            episodes, kept, rounds = episodes + fresh, kept + self._differing(fresh), rounds + 1
        metrics["training/filter_groups/rounds"] = rounds
        metrics["training/filter_groups/evicted_samples"] = len(episodes) - sum(map(len, kept))
        metrics["training/filter_groups/discarded_surplus_samples"] = sum(map(len, kept[len(rows) :]))
        if len(kept) < len(rows):
            log.warning(
                "Step %d trains on %d of %d groups. In the rest all samples scored alike.", step, len(kept), len(rows)
            )
        return episodes, kept[: len(rows)]

    def _differing(self, episodes: Sequence[Episode]) -> list[list[Episode]]:
        return [group for group in scored_groups(episodes) if len(set(map(self._value, group))) > 1]

    def _value(self, episode: Episode) -> float | str:
        name, score = self.settings.refill_by, episode.scored
        assert score is not None
        known: dict[str, float | str] = {"acc": score.before_penalty, "score": score.before_penalty}
        known = known | {"reward": score.total} | score.parts | score.fields
        if name not in known:
            raise RunError(f"algorithm.refill_by={name}: the reward gave only {', '.join(known)}.")
        return known[name]
