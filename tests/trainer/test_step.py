"""What one online step does, beyond its gradients."""

import math
from dataclasses import replace

import pytest
import tiny
import torch
from harness import REWARDS, ids_in, pairs_of, recipe_on, record_updates, settings_of, tiny_run, weights_of

from framework.algorithms.advantages import reinforce_pp
from framework.algorithms.losses import Loss
from framework.batch import Batch
from framework.data.prompts import Prompt
from framework.episodes import Episode, TokenSequence, to_batch, token_rewards
from framework.errors import RunError
from framework.rewards.totals import Score
from framework.sampling import Completion
from trainer.store.records import Records
from workers.pool import broadcast

ROWS = [{"prompt": "one", "answer": "1"}, {"prompt": "two two", "answer": "2"}, {"prompt": "three", "answer": "flat"}]


@pytest.fixture
def started(request, device, model, tmp_path):
    def start(*overrides, folder=None, ranks=None):
        rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
        return recipe_on(ranks or request.getfixturevalue("pool"), tiny_run(folder or model(), rows, *overrides))

    return start


def spy_on_updates(role):
    batches, update = [], role.update
    role.update = lambda batch, *rest: batches.append(batch) or update(batch, *rest)
    return batches


def largest_change(before, after):
    return max((after[name] - before[name]).abs().max().item() for name in before)


def test_roles_and_passes_that_are_not_needed_are_left_out(started):
    with started() as (recipe, roles, _):
        batches = spy_on_updates(roles.actor)
        _, metrics, _ = recipe.step(1, [0, 1, 2])
    assert (roles.critic, roles.reference, roles.reward) == (None, None, None)
    assert "timing_s/old_log_prob" not in metrics
    assert [len(batch) for batch in batches] == [8]  # the third row's rewards are all equal


@pytest.mark.parametrize("pad_token", [None, "</s>"])
def test_the_sampled_ids_are_trained_with_their_end_token(started, tmp_path, pad_token):
    letters = "ab" * 20
    tokens = tiny.tokenizer(
        alphabet="ab", merges=[(letters[:n], letters[n]) for n in range(1, 36)], pad_token=pad_token
    )
    folder = tiny.save_model(tmp_path / "model", tokens=tokens, pad_token_id=pad_token and tiny.EOS)
    with started("rollout.samples_per_prompt=16", folder=folder) as (recipe, roles, _):
        batches = spy_on_updates(roles.actor)
        samples, _, _ = recipe.step(1, [0, 1])
    assert any(tokens.encode(s.text, add_special_tokens=False) != ids_in(s) for s in samples if s.is_truncated)
    assert pairs_of(batches[0]) == [(sample.prompt.ids, ids_in(sample)) for sample in samples]
    ends = batches[0].response_ids_T == tiny.EOS
    assert ends.any()
    assert (batches[0].loss_weights_T * batches[0].advantages_T)[ends].all()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dropout_is_off_and_all_log_probs_use_the_temperature(started, model, family):
    overrides = ["algorithm.kl_reward_coef=0.1", "algorithm.kl_loss_coef=0.1", "rollout.temperature=0.5"]
    with started(*overrides, folder=model(family)) as (recipe, _, _):
        _, metrics, _ = recipe.step(1, [0, 1])
    for name in ("actor/ppo_kl", "actor/reward_kl_penalty", "actor/kl_loss", "training/rollout_log_probs_diff_mean"):
        assert abs(metrics[name]) < 1e-5, name


def test_the_sampler_follows_the_actor_and_the_reference_does_not(started, ranks):
    with started("actor.lr=1e-2", "algorithm.kl_loss_coef=0.01", ranks=ranks) as (recipe, _, _):
        start = weights_of(ranks, "actor")
        steps = [recipe.step(step, [0, 1])[1] for step in (1, 2, 3)]
    assert all(metrics["training/rollout_log_probs_diff_mean"] < 1e-5 for metrics in steps)
    assert steps[-1]["actor/kl_loss"] > 0.01
    assert largest_change(start, weights_of(ranks, "reference")) == 0


