"""The step of the offline recipes, and their validation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.algorithms.offline_losses import PAIR_LOSSES, cross_entropy_loss, pair_loss
from framework.batch import Batch
from framework.data.examples import Dataset, Example, batch_of
from framework.metrics import Metrics, timed
from framework.rewards.classifier import ScoreScale
from trainer.callbacks import Hooks
from trainer.recipes.interface import Meter, StepResult, Validation
from trainer.recipes.learner import Learner
from trainer.session import Session
from trainer.startup.roles import Roles

_VALIDATION_ROWS_AT_A_TIME = 1024
_ROWS_FOR_A_SCALE = 128

Result = dict[str, Any]  # one example's validation result


class OfflineRecipe:
    """Pre-training, SFT, the reward model and DPO, which differ only in their examples and their loss."""

    def __init__(self, session: Session, roles: Roles, hooks: Hooks, total_steps: int) -> None:
        settings = session.settings
        self._algorithm, self._inputs, self._roles, self._hooks = settings.algorithm, session.inputs, roles, hooks
        self._has_pairs = settings.algorithm.loss in PAIR_LOSSES
        self._val_reference: dict[int, Tensor] = {}  # the reference's log-probs never change
        self._results: list[Result] = []  # the validation results of the current weights
        self._actor = Learner(
            role=roles.actor,
            settings=settings.actor,
            loss=partial(pair_loss, settings.algorithm) if self._has_pairs else cross_entropy_loss,
            has_gradient=lambda batch: torch.ones(len(batch), dtype=torch.bool),
            aggregation="seq-mean-token-mean" if self._has_pairs else settings.algorithm.loss_aggregation,
            total_steps=total_steps,
            max_skipped_updates=settings.run.max_skipped_updates,
            scale_tokens=settings.algorithm.loss_scale_tokens or settings.data.max_tokens,
        )

    def step(self, step: int, rows: list[int], next_rows: list[int] | None = None) -> StepResult:
        meter, self._results = Meter(), []
        with self._hooks.around("experience", step, meter.metrics):
            batch = batch_of(_examples(self._inputs.train, rows))
            meter.metrics |= {"train/tokens": int(batch.trained_T.sum()), "perf/samples": len(batch)}
            meter.metrics["perf/total_num_tokens"] = len(batch.prompt_ids) + len(batch.response_ids_T)
            if self._roles.reference is not None:
                batch = replace(batch, ref_log_probs_T=meter.infer("ref", self._roles.reference, batch))
        with self._hooks.around("learning", step, meter.metrics):
            self._actor.learn(batch, step, meter)
        return StepResult([], meter.metrics, meter.costs)

    def begin(self) -> None:
        """Do nothing, because there is no sampler to check."""

    def close(self) -> None:
        """Do nothing, because nothing runs in the background."""

    def validate(self, step: int = 0) -> Validation:
        metrics: Metrics = {}
        with timed(metrics, "testing"):
            self._results = results = list(self._judge(self._inputs.val, range(len(self._inputs.val))))
        if self._has_pairs:
            for name in ("loss", "accuracy", "longer_accuracy", "chosen", "rejected"):
                metrics[f"val/{name}"] = fmean(result[name] for result in results)
        else:
            loss = fmean([result["loss"] for result in results], [result["tokens"] for result in results])
            metrics |= {"val/loss": loss, "val/perplexity": math.exp(min(loss, 700))}
        return Validation(results, metrics)

    def state(self) -> dict[str, Any]:
        scale = self.score_scale() if self._results else None
        return {"skipped_in_a_row": {"actor": self._actor.skipped_in_a_row}} | (
            {"score_scale": list(scale)} if scale else {}
        )

    def restore(self, state: Mapping[str, Any]) -> None:
        self._actor.skipped_in_a_row = state["skipped_in_a_row"]["actor"]

    def score_scale(self) -> ScoreScale | None:
        """Measure a reward model's scores on the validation rows, or without those on some training rows."""
        if self._algorithm.objective != "reward_model":
            return None
        train = self._inputs.train
        rows = np.unique(np.linspace(0, len(train) - 1, _ROWS_FOR_A_SCALE).astype(int)).tolist()
        if self._inputs.val and not self._results:
            self.validate()
        results = self._results if self._inputs.val else list(self._judge(train, rows))
        scores = [result[side] for result in results for side in ("chosen", "rejected")]
        return ScoreScale(fmean(scores), pstdev(scores) if all(map(math.isfinite, scores)) else math.nan)

    def _judge(self, dataset: Dataset, rows: Sequence[int]) -> Iterator[Result]:
        for first in range(0, len(rows), _VALIDATION_ROWS_AT_A_TIME):
            examples = _examples(dataset, rows[first : first + _VALIDATION_ROWS_AT_A_TIME])
            batch = batch_of(examples)
            distinct, tokens = batch.distinct()  # answers that were ranked appear in several pairs
            output_T = self._roles.actor.infer(distinct)[tokens].double()
            if self._roles.reference is not None:
                if first not in self._val_reference:
                    self._val_reference[first] = self._roles.reference.infer(distinct)[tokens]
                batch = replace(batch, ref_log_probs_T=self._val_reference[first])
            columns = {name: values.tolist() for name, values in self._columns(output_T, batch).items()}
            for index, example in enumerate(examples):
                baseline = {"longer_accuracy": example.longer_wins} if self._has_pairs else {}
                yield {"row": example.place} | {name: values[index] for name, values in columns.items()} | baseline

    def _columns(self, output_T: Tensor, batch: Batch) -> dict[str, Tensor]:
        if not self._has_pairs:
            tokens_S = batch.totals(batch.trained_T)
            return {"loss": -batch.totals(output_T) / tokens_S, "tokens": tokens_S}
        pairs = PAIR_LOSSES[self._algorithm.loss](self._algorithm, output_T, batch)
        return {"loss": pairs.loss_P, "accuracy": pairs.wins(), "chosen": pairs.chosen_P, "rejected": pairs.rejected_P}


def _examples(dataset: Dataset, rows: Sequence[int]) -> list[Example]:
    return [example for row in rows for example in dataset[row]]
