"""What a step trains on and at which learning rate. Both follow from the step's number, counted from 1."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from framework.settings import RunSettings, TrainingSettings


def learning_rate(settings: TrainingSettings, step: int, total_steps: int) -> float:
    """A linear warm-up, then a decay that would reach its floor one step after the last: no step is wasted at 0."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (total_steps - settings.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.lr * (1 - (1 - settings.min_lr_ratio) * (1 - left[settings.lr_schedule]))


@dataclass(frozen=True)
class RowOrder:
    """Every row once per epoch. An epoch's last step takes what is left."""

    rows: int
    rows_per_step: int
    shuffle: bool
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.rows_per_step)

    def total_steps(self, run: RunSettings) -> int:
        limits = [limit for limit in (run.steps, run.epochs and run.epochs * self.steps_per_epoch) if limit]
        return min(limits, default=self.steps_per_epoch)

    def epoch(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch

    def rows_of(self, step: int) -> list[int]:
        first = (step - 1) % self.steps_per_epoch * self.rows_per_step
        order = _permutation(self.rows, self.seed, self.epoch(step)) if self.shuffle else range(self.rows)
        return [int(row) for row in order[first : first + self.rows_per_step]]


@lru_cache(maxsize=1)
def _permutation(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)
