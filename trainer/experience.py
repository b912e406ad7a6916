"""Turning prompts into scored samples, and samples into a batch. Training and validation share both."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from engine.meter import Usage
from engine.progress import bounded_wait
from framework.batch import Batch, joined
from framework.data.prompts import Prompt
from framework.errors import RunError
from framework.metrics import Metrics, describe
from framework.rewards.processes import Outcome, RewardCall, failed
from framework.rewards.scoring import RewardFunctions, Scoring
from framework.rewards.totals import Score, overlong_penalty, score_metrics
from framework.sampling import Completion, Request, SamplingParams, sample_seed
from framework.settings import AlgorithmSettings, Settings
from trainer.inputs import Inputs
from trainer.roles import Roles
from trainer.stopping import Stop
from workers.roles import Cost

log = logging.getLogger("windlass")


@dataclass(frozen=True)
class Sample:
    group: int  # the prompt's place in the step
    index: int  # the sample's place in the group
    prompt: Prompt
    completion: Completion
    text: str
    scored: Score | None = None  # None: not yet, or skipped because a reward function failed
    greedy_score: float | None = None  # of its prompt's greedy response, for ReMax

    @property
    def score(self) -> float | None:
        return self.scored.total if self.scored else None

    @property
    def is_truncated(self) -> bool:
        return self.completion.finish_reason == "length"


@dataclass(frozen=True)
class Draw:
    """Samples whose scores may still be on their way."""

    samples: list[Sample]
    scoring: Scoring
    seconds: float  # that sampling took
    usages: list[Usage]


@dataclass(frozen=True)
class Experience:
    roles: Roles
    inputs: Inputs
    rewards: RewardFunctions
    settings: Settings
    stop: Stop

    def sampling_params(self) -> SamplingParams:
        rollout = self.settings.rollout
        return SamplingParams(
            rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k, self.inputs.end_ids, rollout.stop
        )

    def draw(self, prompts: Mapping[int, Prompt], count: int, params: SamplingParams, step: int) -> Draw:
        """`count` samples for each prompt, given by its row number. This is the one place where a row is played out.

        A group goes to the reward function as soon as it has ended. Only the rollout's pool is called.
        """
        began, listed, seed = time.perf_counter(), list(prompts.values()), self.settings.run.seed
        requests = [
            Request(
                prompt.ids, [sample_seed(seed, step, row, index) for index in range(count)], prompt.messages is None
            )
            for row, prompt in prompts.items()
        ]
        groups, scoring, usages = {}, Scoring(self.rewards), list[Usage]()
        for group, completions in self.roles.rollout.stream(requests, params, usages):
            groups[group] = [
                Sample(group, index, listed[group], one, one.text) for index, one in enumerate(completions)
            ]
            scoring.add(group, [_reward_call(sample) for sample in groups[group]])
        if len(groups) < len(requests):
            raise RunError("Sampling was given up, since the run is stopping.")
        scoring.finish()
        return Draw(
            [sample for group in sorted(groups) for sample in groups[group]],
            scoring,
            time.perf_counter() - began,
            usages,
        )

    def score(self, draw: Draw) -> tuple[list[Sample], Metrics]:
        """The weighted sum of the functions' scores, the model's and the overlong penalty."""
        samples, reward, metrics = draw.samples, self.settings.reward, Metrics()
        self.roles.costs.append(Cost("gen", self.roles.rollout.pool, draw.usages))
        with self.stop.abandonable(), bounded_wait():  # by reward.timeout_s
            outcomes = draw.scoring.outcomes()
        weights = {name: term.weight for name, term in self.rewards.terms.items()}
        if self.roles.reward is not None and (codec := self.inputs.reward_model) is not None:
            texts, truncated = codec.encode([sample.prompt for sample in samples], [sample.text for sample in samples])
            outcomes["model"] = [Outcome(score, {}, None) for score in codec.scores(self.roles.reward.infer(texts))]
            weights["model"], metrics["reward/truncated_texts"] = reward.model.weight, truncated
        if not outcomes:  # `eval` can do without
            return samples, metrics
        scores = [
            self._total(sample, dict(zip(outcomes, own, strict=True)), weights)
            for sample, *own in zip(samples, *outcomes.values(), strict=True)
        ]
        failures = [score for score in scores if isinstance(score, str)]
        if self.rewards.terms:
            metrics["reward/skipped_samples"] = len(failures)
        if failures:
            log.warning("Skipped %d of %d samples. The first: %s", len(failures), len(samples), failures[0])
        pairs = zip(samples, scores, strict=True)
        return [
            replace(sample, scored=score) if isinstance(score, Score) else sample for sample, score in pairs
        ], metrics

    def _total(self, sample: Sample, outcomes: Mapping[str, Outcome], weights: Mapping[str, float]) -> Score | str:
        """Or why there is none."""
        reward = self.settings.reward
        parts = {name: outcome.score for name, outcome in outcomes.items() if outcome.score is not None}
        if failure := next((outcome.failure for outcome in outcomes.values() if outcome.failure), None):
            return failure
        if not parts:
            failure = f"Every reward function returned None for {sample.prompt.row.place}."
            return str(failed(failure, _reward_call(sample), reward).failure)
        total = sum(weights[name] * part for name, part in parts.items())
        if reward.overlong_tokens:
            limit = self.settings.rollout.max_new_tokens
            parts["overlong"] = overlong_penalty(len(sample.completion.tokens), limit, reward.overlong_tokens)
        fields = {
            key if name == "function" else f"{name}/{key}": value
            for name, outcome in outcomes.items()
            for key, value in outcome.fields.items()
        }
        return Score(total + reward.overlong_penalty * parts.get("overlong", 0.0), total, parts, fields)


def _reward_call(sample: Sample) -> RewardCall:
    row, completion = sample.prompt.row, sample.completion
    ours = {"finish_reason": completion.finish_reason, "response_tokens": len(completion.tokens)}
    info = {"prompt": row.prompt} | row.extra_info | ours
    return RewardCall(
        row.place, row.data_source, sample.text, row.answer, info, row.columns, completion.tokens, row.prompt
    )


def grouped(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Those that have a score."""
    scored = (sample for sample in samples if sample.scored)
    return [list(group) for _, group in groupby(scored, key=lambda sample: sample.group)]


