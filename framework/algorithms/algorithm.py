"""An online algorithm is a record of what it needs and two pure functions, either of which may be the user's."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from framework.algorithms.advantages import ADVANTAGES, Advantage, discounted_returns
from framework.algorithms.needs import Needs, needs_of, unneeded_settings
from framework.algorithms.policy_losses import POLICY_LOSSES, PolicyLoss, TokenLoss
from framework.batch import Batch, given
from framework.errors import InputError, RunError
from framework.settings.schema import AlgorithmSettings, Settings
from framework.user_code import UserCode


@dataclass(frozen=True)
class Algorithm:
    needs: Needs
    advantages: Advantage
    policy_loss: PolicyLoss


def find_algorithm(settings: Settings) -> Algorithm:
    """Return the algorithm that the settings name.

    A user's function is tested on a trial batch, so that it fails before any model loads.
    """
    own, needs = settings.algorithm, needs_of(settings.algorithm)
    for complaint in unneeded_settings(settings, needs):
        raise InputError(complaint)
    advantages, loss = ADVANTAGES.get(own.advantage), POLICY_LOSSES.get(own.loss)
    batch, values_T = _trial_batch()
    try:
        if advantages is None:
            advantages = partial(_users_advantages, UserCode("algorithm.advantage", own.advantage))
            advantages(batch, values_T, own)
        if loss is None:
            loss = partial(_users_loss, UserCode("algorithm.loss", own.loss))
            loss(values_T.clone().requires_grad_(), values_T, batch, own)
    except RunError as error:
        raise InputError(f"On a trial batch, {error}") from None
    return Algorithm(needs, advantages, loss)


def _trial_batch() -> tuple[Batch, Tensor]:
    batch, values_T = Batch.of([[1], [1]], [[[1], [1, 1]], [[1, 1, 1], [1]]]), torch.linspace(-1, -0.1, 7)
    batch = replace(batch, old_log_probs_T=values_T, ref_log_probs_T=values_T - 0.1, values_T=values_T.flip(0))
    return replace(batch, greedy_scores_T=torch.zeros(7), advantages_T=values_T + 0.5), values_T


def _users_advantages(
    code: UserCode, batch: Batch, rewards_T: Tensor, settings: AlgorithmSettings
) -> tuple[Tensor, Tensor]:
    """Call a user's advantage function with the arguments in docs/extending.md.

    It gets copies of the tensors, so it may change them.
    """
    result = code.call(
        on_request={
            "token_rewards": lambda: rewards_T.float().clone(),
            "trained": batch.trained_T.clone,
            "values": lambda: given(batch.values_T).clone(),
            "old_log_probs": lambda: given(batch.old_log_probs_T).clone(),
            "ref_log_probs": lambda: given(batch.ref_log_probs_T).clone(),
            "greedy_scores": lambda: given(batch.greedy_scores_T)[batch.response_lengths_S.cumsum(0) - 1].float(),
        },
        rewards=batch.totals(rewards_T).float(),
        groups=batch.prompt_of_S.clone(),
        lengths=batch.response_lengths_S.clone(),
    )
    if isinstance(result, tuple) and len(result) == 2:
        return _per_token(code, result[0], batch), _per_token(code, result[1], batch)
    advantages_T = _per_token(code, result, batch)
    if batch.values_T is None:
        return advantages_T, advantages_T
    return advantages_T, discounted_returns(batch, rewards_T, settings.gamma).float()  # the critic's targets


def _per_token(code: UserCode, result: object, batch: Batch) -> Tensor:
    if not isinstance(result, Tensor) or result.shape not in ((len(batch),), batch.trained_T.shape):
        raise RunError(f"{code.key} has to return a tensor with a number for each response, or for each token.")
    if not result.isfinite().all():
        raise RunError(f"{code.key} returned a number that is not finite. Does it divide by a group's spread of 0?")
    return (batch.spread(result) if len(result) == len(batch) else result).detach().float() * batch.trained_T


def _users_loss(
    code: UserCode, log_probs_T: Tensor, old_log_probs_T: Tensor, batch: Batch, settings: AlgorithmSettings
) -> TokenLoss:
    result = code.call(
        on_request={"ref_log_probs": lambda: given(batch.ref_log_probs_T)},
        log_probs=log_probs_T,
        old_log_probs=old_log_probs_T,
        advantages=given(batch.advantages_T),
        responses=batch.spread(torch.arange(len(batch), device=log_probs_T.device)),
    )
    if not isinstance(result, Tensor) or result.shape != log_probs_T.shape or not result.requires_grad:
        raise RunError(f"{code.key} has to return a tensor with a loss for each token, computed from log_probs.")
    return result, {"actor/ppo_kl": old_log_probs_T - log_probs_T}
