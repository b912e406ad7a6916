"""Whole runs of the stages, each on the one before, and the `eval` and `inspect` commands."""

import json
import math
import os
import subprocess
import sys

import offline_rows
import plain
import pytest
import tiny
import torch
import transformers
from harness import REWARDS, ROOT, assert_near, offline_run, recipe_on, run_trainer, tiny_run

import windlass
from framework.errors import InputError
from trainer.commands.evaluate import evaluate
from trainer.commands.inspect_data import inspect_data
from trainer.startup.compose import compose

pytestmark = pytest.mark.long

CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture
def train(tmp_path):
    def run(recipe, folder, *overrides):
        file = offline_rows.write(tmp_path, recipe)
        common = [f"data.val_files={file}", "actor.lr=3e-3", "run.steps=2", "cluster.launcher=inline"]
        found = windlass.train(offline_run(recipe, folder, file, *common, f"run.dir={tmp_path}/{recipe}", *overrides))
        return found / "model", tiny.read_rows(found / "metrics.jsonl")

    return run


@pytest.fixture
def evaluated(tmp_path, capsys):
    def run(*overrides):
        capsys.readouterr()
        common = ["model.dtype=fp32", "cluster.launcher=inline", f"run.dir={tmp_path}/eval{len(os.listdir(tmp_path))}"]
        evaluate(compose([*common, *overrides], "eval"), as_json=True)
        report = json.loads(capsys.readouterr().out)
        with open(report["results"]) as file:
            return report["metrics"], [json.loads(line) for line in file]

    return run


@pytest.mark.slow
def test_each_stage_starts_from_the_one_before_and_eval_repeats_its_validation(
    model, train, evaluated, tmp_path, monkeypatch
):
    folder = model("qwen3")
    for recipe in ("pretrain", "sft", "dpo", "reward_model"):
        start, (folder, steps) = folder, train(recipe, folder)
        loaded = tiny.eager(folder, *[CLASSIFIER] * (recipe == "reward_model"))
        assert steps[-1]["val/loss"] == pytest.approx(
            offline_rows.loss(recipe, loaded, tiny.eager(start)).item(), rel=1e-4
        )
        assert steps[-1]["val/loss"] < steps[0]["val/loss"]

        overrides = [f"recipe={recipe}", f"model.path={folder}", f"data.val_files={tmp_path}/{recipe}.jsonl"]
        with monkeypatch.context() as patch:
            patch.delattr("torch.optim.AdamW")
            metrics, results = evaluated(*overrides, *[f"reference.model.path={start}"] * (recipe == "dpo"))
        assert metrics["val/loss"] == pytest.approx(steps[-1]["val/loss"], rel=1e-5)
        assert len(results) == len(offline_rows.ROWS[recipe])
    assert_near([result["chosen"] for result in results], offline_rows.scores(loaded, 1).detach())
    with pytest.raises(InputError, match=r"is a reward model.*reward\.model\.path"):
        train("sft", folder)
    with pytest.raises(InputError, match="no score head"):
        evaluated("recipe=reward_model", f"model.path={start}", overrides[-1])


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("llama", "{% for m in messages %}{{ m.content }}{{ mark }}</s>\n\n{% endfor %}"),
        ("granite", "none"),  # transformers has no classifier of this family
        pytest.param("lfm2", tiny.CHAT_TEMPLATE, marks=pytest.mark.slow),
    ],
)
def test_a_reward_model_scores_in_ppo_as_it_did_in_training(device, model, train, tmp_path, request, family, template):
    (tmp_path / "t.jinja").write_text(template)
    overrides = [f"model.chat_template={'none' if template == 'none' else tmp_path / 't.jinja'}", "data.max_tokens=90"]
    overrides += ["model.chat_template_kwargs.mark=x"] * ("mark" in template)
    folder, _ = train("reward_model", model(family), *overrides, "run.dump_rollouts=true")
    validation = tiny.read_rows(folder.parent / "validation" / "step_2.jsonl")
    scores = torch.tensor([result[side] for result in validation for side in ("chosen", "rejected")])
    assert scores.std() > 0.01
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.model_max_length, tokenizer.chat_template or "none") == (90, template)

    if family == "llama":
        texts = [f"{prompt}x</s>\n\n{response}x</s>\n\n" for prompt, *both in offline_rows.PAIRS for response in both]
        padded = tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
        assert_near(tiny.eager(folder, CLASSIFIER)(**padded).logits[:, 0].detach(), scores)

    overrides = ["recipe=ppo", "reward.function=null", f"reward.model.path={folder}", f"critic.model.path={folder}"]
    overrides += ["reward.model.output=standardised", *["model.chat_template=none"] * (template == "none")]
    pool = request.getfixturevalue("pool")
    with recipe_on(pool, tiny_run(model(family), tmp_path / "reward_model.jsonl", *overrides)) as (ppo, roles, _):
        inputs = ppo._scorer.inputs
        prompts = [prompt for prompt in inputs.train for _ in range(2)]
        texts, _ = inputs.reward_model.encode(prompts, [text for _, *both in offline_rows.PAIRS for text in both])
        expected = (scores - scores.mean()) / scores.std(correction=0)
        assert_near(inputs.reward_model.scores(roles.reward.infer(texts)), expected, 1e-3)
        assert_near(roles.critic.infer(texts), expected, 1e-3)
        assert math.isfinite(ppo.step(1, [0, 2])[1]["critic/vf_loss"])