def sample_metrics(samples: Sequence[Sample]) -> Metrics:
    scores = [sample.score for sample in samples if sample.score is not None]
    metrics = describe("critic/score", torch.tensor(scores, dtype=torch.float64))
    metrics |= score_metrics([sample.scored for sample in samples if sample.scored])
    metrics |= describe("prompt_length", torch.tensor([len(sample.prompt.ids) for sample in samples]))
    metrics |= describe("response_length", torch.tensor([len(sample.completion.tokens) for sample in samples]))
    metrics["response_length/clip_ratio"] = sum(sample.is_truncated for sample in samples) / len(samples)
    if groups := [group for group in grouped(samples) if len(group) > 1]:
        metrics["reward/alike_groups"] = sum(len({s.score for s in group}) == 1 for group in groups) / len(groups)
    return metrics


def to_batch(samples: Sequence[Sample], settings: AlgorithmSettings) -> tuple[Batch, Tensor]:
    """The scored samples as a batch, and per-token rewards with each score on its response's last token."""
    groups = grouped(samples)
    samples = [sample for group in groups for sample in group]
    batch = Batch.of(
        [group[0].prompt.ids for group in groups], [[s.completion.tokens for s in group] for group in groups]
    )
    log_probs = joined([sample.completion.token_log_probs for sample in samples], np.float32)
    batch = replace(batch, sampler_log_probs_T=log_probs)
    if settings.advantage == "remax":
        batch = replace(
            batch, greedy_scores_T=batch.spread(torch.tensor([s.greedy_score for s in samples], dtype=torch.float64))
        )
    scores_S = torch.tensor([sample.score for sample in samples], dtype=torch.float64)
    truncated_S = torch.tensor([sample.is_truncated for sample in samples], dtype=torch.bool)
    if settings.truncated == "penalise":
        scores_S = scores_S - settings.truncated_penalty * truncated_S.double()
    if settings.truncated == "mask":
        batch = replace(batch, trained_T=batch.spread(~truncated_S))
    rewards_T = torch.from_numpy(np.zeros(len(log_probs)))
    rewards_T[batch.response_lengths_S.cumsum(0) - 1] = scores_S
    return batch, rewards_T
