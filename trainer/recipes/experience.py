"""Turning prompts into scored samples, and samples into a batch. Training and validation share both."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from engine.devices.meter import Usage
from engine.progress import bounded_wait
from framework.batch import Batch, joined
from framework.data.prompts import Prompt
from framework.errors import RunError
from framework.metrics import Metrics, describe
from framework.rewards.processes import Outcome, RewardCall, RunProgress, failed
from framework.rewards.scoring import RewardFunctions, Scoring
from framework.rewards.totals import Score, overlong_penalty, score_metrics
from framework.sampling import Completion, Request, SamplingParams, sample_seed
from framework.settings.schema import AlgorithmSettings, Settings
from trainer.startup.inputs import Inputs
from trainer.startup.roles import Roles
from trainer.stopping import Stop
from workers.roles.model import Cost

log = logging.getLogger("windlass")

_PROMPT_END_CHARACTERS = 2000  # in which the built-in rewards look for a tag that the prompt has opened
_LARGEST_SCORE = torch.finfo(torch.float32).max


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
    max_new_tokens: int


@dataclass(frozen=True)
class Experience:
    roles: Roles
    inputs: Inputs
    rewards: RewardFunctions
    settings: Settings
    stop: Stop
    total_steps: int = 0  # for reward functions

    def sampling_params(self) -> SamplingParams:
        rollout = self.settings.rollout
        return SamplingParams(
            rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k, self.inputs.end_ids, rollout.stop
        )

    def draw(
        self, prompts: Mapping[int, Prompt], count: int, params: SamplingParams, step: int, *, validates: bool = False
    ) -> Draw:
        """Draw `count` samples for each prompt, given by its row number. Rows are played out only here.

        A group goes to the reward function as soon as it has ended. Only the rollout's pool is called.
        Validation has the same seeds after every step, so that a change in the score is a change in the model.
        """
        began, listed = time.perf_counter(), list(prompts.values())
        seed_of = partial(sample_seed, self.settings.run.seed, 0 if validates else step)
        requests = [
            Request(
                prompt.ids,
                [seed_of(row, index) for index in range(count)],
                continues_text=prompt.messages is None or bool(prompt.prefill),
            )
            for row, prompt in prompts.items()
        ]
        progress = RunProgress(step, steps_done=step if validates else step - 1, total_steps=self.total_steps)
        keeps_special = self.settings.reward.keep_special_tokens
        groups, scoring, usages = {}, Scoring(self.rewards), list[Usage]()
        for group, completions in self.roles.rollout.stream(requests, params, usages):
            groups[group] = [
                Sample(group, index, listed[group], one, one.text_with_special_tokens if keeps_special else one.text)
                for index, one in enumerate(completions)
            ]
            scoring.add(group, [self._reward_call(sample)._replace(progress=progress) for sample in groups[group]])
        if len(groups) < len(requests):
            raise RunError("Sampling was given up, since the run is stopping.")
        scoring.finish()
        samples = [sample for group in sorted(groups) for sample in groups[group]]
        return Draw(samples, scoring, time.perf_counter() - began, usages, params.max_new_tokens)

    def score(self, draw: Draw) -> tuple[list[Sample], Metrics]:
        """Give each sample the weighted sum of the functions' scores, the model's and the overlong penalty."""
        samples, reward, metrics = draw.samples, self.settings.reward, Metrics()
        self.roles.costs.append(Cost("gen", self.roles.rollout.pool, draw.usages))
        with self.stop.abandonable(), bounded_wait():  # by reward.timeout_s
            outcomes = draw.scoring.outcomes()
        weights = {name: term.weight for name, term in self.rewards.terms.items()}
        if self.roles.reward is not None and (codec := self.inputs.reward_model) is not None:
            texts, truncated = codec.encode(
                [s.prompt for s in samples],
                [s.completion.text for s in samples],
                policy_has_template=bool(self.inputs.tokenizer.chat_template),
            )
            outcomes["model"] = [Outcome(score, {}, None) for score in codec.scores(self.roles.reward.infer(texts))]
            weights["model"], metrics["reward/truncated_texts"] = reward.model.weight, truncated
        if not outcomes:  # `eval` can do without
            return samples, metrics
        scores = [
            self._total(sample, dict(zip(outcomes, own, strict=True)), weights, draw.max_new_tokens)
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

    def _total(
        self, sample: Sample, outcomes: Mapping[str, Outcome], weights: Mapping[str, float], limit_tokens: int
    ) -> Score | str:
        """Return the weighted score, or the failure message."""
        reward = self.settings.reward
        parts = {name: outcome.score for name, outcome in outcomes.items() if outcome.score is not None}
        if failure := next((outcome.failure for outcome in outcomes.values() if outcome.failure), None):
            return failure
        if not parts:
            failure = f"Every reward function returned None for {sample.prompt.row.place}."
            return str(failed(failure, self._reward_call(sample), reward).failure)
        total = sum(weights[name] * part for name, part in parts.items())
        if not abs(total) <= _LARGEST_SCORE:
            failure = f"The score for {sample.prompt.row.place} is {total:g}, which fp32 cannot hold. Scale it down."
            return str(failed(failure, self._reward_call(sample), reward).failure)
        if reward.overlong_tokens:
            parts["overlong"] = overlong_penalty(len(sample.completion.tokens), limit_tokens, reward.overlong_tokens)
        fields = {
            key if name == "function" else f"{name}/{key}": value
            for name, outcome in outcomes.items()
            for key, value in outcome.fields.items()
        }
        return Score(total + reward.overlong_penalty * parts.get("overlong", 0.0), total, parts, fields)

    def _reward_call(self, sample: Sample) -> RewardCall:
        prompt, row, completion = sample.prompt, sample.prompt.row, sample.completion
        ours = {"finish_reason": completion.finish_reason, "response_tokens": len(completion.tokens)}
        return RewardCall(
            place=row.place,
            data_source=row.data_source,
            solution_str=completion.text,
            ground_truth=row.answer,
            extra_info={"prompt": row.prompt} | row.extra_info | ours,
            columns=dict.fromkeys(self.inputs.columns) | dict(row.columns),
            response_ids=completion.tokens,
            prompt=row.prompt,
            with_special_tokens=completion.text_with_special_tokens,
            prompt_end=prompt.text.removesuffix(prompt.prefill)[-_PROMPT_END_CHARACTERS:],
            prefill=prompt.prefill,
        )


def grouped(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Group the scored samples by prompt."""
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
    """Return the scored samples as a batch, and their rewards per token."""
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
    return batch, token_rewards(batch, scores_S)


def token_rewards(batch: Batch, scores_S: Tensor) -> Tensor:
    """Put each score on its response's last trained token, since returns step over the others.

    A response without a trained token has the score on its last one, where it still counts in its group.
    """
    rewards_T, trained_T = np.zeros(len(batch.trained_T)), batch.trained_T.numpy()
    last_tokens = [span.stop - 1 - trained_T[span][::-1].argmax() for span in batch.spans_of(range(len(batch)))]
    rewards_T[last_tokens] = scores_S.numpy()
    return torch.from_numpy(rewards_T)
