"""Losses on one micro-batch.

A loss is a sum over tokens with weights that were fixed for the whole update, so the sum of the micro-batches'
gradients is the same however the update was divided.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from framework.algorithms.kl import kl_estimate
from framework.algorithms.policy_losses import POLICY_LOSSES, PolicyLoss
from framework.batch import Batch, given
from framework.settings.schema import Aggregation, AlgorithmSettings


class PolicyOutput(NamedTuple):
    log_probs_T: Tensor
    entropy_T: Tensor


class ValueOutput(NamedTuple):
    values_T: Tensor
    hidden_NH: Tensor


class Loss(NamedTuple):
    total: Tensor
    terms: dict[str, Tensor]  # by metric name: weighted sums, which add up over an update
    per_token: dict[str, Tensor]  # to be averaged over trained tokens


def loss_weights(batch: Batch, aggregation: Aggregation, scale_tokens: int = 1) -> Tensor:
    """Return each token's weight in an update that consists of `batch`. An episode counts as one sequence."""
    batch = batch.by_episode()
    tokens_S = batch.totals(batch.trained_T)
    divisors: dict[Aggregation, Tensor | int] = {
        "token-sum": 1,
        "token-mean": tokens_S.sum().clamp(min=1),
        "seq-mean-token-sum": len(batch),
        "seq-mean-token-sum-norm": len(batch) * scale_tokens,
        "seq-mean-token-mean": len(batch) * tokens_S.clamp(min=1),
    }
    return batch.spread(torch.ones(len(batch)) / divisors[aggregation]).masked_fill_(~batch.trained_T, 0)


def importance_ratios(old_log_probs_T: Tensor, batch: Batch, level: str) -> Tensor:
    """Return the ratio of the actor's probability to the sampler's, per token or per sequence (Yao et al. 2025)."""
    log_ratios = (old_log_probs_T - given(batch.sampler_log_probs_T)) * batch.trained_T
    return (batch.spread(batch.totals(log_ratios)) if level == "sequence" else log_ratios).clamp(-20, 20).exp()


def actor_loss(settings: AlgorithmSettings, policy: PolicyLoss, output: PolicyOutput, batch: Batch) -> Loss:
    log_probs, weights = output.log_probs_T, given(batch.loss_weights_T)
    # The old log-probs are missing only when the weights have not changed since sampling, so this pass gives them.
    old_log_probs = log_probs.detach() if batch.old_log_probs_T is None else batch.old_log_probs_T
    policy_loss, per_token = policy(log_probs, old_log_probs, batch, settings)
    if settings.correction in ("token", "sequence"):
        ratios = importance_ratios(old_log_probs, batch, settings.correction)
        policy_loss = policy_loss * (capped := ratios.clamp(max=settings.correction_cap))
        per_token["rollout_corr/rollout_is_mean"] = capped
        per_token["rollout_corr/rollout_is_ratio_fraction_high"] = ratios > settings.correction_cap
    total = (weights * policy_loss).sum()
    terms = {"actor/pg_loss": total}
    if settings.entropy_coef:
        terms["actor/entropy_loss"] = (weights * output.entropy_T).sum()
        total = total - settings.entropy_coef * terms["actor/entropy_loss"]
    if settings.kl_loss_coef:
        kl = kl_estimate(log_probs, given(batch.ref_log_probs_T), settings.kl_loss_estimator)
        terms["actor/kl_loss"] = (weights * kl).sum()
        total = total + settings.kl_loss_coef * terms["actor/kl_loss"]
    per_token["actor/entropy"] = output.entropy_T
    if batch.sampler_log_probs_T is not None:
        per_token["training/rollout_probs_diff_mean"] = (old_log_probs.exp() - batch.sampler_log_probs_T.exp()).abs()
        per_token["training/rollout_log_probs_diff_mean"] = (old_log_probs - batch.sampler_log_probs_T).abs()
    return Loss(total, terms, per_token)


def moves_actor(settings: AlgorithmSettings, batch: Batch) -> Tensor:
    """Return, for each sequence, whether it can contribute to the gradient of `actor_loss`."""
    counts_T = batch.trained_T
    if settings.loss in POLICY_LOSSES and not (settings.entropy_coef or settings.kl_loss_coef):
        counts_T = counts_T & (given(batch.advantages_T) != 0)
    return batch.totals(counts_T) > 0


def critic_loss(settings: AlgorithmSettings, output: ValueOutput, batch: Batch) -> Loss:
    """Return the squared error against the returns, with values clipped around those from the start of the step."""
    values, old_values, returns = output.values_T, given(batch.values_T), given(batch.returns_T)
    unclipped = (values - returns).square()
    clipped = (values.clamp(old_values - settings.value_clip, old_values + settings.value_clip) - returns).square()
    total = (given(batch.loss_weights_T) * torch.maximum(unclipped, clipped)).sum() / 2
    per_token = {"critic/vf_clipfrac": clipped > unclipped, "critic/vpred_mean": values}
    return Loss(total, {"critic/vf_loss": total}, per_token)


def moves_critic(batch: Batch) -> Tensor:
    """Return, for each sequence, whether it can contribute to the gradient of `critic_loss`."""
    return batch.totals(batch.trained_T) > 0