@pytest.mark.slow
def test_eval_prints_each_metric_apart_from_its_name(model, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one", "answer": "1", "data_source": "long" * 8}])
    overrides = [f"data.val_files={rows}", "cluster.launcher=inline", f"run.dir={tmp_path}/eval"]
    evaluate(compose(tiny_run(model(), rows, *overrides), "eval"), as_json=False)
    printed = dict(line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("val"))
    (stored,) = tiny.read_rows(tmp_path / "eval" / "metrics.jsonl")
    assert any("long" * 8 in name for name in printed)
    assert printed == {name: f"{value:.4f}" for name, value in stored.items() if name.startswith("val")}


@pytest.mark.slow
def test_eval_takes_the_template_and_limit_that_a_model_was_trained_with(model, train, evaluated, tmp_path):
    template = "model.chat_template='{% for m in messages %}{{ mark }}{{ m.content }}</s>{% endfor %}'"
    folder, steps = train("reward_model", model(), template, "model.chat_template_kwargs.mark=x", "data.max_tokens=12")
    metrics, _ = evaluated(
        "recipe=reward_model", f"model.path={folder}", f"data.val_files={tmp_path}/reward_model.jsonl"
    )
    assert metrics["val/loss"] == pytest.approx(steps[-1]["val/loss"], rel=1e-5)

    folder, steps = train("dpo", model(), "model.chat_template=none", "model.lora.rank=2")
    overrides = [f"model.path={model()}", f"model.lora.path={folder.parent}/adapter"]
    metrics, _ = evaluated("recipe=dpo", *overrides, f"data.val_files={tmp_path}/dpo.jsonl")
    assert metrics["val/loss"] == pytest.approx(steps[-1]["val/loss"], rel=1e-4)


def test_a_base_model_learns_to_stop_at_its_templates_token(model, train):
    template = "'{% for m in messages %}{{ m.content }}<s>{% endfor %}'"
    folder, _ = train("sft", model(), f"model.chat_template={template}")
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.BOS, tiny.EOS]


