"""One model's optimizer steps on one step's batch."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from torch import Tensor

from engine.training.fsdp import LossFunction
from framework.algorithms.algorithm import Algorithm
from framework.algorithms.losses import actor_loss, critic_loss, loss_weights, moves_actor, moves_critic
from framework.algorithms.schedules import learning_rate
from framework.batch import Batch
from framework.errors import RunError
from framework.planning.memory import GIB
from framework.settings.schema import Aggregation, Settings, TrainingSettings
from trainer.recipes.interface import Meter
from trainer.startup.roles import Roles
from workers.roles.model import ModelRole

log = logging.getLogger("windlass")


@dataclass(kw_only=True)
class Learner:
    role: ModelRole
    settings: TrainingSettings
    loss: LossFunction
    has_gradient: Callable[[Batch], Tensor]  # a flag per sequence; those without a gradient are not computed
    aggregation: Aggregation
    total_steps: int
    max_skipped_updates: int
    scale_tokens: int = 1
    first_step: int = 1  # the first step on which this model is updated
    skipped_in_a_row: int = 0

    def learn(self, batch: Batch, step: int, meter: Meter) -> None:
        """Update the model, and record the mean of each metric over the updates that were applied."""
        if step < self.first_step:
            return
        name, lr = self.role.name, learning_rate(self.settings, step, self.total_steps)
        history: dict[str, list[float]] = defaultdict(list)
        meter.metrics |= {f"{name}/lr": lr, f"{name}/skipped_updates": 0}
        with meter.timed(f"update_{name}"):
            for part in self._updates(batch):
                # The weights come first, so that sequences which are left out still count in the divisor.
                part = replace(part, loss_weights_T=loss_weights(part, self.aggregation, self.scale_tokens))
                update = self.role.update(part.select(self._worth_computing(part)), self.loss, lr)
                meter.costs[f"update_{name}"].append(update.cost)
                if name == "actor":
                    meter.metrics["perf/max_memory_allocated_gb"] = update.peak_bytes / GIB
                if not math.isfinite(update.grad_norm):
                    meter.count(f"{name}/skipped_updates", 1)
                    self._note_skipped(step)
                    continue
                self.skipped_in_a_row = 0
                for key, value in (update.metrics | {f"{name}/grad_norm": update.grad_norm}).items():
                    history[key].append(value)
        meter.metrics |= {key: fmean(values) for key, values in history.items()}

    def updates_once(self, batch: Batch) -> bool:
        rows = self.settings.rows_per_update or math.inf
        return self.settings.epochs_per_step == 1 and rows >= len(batch.sequences_by_group())

    def _updates(self, batch: Batch) -> Iterator[Batch]:
        groups = batch.sequences_by_group()
        size = self.settings.rows_per_update or len(groups)
        for _ in range(self.settings.epochs_per_step):
            for first in range(0, len(groups), size):
                yield batch.select([sequence for group in groups[first : first + size] for sequence in group])

    def _worth_computing(self, batch: Batch) -> Tensor:
        """Return the sequences that have a gradient.

        If none has, return one anyway, so that the step has its metrics.
        """
        sequences = self.has_gradient(batch).nonzero()[:, 0]
        return sequences if len(sequences) else batch.totals(batch.trained_T).nonzero()[:1, 0]

    def _note_skipped(self, step: int) -> None:
        name = self.role.name
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= self.max_skipped_updates:
            raise RunError(
                f"The {name}'s gradient was not finite in {self.skipped_in_a_row} updates in a row, up to step {step} "
                f"(run.max_skipped_updates). Check the scale of the rewards, lower {name}.lr, or try model.dtype=fp32."
            )
        log.warning("Step %d: the %s's gradient is not finite, so that update is skipped.", step, name)


def online_learners(settings: Settings, roles: Roles, algorithm: Algorithm, total_steps: int) -> dict[str, Learner]:
    """Return the learners of an online recipe by role, in the order in which they learn."""
    own = settings.algorithm
    if own.correction == "auto":
        is_off_policy = roles.rollout.backend.has_own_model_code or settings.rollout.max_staleness
        own = own.model_copy(update={"correction": "token" if is_off_policy else "none"})
    actor = Learner(
        role=roles.actor,
        settings=settings.actor,
        loss=partial(actor_loss, own, algorithm.policy_loss),
        has_gradient=partial(moves_actor, own),
        aggregation=own.loss_aggregation,
        total_steps=total_steps,
        max_skipped_updates=settings.run.max_skipped_updates,
        scale_tokens=own.loss_scale_tokens or settings.rollout.max_new_tokens,
        first_step=own.critic_only_steps + 1,
    )
    if roles.critic is None:
        return {"actor": actor}
    loss = partial(critic_loss, own)
    critic = replace(
        actor, role=roles.critic, settings=settings.critic, loss=loss, has_gradient=moves_critic, first_step=1
    )
    return {"critic": critic, "actor": actor}
