"""Where a step's samples come from: the sampler now, or what it drew while the last step trained."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from framework.metrics import Metrics, timed
from framework.sampling import SamplingParams
from trainer.experience import Draw, Experience


class Supply:
    """Samples that were drawn ahead are in no checkpoint. A resumed run draws them again, from the same rows."""

    def __init__(self, experience: Experience, params: SamplingParams, samples_per_prompt: int) -> None:
        self._experience, self._roles, self._stop = experience, experience.roles, experience.stop
        self._params, self._count = params, samples_per_prompt
        self._thread = ThreadPoolExecutor(1)
        self._ahead: Future[Draw] | None = None

    def take(self, step: int, rows: list[int], metrics: Metrics) -> Draw:
        """Afterwards the sampler is idle, and has the actor's present weights."""
        metrics["training/staleness"] = int(self._ahead is not None)
        if self._ahead is None:
            self.update_sampler(metrics)
            with timed(metrics, "gen"), self._stop.abandonable():
                return self._drawing(step, rows)()
        with timed(metrics, "gen"), self._stop.abandonable():
            draw = self._ahead.result()
        self._ahead = None
        self.update_sampler(metrics)
        return draw

    def draw_ahead(self, step: int, rows: list[int]) -> None:
        self._ahead = self._thread.submit(self._drawing(step, rows))

    def update_sampler(self, metrics: Metrics) -> None:
        """Waits until it is idle."""
        if self._ahead is not None:
            with self._stop.abandonable():
                self._ahead.result()
        with timed(metrics, "update_weights"):
            self._roles.rollout.follow(self._roles.actor)

    def close(self) -> None:
        if self._ahead is not None and not self._ahead.done():
            self._roles.rollout.pool.abandon()
        self._thread.shutdown()

    def _drawing(self, step: int, rows: list[int]) -> Callable[[], Draw]:
        prompts = {row: self._experience.inputs.train[row] for row in rows}
        return lambda: self._experience.draw(prompts, self._count, self._params, step)
