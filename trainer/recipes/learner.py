"""One model's optimizer steps on one step's batch."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean

from torch import Tensor

from engine.training.fsdp import LossFunction
from framework.algorithms.losses import loss_weights
from framework.algorithms.schedules import learning_rate
from framework.batch import Batch
from framework.errors import RunError
from framework.metrics import Metrics
from framework.planning.memory import GIB
from framework.settings.schema import Aggregation, TrainingSettings
from workers.roles.model import ModelRole

log = logging.getLogger("windlass")


@dataclass
class Learner:
    role: ModelRole
    settings: TrainingSettings
    loss: LossFunction
    has_gradient: Callable[[Batch], Tensor]  # for each sequence; the others are not computed
    aggregation: Aggregation
    total_steps: int
    max_skipped_updates: int
    scale_tokens: int = 1
    skipped_in_a_row: int = 0

    def updates_once(self, batch: Batch) -> bool:
        return self.settings.epochs_per_step == 1 and self._rows_per_update(batch) >= len(batch.prompt_lengths_P)

    def learn(self, batch: Batch, step: int) -> Metrics:
        """Returns the mean of each metric over the updates that were applied."""
        lr = learning_rate(self.settings, step, self.total_steps)
        history: dict[str, list[float]] = defaultdict(list)
        skipped, peak = 0, {}
        for rows in self._updates(batch):
            # The weights come first, so that sequences which are left out still count in the divisor.
            rows = replace(rows, loss_weights_T=loss_weights(rows, self.aggregation, self.scale_tokens))
            update = self.role.update(rows.select(self._worth_computing(rows)), self.loss, lr)
            peak = {"perf/max_memory_allocated_gb": update.peak_bytes / GIB} if self.role.name == "actor" else {}
            if not math.isfinite(update.grad_norm):
                skipped += 1
                self._note_skipped(step)
                continue
            self.skipped_in_a_row = 0
            for name, value in (update.metrics | {f"{self.role.name}/grad_norm": update.grad_norm}).items():
                history[name].append(value)
        means = {name: fmean(values) for name, values in history.items()}
        return means | peak | {f"{self.role.name}/lr": lr, f"{self.role.name}/skipped_updates": skipped}

    def _worth_computing(self, batch: Batch) -> Tensor:
        """The sequences with a gradient. Failing that, one without, so that every step has all its metrics."""
        sequences = self.has_gradient(batch).nonzero()[:, 0]
        return sequences if len(sequences) else batch.totals(batch.trained_T).nonzero()[:1, 0]

    def _rows_per_update(self, batch: Batch) -> int:
        return self.settings.rows_per_update or len(batch.prompt_lengths_P)

    def _updates(self, batch: Batch) -> Iterator[Batch]:
        groups, size = batch.groups(), self._rows_per_update(batch)
        for _ in range(self.settings.epochs_per_step):
            for first in range(0, len(groups), size):
                yield batch.select([sequence for group in groups[first : first + size] for sequence in group])

    def _note_skipped(self, step: int) -> None:
        name = self.role.name
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= self.max_skipped_updates:
            raise RunError(
                f"The {name}'s gradient was not finite in {self.skipped_in_a_row} updates in a row, up to step {step} "
                f"(run.max_skipped_updates). Check the scale of the rewards, lower {name}.lr, or try model.dtype=fp32."
            )
        log.warning("Step %d: the %s's gradient is not finite, so that update is skipped.", step, name)
