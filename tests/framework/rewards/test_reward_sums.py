"""Rewards within a step: the forms of a function, several rewards together, and validation's metrics."""

import sys
from itertools import combinations
from statistics import fmean

import pytest
import tiny
from harness import assert_near, ids_in, recipe_on, tiny_run

from framework.errors import InputError, RunError
from framework.rewards.totals import Score, overlong_penalty, score_metrics, validation_metrics

FUNCTIONS = """
import asyncio
def single(data_source, solution_str, ground_truth, extra_info, scale):
    return {"score": scale * len(solution_str), "acc": solution_str > "m", "pred": solution_str[:1], "rest": [1]}
def batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": len(solution_strs), "level": info["level"]} for info in extra_infos]
def trl(prompts, completions, solution, completion_ids, **columns):
    assert prompts[0][0]["role"] == "user" and completions[0][0]["role"] == "assistant" and "level" in columns
    return [None if answer == 7 else answer + len(ids) for answer, ids in zip(solution, completion_ids)]
waiting = []
async def meets(solution_str, **_):
    waiting.append(1)
    while len(waiting) < 8:
        await asyncio.sleep(0.01)
    return 1
def columns(completions, tests, level, **rest):
    return [row.count(None) for row in zip(tests, level, rest["hint"])]
def huge(**_):
    return 1e308
def steps(extra_info, **_):
    return extra_info["step"]
async def hangs(extra_info, **_):
    await asyncio.sleep(60 * extra_info["level"])
    return 1
"""


@pytest.fixture
def run_with(pool, model, tmp_path):
    (tmp_path / "f.py").write_text(FUNCTIONS)
    rows = [{"prompt": [{"role": "user", "content": "hi"}], "solution": 7 + n, "level": n} for n in range(2)]
    file = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"data_source": "quiz"} for row in rows])

    def run(*overrides):
        own = [text.replace("=:", f"={tmp_path}/f.py:") for text in overrides]
        with recipe_on(pool, tiny_run(model(), file, f"data.val_files={file}", *own)) as (recipe, _, _):
            samples, metrics, _ = recipe.step(1, [0, 1])
            return samples, metrics | (recipe.validate()[1] if "val.samples_per_prompt=2" in own else {})

    return run


def test_functions_of_all_three_forms_are_weighted_and_logged(run_with, caplog):
    overrides = ["reward.function=:single", "reward.kwargs.scale=3", "reward.weight=0.5", "val.samples_per_prompt=2"]
    overrides += [
        "reward.functions.all.function=:batch",
        "reward.functions.own.function=:trl",
        "reward.functions.own.weight=-2",
    ]
    samples, metrics = run_with(*overrides)
    own = [(8 + len(ids_in(sample))) * sample.group for sample in samples]
    assert_near(
        [s.score for s in samples], [1.5 * len(s.text) + 8 - 2 * more for s, more in zip(samples, own, strict=True)]
    )
    assert (metrics["reward/all/mean"], metrics["reward/all/level/mean"], metrics["reward/own/mean"]) == (
        8,
        0.5,
        sum(own) / 4,
    )
    assert metrics["reward/acc/mean"] == sum(sample.text > "m" for sample in samples) / 8
    core = {f"val-core/quiz/acc/{name}" for name in ("mean@2", "best@2/mean", "maj@2/mean", "pass@1", "pass@2")}
    assert {name for name in metrics if name.startswith("val-core")} == core
    assert "identical samples" in caplog.text and "val.temperature" in caplog.text


def test_a_column_that_only_another_file_has_is_none(run_with, tmp_path):
    other = tiny.write_rows(tmp_path / "other.jsonl", [{"prompt": "ho", "tests": 3, "hint": "h"}])
    samples, _ = run_with("reward.function=:columns", f"data.train_files=[{other},{tmp_path}/rows.jsonl]")
    assert [sample.score for sample in samples] == [1] * 4 + [2] * 4


def test_a_list_of_functions_scores_a_turn_that_a_prefill_began(pool, model, tmp_path):
    prompt = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Well"}]
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt}])
    listed = "reward.functions=[{function:regex,weight:2,kwargs:{pattern:'^Well.'}},format]"
    with recipe_on(pool, tiny_run(model(), file, "reward.function=null", listed)) as (recipe, roles, _):
        asked, add = [], roles.rollout.add
        roles.rollout.add = lambda request, **options: asked.append(request) or add(request, **options)
        samples, metrics, _ = recipe.step(1, [0])
    assert [request.continues_text for request in asked] == [True] * 4
    assert [sample.score for sample in samples] == [2 * bool(sample.text_with_special_tokens) for sample in samples]
    assert metrics["reward/regex/mean"] > metrics["reward/format/mean"] == 0


def test_a_row_that_no_function_applies_to_is_a_failure(run_with):
    with pytest.raises(RunError, match=r"returned None for .*row 1"):
        run_with("reward.function=:trl")


