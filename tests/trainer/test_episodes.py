"""Episodes of several turns and sequences go through the same step as single turns, and so do users' algorithms."""

import asyncio
import threading
from dataclasses import replace

import numpy as np
import plain
import pytest
import tiny
import torch
from harness import assert_near, gradient_error, ids_in, load, recipe_on, record_updates, settings_of, tiny_run

from framework.algorithms.algorithm import find_algorithm
from framework.episodes import TokenSequence, single_turn
from framework.errors import InputError
from framework.roles import roles_of
from trainer.store.records import Records

OBSERVATION = [7, 8, 9]


@pytest.fixture
def overrides(model, tmp_path):
    return tiny_run(model(), tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}, {"prompt": "two two"}]))


async def forking(prompt, generate):
    """Two turns with an observation between them. Some episodes also take a turn on a rewritten history."""
    episode = await single_turn(prompt, generate)
    (first,) = episode.sequences
    await asyncio.sleep(0.001 * len(first.ids_T))
    history = [*prompt.ids, *first.ids_T.tolist(), *OBSERVATION]
    second = TokenSequence.sampled(history, await generate(history, max_new_tokens=4))
    between = {"ids_T": OBSERVATION, "trained_T": [False] * 3, "log_probs_T": [0.0] * 3, "versions_T": [0] * 3}
    columns = {name: np.concatenate([vars(first)[name], own, vars(second)[name]]) for name, own in between.items()}
    sequences = [replace(first, **columns)]
    if first.ids_T[0] % 2:
        sequences.append(TokenSequence.sampled([5, 6], await generate([5, 6], max_new_tokens=6)))
    return replace(episode, sequences=tuple(sequences), rewards={"turns": len(sequences) / 4})


@pytest.mark.parametrize("aggregation", ["seq-mean-token-mean", "token-mean"])
def test_an_episode_counts_once_however_many_sequences_it_has(pool, model, overrides, aggregation):
    more = [f"algorithm.loss_aggregation={aggregation}", "actor.max_grad_norm=null", "actor.tokens_per_micro_batch=50"]
    with recipe_on(pool, [*overrides, *more], play=forking) as (recipe, _, _):
        recorded = record_updates(pool, "actor")
        episodes, metrics, _ = recipe.step(1, [0, 1])
    ((weights, gradients),) = recorded()
    assert {len(episode.sequences) for episode in episodes} == {1, 2} and metrics["perf/samples"] == 8
    assert metrics["training/rollout_log_probs_diff_mean"] < 1e-5
    assert all(episode.score == sum(episode.scored.parts.values()) for episode in episodes)

    actor, scores = load(tiny.eager(model()), weights, "model."), torch.tensor([e.score for e in episodes]).view(2, 4)
    advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).flatten()
    losses = []
    for episode, advantage in zip(episodes, advantages, strict=True):
        log_probs = plain.log_probs_and_entropy(actor, [(s.prompt_ids, s.ids_T.tolist()) for s in episode.sequences])[0]
        losses.append(-advantage * log_probs[np.concatenate([s.trained_T for s in episode.sequences])])
    (
        torch.cat(losses) if aggregation == "token-mean" else torch.stack([own.mean() for own in losses])
    ).mean().backward()
    assert gradient_error(actor, gradients, "model.") < 2e-4

    lines = list(Records(episodes))
    assert [(line["group"], line["episode"]) for line in lines] == [
        (episode.group, episode.index) for episode in episodes for _ in episode.sequences
    ]
    assert [
        i for i, is_trained in zip(lines[0]["response_ids"], lines[0]["trained"], strict=True) if not is_trained
    ] == (OBSERVATION)


def test_each_call_has_its_own_seed_and_a_cancelled_one_changes_no_other(pool, overrides):
    later = []

    async def impatient(prompt, generate):
        first, dropped = asyncio.create_task(single_turn(prompt, generate)), asyncio.ensure_future(generate([3] * 5))
        await asyncio.sleep(0.001)
        dropped.cancel()
        episode = await first
        later.append((await generate(prompt.ids)).ids)
        return episode

    found = []
    for play in (single_turn, impatient):
        with recipe_on(pool, overrides, play=play) as (recipe, roles, _):
            found.append([ids_in(episode) for episode in recipe.step(1, [0, 1]).episodes])
            roles.rollout.generate([])
            assert not roles.rollout.is_busy
    assert found[0] == found[1] and len({tuple(ids) for ids in found[0] + later}) == 16


