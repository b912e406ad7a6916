"""Episodes, each one rollout of a row, and the conversion of a step's episodes into a batch."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from framework.batch import Batch, joined
from framework.data.messages import Messages
from framework.data.prompts import Prompt
from framework.errors import Failure
from framework.metrics import Metrics, describe
from framework.rewards.totals import Score, score_metrics
from framework.sampling import Completion, FinishReason, SamplingParams
from framework.settings.schema import AlgorithmSettings


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """A prompt and the tokens that follow it. Suffix T marks an array with an entry for each of those tokens."""

    prompt_ids: list[int]
    ids_T: np.ndarray  # exactly as they were sampled or observed
    trained_T: np.ndarray  # false for tokens that the model did not write, or that another sequence trains
    log_probs_T: np.ndarray  # as the sampler reported them
    versions_T: np.ndarray  # the version of the weights that sampled each token

    @classmethod
    def sampled(cls, prompt_ids: list[int], completion: Completion) -> Self:
        """Return the sequence of one response, all of which is trained."""
        trained_T = np.broadcast_to(True, len(completion.tokens))
        return cls(prompt_ids, completion.tokens, trained_T, completion.token_log_probs, completion.token_versions())


# Why an agent's episode ended: the model answered without a call, the environment or program ended it, it reached
# agent.max_turns, it ran out of tokens, or the user's code failed.
EndReason = Literal["answered", "done", "max_turns", "length", "failed"]


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """An agent's episode as people and reward functions read it."""

    messages: Messages  # the prompt's, and then all turns and results; after a fork, those of the last sequence
    prompt_messages: int  # how many of them come before the model's first turn
    task: Messages  # what rewards take for the prompt; after a fork, the model itself may have written those messages
    last_turn: Completion | None  # None if the episode failed
    turns: int  # the model's turns, in all sequences
    end: EndReason
    has_tools: bool = False  # whether the model was offered any
    calls: int = 0  # malformed ones included
    malformed_calls: int = 0  # calls that could not be parsed, or that named no known tool
    failed_calls: int = 0  # all calls that were answered with an error
    retries: int = 0  # earlier attempts at this episode that hung or crashed
    waited_s: float = 0.0  # the time spent in tools and the environment
    tool_rewards: tuple[float, ...] = ()  # passed to reward functions, and not added to the score
    extra_fields: Mapping[str, Any] = field(default_factory=dict)  # what verl's tools stored
    environment: bytes | None = None  # a pickled copy of the environment at the end


@dataclass(frozen=True, eq=False)
class Episode:
    """One rollout of a row. It counts once in its group and in the loss, however many sequences it has."""

    prompt: Prompt
    sequences: tuple[TokenSequence, ...]  # several, if a later turn rewrote the history
    text: str  # the response, without special tokens
    text_with_special_tokens: str
    finish_reason: FinishReason
    rewards: Mapping[str, float] = field(default_factory=dict)  # given during the rollout, and added to the score
    fields: Mapping[str, float | str] = field(default_factory=dict)  # further figures that came with those rewards
    conversation: Conversation | None = None  # None for a single turn without an agent
    failure: Failure | None = None  # set if the user's code hung or crashed, in which case there may be no sequence
    shows_special_tokens: bool = False  # the value of reward.keep_special_tokens
    group: int = 0  # the row's place in the step
    index: int = 0  # the episode's place in the group
    scored: Score | None = None  # None before scoring, and if a reward function failed
    greedy_score: float | None = None  # the score of the row's greedy episode, if the algorithm needs one

    @property
    def score(self) -> float | None:
        return self.scored.total if self.scored else None

    @property
    def shown_text(self) -> str:
        """Return the response as reward functions get it, which is also how files and the terminal show it."""
        return self.text_with_special_tokens if self.shows_special_tokens else self.text

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def verl_turns(self) -> int:
        """Return verl's `num_turns`, which counts the prompt, the model's turns and each round of answers to them."""
        if (talk := self.conversation) is None:
            return 2
        roles = (message["role"] == "assistant" for message in talk.messages[talk.prompt_messages :])
        return 1 + talk.turns + sum(not is_models for is_models, _ in groupby(roles))

    @property
    def response_tokens(self) -> int:
        return sum(len(sequence.ids_T) for sequence in self.sequences)

    @property
    def oldest_version(self) -> int | None:
        """Return the version of the oldest weights that sampled a trained token, or None if no token is trained."""
        trained = (s.versions_T if s.trained_T.all() else s.versions_T[s.trained_T] for s in self.sequences)
        return min((int(versions.min()) for versions in trained if len(versions)), default=None)


