"""Where a step's samples come from: the sampler now, or what it drew while the last step trained."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from framework.errors import RunError
from framework.metrics import Metrics, timed
from framework.sampling import SamplingParams
from trainer.recipes.experience import Draw, Experience, Sample, grouped, sample_metrics

log = logging.getLogger("windlass")

_SECONDS_BETWEEN_LOOKS = 0.2

Draws = tuple[Draw, Draw | None]  # the second is ReMax's greedy one


class Supply:
    """Samples that were drawn ahead are in no checkpoint. A resumed run draws them again, from the same rows."""

    def __init__(self, experience: Experience, params: SamplingParams) -> None:
        self._experience, self._roles, self._stop = experience, experience.roles, experience.stop
        self._params, self._settings = params, experience.settings
        self._thread = ThreadPoolExecutor(1)
        self._ahead: Future[Draws] | None = None

    def take(
        self, step: int, rows: list[int], next_rows: list[int] | None, metrics: Metrics
    ) -> tuple[list[Sample], list[Sample]]:
        """All the step's scored samples, and those to train on."""
        metrics["training/staleness"] = int(self._ahead is not None)
        drawing = self._ahead.result if self._ahead else self._drawing(step, rows)
        if self._ahead is None:
            self.update_sampler(metrics)
        with timed(metrics, "gen"), self._stop.abandonable():
            draws = drawing()
        self._ahead = None
        self.update_sampler(metrics)
        refills = self._settings.algorithm.refill_rounds > 0
        if not refills:
            self._draw_ahead(step + 1, next_rows)
        samples = kept = self._scored(draws, metrics)
        metrics |= sample_metrics(samples)  # of the step's own rows, which no filter has picked
        if refills:
            samples, kept = self._refilled(step, rows, samples, metrics)
            self._draw_ahead(step + 1, next_rows)
        metrics["perf/samples"] = len(samples)
        metrics["perf/total_num_tokens"] = sum(len(s.prompt.ids) + len(s.completion.tokens) for s in samples)
        return samples, kept

    def update_sampler(self, metrics: Metrics) -> None:
        """Waits until it is idle."""
        if self._ahead is not None:
            with self._stop.abandonable():
                self._ahead.result()
        with timed(metrics, "update_weights"):
            self._roles.rollout.follow(self._roles.actor)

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
            self._roles.rollout.pool.abandon()
        self._thread.shutdown()

    def _draw_ahead(self, step: int, rows: list[int] | None) -> None:
        if rows and self._settings.rollout.max_staleness:
            self._ahead = self._thread.submit(self._drawing(step, rows))

    def _drawing(self, step: int, rows: list[int]) -> Callable[[], Draws]:
        prompts, draw = {row: self._experience.inputs.train[row] for row in rows}, self._experience.draw
        greedy = replace(self._params, temperature=0.0) if self._settings.algorithm.advantage == "remax" else None
        count = self._settings.rollout.samples_per_prompt
        return lambda: (draw(prompts, count, self._params, step), draw(prompts, 1, greedy, step) if greedy else None)

    def _scored(self, draws: Draws, metrics: Metrics) -> list[Sample]:
        counts = {"perf/sampling_s": sum(draw.seconds for draw in draws if draw)}
        with timed(metrics, "reward"):
            samples, found = self._experience.score(draws[0])
            if draws[1] is not None:
                greedy = [sample.score for sample in self._experience.score(draws[1])[0]]
                samples = [
                    replace(s, greedy_score=greedy[s.group], scored=None if greedy[s.group] is None else s.scored)
                    for s in samples
                ]
        metrics |= {name: metrics.get(name, 0) + value for name, value in (found | counts).items()}
        return samples

    def _refilled(
        self, step: int, rows: list[int], samples: list[Sample], metrics: Metrics
    ) -> tuple[list[Sample], list[Sample]]:
        """DAPO's dynamic sampling. The further rows are picked at random, and keep their own turn in the epoch."""
        kept, rounds = self._telling(samples), 0
        count = len(self._experience.inputs.train)
        first = rows[0] // count * count  # with data.weights, the rows' numbers go on through the epochs
        shuffled = first + np.random.default_rng([self._settings.run.seed, step, 1]).permutation(count)
        spare = shuffled[~np.isin(shuffled, rows)]
        while len(kept) < len(rows) and rounds < self._settings.algorithm.refill_rounds and len(spare):
            more, spare = np.split(spare, [2 * (len(rows) - len(kept))])
            with timed(metrics, "gen"), self._stop.abandonable():
                draws = self._drawing(step, more.tolist())()
            fresh = [replace(s, group=samples[-1].group + 1 + s.group) for s in self._scored(draws, metrics)]
            samples, kept, rounds = samples + fresh, kept + self._telling(fresh), rounds + 1
        metrics["training/filter_groups/rounds"] = rounds
        metrics["training/filter_groups/evicted_samples"] = len(samples) - sum(map(len, kept))
        metrics["training/filter_groups/discarded_surplus_samples"] = sum(map(len, kept[len(rows) :]))
        if len(kept) < len(rows):
            log.warning(
                "Step %d trains on %d of %d groups. In the rest all samples scored alike.", step, len(kept), len(rows)
            )
        return samples, [sample for group in kept[: len(rows)] for sample in group]

    def _telling(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """The groups whose samples differ."""
        name = self._settings.algorithm.refill_by

        def value(sample: Sample) -> float | str:
            score = sample.scored
            assert score is not None
            known: dict[str, float | str] = {
                "acc": score.before_penalty,
                "score": score.before_penalty,
                "reward": score.total,
            }
            if name not in (known := known | score.parts | score.fields):
                raise RunError(f"algorithm.refill_by={name}: the reward gave only {', '.join(known)}.")
            return known[name]

        return [group for group in grouped(samples) if len(set(map(value, group))) > 1]
