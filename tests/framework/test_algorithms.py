"""Advantages, losses and schedules, on numbers small enough to check on paper."""

import math
import random
from dataclasses import replace

import plain
import pytest
import torch
from harness import assert_near, random_batch, settings_of

from framework.algorithms.advantages import gae, grpo
from framework.algorithms.kl import kl_estimate, next_kl_coef
from framework.algorithms.losses import loss_weights, moves_actor
from framework.algorithms.policy_losses import ppo
from framework.algorithms.schedules import RowOrder, learning_rate
from framework.batch import Batch


def one_token_responses(*group_sizes):
    return Batch.of([[1]] * len(group_sizes), [[[2]] * size for size in group_sizes])


@pytest.mark.parametrize("reward", [0.1, 1 / 3, -7.7, 1e9 + 0.1])
@pytest.mark.parametrize("size", [1, 3, 7, 8])
def test_equal_rewards_give_an_advantage_of_exactly_zero(reward, size):
    advantages, _ = grpo(one_token_responses(size), torch.full((size,), reward), settings_of().algorithm)
    assert advantages.tolist() == [0.0] * size


def test_grpo_standardises_within_each_group():
    advantages, _ = grpo(one_token_responses(2, 3), torch.tensor([0.0, 1, 10, 20, 30]), settings_of().algorithm)
    assert_near(advantages, [-(0.5**0.5), 0.5**0.5, -1, 0, 1], 1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_gae_steps_over_untrained_tokens(seed):
    torch.manual_seed(seed)
    batch = random_batch(seed)
    rewards, values = torch.randn(2, len(batch.trained_T))
    trained = torch.rand(len(rewards)) < 0.7
    batch = replace(batch, values_T=values, trained_T=trained)
    found = gae(batch, rewards, settings_of("algorithm.gamma=0.9", "algorithm.lam=0.8").algorithm)
    expected = plain.gae(rewards[trained], values[trained], batch.totals(trained.long()).tolist(), 0.9, 0.8)
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours[trained], theirs)
        assert not ours[~trained].any()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "has_gradient"),
    [
        (1.1, 1, -1.1, True),
        (1.5, 1, -1.28, False),
        (0.5, 1, -0.5, True),
        (0.5, -1, 0.8, False),
        (2, -1, 2, True),
        (9, -1, 3, False),
    ],
)
def test_ppo_clips(ratio, advantage, loss, has_gradient):
    log_probs = torch.tensor([math.log(ratio)], requires_grad=True)
    batch = replace(one_token_responses(1), advantages_T=torch.tensor([float(advantage)]))
    found, _ = ppo(log_probs, torch.zeros(1), batch, settings_of("algorithm.clip_high=0.28").algorithm)
    found.backward()
    assert found.item() == pytest.approx(loss)
    assert bool(log_probs.grad) == has_gradient


@pytest.mark.parametrize(("name", "value"), [("k1", -0.5), ("abs", 0.5), ("k2", 0.125), ("k3", math.exp(0.5) - 1.5)])
def test_kl_estimators(name, value):
    assert kl_estimate(torch.tensor(-1.5), torch.tensor(-1.0), name).item() == pytest.approx(value)


def test_the_kl_coefficient_moves_towards_its_target():
    adaptive = settings_of("algorithm.kl_reward_coef=0.1", "algorithm.kl_target=0.2").algorithm
    assert next_kl_coef(0.1, 5.0, 1000, adaptive) == pytest.approx(0.102)
    assert next_kl_coef(0.1, 0.18, 1000, adaptive) == pytest.approx(0.099)
    assert next_kl_coef(0.1, 0.0, 10**6, adaptive) > 0
    assert next_kl_coef(0.1, 5.0, 1000, settings_of("algorithm.kl_reward_coef=0.1").algorithm) == 0.1


@pytest.mark.parametrize("aggregation", ["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum"])
def test_nothing_to_train_on_weighs_nothing(aggregation):
    batch = random_batch(0)
    assert loss_weights(replace(batch, trained_T=~batch.trained_T), aggregation).abs().sum() == 0


def test_zero_advantage_is_skipped_only_if_no_other_term_needs_it():
    batch = replace(one_token_responses(2), advantages_T=torch.tensor([0.0, 1.0]))
    assert moves_actor(settings_of().algorithm, batch).tolist() == [False, True]
    for term in ("algorithm.entropy_coef=0.1", "algorithm.kl_loss_coef=0.1"):
        assert moves_actor(settings_of(term).algorithm, batch).all()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 0.8, 0.6]), ("cosine", [0.5, 1, 1, 0.85, 0.55])],
)
def test_learning_rate(schedule, rates):
    overrides = ("actor.lr=1.0", "actor.warmup_steps=2", "actor.min_lr_ratio=0.4", f"actor.lr_schedule={schedule}")
    assert [learning_rate(settings_of(*overrides).actor, step, 5) for step in range(1, 6)] == pytest.approx(rates)


@pytest.mark.parametrize(("rows", "per_step"), [(10, 3), (9, 3), (8, 20), (7, 1)])
def test_each_epoch_has_every_row_once_in_a_new_order(rows, per_step):
    order = RowOrder(rows, per_step, shuffle=True, seed=0)
    steps = order.total_steps(settings_of("run.epochs=2").run)
    seen = [row for step in range(1, steps + 1) for row in order.rows_of(step)]
    assert sorted(seen[:rows]) == sorted(seen[rows:]) == list(range(rows))
    assert seen[:rows] != seen[rows:]
    assert replace(order, shuffle=False).rows_of(1) == list(range(min(rows, per_step)))


@pytest.mark.parametrize("seed", range(30))
def test_no_row_is_skipped_or_repeated_when_a_resume_changes_the_step_size(seed):
    rng = random.Random(seed)
    rows, run = rng.randint(1, 12), settings_of("run.epochs=3").run
    order, step, seen = RowOrder(rows, rng.randint(1, 5), shuffle=True, seed=seed), 0, []
    while step < order.total_steps(run):
        seen += order.rows_of(step := step + 1)
        if rng.random() < 0.4:
            order = RowOrder(rows, rng.randint(1, 5), True, seed, step, order.rows_done(step))
    assert seen == [row for epoch in (1, 2, 3) for row in RowOrder(rows, rows, True, seed).rows_of(epoch)]
