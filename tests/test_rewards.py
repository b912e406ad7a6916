"""Built-in rewards, users' functions and reward models."""

import textwrap
from contextlib import closing

import psutil
import pytest
import tiny
import torch
import transformers
from harness import REWARDS, assert_near, paths_of, recipe_on, role_on, settings_of, tiny_run

from framework.data.prompts import Prompt
from framework.data.rows import Row
from framework.errors import InputError, RunError
from framework.rewards.builtin import final_number, gsm8k, gsm8k_strict
from framework.rewards.classifier import ClassifierCodec
from framework.rewards.processes import RewardCall, RewardFunction
from framework.sources import find_model

SIGNATURE = "def score(data_source, solution_str, ground_truth, extra_info):"


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("#### 1,080", "1080", 1),
        ("It is 1080", "so\n#### 1,080", 1),
        ("#### -3", "-3", 1),
        ("#### 3", "-3", 0),
        ("She owes -$3.", -3, 1),
        ("$18.00", "18", 1),
        ("The answer is 18.", 18.0, 1),
        ("18.5", "18", 0),
        ("#### 18 (that is 9 x 2)", "18", 1),
        ("18, no, 19", "18", 0),
        ("20-3", "-3", 0),
        ("\\boxed{1{,}080}", "1080", 1),
        ("no idea", "0", 0),
        ("", "0", 0),
    ],
)
def test_gsm8k_compares_numbers(response, answer, score):
    assert gsm8k("", response, answer, {})["score"] == score


def test_every_gsm8k_gold_solution_scores_one_and_no_wrong_one_does(public_data):
    solutions = [
        row["answer"] for part in ("train", "test") for row in tiny.read_rows(public_data / "gsm8k" / f"{part}.jsonl")
    ]
    assert len(solutions) == 8792
    for solution in solutions:
        number = int(solution.split("####")[1].replace(",", ""))
        assert gsm8k("", solution, solution, {})["score"] == gsm8k_strict("", solution, number, {})["score"] == 1
        assert gsm8k("", solution, number + 1, {})["score"] == 0


@pytest.mark.parametrize("answer", [None, "n/a", float("nan"), True, [3], "1/3", "\\sqrt{3}", "1e-3", "#### 3 or 4"])
def test_an_answer_that_is_no_number_is_an_error_not_a_zero(answer):
    with pytest.raises(ValueError, match="not a plain number"):
        gsm8k("", "3", answer, {})


def test_final_number_wants_a_reply_that_ended():
    assert [
        final_number("", "3 + 4 = 7", "7", {"finish_reason": why})["score"] for why in ("eos", "stop", "length")
    ] == [
        1,
        1,
        0,
    ]


@pytest.fixture
def outcomes(tmp_path):
    """Score three calls, "0", "1" and "2", with a file of this code."""

    def run(code, *overrides):
        (tmp_path / "mine.py").write_text(textwrap.dedent(code))
        calls = [RewardCall(f"rows.jsonl, row {n + 1}", "quiz", str(n), 10, {"level": 100}) for n in range(3)]
        reward = settings_of(f"reward.function={tmp_path}/mine.py:score", *overrides).reward
        with closing(RewardFunction("reward.function", reward.terms["function"], reward)) as function:
            return [outcome for future in function.submit(calls) for outcome in future.result()]

    return run


@pytest.mark.parametrize(
    "code",
    [
        f"{SIGNATURE} return int(solution_str) + ground_truth + extra_info['level']",
        f"async {SIGNATURE} return {{'score': 110 + int(solution_str), 'why': 'because'}}",
        "def score(a, b, c, d): print('chatter'); return 110.0 + int(b)",
        "def score(solution_str, **rest): return 110 + int(solution_str)",
    ],
)
def test_the_forms_that_a_function_may_take(outcomes, code):
    assert [outcome.score for outcome in outcomes(code)] == [110, 111, 112]


def test_the_users_own_modules_are_the_ones_found(outcomes, tmp_path):
    for value, name in enumerate(["config", "engine", "framework", "workers"]):
        (tmp_path / f"{name}.py").write_text(f"VALUE = {value}")
    modules = "config, engine, framework, workers"
    code = f"import {modules}\n{SIGNATURE} return sum(module.VALUE for module in [{modules}])"
    assert outcomes(code)[0].score == 6


