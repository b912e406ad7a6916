"""Estimates of the policy's KL divergence from the reference, and the controller of its weight in the reward."""

from torch import Tensor

from framework.batch import Batch, given
from framework.settings.schema import AlgorithmSettings


def kl_estimate(log_probs_T: Tensor, ref_log_probs_T: Tensor, estimator: str) -> Tensor:
    """Estimate the KL per token, with the estimators of Schulman's "Approximating KL Divergence" (2020).

    An estimator whose name ends in + keeps its value but takes k2's gradient, which is the unbiased one.
    """
    log_ratio = log_probs_T - ref_log_probs_T
    if estimator.endswith("+"):
        k2 = log_ratio.square() / 2
        return kl_estimate(log_probs_T, ref_log_probs_T, estimator[:-1]).detach() + (k2 - k2.detach())
    match estimator:
        case "k1":
            return log_ratio
        case "abs":
            return log_ratio.abs()
        case "k2":
            return log_ratio.square() / 2
        case _:
            inverse = (-log_ratio).clamp(-20, 20)
            return (inverse.expm1() - inverse).clamp(-10, 10)


def next_kl_coef(coef: float, observed_kl: float, sequences: int, settings: AlgorithmSettings) -> float:
    """Move the coefficient so that KL nears its target (Ziegler et al. 2019). Without a target it is fixed."""
    if settings.kl_target is None:
        return coef
    error = min(max(observed_kl / settings.kl_target - 1, -0.2), 0.2)
    # A step longer than the horizon counts as one horizon, or the coefficient could turn negative.
    return coef * (1 + error * min(sequences / settings.kl_horizon_sequences, 1.0))


class KlPenalty:
    """The KL term in the reward. With `algorithm.kl_target`, its coefficient adapts from step to step."""

    def __init__(self, settings: AlgorithmSettings) -> None:
        self._settings, self.coef = settings, settings.kl_reward_coef

    def apply(self, batch: Batch, rewards_T: Tensor, metrics: dict[str, float]) -> Tensor:
        """Subtract the penalty from the rewards, and then adapt the coefficient for the next step."""
        settings, coef = self._settings, self.coef
        if not settings.kl_reward_coef:
            return rewards_T
        kl_T = kl_estimate(given(batch.old_log_probs_T), given(batch.ref_log_probs_T), settings.kl_reward_estimator)
        kl_T = kl_T * batch.trained_T
        tokens_S = batch.totals(batch.trained_T)
        if tokens_S.any():
            observed = (batch.totals(kl_T) / tokens_S)[tokens_S > 0].mean().item()
            metrics["actor/reward_kl_penalty"] = observed
            self.coef = next_kl_coef(coef, observed, len(batch), settings)
        metrics["actor/reward_kl_penalty_coeff"] = coef
        return rewards_T - coef * kl_T
