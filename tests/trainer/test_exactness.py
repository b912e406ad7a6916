"""A real step's losses and gradients against the plain computation of the same samples."""

from statistics import fmean

import plain
import pytest
import tiny
import torch
from cases import combinations
from harness import gradient_error, ids_in, load, paths_of, recipe_on, record_updates, sampler_is_batched, tiny_run

FAMILIES = ["llama", "qwen3", "gemma2", "gpt2"]
# One micro-batch; groups cut in pieces that repeat their prompt; a sequence at a time.
BUDGETS = [4096, 60, 1]
ROWS = [  # with the template, they begin alike for long enough to share an opening
    {"prompt": "> what is 1+1?", "answer": "2"},
    {"prompt": "> a", "answer": "flat"},
    {"prompt": "> a prompt far longer than the window of eight", "answer": "3"},
]
TEMPERATURE = 0.8
COMMON = [
    f"rollout.temperature={TEMPERATURE}",
    "rollout.stop=[q,x,z,'7',e]",
    "actor.max_grad_norm=null",
    "actor.lr=3e-3",
]
RECIPES = {
    "grpo": ["algorithm.kl_loss_coef=0.3", "algorithm.entropy_coef=0.05"],
    "grpo-skipping": [],
    "ppo": [
        "recipe=ppo",
        "algorithm.kl_reward_coef=0.1",
        "algorithm.gamma=0.95",
        "algorithm.lam=0.9",
        "algorithm.value_clip=0.05",
        "actor.epochs_per_step=2",
        "critic.lr=1e-2",
        "critic.max_grad_norm=null",
    ],
}


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", ROWS)


def second_step(pool, folder, rows, recipe, *overrides):
    """The first step moves the actor off the reference and the value head off zero. The second is the one compared."""
    with recipe_on(pool, tiny_run(folder, rows, *COMMON, *RECIPES[recipe], *overrides)) as (online, roles, settings):
        online.step(1, [0, 1, 2])
        recorders = {role.name: record_updates(pool, role.name) for role in (roles.actor, roles.critic) if role}
        samples, metrics, _ = online.step(2, [0, 1, 2])
    return samples, metrics, {role: recorded() for role, recorded in recorders.items()}, settings


def compare(folder, samples, metrics, updates, settings, tolerance=2e-4):
    algorithm = settings.algorithm
    pairs = [(sample.prompt.ids, ids_in(sample)) for sample in samples]
    lengths = [len(response) for _, response in pairs]
    assert len(set(lengths)) > 3
    actor = tiny.eager(folder)
    reference = plain.log_probs(actor, pairs, TEMPERATURE)
    old = plain.log_probs(load(actor, updates["actor"][0][0], "model."), pairs, TEMPERATURE)
    assert (old - reference).abs().mean() > 0.01
    losses, errors = {}, []

    def aggregate(name, per_token):
        loss = plain.aggregate(per_token, lengths, algorithm.loss_aggregation)
        losses.setdefault(name, []).append(loss.item())
        return loss

    if "critic" in updates:
        critic = plain.Critic(tiny.eager(folder))
        old_values = load(critic, updates["critic"][0][0])(pairs).detach()
        rewards = -algorithm.kl_reward_coef * (old - reference)
        rewards[torch.tensor(lengths).cumsum(0) - 1] += torch.tensor([sample.score for sample in samples])
        advantages, returns = plain.gae(rewards, old_values, lengths, algorithm.gamma, algorithm.lam)
        for weights, gradients in updates["critic"]:
            values = load(critic, weights)(pairs)
            aggregate("critic/vf_loss", plain.value_loss(values, old_values, returns, algorithm.value_clip)).backward()
            errors.append(gradient_error(critic, gradients))
        assert metrics["critic/vf_clipfrac"] > 0
        assert metrics["actor/pg_clipfrac"] > 0
    else:
        per_sequence = plain.grpo([sample.score for sample in samples], [sample.group for sample in samples])
        advantages = torch.tensor(per_sequence).repeat_interleave(torch.tensor(lengths))

    assert len(updates["actor"]) == settings.actor.epochs_per_step
    for weights, gradients in updates["actor"]:
        log_probs, entropy = plain.log_probs_and_entropy(load(actor, weights, "model."), pairs, TEMPERATURE)
        loss = aggregate("actor/pg_loss", plain.policy_loss(log_probs, old, advantages))
        if algorithm.kl_loss_coef:
            loss = loss + algorithm.kl_loss_coef * aggregate("actor/kl_loss", plain.k3(log_probs, reference))
            loss = loss - algorithm.entropy_coef * aggregate("actor/entropy_loss", entropy)
        loss.backward()
        errors.append(gradient_error(actor, gradients, "model."))
        losses.setdefault("actor/grad_norm", []).append(
            torch.cat([p.grad.flatten() for p in actor.parameters()]).norm().item()
        )

    assert max(errors) < tolerance
    for name, values in losses.items():
        assert metrics[name] == pytest.approx(fmean(values), rel=tolerance, abs=tolerance / 10), name
    assert metrics["training/rollout_log_probs_diff_mean"] < tolerance
    return max(errors)


