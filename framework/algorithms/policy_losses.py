"""Per-token policy losses. Each also returns metrics, which are averaged over tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from framework.batch import Batch, given
from framework.settings.schema import AlgorithmSettings

TokenLoss = tuple[Tensor, dict[str, Tensor]]
PolicyLoss = Callable[[Tensor, Tensor, Batch, AlgorithmSettings], TokenLoss]


def _clipped(ratio_T: Tensor, batch: Batch, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    """Return the clipped surrogate loss, and a mask of the tokens where clipping applies."""
    unclipped = -given(batch.advantages_T) * ratio_T
    clipped = -given(batch.advantages_T) * ratio_T.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def ppo(log_probs_T: Tensor, old_log_probs_T: Tensor, batch: Batch, settings: AlgorithmSettings) -> TokenLoss:
    """Return PPO's clipped loss (Schulman et al. 2017) with the dual clip (Ye et al. 2020)."""
    log_ratio = (log_probs_T - old_log_probs_T).clamp(-20, 20)
    loss, is_clipped = _clipped(log_ratio.exp(), batch, settings)
    ceiling = -given(batch.advantages_T) * settings.dual_clip
    over = (ceiling > 0) & (loss > ceiling)
    per_token = {"actor/pg_clipfrac": is_clipped, "actor/pg_clipfrac_lower": over, "actor/ppo_kl": -log_ratio}
    return torch.where(over, ceiling, loss), per_token


def gspo(log_probs_T: Tensor, old_log_probs_T: Tensor, batch: Batch, settings: AlgorithmSettings) -> TokenLoss:
    """Return the clipped loss with one ratio per response, the geometric mean over tokens (GSPO, Zheng et al. 2025)."""
    log_ratio = (log_probs_T - old_log_probs_T).detach()
    mean_S = batch.totals(log_ratio * batch.trained_T) / batch.totals(batch.trained_T.float()).clamp(min=1)
    ratio = (batch.spread(mean_S) + log_probs_T - log_probs_T.detach()).clamp(max=10).exp()
    loss, is_clipped = _clipped(ratio, batch, settings)
    return loss, {"actor/pg_clipfrac": is_clipped, "actor/ppo_kl": -log_ratio}


def cispo(log_probs_T: Tensor, old_log_probs_T: Tensor, batch: Batch, settings: AlgorithmSettings) -> TokenLoss:
    """Return the REINFORCE loss with a clipped importance weight (CISPO, MiniMax-M1, 2025).

    Unlike PPO's clip, this leaves every token a gradient.
    """
    log_ratio = (log_probs_T - old_log_probs_T).detach().clamp(-20, 20)
    weight = log_ratio.exp().clamp(1 - settings.clip_low, 1 + settings.clip_high)
    per_token = {"actor/pg_clipfrac": weight != log_ratio.exp(), "actor/ppo_kl": -log_ratio}
    return -weight * given(batch.advantages_T) * log_probs_T, per_token


POLICY_LOSSES: dict[str, PolicyLoss] = {"ppo": ppo, "gspo": gspo, "cispo": cispo}
