"""From per-token rewards to advantages and returns. These run on the driver, over a whole step."""

from collections.abc import Callable

import torch
from torch import Tensor

from framework.batch import Batch, given, starts
from framework.settings.schema import AlgorithmSettings

Result = tuple[Tensor, Tensor]  # advantages and returns, which are 0 on untrained tokens
Advantage = Callable[[Batch, Tensor, AlgorithmSettings], Result]


def grpo(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """A response's reward, standardised within its group (DeepSeekMath, Shao et al. 2024)."""
    return _within_groups(batch, rewards_T, lambda rewards: (rewards - rewards.mean()) / (rewards.std() + 1e-6))


def dr_grpo(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """Its reward less the group's mean (Dr. GRPO, Liu et al. 2025)."""
    return _within_groups(batch, rewards_T, lambda rewards: rewards - rewards.mean())


def rloo(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """Its reward less the mean of the others in its group (Ahmadian et al. 2024)."""
    return _within_groups(batch, rewards_T, lambda rewards: rewards - (rewards.sum() - rewards) / (len(rewards) - 1))


def reinforce_pp(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """The discounted reward still to come, whitened over the step (REINFORCE++, Hu 2025)."""
    returns_T = discounted_returns(batch, rewards_T, settings.gamma)
    return _whitened(batch, returns_T), returns_T.float()


def reinforce_pp_baseline(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """The reward less the group's mean, whitened over the step's tokens."""
    advantages_T = _whitened(batch, dr_grpo(batch, rewards_T, settings)[0].double())
    return advantages_T, advantages_T


def remax(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """The reward still to come, less the score of the prompt's greedy response (Li et al. 2024)."""
    returns_T = discounted_returns(batch, rewards_T, 1.0)
    return (returns_T - given(batch.greedy_scores_T) * batch.trained_T).float(), returns_T.float()


def gae(batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> Result:
    """Generalised advantage estimation (Schulman et al. 2016), whitened."""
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
    """For each trained token, the discounted sum from there to its response's end. Others are stepped over."""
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
