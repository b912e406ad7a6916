"""Giving each episode its score: the weighted sum of the reward functions, the reward model and the penalties."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from engine.progress import bounded_wait
from framework.episodes import Episode
from framework.errors import Failure
from framework.rewards.processes import Outcome, RewardCall, RunProgress, failed
from framework.rewards.scoring import RewardFunctions, Scoring
from framework.rewards.totals import Score, overlong_penalty
from framework.settings.schema import RewardSettings
from trainer.recipes.interface import Meter
from trainer.startup.inputs import Inputs
from trainer.stopping import Stop
from workers.roles.cost import Cost
from workers.roles.model import ModelRole

log = logging.getLogger("windlass")

_PROMPT_END_CHARACTERS = 2000  # the built-in rewards search this much of the prompt for an open tag
_LARGEST_SCORE = torch.finfo(torch.float32).max


@dataclass(frozen=True, kw_only=True)
class Played:
    """Episodes whose rewards may still be on their way."""

    episodes: list[Episode]
    scoring: Scoring
    seconds: float  # how long the rollouts took
    cost: Cost
    max_new_tokens: int


@dataclass(frozen=True, kw_only=True)
class Scorer:
    settings: RewardSettings
    functions: RewardFunctions
    model: ModelRole | None
    inputs: Inputs
    stop: Stop
    has_agent: bool = False

    def begin(self) -> Scoring:
        """Return an empty set of calls to the reward functions, to which groups are added as they end."""
        return Scoring(self.functions)

    def score(self, played: Played, meter: Meter) -> list[Episode]:
        """Wait for the reward functions, run the reward model, and return the episodes with their scores."""
        episodes = [episode for episode in played.episodes if not episode.failure]
        with self.stop.abandonable(), bounded_wait():  # reward.timeout_s bounds the wait
            outcomes = played.scoring.outcomes()
        weights = {name: term.weight for name, term in self.functions.terms.items()}
        if self.model is not None and episodes:
            outcomes["model"] = self._model_outcomes(self.model, episodes, meter)
            weights["model"] = self.settings.model.weight
        has_reward = bool(outcomes) or any(episode.rewards for episode in episodes)  # `eval` can do without one
        totals = {
            episode: self._total(episode, dict(zip(outcomes, own, strict=True)), weights, played.max_new_tokens)
            for episode, *own in zip(episodes, *outcomes.values(), strict=True)
            if has_reward
        }
        episodes = played.episodes
        scores = [episode.failure or totals.get(episode) for episode in episodes]
        failures = [score for score in scores if isinstance(score, Failure)]
        if self.functions.terms or any(episode.conversation for episode in episodes):
            meter.count("reward/skipped_samples", len(failures))
        if failures:
            log.warning("Skipped %d of %d samples. The first: %s", len(failures), len(episodes), failures[0].message)
        return [
            replace(episode, scored=score) if isinstance(score, Score) else episode
            for episode, score in zip(episodes, scores, strict=True)
        ]

    def _model_outcomes(self, model: ModelRole, episodes: list[Episode], meter: Meter) -> list[Outcome]:
        codec = self.inputs.reward_model
        assert codec is not None
        texts, truncated = codec.encode(
            [episode.prompt for episode in episodes],
            [episode.text for episode in episodes],
            policy_has_template=bool(self.inputs.tokenizer.chat_template),
        )
        logits, cost = model.infer_with_cost(texts)
        meter.costs["reward"].append(cost)
        meter.count("reward/truncated_texts", truncated)
        return [Outcome(score, {}, None) for score in codec.scores(logits)]

    def _total(
        self, episode: Episode, outcomes: Mapping[str, Outcome], weights: Mapping[str, float], limit_tokens: int
    ) -> Score | Failure:
        """Return the weighted score, or the failure."""
        reward, place = self.settings, episode.prompt.row.place
        if failure := next((outcome.failure for outcome in outcomes.values() if outcome.failure), None):
            return failure
        parts = {name: outcome.score for name, outcome in outcomes.items() if outcome.score is not None}
        total = sum(weights[name] * part for name, part in parts.items()) + sum(episode.rewards.values())
        if not parts and episode.rewards.keys() <= {"limit"}:  # a penalty alone is no score
            return self._failure(f"Every reward function returned None for {place}.", episode)
        parts = {**episode.rewards, **parts}
        if not abs(total) <= _LARGEST_SCORE:
            return self._failure(f"The score for {place} is {total:g}, which fp32 cannot hold. Scale it down.", episode)
        if reward.overlong_tokens:
            parts["overlong"] = overlong_penalty(episode.response_tokens, limit_tokens, reward.overlong_tokens)
        fields = dict(episode.fields) | {
            key if name == "function" else f"{name}/{key}": value
            for name, outcome in outcomes.items()
            for key, value in outcome.fields.items()
        }
        return Score(total + reward.overlong_penalty * parts.get("overlong", 0.0), total, parts, fields)

    def _failure(self, message: str, episode: Episode) -> Failure:
        """Return the failure, or end the run with it if `reward.on_error` says so."""
        failed(message, self.reward_call(episode, RunProgress()), self.settings)
        return Failure(message)

    def reward_call(self, episode: Episode, progress: RunProgress) -> RewardCall:
        prompt, row = episode.prompt, episode.prompt.row
        ours: dict[str, Any] = {"finish_reason": episode.finish_reason, "response_tokens": episode.response_tokens}
        if talk := episode.conversation:
            ours = {**talk.extra_fields, **ours, "messages": talk.messages, "num_turns": episode.verl_turns}
            ours["tool_rewards"] = list(talk.tool_rewards)
        elif self.has_agent:  # in verl, the rows without tools have these too
            ours |= {"num_turns": episode.verl_turns, "tool_rewards": []}
        asked = talk.task if talk else row.prompt
        return RewardCall(
            place=row.place,
            data_source=row.data_source,
            solution_str=episode.text,
            ground_truth=row.answer,
            extra_info={"prompt": row.prompt or asked} | row.extra_info | ours,
            columns=dict.fromkeys(self.inputs.columns) | dict(row.columns),
            response_ids=episode.sequences[-1].ids_T,
            prompt=asked,
            with_special_tokens=episode.text_with_special_tokens,
            prompt_end=prompt.text.removesuffix(prompt.prefill)[-_PROMPT_END_CHARACTERS:],
            prefill=prompt.prefill,
            progress=progress,
            messages=talk.messages[talk.prompt_messages :] if talk else None,
            last_turn=talk.last_turn if talk else None,
            environment=talk.environment if talk else None,
        )
