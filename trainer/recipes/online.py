"""The step of the online recipes, and their validation."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from framework.algorithms.kl import kl_estimate, next_kl_coef
from framework.algorithms.losses import actor_loss, critic_loss, moves_actor, moves_critic
from framework.batch import Batch, given
from framework.errors import RunError
from framework.metrics import Metrics, experience_metrics, timed
from framework.settings.schema import Settings
from trainer.callbacks import Hooks
from trainer.recipes.experience import Experience, Sample, to_batch
from trainer.recipes.learner import Learner
from trainer.recipes.sampler_check import PROMPTS, Agreement
from trainer.recipes.supply import Supply
from trainer.recipes.validation import OnlineValidation

log = logging.getLogger("windlass")


class OnlineRecipe:
    """PPO, GRPO and their relatives, which differ only in the advantage and the loss that the settings name."""

    def __init__(self, settings: Settings, experience: Experience, total_steps: int, hooks: Hooks) -> None:
        self._hooks, experience = hooks, replace(experience, total_steps=total_steps)
        self._settings, self._experience, self._roles = settings, experience, experience.roles
        self._params, algorithm = experience.sampling_params(), settings.algorithm
        self._supply = Supply(experience, self._params)
        self._agreement = Agreement(self._roles, self._params, settings.rollout.max_log_prob_difference)
        if algorithm.correction == "auto":
            is_apart = self._roles.rollout.backend.name == "vllm" or settings.rollout.max_staleness
            algorithm = algorithm.model_copy(update={"correction": "token" if is_apart else "none"})
        self._kl_coef = algorithm.kl_reward_coef
        self._unscored_in_a_row = 0
        assert experience.inputs.algorithm is not None
        self._advantage, policy_loss = experience.inputs.algorithm
        scale_tokens = algorithm.loss_scale_tokens or settings.rollout.max_new_tokens
        common = (algorithm.loss_aggregation, total_steps, settings.run.max_skipped_updates, scale_tokens)
        loss = partial(actor_loss, algorithm, policy_loss)
        self._actor = Learner(self._roles.actor, settings.actor, loss, partial(moves_actor, algorithm), *common)
        self._critic = None
        if self._roles.critic is not None:
            loss = partial(critic_loss, algorithm)
            self._critic = Learner(self._roles.critic, settings.critic, loss, moves_critic, *common)

    def begin(self) -> None:
        """Once a checkpoint is loaded. The native sampler has had a probe of its own."""
        if self._roles.rollout.backend.name == "vllm":
            train = self._experience.inputs.train
            self._agreement.require([train[row] for row in range(min(len(train), PROMPTS))], "Before training")

    def close(self) -> None:
        self._supply.close()

    def step(self, step: int, rows: list[int], next_rows: list[int] | None = None) -> tuple[list[Sample], Metrics]:
        metrics: Metrics = {}
        with self._hooks.around("experience", step, metrics):
            samples, kept = self._supply.take(step, rows, next_rows, metrics)
            batch, rewards_T = to_batch(kept, self._settings.algorithm)
            self._note_if_empty(samples, batch, step)
            if not len(batch):
                return samples, metrics
            batch = self._with_advantages(batch, rewards_T, metrics)
        with self._hooks.around("learning", step, metrics):
            if self._critic is not None:
                with timed(metrics, "update_critic"):
                    metrics |= self._critic.learn(batch, step)
            if step > self._settings.algorithm.critic_only_steps:
                with timed(metrics, "update_actor"):
                    metrics |= self._actor.learn(batch, step)
        difference = metrics.get("training/rollout_log_probs_diff_mean", 0)
        if self._agreement.is_doubtful(difference) and self._supply.wait_unless_stopped():
            self._agreement.explain(difference, [sample.prompt for sample in samples if sample.index == 0], step)
        return samples, metrics

    def _with_advantages(self, batch: Batch, rewards_T: Tensor, metrics: Metrics) -> Batch:
        roles, algorithm = self._roles, self._settings.algorithm
        if algorithm.kl_reward_coef or not self._actor.updates_once(batch):
            with timed(metrics, "old_log_prob"):
                batch = replace(batch, old_log_probs_T=roles.actor.infer(batch))
        if roles.reference is not None:
            with timed(metrics, "ref"):
                batch = replace(batch, ref_log_probs_T=roles.reference.infer(batch))
        if roles.critic is not None:
            with timed(metrics, "values"):
                batch = replace(batch, values_T=roles.critic.infer(batch))

        with timed(metrics, "adv"):
            if algorithm.kl_reward_coef:
                rewards_T = rewards_T - self._kl_penalty(batch, metrics)
            advantages_T, returns_T = self._advantage(batch, rewards_T, algorithm)
            batch = replace(batch, advantages_T=advantages_T, returns_T=returns_T)
            metrics |= experience_metrics(batch, rewards_T)
        return batch

    def validate(self, step: int = 0) -> tuple[list[Sample], Metrics]:
        self._supply.update_sampler({})
        return OnlineValidation(self._experience).validate(step)

    def state(self) -> dict[str, Any]:
        """Sampling needs none: its seeds follow from the step."""
        skipped = {learner.role.name: learner.skipped_in_a_row for learner in (self._actor, self._critic) if learner}
        return {"skipped_in_a_row": skipped, "kl_coef": self._kl_coef}

    def restore(self, state: Mapping[str, Any]) -> None:
        for learner in filter(None, (self._actor, self._critic)):
            learner.skipped_in_a_row = state["skipped_in_a_row"][learner.role.name]
        if self._settings.algorithm.kl_target is not None:  # a fixed one is a setting, which may have changed
            self._kl_coef = state["kl_coef"] or self._kl_coef

    def _note_if_empty(self, samples: list[Sample], batch: Batch, step: int) -> None:
        """With `reward.on_error=skip`, a grader that is down would otherwise use up the whole run."""
        self._unscored_in_a_row = 0 if any(sample.scored for sample in samples) else self._unscored_in_a_row + 1
        if self._unscored_in_a_row >= self._settings.run.max_skipped_updates:
            raise RunError(
                f"The reward function failed on every sample of {self._unscored_in_a_row} steps in a row, up to step "
                f"{step} (run.max_skipped_updates)."
            )
        if len(batch) and not batch.trained_T.any():
            log.warning("Step %d: every response was cut off and masked. Raise rollout.max_new_tokens.", step)

    def _kl_penalty(self, batch: Batch, metrics: Metrics) -> Tensor:
        """Per token, at the present coefficient, which then adapts for the next step."""
        algorithm, coef = self._settings.algorithm, self._kl_coef
        kl_T = kl_estimate(given(batch.old_log_probs_T), given(batch.ref_log_probs_T), algorithm.kl_reward_estimator)
        kl_T = kl_T * batch.trained_T
        tokens_S = batch.totals(batch.trained_T)
        if tokens_S.any():
            observed = (batch.totals(kl_T) / tokens_S)[tokens_S > 0].mean().item()
            metrics["actor/reward_kl_penalty"] = observed
            self._kl_coef = next_kl_coef(coef, observed, len(batch), algorithm)
        metrics["actor/reward_kl_penalty_coeff"] = coef
        return coef * kl_T
