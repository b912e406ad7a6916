"""Advantages and losses against verl's, as scripts/make_verl_fixtures.py recorded them."""

import json
from dataclasses import replace

import pytest
import torch
from harness import SUPPORT, assert_near, settings_of

from framework.algorithms.advantages import ADVANTAGES
from framework.algorithms.kl import kl_estimate
from framework.algorithms.losses import PolicyOutput, ValueOutput, actor_loss, critic_loss, loss_weights
from framework.algorithms.policy_losses import POLICY_LOSSES
from framework.batch import Batch

CASES = json.loads((SUPPORT / "verl_numbers.json").read_text())["cases"]
CHANGES = {"gamma": 0.9, "lam": 0.8, "clip_high": 0.28, "dual_clip": 1.5}


@pytest.fixture(params=range(len(CASES)))
def case(request):
    case = CASES[request.param]
    pairs = list(zip(case["groups"], case["lengths"], strict=True))
    batch = Batch.of([[1]] * 3, [[[2] * length for own, length in pairs if own == group] for group in range(3)])
    inputs = {name: torch.tensor(values) for name, values in case["inputs"].items()}
    inputs["now"].requires_grad_()
    return case, replace(batch, loss_weights_T=loss_weights(batch, "token-mean")), inputs


def with_gradient(loss, of):
    return [loss.item(), *torch.autograd.grad(loss, of)[0].tolist()]


def test_advantages_and_returns(case):
    case, batch, inputs = case
    batch = replace(batch, values_T=inputs["values"], greedy_scores_T=batch.spread(torch.tensor(case["greedy"])))
    assert case["advantages"].keys() == ADVANTAGES.keys()
    for name, expected in case["advantages"].items():
        found = ADVANTAGES[name](batch, inputs["rewards"], settings_of().algorithm.model_copy(update=CHANGES))
        assert_near(torch.stack(found), expected, 1e-5)


def test_policy_losses_and_their_gradients(case):
    case, batch, inputs = case
    batch = replace(batch, advantages_T=inputs["advantages"], old_log_probs_T=inputs["old"])
    for key, (clipped, *expected) in case["losses"].items():
        name, mode, level = key.split()
        settings = settings_of().algorithm.model_copy(update=CHANGES | {"loss": name, "correction": level})
        own = replace(batch, loss_weights_T=loss_weights(batch, mode, 6), sampler_log_probs_T=inputs["sampler"])
        loss = actor_loss(settings, POLICY_LOSSES[name], PolicyOutput(inputs["now"], inputs["old"]), own)
        assert_near(with_gradient(loss.total, inputs["now"]), expected, 1e-5)
        assert_near(loss.per_token["actor/pg_clipfrac"].float().mean(), clipped, 1e-5)


def test_kl_estimators_and_the_value_loss(case):
    case, batch, inputs = case
    now = inputs["now"]
    for name, expected in case["kl"].items():
        assert_near(with_gradient(kl_estimate(now, inputs["sampler"], name).mean(), now), expected, 1e-5)
    batch = replace(batch, returns_T=inputs["rewards"], values_T=inputs["old"])
    loss = critic_loss(settings_of().algorithm, ValueOutput(now, now), batch)
    assert_near(with_gradient(loss.total, now), case["value_loss"], 1e-5)