@pytest.mark.slow
def test_async_calls_run_at_once_up_to_their_limit_and_time_out_alone(run_with):
    assert [sample.score for sample in run_with("reward.function=:meets", "reward.concurrency=8")[0]] == [1] * 8
    with pytest.raises(RunError, match=r"reward\.timeout_s"):
        run_with("reward.function=:meets", "reward.concurrency=7", "reward.timeout_s=1")
    samples, _ = run_with("reward.function=:hangs", "reward.timeout_s=1", "reward.on_error=skip")
    assert [sample.score for sample in samples] == [1] * 4 + [None] * 4


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["reward.function=regex"], "pattern"),
        (["reward.function=regex", "reward.kwargs.pattern='('"], "unterminated"),
        (["reward.function=:single"], "is called with"),
        (["reward.functions.more.functoin=math"], r"Did you mean reward\.functions\.more\.function"),
        (["reward.function=null"], "There is no reward.*'quiz'"),
    ],
)
def test_rewards_that_cannot_work_are_refused(run_with, overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        run_with(*overrides)


def test_mean_best_and_majority():
    def group(*votes):
        return [Score(right := float(one == "right"), right, {"function": right}, {"pred": one}) for one in votes]

    groups = [group("right", "a", "a", "b"), group("right", "", "", ""), group("right", "right", "a", "a")]
    found = validation_metrics({"s": groups}, 4)
    expected = {"mean@4": 1 / 3, "best@4/mean": 1, "maj@4/mean": 0.5, "pass@1": 1 / 3, "pass@2": 11 / 18, "pass@4": 1}
    assert found == pytest.approx({f"val-core/s/reward/{name}": value for name, value in expected.items()})


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    rights = [1.0, 0.0, 0.0, 1.0, 0.0, 0.0]
    group = [Score(2 * right - 1, 0, {"function": 0}, {"acc": right}) for right in rights]
    found = {name: value for name, value in validation_metrics({"s": [group]}, 6).items() if "pass@" in name}
    expected = {f"val-core/s/acc/pass@{k}": fmean(map(max, combinations(rights, k))) for k in (1, 2, 4, 6)}
    assert found == pytest.approx(expected)
    assert validation_metrics({"s": [group[1:3]]}, 6)["val-core/s/acc/pass@4"] == 0  # four were skipped


@pytest.mark.parametrize(
    ("parts", "share"),
    [
        ([{"function": 1, "overlong": -1}, {"function": 0, "overlong": 0}], 0.5),
        ([{"function": 1, "shape": 0}, {"function": 0, "shape": 1}], 0.5),
        ([{"mine": 1, "overlong": -1}, {"mine": -1, "overlong": 0}], 0.5),
        ([{"function": 0}, {"function": 0}], 0),
        ([{"function": 3}, {"function": 1}], None),
        ([{"function": 0.7}, {"function": 0.2}], None),
        ([{"mine": 1, "shape": 1}, {"mine": 0, "shape": 1}], None),
        ([{"model": 1}, {"model": 0}], None),
    ],
)
def test_without_acc_the_main_functions_own_score_says_what_passes(parts, share):
    group = [Score(0.4 * sum(own.values()), 0, own) for own in parts]
    assert validation_metrics({"s": [group]}, 2).get("val-core/s/reward/pass@1") == share


def test_the_largest_float_has_a_mean_as_a_field_and_is_refused_as_a_score(run_with):
    scores = [Score(0.0, 0.0, {"function": 0.0}, {"cost": sys.float_info.max, "pred": "a"})] * 3
    found = score_metrics(scores) | validation_metrics({"s": [scores] * 3}, 3)
    assert [value for name, value in found.items() if "/cost/" in name] == [sys.float_info.max] * 4
    with pytest.raises(RunError, match=r"row 1 is 1e\+308, which fp32 cannot hold"):
        run_with("reward.function=:huge")


def test_validation_has_its_own_length_limit_and_its_step(pool, model, tmp_path):
    (tmp_path / "f.py").write_text(FUNCTIONS)
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "hi"}])
    overrides = [f"data.val_files={file}", f"reward.function={tmp_path}/f.py:steps", "reward.overlong_tokens=2"]
    overrides += ["rollout.max_new_tokens=3", "val.max_new_tokens=9", "val.temperature=1.0", "val.samples_per_prompt=8"]
    with recipe_on(pool, tiny_run(model(), file, *overrides)) as (recipe, _, _):
        checked, trained = recipe.validate(4)[0], recipe.step(5, [0])[0]
    assert any(sample.is_truncated for sample in checked)
    assert [s.score for s in checked] == [4 + {8: -0.5, 9: -1}.get(len(ids_in(s)), 0) for s in checked]
    assert [s.score for s in trained] == [5 + {2: -0.5, 3: -1}.get(len(ids_in(s)), 0) for s in trained]
    assert [overlong_penalty(tokens, 10, 100) for tokens in (0, 10)] == [0, -1]
