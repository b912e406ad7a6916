"""The source of a step's episodes, which are sampled on demand or in the background while the previous step trains."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

from framework.data.prompts import Prompt
from framework.sampling import SamplingParams
from framework.settings.schema import RolloutSettings
from trainer.recipes.collect import Collector
from trainer.recipes.interface import Meter
from trainer.recipes.scoring import Played
from trainer.stopping import Stop

_SECONDS_BETWEEN_LOOKS = 0.2


class Rollouts(NamedTuple):
    sampled: Played
    greedy: Played | None  # one episode of each row, if the algorithm needs that as its baseline


def sampling_params(rollout: RolloutSettings, end_ids: frozenset[int]) -> SamplingParams:
    return SamplingParams(
        max_new_tokens=rollout.max_new_tokens,
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        end_ids=end_ids,
        stop=rollout.stop,
    )


class EpisodeSource:
    """Supplies each step's episodes. Those sampled ahead are in no checkpoint, so a resumed run samples them again."""

    def __init__(
        self,
        collector: Collector,
        prompts: Sequence[Prompt],
        settings: RolloutSettings,
        params: SamplingParams,
        stop: Stop,
        *,
        needs_greedy: bool,
    ) -> None:
        self._collector, self._prompts, self._settings = collector, prompts, settings
        self._params, self._stop, self._needs_greedy = params, stop, needs_greedy
        self._thread = ThreadPoolExecutor(1)
        self._ahead: Future[Rollouts] | None = None

    def take(self, step: int, rows: list[int], meter: Meter) -> Rollouts:
        """Return these rows' episodes, sampling them now unless they were sampled ahead."""
        with meter.timed("gen"), self._stop.abandonable():
            rollouts = self._ahead.result() if self._ahead else self._play(step, self._prompts_of(rows))
        self._ahead = None
        for played in filter(None, rollouts):
            meter.costs["gen"].append(played.cost)
            meter.count("perf/sampling_s", played.seconds)
        return rollouts

    def play_ahead(self, step: int, rows: list[int] | None) -> None:
        """Start on a later step's rows in the background, if `rollout.max_staleness` allows that."""
        if rows and self._settings.max_staleness and self._ahead is None:
            self._ahead = self._thread.submit(self._play, step, self._prompts_of(rows))

    def wait(self) -> None:
        """Wait until the sampler is idle. A signal abandons the wait, and the step with it."""
        if self._ahead is not None:
            with self._stop.abandonable():
                self._ahead.result()

    def wait_unless_stopped(self) -> bool:
        """Return True once the sampler is idle, or False after a signal.

        This is the wait for a step whose weights have changed: it has to be counted, so it cannot be abandoned.
        """
        while self._ahead is not None and not self._ahead.done():
            if self._stop.signal is not None:
                return False
            wait([self._ahead], _SECONDS_BETWEEN_LOOKS)
        if self._ahead is not None:
            self._ahead.result()
        return True

    def close(self) -> None:
        if self._ahead is not None and not self._ahead.done():
            self._collector.is_closed.set()
            self._collector.rollout.pool.abandon()
        self._thread.shutdown()

    def _prompts_of(self, rows: list[int]) -> dict[int, Prompt]:
        return {row: self._prompts[row] for row in rows}

    def _play(self, step: int, prompts: dict[int, Prompt]) -> Rollouts:
        collect, greedy = self._collector.collect, replace(self._params, temperature=0.0)
        sampled = collect(prompts, self._settings.samples_per_prompt, self._params, step)
        return Rollouts(sampled, collect(prompts, 1, greedy, step) if self._needs_greedy else None)