def test_eval_of_an_online_recipe_saves_generations(model, train, evaluated, tmp_path):
    folder, _ = train("sft", model(), "model.lora.rank=2")
    common = [f"data.val_files={tmp_path}/sft.jsonl", "rollout.max_new_tokens=6"]
    metrics, samples = evaluated(f"model.path={folder}", f"reward.function={REWARDS}:varied", *common)
    assert metrics["val/score"] == pytest.approx(sum(sample["score"] for sample in samples) / 3)
    pairs = [(sample["prompt_ids"], sample["response_ids"]) for sample in samples]
    greedy = tiny.eager(folder).generate(torch.tensor([pairs[0][0]]), max_new_tokens=6, do_sample=False)
    assert greedy[0].tolist() == pairs[0][0] + pairs[0][1]
    assert not torch.allclose(plain.log_probs(tiny.eager(folder), pairs), plain.log_probs(tiny.eager(model()), pairs))

    metrics, again = evaluated(f"model.path={model()}", f"model.lora.path={folder.parent}/adapter", *common)
    assert [(sample["response"], None) for sample in samples] == [(s["response"], s["score"]) for s in again]
    assert "val/score" not in metrics


def test_inspect_shows_the_trained_tokens_and_the_account(model, tmp_path, capsys):
    rows = [
        {"prompt": "hi", "completion": "yo"},
        {"prompt": "a", "completion": ""},
        {"question": "b", "answer": "cde", "context": "f"},
    ]
    settings = compose(offline_run("sft", model(), file := tiny.write_rows(tmp_path / "a.jsonl", rows)), "inspect")
    inspect_data(settings, as_json=False)
    text = capsys.readouterr().out
    assert "<s>[user]hi</s>[assistant]⟦yo</s>⟧" in text and "1 row(s) dropped: the assistant says nothing" in text
    inspect_data(settings, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["rows"], report["tokens"]["max"], len(report["examples"])) == (2, 24, 2)
    assert report["files"]["data.train_files"]["layouts"] == {
        "prompt, completion": {"rows": 2, "first": f"{file}, row 1"},
        "question, answer (not used: context)": {"rows": 1, "first": f"{file}, row 3"},
    }


@pytest.mark.parametrize("recipe", ["grpo", "pretrain", "reward_model", "dpo"])
def test_inspect_needs_neither_weights_nor_a_reward(tmp_path, capsys, recipe):
    (tiny.save_model(tmp_path / "model") / "model.safetensors").unlink()
    file = offline_rows.write(tmp_path, "dpo" if recipe == "grpo" else recipe)
    inspect_data(compose(offline_run(recipe, tmp_path / "model", file, "rollout.max_new_tokens=9"), "inspect"), True)
    report = json.loads(capsys.readouterr().out)
    marked = "".join(part["text"] for part in report["examples"][0]["sequences"][0]["stretches"] if part["trained"])
    expected = {"grpo": "", "pretrain": f"{offline_rows.DOCUMENTS[1]}</s>", "reward_model": "</s>", "dpo": "2</s>"}
    assert (report["rows"], marked) == (1 if recipe == "pretrain" else 3, expected[recipe])


@pytest.mark.slow
def test_a_broken_file_is_named_before_the_model_is_looked_for(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\na,b,c\n")
    result = run_trainer("inspect", "--json", *offline_run("sft", "./absent", "a.csv"), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: a.csv, row 2: it has 3 cell(s)")


@pytest.mark.slow
def test_the_script_that_chains_sft_a_reward_model_and_ppo(model, tmp_path):
    rows = [{"prompt": f"q{n}", "chosen": "aaa", "rejected": "b"} for n in range(30)]
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    arguments = [model(), file, file, "out", "run.steps=2", "cluster.launcher=inline", "rollout.max_new_tokens=8"]
    environment = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    subprocess.run([ROOT / "scripts" / "rlhf.sh", *arguments], cwd=tmp_path, env=environment, check=True)
    last = tiny.read_rows(tmp_path / "out" / "ppo" / "metrics.jsonl")[-1]
    assert {"val/score", "critic/vf_loss", "actor/reward_kl_penalty"} < last.keys()
    assert (tmp_path / "out" / "ppo" / "model" / "model.safetensors").is_file()