def test_a_play_that_raises_ends_the_step_and_leaves_nothing_running(pool, overrides):
    async def broken(prompt, generate):
        if prompt.row.prompt == "one":
            await generate(prompt.ids, max_new_tokens=1)
            raise KeyError("in the play")
        await asyncio.Event().wait()

    before = set(threading.enumerate())
    with recipe_on(pool, overrides, play=broken) as (recipe, _, _), pytest.raises(KeyError, match="in the play"):
        recipe.step(1, [0, 1])
    assert "episodes" not in [thread.name for thread in set(threading.enumerate()) - before]


def test_a_step_works_where_an_event_loop_is_running_as_in_a_notebook(pool, overrides):
    async def cell():
        with recipe_on(pool, overrides) as (recipe, _, _):
            return recipe.step(1, [0])

    assert len(asyncio.run(cell()).episodes) == 4


OWN_GAE = """
import torch

def gae(token_rewards, values, lengths):
    returns = torch.cat([own.flip(0).cumsum(0).flip(0) for own in token_rewards.split(lengths.tolist())])
    advantages = returns - values
    return (advantages - advantages.mean()) / (advantages.var() + 1e-8).sqrt()

def drift(rewards, old_log_probs, ref_log_probs, greedy_scores, lengths):
    return (rewards - greedy_scores).repeat_interleave(lengths) - 5 * (old_log_probs - ref_log_probs)

def anchored(log_probs, ref_log_probs):
    return (log_probs - ref_log_probs - 1).square()

def as_released(rewards, values=None, **others):
    assert values is None and set(others) == {"groups", "lengths"}
    return rewards
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_GAE)
    return tmp_path / "mine.py"


def test_a_users_advantage_that_asks_for_values_gets_a_critic_and_equals_ours(pool, overrides, mine):
    found = []
    for advantage in ("gae", f"{mine}:gae"):
        more = [
            "recipe=ppo",
            f"algorithm.advantage={advantage}",
            "algorithm.gamma=1",
            "algorithm.lam=1",
            "critic.lr=0.01",
        ]
        with recipe_on(pool, [*overrides, *more]) as (recipe, _, _):
            metrics = [recipe.step(step, [0, 1]).metrics for step in (1, 2)][1]
        found.append([metrics[name] for name in ("actor/grad_norm", "critic/grad_norm", "critic/vf_loss")])
    assert found[1] == pytest.approx(found[0], rel=1e-3)


def test_a_users_advantage_can_ask_for_log_probs_and_a_greedy_baseline(pool, model, overrides, mine):
    with recipe_on(pool, [*overrides, f"algorithm.advantage={mine}:drift", "actor.lr=1e-3"]) as (recipe, _, _):
        recipe.step(1, [0, 1])
        episodes, metrics, _ = recipe.step(2, [0, 1])
    reference = plain.log_probs(tiny.eager(model()), [(episode.prompt.ids, ids_in(episode)) for episode in episodes])
    drift = torch.from_numpy(np.concatenate([episode.sequences[0].log_probs_T for episode in episodes])) - reference
    gains = torch.tensor([episode.score - episode.greedy_score for episode in episodes for _ in ids_in(episode)])
    assert drift.abs().mean() > 0.01
    assert_near(metrics["critic/advantages/mean"], (gains - 5 * drift).mean().item())


def test_a_users_loss_can_ask_for_the_reference(pool, overrides, mine):
    with recipe_on(pool, [*overrides, f"algorithm.loss={mine}:anchored"]) as (recipe, _, _):
        assert_near(recipe.step(1, [0]).metrics["actor/pg_loss"], 1.0)


def test_only_a_parameter_without_a_default_asks_for_a_role(mine):
    settings = settings_of(f"algorithm.advantage={mine}:as_released")
    assert roles_of(settings) == ["actor", "rollout"] and not find_algorithm(settings).needs
    with pytest.raises(InputError, match="has no critic"):
        find_algorithm(settings_of(f"algorithm.advantage={mine}:as_released", "critic.model.path=other"))
