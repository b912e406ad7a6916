"""From per-token rewards to advantages and returns. These run on the driver, over a whole step."""

from collections.abc import Callable

import torch
from torch import Tensor

from framework.batch import Batch, given, starts
from framework.settings import AlgorithmSettings

Advantage = Callable[[Batch, Tensor, AlgorithmSettings], tuple[Tensor, Tensor]]


def grpo(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    """A response's reward, standardised within its group (DeepSeekMath, Shao et al. 2024)."""
    rewards_S = batch.totals(rewards_T.double())
    advantages_S = torch.zeros_like(rewards_S)
    for group in batch.groups():
        rewards = rewards_S[group]
        if rewards.max() > rewards.min():  # the mean of equal numbers can differ from them by rounding
            advantages_S[group] = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    advantages_T = batch.spread(advantages_S).float() * batch.trained_T
    return advantages_T, advantages_T


def gae(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al. 2016), whitened. Untrained tokens are stepped over."""
    trained = batch.trained_T
    rewards, values = rewards_T[trained].double(), given(batch.values_T)[trained].double()
    lengths = batch.totals(trained.long())
    firsts = starts(lengths)
    advantages = torch.zeros_like(rewards)
    next_value, next_advantage = rewards.new_zeros(2, len(batch))
    for position in reversed(range(int(lengths.max()))):
        live = lengths > position
        tokens = firsts[live] + position
        delta = rewards[tokens] + settings.gamma * next_value[live] - values[tokens]
        advantages[tokens] = delta + settings.gamma * settings.lam * next_advantage[live]
        next_value[live], next_advantage[live] = values[tokens], advantages[tokens]
    zeros_T = torch.zeros(len(trained))
    return (
        zeros_T.masked_scatter(trained, whiten(advantages).float()),
        zeros_T.masked_scatter(trained, (advantages + values).float()),
    )


def whiten(values: Tensor) -> Tensor:
    if len(values) < 2:
        return torch.zeros_like(values)
    return (values - values.mean()) / (values.var() + 1e-8).sqrt()


ADVANTAGES: dict[str, Advantage] = {"grpo": grpo, "gae": gae}
