"""Turning prompts into scored samples, and samples into a batch. Training and validation share both."""

import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from framework.batch import Batch
from framework.data.prompts import Prompt, response_text
from framework.errors import RunError
from framework.metrics import Metrics, describe
from framework.rewards.processes import Outcome, RewardCall, RewardFunction
from framework.sampling import Completion, Request, SamplingParams, sample_seed
from framework.settings import AlgorithmSettings
from trainer.inputs import Inputs
from trainer.roles import Roles
from trainer.stopping import Stop

log = logging.getLogger("windlass")


@dataclass(frozen=True)
class Sample:
    group: int  # the prompt's place in the step
    index: int  # the sample's place in the group
    prompt: Prompt
    completion: Completion
    text: str
    score: float | None = None  # None: not scored yet, or skipped because the reward function failed

    @property
    def is_truncated(self) -> bool:
        return self.completion.finish_reason == "length"


@dataclass(frozen=True)
class Draw:
    """Samples whose scores may still be on their way."""

    samples: list[Sample]
    outcomes: list[Future[Outcome]]
    seconds: float  # that sampling took


@dataclass(frozen=True)
class Experience:
    roles: Roles
    inputs: Inputs
    reward_function: RewardFunction | None
    seed: int
    stop: Stop

    def draw(self, prompts: Mapping[int, Prompt], count: int, params: SamplingParams, step: int) -> Draw:
        """`count` samples for each prompt, given by its row number. This is the one place where a row is played out.

        A group goes to the reward function as soon as it has ended. Only the rollout's pool is called.
        """
        began, listed = time.perf_counter(), list(prompts.values())
        requests = [
            Request(prompt.ids, [sample_seed(self.seed, step, row, index) for index in range(count)])
            for row, prompt in prompts.items()
        ]
        drawn = []
        for group, completions in self.roles.rollout.stream(requests, params):
            for index, completion in enumerate(completions):
                # An end token need not be a special token, and is never part of the text.
                ids = completion.ids[:-1] if completion.finish_reason == "eos" else completion.ids
                text = response_text(self.inputs.tokenizer, listed[group], ids)
                sample = Sample(group, index, listed[group], completion, text)
                drawn.append((sample, self.reward_function and self.reward_function.submit(_reward_call(sample))))
        if len(drawn) < len(requests) * count:
            raise RunError("Sampling was given up, since the run directory holds a file that asks for a stop.")
        drawn.sort(key=lambda pair: pair[0].group)
        outcomes = [outcome for _, outcome in drawn if outcome]
        return Draw([sample for sample, _ in drawn], outcomes, time.perf_counter() - began)

    def score(self, draw: Draw) -> tuple[list[Sample], Metrics]:
        """The function's score plus the model's, whichever are set."""
        samples = draw.samples
        has_reward = self.reward_function is not None or self.roles.reward is not None  # `eval` can do without
        scores: list[float | None] = [0.0 if has_reward else None] * len(samples)
        metrics: Metrics = {}
        if self.reward_function is not None:
            with self.stop.abandonable():
                outcomes = [outcome.result() for outcome in draw.outcomes]
            scores = [outcome.score for outcome in outcomes]
            failures = [outcome.failure for outcome in outcomes if outcome.failure]
            metrics["reward/skipped_samples"] = len(failures)
            if failures:
                log.warning("Skipped %d of %d samples. The first: %s", len(failures), len(samples), failures[0])
        if self.roles.reward is not None and (codec := self.inputs.reward_model) is not None:
            texts, truncated = codec.encode([sample.prompt for sample in samples], [sample.text for sample in samples])
            pairs = zip(scores, codec.scores(self.roles.reward.infer(texts)), strict=True)
            scores = [None if score is None else score + more for score, more in pairs]
            metrics["reward/truncated_texts"] = truncated
        return [replace(sample, score=score) for sample, score in zip(samples, scores, strict=True)], metrics


def _reward_call(sample: Sample) -> RewardCall:
    row = sample.prompt.row
    extra_info = row.extra_info | {"prompt": row.prompt, "finish_reason": sample.completion.finish_reason}
    return RewardCall(row.place, row.data_source, sample.text, row.answer, extra_info)


def sample_metrics(samples: Sequence[Sample]) -> Metrics:
    scores = [sample.score for sample in samples if sample.score is not None]
    metrics = describe("critic/score", torch.tensor(scores, dtype=torch.float64))
    metrics |= describe("prompt_length", torch.tensor([len(sample.prompt.ids) for sample in samples]))
    metrics |= describe("response_length", torch.tensor([len(sample.completion.ids) for sample in samples]))
    metrics["response_length/clip_ratio"] = sum(sample.is_truncated for sample in samples) / len(samples)
    metrics["perf/total_num_tokens"] = sum(len(sample.prompt.ids) + len(sample.completion.ids) for sample in samples)
    return metrics


def to_batch(samples: Sequence[Sample], settings: AlgorithmSettings) -> tuple[Batch, Tensor]:
    """The scored samples as a batch, and per-token rewards with each score on its response's last token."""
    samples = [sample for sample in samples if sample.score is not None]
    groups = [list(group) for _, group in groupby(samples, key=lambda sample: sample.group)]
    batch = Batch.of([group[0].prompt.ids for group in groups], [[s.completion.ids for s in group] for group in groups])
    log_probs = torch.tensor([log_prob for sample in samples for log_prob in sample.completion.log_probs])
    batch = replace(batch, sampler_log_probs_T=log_probs)
    scores_S = torch.tensor([sample.score for sample in samples], dtype=torch.float64)
    truncated_S = torch.tensor([sample.is_truncated for sample in samples], dtype=torch.bool)
    if settings.truncated == "penalise":
        scores_S = scores_S - settings.truncated_penalty * truncated_S.double()
    if settings.truncated == "mask":
        batch = replace(batch, trained_T=batch.spread(~truncated_S))
    rewards_T = torch.zeros(len(log_probs), dtype=torch.float64)
    rewards_T[batch.response_lengths_S.cumsum(0) - 1] = scores_S
    return batch, rewards_T
