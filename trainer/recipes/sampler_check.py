"""Stopping a run whose sampler does not have the actor's weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from framework.batch import Batch
from framework.data.prompts import Prompt
from framework.errors import RunError
from framework.sampling import Request, SamplingParams, sample_seed
from trainer.startup.roles import Roles

log = logging.getLogger("windlass")

_PROMPTS, _SAMPLES, _TOKENS = 8, 2, 32


class SamplerCheck:
    """Checks that the sampler agrees with the actor.

    Chance or staleness may explain a large difference in a step, so that only triggers a comparison with equal weights.
    """

    def __init__(self, roles: Roles, tokenizer: Any, params: SamplingParams, limit: float | None) -> None:
        self._roles, self._limit, self._explained = roles, limit, 0.0
        self._stand_in = tokenizer.encode("a b c")  # for a row that leaves its prompt to an environment or a program
        self._params = replace(params, max_new_tokens=min(params.max_new_tokens, _TOKENS), end_ids=frozenset(), stop=())

    def is_doubtful(self, difference: float) -> bool:
        return self._limit is not None and difference > max(self._limit, 2 * self._explained)

    def explain(self, difference: float, prompts: Sequence[Prompt], step: int) -> None:
        found = self.require(prompts, f"After step {step}")
        self._explained = difference
        log.warning(
            "Step %d: sampler and actor differ by %.2f in log-prob, but by %.2f with the same weights. With "
            "rollout.max_staleness=1, that means that one step moves the policy far; a lower actor.lr would help.",
            step,
            difference,
            found,
        )

    def require(self, prompts: Sequence[Prompt], when: str) -> float:
        """Compare the idle sampler with the actor on a few prompts, and return their mean difference in log-prob."""
        if self._limit is None:
            return 0.0
        self._roles.rollout.follow(self._roles.actor)
        ids = [prompts[row].ids or self._stand_in for row in range(min(len(prompts), _PROMPTS))]
        seeds = [(row, sample_seed(0, 0, row, index)) for row in range(len(ids)) for index in range(_SAMPLES)]
        completions = self._roles.rollout.generate([Request(ids[row], seed, self._params) for row, seed in seeds])
        batch = Batch.of([ids[row] for row, _ in seeds], [[completion.tokens] for completion in completions])
        sampled_T = torch.tensor([value for completion in completions for value in completion.log_probs])
        difference = (self._roles.actor.infer(batch) - sampled_T).abs().mean().item()
        if not difference <= self._limit:
            raise RunError(
                f"{when}, the sampler's log-probs differ from the actor's by {difference:.2f} per token, which is over "
                f"rollout.max_log_prob_difference={self._limit:g}; bf16's rounding gives about 0.04. The sampler has "
                "other weights or computes the model differently, so training would learn from the wrong policy. "
                "Try the other rollout.backend, or model.dtype=fp32 to rule out rounding."
            )
        return difference
