"""A user's own advantage or policy loss, behind the signature of ours. docs/extending.md has theirs."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from framework.algorithms.advantages import ADVANTAGES, Advantage
from framework.algorithms.policy_losses import POLICY_LOSSES, PolicyLoss, TokenLoss
from framework.batch import Batch, given
from framework.errors import InputError, RunError
from framework.settings.schema import AlgorithmSettings
from framework.user_code import UserCode


def find_algorithm(settings: AlgorithmSettings) -> tuple[Advantage, PolicyLoss]:
    """A user's function is tried on a small batch, so that a slip in it shows before any model loads."""
    advantage, loss = ADVANTAGES.get(settings.advantage), POLICY_LOSSES.get(settings.loss)
    batch, values_T = Batch.of([[1], [1]], [[[1], [1, 1]], [[1, 1, 1], [1]]]), torch.linspace(-1, -0.1, 7)
    try:
        if advantage is None:
            advantage = partial(_advantage, UserCode("algorithm.advantage", settings.advantage))
            advantage(batch, values_T, settings)
        if loss is None:
            loss = partial(_loss, UserCode("algorithm.loss", settings.loss))
            loss(values_T.clone().requires_grad_(), values_T, replace(batch, advantages_T=values_T + 0.5), settings)
    except RunError as error:
        raise InputError(f"On a trial batch, {error}") from None
    return advantage, loss


def _advantage(code: UserCode, batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    groups, lengths = batch.prompt_of_S.clone(), batch.response_lengths_S.clone()
    result = code.call(rewards=batch.totals(rewards_T).float(), groups=groups, lengths=lengths)
    if not isinstance(result, Tensor) or result.shape not in (groups.shape, rewards_T.shape):
        raise RunError(f"{code.key} has to return a tensor with a number for each response, or for each token.")
    if not result.isfinite().all():
        raise RunError(f"{code.key} returned a number that is not finite. Does it divide by a group's spread of 0?")
    advantages_T = (batch.spread(result) if result.shape == groups.shape else result).detach().float() * batch.trained_T
    return advantages_T, advantages_T


def _loss(
    code: UserCode, log_probs_T: Tensor, old_log_probs_T: Tensor, batch: Batch, settings: AlgorithmSettings
) -> TokenLoss:
    result = code.call(
        log_probs=log_probs_T,
        old_log_probs=old_log_probs_T,
        advantages=given(batch.advantages_T),
        responses=batch.spread(torch.arange(len(batch), device=log_probs_T.device)),
    )
    if not isinstance(result, Tensor) or result.shape != log_probs_T.shape or not result.requires_grad:
        raise RunError(f"{code.key} has to return a tensor with a loss for each token, computed from log_probs.")
    return result, {"actor/ppo_kl": old_log_probs_T - log_probs_T}
