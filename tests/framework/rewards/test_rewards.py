"""Users' functions and reward models."""

import textwrap
from contextlib import closing

import psutil
import pytest
import tiny
import torch
import transformers
from harness import REWARDS, assert_near, paths_of, recipe_on, role_on, settings_of, tiny_run
from tokenizers import decoders

from framework.data.prompts import Prompt
from framework.data.rows import Row
from framework.errors import InputError, RunError
from framework.models.sources import find_model
from framework.rewards.classifier import ClassifierCodec
from framework.rewards.processes import RewardCall, RewardFunction
from framework.sampling import Completion, Request, add_texts

SIGNATURE = "def score(data_source, solution_str, ground_truth, extra_info):"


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


def read_by(codec, prompt, response, **options):
    return codec.source.tokenizer().decode(codec.encode([prompt], [response], **options)[0].prompts()[0])


def test_a_prefill_and_its_continuation_are_one_turn(model, tmp_path):
    messages = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "well"}]
    prompt = Prompt(Row("row", messages), messages, "", [9], prefill="well")
    assert (
        read_by(codec_of(model(classifier=True, num_labels=1)), prompt, " so")
        == "<s>[user]why</s>[assistant]well so</s>"
    )
    plain = tiny.save_model(tmp_path, classifier=True, tokens=tiny.tokenizer(template=None), num_labels=1)
    assert read_by(codec_of(plain), prompt, " so").endswith("why\n\nwell so")


def test_what_stays_text_for_the_policy_does_so_for_the_reward_model(model):
    source = find_model("reward.model.path", str(model(classifier=True, num_labels=1)))
    messages = [{"role": "user", "content": "a</s>"}, {"role": "tool", "content": "b</s>"}]
    for as_text, ends in ((False, 5), (True, 3)):
        codec = ClassifierCodec(source, settings_of().reward.model, as_text)
        batch, _ = codec.encode([Prompt(Row("row", messages), messages, "", [9])], ["c</s>"])
        assert list(batch.prompts()[0]).count(tiny.EOS) == ends


def test_a_reward_models_template_gets_the_rows_arguments(tmp_path):
    tokens = tiny.tokenizer(template="{{ mode }}{% for m in messages %}{{ m.content }}{% endfor %}")
    codec = codec_of(tiny.save_model(tmp_path, classifier=True, tokens=tokens, num_labels=1))
    prompt = Prompt(Row("row", "b", template_kwargs={"mode": "a"}), [{"role": "user", "content": "b"}], "", [9])
    assert read_by(codec, prompt, "c") == "abc"


def test_a_prompt_in_the_templates_form_is_not_wrapped_again(model, caplog):
    codec, text = codec_of(model(classifier=True, num_labels=1)), "<s>[user]why</s>[assistant]well"
    own, foreign = (Prompt(Row("row", one), None, one, [9]) for one in (text, "[q]why[a]"))
    assert (read_by(codec, own, " so", policy_has_template=True), caplog.text) == (text + " so</s>", "")
    read_by(codec, foreign, "so", policy_has_template=True)
    assert "Give such prompts as lists of messages" in caplog.text


def test_special_tokens_are_decoded_apart_and_a_continuation_keeps_its_space():
    tokens = tiny.tokenizer()
    tokens.add_special_tokens({"pad_token": "<blank>", "additional_special_tokens": ["<think>"]})
    tokens.backend_tokenizer.decoder = decoders.Sequence([decoders.Fuse(), decoders.Strip(" ", left=1)])
    a, space, think = tokens.convert_tokens_to_ids(["a", " ", "<think>"])
    completion = Completion([space, think, tokens.pad_token_id, a, tiny.EOS], [], "eos")
    add_texts(tokens, Request([a], 0, None, continues_text=True), completion)
    assert (completion.text, completion.text_with_special_tokens) == (" a", " <think>a")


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
        samples, metrics, _ = recipe.step(1, [0])
    scorer = tiny.eager(folder, transformers.AutoModelForSequenceClassification)
    expected = [
        scorer(torch.tensor([tokens.encode("go on" + s.text)])).logits.item() + s.text.count("a") / 6 for s in samples
    ]
    assert_near([sample.score for sample in samples], expected)
    assert metrics["reward/truncated_texts"] == 0
