"""What the loop asks of a recipe, and what a step reports."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from framework.batch import Batch
from framework.episodes import Episode
from framework.metrics import Metrics, timed
from framework.rewards.classifier import ScoreScale
from workers.roles.cost import Cost
from workers.roles.model import ModelRole, StartingAdapter

Costs = dict[str, list[Cost]]  # by phase, as in timing_s/


class StepResult(NamedTuple):
    episodes: list[Episode]  # empty in an offline recipe
    metrics: Metrics
    costs: Costs


class Validation(NamedTuple):
    results: Sequence[Episode | Mapping[str, Any]]  # for each validation row
    metrics: Metrics


class Validator(Protocol):
    def validate(self, step: int = 0) -> Validation:
        """Evaluate the model, as it is after this step, on the validation rows."""


class Recipe(Validator, Protocol):
    def begin(self) -> None:
        """Make the checks that have to wait until a checkpoint is loaded."""

    def step(self, step: int, rows: list[int], next_rows: list[int] | None = None) -> StepResult:
        """Train on these rows. A recipe may begin on the next step's rows, if there is a next step."""

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint has to hold beside the models and their optimizers."""

    def restore(self, state: Mapping[str, Any]) -> None: ...

    def score_scale(self) -> ScoreScale | None:
        """Return the mean and spread of the scores, if the recipe trains a reward model."""

    def close(self) -> None:
        """End whatever still runs in the background."""


@dataclass
class Meter:
    """Collects the metrics and the workers' costs of one step or one validation."""

    metrics: Metrics = field(default_factory=dict)
    costs: Costs = field(default_factory=lambda: defaultdict(list))

    def timed(self, phase: str) -> AbstractContextManager[None]:
        return timed(self.metrics, phase)

    def count(self, name: str, amount: float) -> None:
        self.metrics[name] = self.metrics.get(name, 0) + amount

    def infer(self, phase: str, role: ModelRole | StartingAdapter, batch: Batch) -> Tensor:
        """Run a forward pass as a phase of its own."""
        with self.timed(phase):
            output_T, cost = role.infer_with_cost(batch)
        self.costs[phase].append(cost)
        return output_T
