"""The step of the online recipes: PPO, GRPO and their relatives, which differ only in their `Algorithm`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from framework.agents.metrics import agent_metrics
from framework.algorithms.kl import KlPenalty
from framework.batch import Batch
from framework.episodes import Episode, episode_metrics, scored_groups, to_batch
from framework.errors import RunError
from framework.metrics import advantage_metrics
from trainer.callbacks import Hooks
from trainer.recipes.collect import collector_for
from trainer.recipes.dynamic_sampling import DynamicSampling
from trainer.recipes.interface import Meter, StepResult, Validation
from trainer.recipes.learner import online_learners
from trainer.recipes.sampler_check import SamplerCheck
from trainer.recipes.source import EpisodeSource, Rollouts, sampling_params
from trainer.recipes.validation import OnlineValidation
from trainer.session import Session
from trainer.startup.roles import Roles

log = logging.getLogger("windlass")


class OnlineRecipe:
    def __init__(self, session: Session, roles: Roles, hooks: Hooks, total_steps: int) -> None:
        settings, inputs = session.settings, session.inputs
        assert inputs.algorithm is not None
        self._settings, self._roles, self._hooks, self._algorithm = settings, roles, hooks, inputs.algorithm
        params, collector = (
            sampling_params(settings.rollout, inputs.end_ids),
            collector_for(session, roles, total_steps),
        )
        greedy = "greedy" in self._algorithm.needs
        self._prompts, self._scorer = inputs.train, collector.scorer
        self._source = EpisodeSource(
            collector, inputs.train, settings.rollout, params, session.stop, needs_greedy=greedy
        )
        self._validation = OnlineValidation(session, collector)
        self._check = SamplerCheck(roles, inputs.tokenizer, params, settings.rollout.max_log_prob_difference)
        self._learners = online_learners(settings, roles, self._algorithm, total_steps)
        self._kl_penalty = KlPenalty(settings.algorithm)
        self._last_step_with: dict[int, int] = {}  # for each version of the weights, the last step that began with it
        self._unscored_in_a_row = 0

    def step(self, step: int, rows: list[int], next_rows: list[int] | None = None) -> StepResult:
        meter = Meter()
        with self._hooks.around("experience", step, meter.metrics):
            self._send_weights(step, meter)
            rollouts = self._sample(step, rows, next_rows, meter)
            episodes = self._score(rollouts, meter)
            episodes, groups = self._choose_groups(step, rows, next_rows, episodes, meter)
            if not groups:
                return StepResult(episodes, meter.metrics, meter.costs)
            batch, rewards_T = to_batch(groups, self._settings.algorithm)
            batch = self._annotate(batch, meter)  # with old and reference log-probs, and values
            batch = self._add_advantages(batch, rewards_T, step, meter)
        with self._hooks.around("learning", step, meter.metrics):
            for learner in self._learners.values():  # the critic, if there is one, and then the actor
                learner.learn(batch, step, meter)
        self._check_sampler(episodes, step, meter)
        return StepResult(episodes, meter.metrics, meter.costs)

    def _send_weights(self, step: int, meter: Meter) -> None:
        """Finish any sampling in the background, and then send the sampler the actor's weights."""
        with meter.timed("gen"):
            self._source.wait()
        with meter.timed("update_weights"):
            self._roles.rollout.follow(self._roles.actor)
        self._last_step_with[self._roles.actor.version] = step

    def _sample(self, step: int, rows: list[int], next_rows: list[int] | None, meter: Meter) -> Rollouts:
        rollouts = self._source.take(step, rows, meter)
        if not self._settings.algorithm.refill_rounds:  # dynamic sampling may need the sampler again in this step
            self._source.play_ahead(step + 1, next_rows)
        versions = {episode.oldest_version for episode in rollouts.sampled.episodes}
        ages = [step - self._last_step_with.get(version, step) for version in versions if version is not None]
        meter.metrics["training/staleness"] = max(ages, default=0)
        return rollouts

    def _score(self, rollouts: Rollouts, meter: Meter) -> list[Episode]:
        """Return the sampled episodes with their scores. One whose greedy baseline has no score counts as unscored."""
        with meter.timed("reward"):
            episodes = self._scorer.score(rollouts.sampled, meter)
            if rollouts.greedy is None:
                return episodes
            greedy = [episode.score for episode in self._scorer.score(rollouts.greedy, Meter(costs=meter.costs))]
        return [
            replace(one, greedy_score=greedy[one.group], scored=None if greedy[one.group] is None else one.scored)
            for one in episodes
        ]

    def _choose_groups(
        self, step: int, rows: list[int], next_rows: list[int] | None, episodes: list[Episode], meter: Meter
    ) -> tuple[list[Episode], list[list[Episode]]]:
        """Return all of the step's episodes, which dynamic sampling may add to, and the groups to train on."""
        settings, metrics = self._settings, meter.metrics
        metrics |= episode_metrics(episodes) | agent_metrics(episodes)  # before dynamic sampling filters any group
        groups = scored_groups(episodes)
        if settings.algorithm.refill_rounds:
            dynamic = DynamicSampling(
                settings=settings.algorithm, run_seed=settings.run.seed, row_count=len(self._prompts)
            )
            episodes, groups = dynamic.refill(
                step, rows, episodes, lambda more: self._score(self._source.take(step, more, meter), meter), metrics
            )
            self._source.play_ahead(step + 1, next_rows)
        metrics["perf/samples"] = len(episodes)
        metrics["perf/total_num_tokens"] = sum(
            len(sequence.prompt_ids) + len(sequence.ids_T) for one in episodes for sequence in one.sequences
        )
        self._require_scores(episodes, step)
        return episodes, groups

    def _require_scores(self, episodes: list[Episode], step: int) -> None:
        """End the run after too many steps in a row without any score.

        With `reward.on_error=skip`, a grader that is down would otherwise use up the whole run.
        """
        self._unscored_in_a_row = 0 if any(episode.scored for episode in episodes) else self._unscored_in_a_row + 1
        if self._unscored_in_a_row >= (
            self._settings.reward.max_failed_steps or self._settings.run.max_skipped_updates
        ):
            what = "agent or the reward function" if self._settings.agent.is_on else "reward function"
            raise RunError(
                f"The {what} failed on every sample of {self._unscored_in_a_row} steps in a row, up to step "
                f"{step} (reward.max_failed_steps)."
            )

    def _annotate(self, batch: Batch, meter: Meter) -> Batch:
        roles = self._roles
        # With a single update, the training pass gives the old log-probs.
        if "old" in self._algorithm.needs or not self._learners["actor"].updates_once(batch):
            batch = replace(batch, old_log_probs_T=meter.infer("old_log_prob", roles.actor, batch))
        if roles.reference is not None:
            batch = replace(batch, ref_log_probs_T=meter.infer("ref", roles.reference, batch))
        if roles.critic is not None:
            batch = replace(batch, values_T=meter.infer("values", roles.critic, batch))
        return batch

    def _add_advantages(self, batch: Batch, rewards_T: Tensor, step: int, meter: Meter) -> Batch:
        if not batch.trained_T.any():
            log.warning("Step %d: every response was cut off and masked. Raise rollout.max_new_tokens.", step)
        with meter.timed("adv"):
            episodes = batch.by_episode()
            rewards_T = self._kl_penalty.apply(episodes, rewards_T, meter.metrics)
            advantages_T, returns_T = self._algorithm.advantages(episodes, rewards_T, self._settings.algorithm)
            batch = replace(batch, advantages_T=advantages_T, returns_T=returns_T)
            meter.metrics |= advantage_metrics(batch.by_episode(), rewards_T)
        return batch

    def _check_sampler(self, episodes: list[Episode], step: int, meter: Meter) -> None:
        difference = meter.metrics.get("training/rollout_log_probs_diff_mean", 0)
        if self._check.is_doubtful(difference) and self._source.wait_unless_stopped():
            self._check.explain(difference, [episode.prompt for episode in episodes if episode.index == 0], step)

    def begin(self) -> None:
        """Compare a sampler that has its own model code with the actor.

        The native sampler has passed its probe already.
        """
        if self._roles.rollout.backend.has_own_model_code:
            self._check.require(self._prompts, "Before training")

    def validate(self, step: int = 0) -> Validation:
        self._source.wait()
        self._roles.rollout.follow(self._roles.actor)
        return self._validation.validate(step)

    def state(self) -> dict[str, Any]:
        """Return the counts of skipped updates and the KL coefficient.

        Sampling has no state, since its seeds follow from the step.
        """
        skipped = {name: learner.skipped_in_a_row for name, learner in self._learners.items()}
        return {"skipped_in_a_row": skipped, "kl_coef": self._kl_penalty.coef}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, learner in self._learners.items():
            learner.skipped_in_a_row = state["skipped_in_a_row"][name]
        if self._settings.algorithm.kl_target is not None:  # a fixed coefficient is a setting, which may have changed
            self._kl_penalty.coef = state["kl_coef"] or self._kl_penalty.coef

    def score_scale(self) -> None:
        return None

    def close(self) -> None:
        self._source.close()
