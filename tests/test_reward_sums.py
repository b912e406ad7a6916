"""The built-in rewards beyond numbers, the other forms of a function, and several rewards together."""

import subprocess
import sys

import pyarrow.parquet
import pytest
import tiny
from harness import assert_near, recipe_on, tiny_run

from framework.errors import InputError, RunError
from framework.rewards.builtin import BUILT_IN
from framework.rewards.totals import Score, validation_metrics


@pytest.mark.parametrize(
    ("name", "response", "answer", "kwargs", "score"),
    [
        ("math", r"so \boxed{3}, no: \boxed{\frac{1}{2}}.", "0.5", {}, 1),
        ("math", r"\boxed{(x+1)^2}", r"Hence $\boxed{x^2+2x+1}$.", {}, 1),
        ("math", r"\boxed{\left\{1\right\}}", "2", {}, 0),
        ("math", "The answer is 2", "2", {}, 0),
        ("math", r"\boxed{2", "2", {}, 0),
        ("dapo", "Answer: 3\nor rather\n**Answer:** $34$.", "34", {}, 1),
        ("dapo", r"Answer: \boxed{34}", 34, {}, 1),
        ("dapo", "Answer: 34" + " and so on" * 40, "34", {}, -1),
        ("gsm8k_strict", "it is 18", "18", {}, 0),
        ("gsm8k_strict", "#### 18\n#### Notes on 3", "18", {}, 1),
        ("exact_match", " Paris\n", ["Lutetia", "Paris"], {}, 1),
        ("exact_match", "paris", "Paris", {}, 0),
        ("exact_match", "paris", "Paris", {"ignore_case": True}, 1),
        ("regex", "<a>1</a> <a>2</a>", "2", {"pattern": "<a>(.*?)</a>"}, 1),
        ("regex", "<a>2</a> <a>1</a>", "2", {"pattern": "<a>(.*?)</a>"}, 0),
        ("regex", "well. Done", None, {"pattern": "Done$"}, 1),
        ("format", "<think>a\nb</think>\n<answer>c</answer>", None, {}, 1),
        ("format", "<think>a</think> so <answer>c</answer>", None, {}, 0),
        ("format", "<think><think>a</think><answer>c</answer>", None, {}, 0),
        ("length", "", None, {"target_tokens": 40}, 0.75),
        ("by_source", "#### 4", "4", {}, 1),
    ],
)
def test_built_ins(name, response, answer, kwargs, score):
    result = BUILT_IN[name]("openai/gsm8k", response, answer, {"response_tokens": 30}, **kwargs)
    assert (result["score"] if isinstance(result, dict) else result) == score


def test_every_math500_solution_scores_one(public_data):
    rows = pyarrow.parquet.read_table(public_data / "formats" / "verl_math500.parquet").to_pylist()
    answers = [(row["data_source"], row["extra_info"]["solution"], row["reward_model"]["ground_truth"]) for row in rows]
    assert [BUILT_IN["by_source"](*answer, {})["score"] for answer in answers] == [1] * 500


@pytest.mark.slow
def test_a_response_is_never_compiled_as_python():
    code = r"""
import sys
from framework.rewards.builtin import boxed_math, dapo
def watch(event, arguments):
    if event == "compile" and "marker" in repr(arguments[0]).lower()[:60]:
        print(arguments)
sys.addaudithook(watch)
plain = ["marker()", "__import__('marker')", "marker.x + 1", "2**marker"]
for text in [*plain, r"\text{marker(1)}", r"1 < marker(2) < 3", r"\operatorname{marker}(1)"]:
    assert boxed_math("", "\\boxed{%s}" % text, "7", {})["score"] == 0
    assert dapo("", "Answer: " + text, "7", {})["score"] == -1
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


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
            samples, metrics = recipe.step(1, [0, 1])
            return samples, metrics | (recipe.validate()[1] if "val.samples_per_prompt=2" in own else {})

    return run


def test_functions_of_all_three_forms_are_weighted_and_logged(run_with):
    overrides = ["reward.function=:single", "reward.kwargs.scale=3", "reward.weight=0.5", "val.samples_per_prompt=2"]
    overrides += [
        "reward.functions.all.function=:batch",
        "reward.functions.own.function=:trl",
        "reward.functions.own.weight=-2",
    ]
    samples, metrics = run_with(*overrides)
    own = [(8 + len(sample.completion.ids)) * sample.group for sample in samples]
    assert_near(
        [s.score for s in samples], [1.5 * len(s.text) + 8 - 2 * more for s, more in zip(samples, own, strict=True)]
    )
    assert (metrics["reward/all/mean"], metrics["reward/all/level/mean"], metrics["reward/own/mean"]) == (
        8,
        0.5,
        sum(own) / 4,
    )
    assert metrics["reward/acc/mean"] == sum(sample.text > "m" for sample in samples) / 8
    core = {f"val-core/quiz/acc/{name}" for name in ("mean@2", "best@2/mean", "maj@2/mean")}
    assert {name for name in metrics if name.startswith("val-core")} == core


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
        return [Score(float(answer == "right"), 0, {"function": 0}, {"pred": answer}) for answer in votes]

    groups = [group("right", "a", "a", "b"), group("right", "", "", ""), group("right", "right", "a", "a")]
    found = validation_metrics({"s": groups}, 4)
    expected = {"mean@4": 1 / 3, "best@4/mean": 1, "maj@4/mean": 0.5}
    assert found == pytest.approx({f"val-core/s/reward/{name}": value for name, value in expected.items()})