class Generate(Protocol):
    """One episode's access to the sampler."""

    params: SamplingParams
    group_seed: int  # the same for all episodes of a row in a step, so that they face the same environment

    def __call__(
        self,
        prompt_ids: list[int],
        *,
        max_new_tokens: int | None = None,
        stop: tuple[str, ...] = (),
        continues_text: bool = False,
    ) -> Awaitable[Completion]:
        """Sample one response, which also ends at the `stop` strings. Each call has a seed of its own."""


Play = Callable[[Prompt, Generate], Awaitable[Episode]]


async def single_turn(prompt: Prompt, generate: Generate) -> Episode:
    """Run an episode that consists of one response to the row's prompt."""
    completion = await generate(prompt.ids, continues_text=prompt.messages is None or bool(prompt.prefill))
    return Episode(
        prompt=prompt,
        sequences=(TokenSequence.sampled(prompt.ids, completion),),
        text=completion.text,
        text_with_special_tokens=completion.text_with_special_tokens,
        finish_reason=completion.finish_reason,
    )


def scored_groups(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """Group the scored episodes by row."""
    scored = (episode for episode in episodes if episode.scored)
    return [list(group) for _, group in groupby(scored, key=lambda episode: episode.group)]


def episode_metrics(episodes: Sequence[Episode]) -> Metrics:
    scores = [episode.score for episode in episodes if episode.score is not None]
    metrics = describe("critic/score", torch.tensor(scores, dtype=torch.float64))
    metrics |= score_metrics([episode.scored for episode in episodes if episode.scored])
    if whole := [episode for episode in episodes if not episode.failure]:
        metrics |= describe("prompt_length", torch.tensor([len(episode.prompt.ids) for episode in whole]))
        metrics |= describe("response_length", torch.tensor([episode.response_tokens for episode in whole]))
        metrics["response_length/clip_ratio"] = sum(episode.is_truncated for episode in whole) / len(whole)
    if groups := [group for group in scored_groups(episodes) if len(group) > 1]:
        metrics["reward/alike_groups"] = sum(len({one.score for one in group}) == 1 for group in groups) / len(groups)
    return metrics


def to_batch(groups: Sequence[Sequence[Episode]], settings: AlgorithmSettings) -> tuple[Batch, Tensor]:
    """Return scored episodes as a batch, and their rewards per token."""
    episodes = [episode for group in groups for episode in group]
    sequences = [sequence for episode in episodes for sequence in episode.sequences]
    prompts, responses = [], []
    for group in groups:
        own = (sequence for episode in group for sequence in episode.sequences)
        for prompt_ids, run in groupby(own, key=lambda sequence: sequence.prompt_ids):
            prompts.append(prompt_ids)
            responses.append([sequence.ids_T for sequence in run])
    counts_E = torch.tensor([len(episode.sequences) for episode in episodes], dtype=torch.long)
    group_of_E = torch.tensor([number for number, group in enumerate(groups) for _ in group], dtype=torch.long)
    batch = replace(
        Batch.of(prompts, responses),
        episode_of_S=torch.arange(len(episodes)).repeat_interleave(counts_E),
        group_of_S=group_of_E.repeat_interleave(counts_E),
        trained_T=joined([sequence.trained_T for sequence in sequences], np.bool_),
        sampler_log_probs_T=joined([sequence.log_probs_T for sequence in sequences], np.float32),
    )
    spread = batch.by_episode().spread
    if episodes and episodes[0].greedy_score is not None:
        greedy_E = torch.tensor([episode.greedy_score for episode in episodes], dtype=torch.float64)
        batch = replace(batch, greedy_scores_T=spread(greedy_E))
    scores_E = torch.tensor([episode.score for episode in episodes], dtype=torch.float64)
    truncated_E = torch.tensor([episode.is_truncated for episode in episodes], dtype=torch.bool)
    if settings.truncated == "penalise":
        scores_E = scores_E - settings.truncated_penalty * truncated_E.double()
    if settings.truncated == "mask":
        batch = replace(batch, trained_T=batch.trained_T & spread(~truncated_E))
    return batch, token_rewards(batch.by_episode(), scores_E)


def token_rewards(batch: Batch, scores_S: Tensor) -> Tensor:
    """Put each score on its response's last trained token, since returns skip untrained tokens.

    A response without a trained token has the score on its last token, so that it still counts in its group.
    """
    rewards_T, trained_T = np.zeros(len(batch.trained_T)), batch.trained_T.numpy()
    last_tokens = [span.stop - 1 - trained_T[span][::-1].argmax() for span in batch.spans_of(range(len(batch)))]
    rewards_T[last_tokens] = scores_S.numpy()
    return torch.from_numpy(rewards_T)
