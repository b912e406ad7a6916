"""What a step trains on and at which learning rate. Both follow from the step's number, counted from 1."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from framework.settings.schema import RunSettings, TrainingSettings


def learning_rate(settings: TrainingSettings, step: int, total_steps: int) -> float:
    """Return the step's learning rate: a linear warm-up, and then the scheduled decay.

    The decay would reach its floor one step after the last, so that no step is wasted at a rate of 0.
    """
    warmup_steps = settings.warmup_steps or int(settings.warmup_share * total_steps)
    if step <= warmup_steps:
        return settings.lr * step / warmup_steps
    progress = (step - 1 - warmup_steps) / (total_steps - warmup_steps)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.lr * (1 - (1 - settings.min_lr_ratio) * (1 - left[settings.lr_schedule]))


@dataclass(frozen=True)
class RowOrder:
    """The order of the training rows. Every row appears once per epoch, so an epoch's last step may be smaller."""

    rows: int
    rows_per_step: int
    shuffle: bool
    seed: int
    # A resumed run continues from here. Its earlier steps may have had a different size.
    start_step: int = 0
    start_rows: int = 0
    is_stream: bool = False  # for a Mixture, which orders its own rows and keeps numbering them across epochs

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.rows_per_step)

    def total_steps(self, run: RunSettings) -> int:
        if run.steps and not run.epochs:
            return run.steps
        epochs_left = (run.epochs or 1) - self.start_rows // self.rows
        steps_left = self._steps_to_first_end + (epochs_left - 1) * self.steps_per_epoch if epochs_left > 0 else 0
        return min(self.start_step + steps_left, run.steps or self.start_step + steps_left)

    def rows_done(self, step: int) -> int:
        """Return how many rows have been used, over all epochs, by the end of this step."""
        if (steps := step - self.start_step) < self._steps_to_first_end:
            return self.start_rows + steps * self.rows_per_step
        epochs, steps = divmod(steps - self._steps_to_first_end, self.steps_per_epoch)
        return (self.start_rows // self.rows + 1 + epochs) * self.rows + steps * self.rows_per_step

    def epoch(self, step: int) -> int:
        return self.rows_done(step - 1) // self.rows

    def rows_of(self, step: int) -> list[int]:
        if self.is_stream:
            return list(range(self.rows_done(step - 1), self.rows_done(step)))
        first = self.rows_done(step - 1) % self.rows
        order = _permutation(self.rows, self.seed, self.epoch(step)) if self.shuffle else range(self.rows)
        return [int(row) for row in order[first : first + self.rows_per_step]]

    @property
    def _steps_to_first_end(self) -> int:
        return math.ceil((self.rows - self.start_rows % self.rows) / self.rows_per_step)


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)