def check_fast_path(pool, folder, rows, recipe, *overrides):
    compare(folder, *second_step(pool, folder, rows, recipe, *overrides))
    assert paths_of(pool, "actor") == (True, True)
    assert sampler_is_batched(pool)
    if recipe != "grpo-skipping":
        assert paths_of(pool, "reference") == (True, True)
    if recipe == "ppo":
        assert paths_of(pool, "critic") == (True, False)


@pytest.mark.parametrize("recipe", ["grpo", "ppo"])
def test_groups_cut_in_pieces(pool, model, rows, recipe):
    check_fast_path(pool, model("gemma2"), rows, recipe, f"actor.tokens_per_micro_batch={BUDGETS[1]}")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "recipe", "budget"), combinations(FAMILIES, ["grpo", "ppo"], BUDGETS, one_in=2))
def test_one_rank(pool, model, rows, family, recipe, budget):
    check_fast_path(pool, model(family), rows, recipe, f"actor.tokens_per_micro_batch={budget}")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "recipe", "budget"), combinations(FAMILIES, ["grpo", "ppo"], BUDGETS, one_in=4))
def test_two_ranks(two_ranks, model, rows, family, recipe, budget):
    check_fast_path(two_ranks, model(family), rows, recipe, f"actor.tokens_per_micro_batch={budget}")


@pytest.mark.parametrize("aggregation", ["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum"])
def test_skipped_groups_still_count_in_the_divisor(pool, model, rows, aggregation):
    check_fast_path(pool, model(), rows, "grpo-skipping", f"algorithm.loss_aggregation={aggregation}")


@pytest.mark.slow
def test_activation_checkpointing(ranks, model, rows):
    overrides = ["actor.activation_checkpointing=true", "actor.tokens_per_micro_batch=60"]
    check_fast_path(ranks, model("gemma2"), rows, "ppo", *overrides)


@pytest.mark.parametrize("family", ["lfm2", "bloom"])
@pytest.mark.slow
def test_a_declined_model_is_exact_on_the_plain_path(ranks, model, rows, family):
    compare(model(family), *second_step(ranks, model(family), rows, "ppo", "actor.tokens_per_micro_batch=200"))
    assert paths_of(ranks, "actor") == (False, True)
    assert not sampler_is_batched(ranks)


def test_the_fast_path_can_be_turned_off(pool, model, rows):
    compare(model("gemma2"), *second_step(pool, model("gemma2"), rows, "grpo", "model.fast_path=false"))
    assert paths_of(pool, "actor") == (False, False)
    assert not sampler_is_batched(pool)


def test_bf16_differs_from_fp32_by_rounding_only(pool, model, rows):
    """The plain side gets the rounded weights that the engine computes with, so only the arithmetic differs."""
    folder = model(dtype=torch.bfloat16)
    overrides = ["model.dtype=bf16", "actor.tokens_per_micro_batch=60", "rollout.samples_per_prompt=16"]
    samples, metrics, updates, settings = second_step(pool, folder, rows, "grpo", *overrides)
    ((weights, gradients),) = updates["actor"]
    rounded = {name: weight.bfloat16().float() for name, weight in weights.items()}
    assert compare(folder, samples, metrics, {"actor": [(rounded, gradients)]}, settings, tolerance=0.1) > 1e-3
    assert paths_of(pool, "actor") == (True, True)
    assert sampler_is_batched(pool)
