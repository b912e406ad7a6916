"""Every preset and algorithm, and the ones that users add."""

import re
from statistics import fmean

import pytest
import tiny
from harness import REWARDS, ROOT, assert_near, ids_in, log_probs_in, recipe_on, settings_of, tiny_run

import windlass
from framework.algorithms.algorithm import find_algorithm
from framework.errors import InputError

pytestmark = pytest.mark.slow

ALGORITHMS = [
    "grpo",
    "ppo",
    "dr_grpo",
    "rloo",
    "reinforce_pp",
    "reinforce_pp_baseline",
    "remax",
    "dapo",
    "gspo",
    "cispo",
]


@pytest.fixture
def toy(model, tmp_path):
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": text, "level": n} for n, text in enumerate("bcdefghijklmnopq")]
    )
    more = [f"reward.function={REWARDS}:share_of_a", "rollout.max_new_tokens=6", "actor.lr=1e-2", "critic.lr=1e-2"]
    return tiny_run(model(initializer_range=0.02), rows, *more, "rollout.samples_per_prompt=8")


@pytest.mark.parametrize("file", sorted((ROOT / "config" / "recipe").iterdir()), ids=lambda file: file.stem)
def test_every_preset_composes(file):
    settings = settings_of(f"recipe={file.stem}", "reward.function=null")
    assert settings.algorithm.is_online == (file.stem not in ("sft", "dpo", "pretrain", "reward_model"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_raises_the_reward(pool, toy, name):
    """ReMax's greedy response is soon perfect, which leaves it a noisy baseline."""
    more = ["rollout.samples_per_prompt=128"] * (name == "remax")
    with recipe_on(pool, [f"recipe={name}", *toy, *more], 20) as (recipe, _, _):
        scores = [recipe.step(step, [0, 1, 2, 3])[1]["critic/score/mean"] for step in range(1, 21)]
    assert fmean(scores[-3:]) > fmean(scores[:3]) + 0.3, scores


def test_remax_compares_with_the_greedy_response(pool, toy):
    with recipe_on(
        pool, ["recipe=remax", *toy, f"reward.function={REWARDS}:varied", "data.val_files=${data.train_files}"]
    ) as (recipe, _, _):
        greedy = [sample.score for sample in recipe.validate()[0]]
        samples, metrics, _ = recipe.step(1, [2, 5])
    advantages = [sample.score - greedy[[2, 5][sample.group]] for sample in samples]
    assert_near([metrics[f"critic/advantages/{end}"] for end in ("min", "max")], [min(advantages), max(advantages)])


@pytest.mark.parametrize(("telling", "rounds", "trained"), [(range(2, 16), 1, 3), ([2], 2, 1), ([], 2, 0)])
def test_dapo_refills_groups_without_a_difference_up_to_its_limit(
    pool, toy, tmp_path, telling, rounds, trained, caplog
):
    (tmp_path / "r.py").write_text(
        "def score(solution_str, extra_info, **_):\n"
        f"    return sum(map(ord, solution_str)) * (extra_info['level'] in {list(telling)})"
    )
    more = [f"reward.function={tmp_path}/r.py:score", "algorithm.refill_rounds=2", "reward.overlong_tokens=5"]
    with recipe_on(pool, ["recipe=dapo", *toy, *more]) as (recipe, roles, _):
        seen, update = [], roles.actor.update
        roles.actor.update = lambda batch, *rest: seen.append(batch) or update(batch, *rest)
        samples, metrics, _ = recipe.step(1, [0, 1, 2])
    assert metrics["training/filter_groups/rounds"] == rounds
    assert [len(batch) for batch in seen] == [8 * trained] * bool(trained)
    assert len({sample.prompt.row.place for sample in samples}) == len(samples) / 8
    assert (f"trains on {trained} of 3 groups" in caplog.text) == (trained < 3)
    for sample in samples[:16]:
        assert_near(sample.score, -(len(ids_in(sample)) - 1) / 5)


def test_the_page_on_extending_runs_as_it_is_written(toy, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text()
    (tmp_path / "mine.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)))
    settings = re.findall(r"[\w.]+=mine\.py:\w+", page)
    monkeypatch.chdir(tmp_path)
    assert {"reward.function", "algorithm.advantage", "algorithm.loss"} <= {text.partition("=")[0] for text in settings}
    run = windlass.train([*toy, *settings, "cluster.launcher=inline", "run.steps=12", "data.rows_per_step=4"])
    lines = tiny.read_rows(run / "metrics.jsonl")
    assert lines[-1]["reward/vowels/mean"] > lines[0]["reward/vowels/mean"] + 1


@pytest.mark.parametrize(
    ("key", "code", "complaint"),
    [
        ("advantage", "def f(rewards): return rewards.mean()", "a number for each response"),
        ("advantage", "def f(rewards): return rewards / 0", "not finite"),
        ("advantage", "def f(scores): return scores", "takes scores. It can have any of rewards, groups"),
        ("loss", "def f(advantages): return advantages", "computed from log_probs"),
        ("loss", "def f(log_probs): return log_probs.oops", 'mine.py", line 1'),
        ("loss", "def g(): pass", "no function f"),
    ],
)
def test_a_users_function_is_tried_at_the_start(tmp_path, key, code, complaint):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(InputError, match=complaint):
        find_algorithm(settings_of(f"algorithm.{key}={tmp_path}/mine.py:f"))


def test_a_users_loss_reaches_workers_that_lack_its_file(ranks, toy, tmp_path):
    (tmp_path / "mine.py").write_text("def f(log_probs): return -log_probs")
    with recipe_on(ranks, [*toy, f"algorithm.loss={tmp_path}/mine.py:f"]) as (recipe, _, _):
        (tmp_path / "mine.py").unlink()
        samples, metrics, _ = recipe.step(1, [0, 1])
    assert_near(metrics["actor/pg_loss"], -fmean(value for sample in samples for value in log_probs_in(sample)))
