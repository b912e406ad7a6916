"""Real steps with tools, environments and programs, against the plain computation on the sequences that they dump."""

import json
import re
from itertools import groupby

import plain
import pytest
import tiny
import torch
from agent_model import ADDITIONS, save_agent_model
from harness import SUPPORT, assert_near, gradient_error, load, recipe_on, record_updates

from framework.errors import RunError
from trainer.store.records import Records

pytestmark = pytest.mark.long

CODE = SUPPORT / "user_agents.py"
WAYS = {
    "tools": [f"agent.tools={CODE}:add", f"reward.function={CODE}:varied", "rollout.max_new_tokens=200"],
    "methods": [f"agent.environment={CODE}:Counter", "rollout.max_new_tokens=200"],
    "game": [f"agent.environment={CODE}:Game", "rollout.max_new_tokens=120"],
    "program": [f"agent.program={CODE}:forking", "rollout.max_new_tokens=8"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def run(folder, tmp_path):
    def overrides(*more, rows=({"prompt": "one"}, {"prompt": "two two"})):
        if WAYS["program"][0] in more:
            pytest.importorskip("openai")
        return [
            f"model.path={folder}",
            f"data.train_files={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}",
            "model.dtype=fp32",
            "reward.processes=1",
            "rollout.samples_per_prompt=4",
            "actor.max_grad_norm=null",
            *more,
        ]

    return overrides


def dumped(episodes):
    """Return the lines of the rollouts' file, as a list for each episode."""
    lines = json.loads(json.dumps(list(Records(episodes))))
    return [list(own) for _, own in groupby(lines, key=lambda line: (line["group"], line["episode"]))]


def pairs_in(lines):
    return [(line["prompt_ids"], line["response_ids"]) for line in lines]


def trained_in(lines):
    return torch.tensor([flag for line in lines for flag in line["trained"]], dtype=torch.bool)


def grpo_error(folder, episodes, update):
    weights, gradients = update
    actor, scored = load(tiny.eager(folder), weights, "model."), [e for e in episodes if e[0]["score"] is not None]
    advantages = plain.grpo([lines[0]["score"] for lines in scored], [lines[0]["group"] for lines in scored])
    losses = [
        -advantage * plain.log_probs_and_entropy(actor, pairs_in(lines))[0][trained_in(lines)].mean()
        for lines, advantage in zip(scored, advantages, strict=True)
    ]
    torch.stack(losses).mean().backward()
    return gradient_error(actor, gradients, "model.")


def checked_step(pool, folder, overrides):
    """Run a GRPO step, compare it with the plain computation, and return its dumped episodes and its metrics."""
    more = ["algorithm.loss_aggregation=seq-mean-token-mean", "actor.tokens_per_micro_batch=700"]
    with recipe_on(pool, [*overrides, *more, "algorithm.correction=none"]) as (recipe, _, _):
        recorded = record_updates(pool, "actor")
        episodes, metrics, _ = recipe.step(1, [0, 1])
    (update,), episodes = recorded(), dumped(episodes)
    assert grpo_error(folder, episodes, update) < 2e-4
    assert metrics["training/rollout_log_probs_diff_mean"] < 1e-4
    return episodes, metrics


def require_exact_turns(folder, way, episodes, metrics):
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(folder)
    assert len(episodes) == 8 and metrics["agent/turns/max"] >= 2
    assert {len(lines) for lines in episodes} == ({1, 3} if way == "program" else {1})
    for lines in episodes:
        turns = []
        for line in lines:
            for is_trained, run in groupby(zip(line["trained"], line["response_ids"], strict=True), lambda p: p[0]):
                ids = [token for _, token in run]
                if is_trained:
                    turns.append(ids)
                else:  # messages and the generation prompt: control tokens that they spell have stayed text
                    headers = len(re.findall(r"\n<\|im_start\|>(tool|user|assistant)\n", tokenizer.decode(ids)))
                    assert ids.count(0) == headers == ids.count(1) + (turns[-1][-1] == 1)
                    assert tokenizer.decode(ids).endswith("<|im_end|>\n<|im_start|>assistant\n")
        assert len(turns) == lines[0]["turns"]
    # These tokens can only have been sampled, since no text is encoded to them.
    calls = range(3, 3 + len(ADDITIONS))
    assert any(
        set(calls) & set(lines[0]["response_ids"][: lines[0]["trained"].index(0)])
        for lines in episodes
        if 0 in lines[0]["trained"]
    )


@pytest.mark.parametrize("way", WAYS)
def test_the_gradient_is_that_of_the_dumped_sequences(ranks, folder, run, way):
    require_exact_turns(folder, way, *checked_step(ranks, folder, run(*WAYS[way])))


@pytest.mark.vllm
@pytest.mark.parametrize("way", ["tools", "game", "program"])
def test_turns_are_exact_on_vllm_too(pool, folder, run, way):
    require_exact_turns(folder, way, *checked_step(pool, folder, run(*WAYS[way], "rollout.backend=vllm")))


def test_gae_steps_over_results_and_the_critic_learns_only_the_models_tokens(pool, folder, run):
    more = ["recipe=ppo", "algorithm.gamma=0.9", "algorithm.lam=0.8", "algorithm.kl_reward_coef=0", "critic.lr=0.1"]
    more += ["critic.max_grad_norm=null", "actor.epochs_per_step=1", "algorithm.loss_aggregation=token-mean"]
    with recipe_on(pool, run(*WAYS["program"], *more)) as (recipe, _, _):
        recipe.step(1, [0, 1])
        recorders = [record_updates(pool, role) for role in ("actor", "critic")]
        episodes = dumped(recipe.step(2, [0, 1]).episodes)
    ((actor_weights, actor_gradients),), ((critic_weights, critic_gradients),) = (recorded() for recorded in recorders)
    lines = [line for own in episodes for line in own]
    trained, lengths = trained_in(lines), [int(trained_in(own).sum()) for own in episodes]
    critic = load(plain.Critic(tiny.eager(folder)), critic_weights)
    values, rewards = critic(pairs_in(lines))[trained], torch.zeros(sum(lengths))
    rewards[torch.tensor(lengths).cumsum(0) - 1] = torch.tensor([own[0]["score"] for own in episodes])
    advantages, returns = plain.gae(rewards, values.detach(), lengths, 0.9, 0.8)
    actor = load(tiny.eager(folder), actor_weights, "model.")
    (-advantages * plain.log_probs_and_entropy(actor, pairs_in(lines))[0][trained]).mean().backward()
    ((values - returns).square().mean() / 2).backward()
    assert not trained.all() and values.std() > 0.01
    assert gradient_error(actor, actor_gradients, "model.") < 2e-4 and gradient_error(critic, critic_gradients) < 2e-4


@pytest.mark.parametrize(
    "more",
    [
        ["recipe=remax"],
        ["recipe=gspo", "model.lora.rank=2", "algorithm.kl_loss_coef=0.1"],
        ["recipe=dapo", "reward.overlong_tokens=20"],
        ["recipe=reinforce_pp", "model.fast_path=false"],
    ],
    ids=lambda more: more[0],
)
def test_other_algorithms_learn_from_turns(pool, run, more):
    with recipe_on(pool, run(*WAYS["game"], *more, "data.rows_per_step=2", "actor.lr=1e-3")) as (recipe, _, _):
        metrics = [recipe.step(step, [0, 1]).metrics for step in (1, 2)][1]
    assert metrics["actor/grad_norm"] > 0 and metrics["training/rollout_log_probs_diff_mean"] < 1e-4


def test_a_group_shares_its_seed_and_validation_keeps_it(pool, run):
    overrides = run(*WAYS["game"], "data.val_files=generated:episodes-held-out", "data.max_val_rows=2", rows=[{}, {}])
    with recipe_on(pool, [*overrides, "agent.concurrency=3"]) as (recipe, _, _):
        steps = [[episode.prompt.text for episode in recipe.step(step, [0, 1]).episodes] for step in (1, 2)]
        checks = [[episode.prompt.text for episode in recipe.validate(step).results] for step in (1, 2)]
    assert all(len(set(texts[:4])) == len(set(texts[4:])) == 1 for texts in steps)
    assert checks[0] == checks[1] and len({*steps[0], *steps[1], *checks[0]}) == 6


def test_a_turn_prefills_only_its_new_tokens(pool, run, monkeypatch):
    from engine.sampler.native import batched

    prefilled, prefill = [], batched.prefill

    def counting(model, cache, plan, attention):
        prefilled.extend(len(positions) for _, positions in plan.pieces)
        prefill(model, cache, plan, attention)

    rows = [{"prompt": "one " * 100}]
    with recipe_on(pool, run(*WAYS["game"], rows=rows)) as (recipe, _, _):
        monkeypatch.setattr(batched, "prefill", counting)
        episodes = recipe.step(1, [0]).episodes
    untrained = sum((~episode.sequences[0].trained_T).sum() for episode in episodes)
    turns = sum(episode.conversation.turns for episode in episodes)
    assert (
        turns > 8 and sum(prefilled) <= len(episodes[0].prompt.ids) + untrained + turns * pool.device.cache_block_tokens
    )


def test_dead_episodes_are_left_out_of_their_groups_and_counted(pool, folder, run):
    rows = [{"prompt": "one", "fault": "sometimes"}, {"prompt": "two", "fault": "raise"}]
    more = [f"agent.environment={CODE}:Faulty", "reward.on_error=skip", "rollout.samples_per_prompt=10"]
    more += [f"reward.function={CODE}:lengths"]
    episodes, metrics = checked_step(pool, folder, run(*more, "rollout.max_new_tokens=9", rows=rows))
    failed = [lines[0] for lines in episodes if lines[0]["score"] is None]
    assert 10 < len(failed) < 19 and all(line["end"] == "failed" and not line["response_ids"] for line in failed)
    assert "no such move" in failed[-1]["error"] and metrics["critic/score/min"] >= 1
    assert_near([metrics["reward/skipped_samples"], metrics["agent/end/failed"]], [len(failed), len(failed) / 20])


@pytest.mark.parametrize(
    ("limit", "fault", "message"),
    [
        ("agent.call_timeout_s=0.5", "hang", "agent.call_timeout_s=0.5"),
        ("agent.timeout_s=0.5", "hang", "agent.timeout_s=0.5"),
        ("agent.retries=1", "crash", "failed 2 times"),
    ],
)
def test_one_stuck_episode_does_not_hang_the_step(pool, run, limit, fault, message):
    rows = [{"prompt": "one"}, {"prompt": "two", "fault": fault}]
    overrides = run(f"agent.environment={CODE}:Faulty", "rollout.max_new_tokens=4", limit, rows=rows)
    with recipe_on(pool, overrides) as (recipe, _, _), pytest.raises(RunError, match=f"(?s){message}.*on_error=skip"):
        recipe.step(1, [0, 1])


def test_a_failed_episode_is_played_afresh_within_a_budget(pool, run, tmp_path):
    rows = [{"prompt": "one", "fault": "crash", "flag": str(tmp_path / "flag")}]
    more = [f"agent.environment={CODE}:Faulty", "agent.retries=1", "agent.concurrency=1", "rollout.max_new_tokens=4"]
    with recipe_on(pool, run(*more, rows=rows)) as (recipe, _, _):
        episodes, metrics, _ = recipe.step(1, [0])
    assert metrics["agent/retries"] == 1 and metrics["reward/skipped_samples"] == 0
    assert [episode.conversation.turns for episode in episodes] == [1] * 4


@pytest.mark.parametrize("penalty", [0, 3])
def test_running_into_a_limit_is_penalised_or_else_warned_of(pool, run, caplog, penalty):
    more = [f"agent.environment={CODE}:Faulty", "agent.max_turns=1", f"agent.limit_penalty={penalty}"]
    overrides = run(*more, "rollout.samples_per_prompt=8", rows=[{"prompt": "one", "fault": "costly"}])
    with recipe_on(pool, overrides) as (recipe, _, _):
        episodes = recipe.step(1, [0]).episodes
    assert {(e.conversation.end, e.score) for e in episodes} == {("done", -2), ("max_turns", -2 - penalty)}
    assert ("agent.limit_penalty to at least 2" in caplog.text) == (penalty == 0)


def test_forks_work_with_a_users_advantage_and_a_reward_model(pool, model, run):
    more = [f"algorithm.advantage={CODE}:centred", f"reward.model.path={model(classifier=True, num_labels=1)}"]
    with recipe_on(pool, run(*WAYS["program"], *more)) as (recipe, _, _):
        episodes, metrics, _ = recipe.step(1, [0, 1])
    assert metrics["agent/forks"] > 0 and metrics["actor/grad_norm"] > 0
    scores = torch.tensor([episode.score for episode in episodes])
    assert_near(metrics["critic/advantages/max"], scores.max() - scores.mean())
    assert all(one.score == pytest.approx(one.scored.parts["model"] + one.rewards["program"]) for one in episodes)


@pytest.mark.parametrize("function", ["exact_match", "final_number"])
def test_a_built_in_grades_the_last_turn_and_not_a_tools_result(pool, run, tmp_path, function):
    folder = save_agent_model(tmp_path / "model", calls=(ADDITIONS[0], " 3"), call_logit=9, end_logit=9)
    more = [f"model.path={folder}", f"agent.tools={CODE}:add", f"reward.function={function}"]
    overrides = run(
        *more, "rollout.samples_per_prompt=128", "rollout.max_new_tokens=80", rows=[{"prompt": "one", "answer": "3"}]
    )
    with recipe_on(pool, overrides) as (recipe, _, _):
        episodes = [episode for episode in recipe.step(1, [0]).episodes if episode.conversation.calls]
    scores = {(e.conversation.messages[-1]["content"], e.score) for e in episodes if e.conversation.end == "answered"}
    assert {score for score in scores if score[0] in ("", "3")} == {("", 0), ("3", 1)}
