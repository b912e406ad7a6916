"""Estimators that turn per-token rewards into advantages and returns. They run on the driver, over a whole step."""

from collections.abc import Callable

import torch
from torch import Tensor

from framework.batch import Batch, given, starts
from framework.settings.schema import AlgorithmSettings

Result = tuple[Tensor, Tensor]  # advantages and returns, which are 0 on untrained tokens
Advantage = Callable[[Batch, Tensor, AlgorithmSettings], Result]


def grpo(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """Standardise each response's reward within its group (DeepSeekMath, Shao et al. 2024)."""
    return _within_groups(batch, rewards_T, lambda rewards: (rewards - rewards.mean()) / (rewards.std() + 1e-6))


def dr_grpo(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """Subtract the group's mean from each response's reward (Dr. GRPO, Liu et al. 2025)."""
    return _within_groups(batch, rewards_T, lambda rewards: rewards - rewards.mean())


def rloo(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """Subtract from each response's reward the mean of the others in its group (RLOO, Ahmadian et al. 2024)."""
    return _within_groups(batch, rewards_T, lambda rewards: rewards - (rewards.sum() - rewards) / (len(rewards) - 1))


def reinforce_pp(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """Whiten the discounted returns over the step's tokens (REINFORCE++, Hu 2025)."""
    returns_T = discounted_returns(batch, rewards_T, settings.gamma)
    return _whitened(batch, returns_T), returns_T.float()


def reinforce_pp_baseline(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """Subtract the group's mean from each response's reward, and whiten the result over the step's tokens."""
    advantages_T = _whitened(batch, dr_grpo(batch, rewards_T, settings)[0].double())
    return advantages_T, advantages_T


def remax(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """Subtract the score of the prompt's greedy response from the undiscounted returns (ReMax, Li et al. 2024)."""
    returns_T = discounted_returns(batch, rewards_T, 1.0)
    return (returns_T - given(batch.greedy_scores_T) * batch.trained_T).float(), returns_T.float()


def gae(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """Compute generalised advantage estimates (Schulman et al. 2016), and whiten them."""
    trained, values_T = batch.trained_T, given(batch.values_T).double() * batch.trained_T
    next_values = values_T[trained].roll(-1)
    lengths = batch.totals(trained)
    next_values[(lengths.cumsum(0) - 1)[lengths > 0]] = 0
    deltas_T = rewards_T + settings.gamma * torch.zeros_like(values_T).masked_scatter(trained, next_values) - values_T
    advantages_T = discounted_returns(batch, deltas_T, settings.gamma * settings.lam)
    return _whitened(batch, advantages_T), (advantages_T + values_T).float()


def _within_groups(batch: Batch, rewards_T: Tensor, compare: Callable[[Tensor], Tensor]) -> Result:
    rewards_S = batch.totals(rewards_T.double())
    advantages_S = torch.zeros_like(rewards_S)
    for group in batch.groups():
        rewards = rewards_S[group]
        if rewards.max() > rewards.min():  # the mean of equal numbers can differ from them by rounding
            advantages_S[group] = compare(rewards)
    advantages_T = batch.spread(advantages_S.float()).masked_fill_(~batch.trained_T, 0)
    return advantages_T, advantages_T


def discounted_returns(batch: Batch, values_T: Tensor, discount: float) -> Tensor:
    """Return the discounted sum from each trained token to the end of its response, skipping untrained tokens."""
    sums, lengths = values_T[batch.trained_T].double(), batch.totals(batch.trained_T)
    firsts = starts(lengths)
    for position in reversed(range(1, int(lengths.max()))):
        tokens = firsts[lengths > position] + position
        sums[tokens - 1] += discount * sums[tokens]
    return sums.new_zeros(len(values_T)).masked_scatter(batch.trained_T, sums)


def _whitened(batch: Batch, values_T: Tensor) -> Tensor:
    values = batch.trained_only(values_T)
    if len(values) < 2:
        return torch.zeros(len(values_T))
    return ((values_T - values.mean()) / (values.var() + 1e-8).sqrt() * batch.trained_T).float()


ADVANTAGES: dict[str, Advantage] = {
    function.__name__: function for function in (grpo, dr_grpo, rloo, reinforce_pp, reinforce_pp_baseline, remax, gae)
}