def test_with_every_group_skipped_the_optimizer_steps_on_zero_gradients(started, ranks):
    with started(ranks=ranks) as (recipe, _, _):
        recorded = record_updates(ranks, "actor")
        _, metrics, _ = recipe.step(1, [2])
    ((_, gradients),) = recorded()
    assert not any(gradient.any() for gradient in gradients.values())
    assert metrics["actor/grad_norm"] == 0
    assert metrics["training/rollout_log_probs_diff_mean"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("rows", [[0], [0, 1, 2]])
def test_a_rank_with_less_work_or_none_changes_nothing(started, pool, two_ranks, model, rows):
    overrides = ["recipe=ppo", "rollout.samples_per_prompt=1", "algorithm.lam=0.9", "actor.tokens_per_micro_batch=1"]
    gradients = []
    for ranks in (pool, two_ranks):
        with started(*overrides, ranks=ranks) as (recipe, _, _):
            recorded = record_updates(ranks, "actor")
            recipe.step(1, rows)
        gradients.append(recorded()[0][1])
    assert any(gradient.abs().max() > 1e-3 for gradient in gradients[0].values())
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


def test_updates_and_epochs_cover_every_row(started):
    with started("actor.rows_per_update=2", "actor.epochs_per_step=2", "algorithm.entropy_coef=0.1") as (
        recipe,
        roles,
        _,
    ):
        batches = spy_on_updates(roles.actor)
        samples, metrics, _ = recipe.step(1, [0, 1, 2])
    assert [len(batch) for batch in batches] == [8, 4, 8, 4]
    assert [pair for batch in batches for pair in pairs_of(batch)] == [(s.prompt.ids, ids_in(s)) for s in samples] * 2
    assert [batch.loss_weights_T.sum().item() for batch in batches] == pytest.approx([1] * 4)
    assert "timing_s/old_log_prob" in metrics


def test_gradients_are_clipped_by_their_norm_over_all_ranks(started, ranks):
    with started("actor.max_grad_norm=0.01", ranks=ranks) as (recipe, _, _):
        recorded = record_updates(ranks, "actor")
        _, metrics, _ = recipe.step(1, [0, 1])
    assert metrics["actor/grad_norm"] > 0.1
    assert torch.cat([gradient.flatten() for gradient in recorded()[0][1].values()]).norm() == pytest.approx(
        0.01, rel=1e-4
    )


def test_tiny_updates_to_a_bf16_model_accumulate_in_fp32(started, pool, model):
    with started("model.dtype=bf16", "actor.lr=1e-6", folder=model(dtype=torch.bfloat16)) as (recipe, _, _):
        name = "model.model.norm.weight"  # all ones, where bf16 cannot take a step under 2^-9
        recipe.step(1, [0, 1])
    assert (weights_of(pool, "actor")[name] - 1).abs().median() == pytest.approx(1e-6, rel=0.2)


def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all(started, ranks):
    def poisoned(output, batch):
        return Loss(output.log_probs_T.sum() * (math.nan if torch.distributed.get_rank() == 0 else 1), {}, {})

    with started(ranks=ranks) as (recipe, _, _):
        before, sound = weights_of(ranks, "actor"), recipe._learners["actor"].loss
        recipe._learners["actor"].loss = poisoned
        assert [recipe.step(step, [0, 1])[1]["actor/skipped_updates"] for step in (1, 2)] == [1, 1]
        assert largest_change(before, weights_of(ranks, "actor")) == 0
        assert set(broadcast(ranks, lambda worker: len(worker.models["actor"].engine.optimizer.state))) == {0}
        recipe._learners["actor"].loss = sound
        assert recipe.step(3, [0, 1])[1]["actor/skipped_updates"] == 0
        recipe._learners["actor"].loss = poisoned
        recipe.step(4, [0, 1])
        recipe.step(5, [0, 1])
        with pytest.raises(RunError, match="not finite in 3 updates in a row, up to step 6"):
            recipe.step(6, [0, 1])


def test_skipped_samples_are_counted_and_left_out_of_their_group(started):
    overrides = [f"reward.function={REWARDS}:fails_on_odd", "reward.on_error=skip", "rollout.samples_per_prompt=12"]
    with started(*overrides) as (recipe, roles, _):
        batches = spy_on_updates(roles.actor)
        samples, metrics, _ = recipe.step(1, [2, 0])
        _, all_skipped, _ = recipe.step(2, [2])
        recipe.step(3, [2])
        with pytest.raises(RunError, match="every sample of 3 steps in a row"):
            recipe.step(4, [2])
    kept = [sample for sample in samples if sample.score is not None]
    assert 1 < len(kept) < 12
    assert metrics["reward/skipped_samples"] == 24 - len(kept)
    assert metrics["critic/score/mean"] == pytest.approx(sum(sample.score for sample in kept) / len(kept))
    (batch,) = batches
    assert pairs_of(batch) == [(sample.prompt.ids, ids_in(sample)) for sample in kept]
    assert (batch.totals(batch.advantages_T) / batch.response_lengths_S).sum() == pytest.approx(0, abs=1e-4)
    assert all_skipped["reward/skipped_samples"] == 12
    assert "critic/score/mean" not in all_skipped


@pytest.mark.parametrize(
    ("choice", "rewards", "trained"),
    [
        ("keep", [0, 3, 0, 3], [1, 1, 1, 1]),
        ("mask", [0, 3, 0, 3], [1, 1, 0, 0]),
        ("penalise", [0, 3, 0, 2], [1, 1, 1, 1]),
    ],
)
def test_truncated_responses(choice, rewards, trained):
    def episode(ids, finish_reason):
        sequence = TokenSequence.sampled([5], Completion(ids, [0.0, 0.0], finish_reason))
        return Episode(Prompt(None, None, "", [5]), (sequence,), "", "", finish_reason, scored=Score(3.0, 3.0))

    group = [episode([6, 1], "eos"), episode([6, 7], "length")]
    batch, rewards_T = to_batch([group], settings_of(f"algorithm.truncated={choice}").algorithm)
    assert (rewards_T.tolist(), batch.trained_T.tolist()) == (rewards, trained)


def test_a_score_is_on_the_last_trained_token_and_so_in_the_returns():
    batch = Batch.of([[5]], [[[6, 7, 8, 9], [6, 7], [6, 7]]])
    batch = replace(batch, trained_T=torch.tensor([1, 0, 1, 0, 0, 0, 1, 1], dtype=torch.bool))
    rewards_T = token_rewards(batch, torch.tensor([1.0, 2.0, 3.0]))
    assert rewards_T.tolist() == [0, 0, 1, 0, 0, 2, 0, 3]
    assert reinforce_pp(batch, rewards_T, settings_of().algorithm)[1].tolist() == [1, 0, 1, 0, 0, 0, 3, 3]


@pytest.mark.parametrize("recipe_name", ["grpo", "ppo"])
@pytest.mark.parametrize("new_tokens", [1, 14])
@pytest.mark.slow
def test_masking_most_or_all_responses_gives_finite_metrics(started, recipe_name, new_tokens):
    overrides = ["algorithm.truncated=mask", f"rollout.max_new_tokens={new_tokens}", "algorithm.kl_reward_coef=0.1"]
    with started(f"recipe={recipe_name}", *overrides) as (recipe, _, _):
        _, metrics, _ = recipe.step(1, [0, 1])
    assert metrics["response_length/clip_ratio"] >= 0.5
    assert all(map(math.isfinite, metrics.values()))


def test_the_kl_coefficient_adapts_from_step_to_step(started):
    overrides = ["algorithm.kl_reward_coef=0.1", "algorithm.kl_target=1.0", "algorithm.kl_horizon_sequences=16"]
    with started(*overrides) as (recipe, _, _):
        coefs = [recipe.step(step, [0, 1])[1]["actor/reward_kl_penalty_coeff"] for step in (1, 2, 3)]
    assert coefs == pytest.approx([0.1, 0.09, 0.081])


def test_validation_has_the_prompts_and_stop_strings_of_training(started, tmp_path):
    overrides = [f"data.val_files={tmp_path}/rows.jsonl", "data.system_prompt=be brief", "rollout.stop=[a,b,c,d,e,f]"]
    with started(*overrides, "val.temperature=1.0", "val.samples_per_prompt=4") as (recipe, _, _):
        checked, metrics = recipe.validate()
        assert list(Records(recipe.validate().results)) == list(Records(checked))
        trained, _, _ = recipe.step(1, [0, 1, 2])
    assert [sample.prompt.ids for sample in checked] == [sample.prompt.ids for sample in trained]
    assert checked[0].prompt.text == "<s>[system]be brief</s>[user]one</s>[assistant]"
    assert all(any(sample.finish_reason == "stop" for sample in samples) for samples in (checked, trained))
    assert metrics["val/score"] == pytest.approx(sum(sample.score for sample in checked) / 12)