@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        ("1 / 0", r'mine\.py", line 2, in score.*ZeroDivisionError'),
        ("None", "returned None"),
        ("float('nan')", "returned nan"),
        ("float('inf')", "returned inf"),
        ("'1.0'", "returned '1.0'"),
        ("{'reward': 1}", "'score'"),
        ("time.sleep(60)", r"reward\.timeout_s=1"),
        ("os._exit(7)", "died, with status 7"),
        ("sys.exit(0)", "SystemExit"),
    ],
)
def test_a_failure_stops_the_run_or_is_skipped_and_is_never_zero(outcomes, expression, complaint):
    code = f"import os, sys, time\n{SIGNATURE} return {expression} if solution_str == '1' else 5"
    before = set(psutil.Process().children())
    with pytest.raises(RunError, match=f"(?s)rows.jsonl, row 2: .*{complaint}"):
        outcomes(code, "reward.timeout_s=1")
    skipping = outcomes(code, "reward.timeout_s=1", "reward.on_error=skip", "reward.processes=1")
    assert [outcome.score for outcome in skipping] == [5, None, 5]
    assert set(psutil.Process().children()) == before


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("def other(): pass", r"no function score.*other"),
        ("def score(text): pass", "is called with"),
        ("import absent", "No module named 'absent'"),
        ("def score(:", "SyntaxError"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused_at_the_start(outcomes, code, complaint):
    with pytest.raises(InputError, match=f"(?s){complaint}"):
        outcomes(code)


def codec_of(folder, *overrides):
    return ClassifierCodec(find_model("reward.model.path", str(folder)), settings_of(*overrides).reward.model)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(
    ("family", "pad_id"), [("llama", None), ("llama", tiny.EOS), ("gpt2", 2), ("gemma2", 2), ("bert", 2)]
)
def test_a_score_is_what_transformers_gives_that_text_alone(pool, tmp_path, family, pad_id, fast_path):
    tokens = tiny.tokenizer(alphabet=tiny.ALPHABET[::-1])
    folder = tiny.save_model(tmp_path, family, classifier=True, tokens=tokens, num_labels=1, pad_token_id=pad_id)
    responses = ["", "short", "a good deal longer than the others", "short"]
    prompts = [Prompt(Row("row", "why"), [{"role": "user", "content": "why" * n}], "", [9]) for n in range(4)]
    codec = codec_of(folder)
    found = codec.scores(
        role_on(pool, folder, "classifier", fast_path=fast_path).infer(codec.encode(prompts, responses)[0])
    )
    assert paths_of(pool, "actor")[0] == (fast_path and family != "bert")
    scorer, expected = tiny.eager(folder, transformers.AutoModelForSequenceClassification), []
    for prompt, response in zip(prompts, responses, strict=True):
        conversation = [*prompt.messages, {"role": "assistant", "content": response}]
        expected.append(
            scorer(tokens.apply_chat_template(conversation, return_tensors="pt")["input_ids"]).logits.item()
        )
    assert_near(found, expected)


def test_a_text_over_the_context_loses_its_beginning_and_is_counted(tmp_path):
    tokens = tiny.tokenizer(template=None, adds="<s>:0 $A:0 </s>:0")
    folder = tiny.save_model(tmp_path, classifier=True, tokens=tokens, num_labels=1, max_position_embeddings=6)
    batch, truncated = codec_of(folder).encode([Prompt(None, None, "ab", [9])] * 2, ["cd", "cdefg"])
    assert ([tokens.decode(ids) for ids in batch.prompts()], truncated) == (["<s>abcd</s>", "<s>defg</s>"], 1)


def test_labels_and_probabilities(model):
    folder, logits = model(classifier=True, num_labels=2), torch.tensor([[1.0, 3.0]]).log()
    with pytest.raises(InputError, match=r"reward\.model\.label.*LABEL_1"):
        codec_of(folder)
    assert codec_of(folder, "reward.model.label=0").scores(logits) == [0]
    assert_near(
        codec_of(folder, "reward.model.label=LABEL_1", "reward.model.output=probability").scores(logits), [0.75]
    )


def test_a_language_model_is_no_reward_model(model):
    with pytest.raises(InputError, match="no trained score head"):
        codec_of(model())


def test_a_step_adds_the_functions_score_to_that_of_a_model_with_another_tokenizer(ranks, model, tmp_path):
    tokens = tiny.tokenizer(template=None, alphabet=tiny.ALPHABET[::-1])
    folder = tiny.save_model(tmp_path / "judge", "bert", classifier=True, tokens=tokens, num_labels=1)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "go on"}])
    overrides = [f"reward.model.path={folder}", f"reward.function={REWARDS}:share_of_a", "model.chat_template=none"]
    with recipe_on(ranks, tiny_run(model(), rows, *overrides, "rollout.samples_per_prompt=9")) as (recipe, _, _):
        samples, metrics = recipe.step(1, [0])
    scorer = tiny.eager(folder, transformers.AutoModelForSequenceClassification)
    expected = [
        scorer(torch.tensor([tokens.encode("go on" + s.text)])).logits.item() + s.text.count("a") / 6 for s in samples
    ]
    assert_near([sample.score for sample in samples], expected)
    assert metrics["reward/truncated_texts"] == 0
