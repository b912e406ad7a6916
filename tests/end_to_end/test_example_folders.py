"""The commands in each example's README, run in this process on a tiny model, and the tutorial against its example."""

import json
import re
import runpy
import shlex
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from harness import ROOT, assert_near

import windlass
from trainer import cli

EXAMPLES = ROOT / "examples"
FOLDERS = sorted(path.name for path in EXAMPLES.iterdir() if path.is_dir())
SMALL = {"cluster.launcher": "inline", "run.steps": 2, "rollout.max_new_tokens": 6, "reward.processes": 1}


def commands_in(page):
    blocks = "".join(re.findall(r"(?s)```bash\n(.*?)```", page.read_text()))
    return [shlex.split(line, comments=True) for line in blocks.replace("\\\n", "").splitlines()]


def last_metrics(run):
    return tiny.read_rows(Path(run) / "metrics.jsonl")[-1]


def check_extract_json(printed):
    before, trained, after = (last_metrics(f"outputs/{run}") for run in ("before", "grpo", "after"))
    assert trained["step"] == 2 and "reward/valid_json/mean" in trained
    assert "val-core/test/acc/mean@1" in before.keys() & after.keys()
    assert Path("outputs/grpo/report.html").is_file()
    train, test = tiny.read_rows(Path("train.jsonl")), tiny.read_rows(Path("test.jsonl"))
    assert all({row[key] for row in train}.isdisjoint(row[key] for row in test) for key in ("name", "city"))
    row, score = {"name": "Ann", "city": "Rome"}, runpy.run_path("json_reward.py")["score"]
    replies = [json.dumps(row), json.dumps(row | {"city": "Oslo"}), f"Here: {json.dumps(row)}", "{}", "[]"]
    assert [score(reply, row)["score"] for reply in replies] == [1, 0.5, 0.5, 0.25, 0]


def check_python_api(printed):
    (exported,) = Path("outputs").glob("*/model")
    metrics = last_metrics(exported.parent)
    assert {"best_reply/characters", "reward/correct/mean", "reward/brief/mean"} <= metrics.keys()
    assert "Best reply of step 2" in printed and "of the held-out sums" in printed


def check_own_advantage(printed):
    values, reference = last_metrics("outputs/values"), last_metrics("outputs/reference")
    assert "critic/vf_loss" in values and "timing_s/ref" not in values
    assert "timing_s/ref" in reference and "critic/vf_loss" not in reference
    functions = runpy.run_path("advantages.py")
    rewards, lengths, per_token = torch.tensor([1.0, 0.0]), torch.tensor([2, 1]), torch.tensor([0.2, 0.4, 0.6])
    assert_near(torch.stack(functions["above_value"](rewards, lengths, per_token)), [[0.8, 0.6, -0.6], [1, 1, 0]])
    found = functions["near_reference"](rewards, torch.tensor([0, 0]), lengths, -per_token, -2 * per_token)
    assert_near(found, [0.49, 0.48, -0.53])


def check_sft_then_dpo(printed):
    for run in ("outputs/sft", "outputs/dpo"):
        assert last_metrics(run)["actor/grad_norm"] > 0
        assert Path(run, "adapter", "adapter_model.safetensors").is_file()
    assert "val/accuracy" in last_metrics("outputs/dpo")


@pytest.mark.slow
@pytest.mark.parametrize("folder", FOLDERS)
def test_an_example_runs_as_its_readme_says(folder, model, tmp_path, monkeypatch, capsys):
    check, small_model = globals()[f"check_{folder}"], str(model(max_position_embeddings=256))
    monkeypatch.chdir(shutil.copytree(EXAMPLES / folder, tmp_path / folder, ignore=shutil.ignore_patterns("outputs")))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")  # the command sets it, and this restores it afterwards

    def with_small_settings(function, settings, **arguments):
        is_real = str(settings["model.path"]).startswith("HuggingFaceTB/")
        return function(settings | SMALL | ({"model.path": small_model} if is_real else {}), **arguments)

    for name in ("train", "evaluate"):
        monkeypatch.setattr(windlass, name, partial(with_small_settings, getattr(windlass, name)))

    for program, *arguments in commands_in(Path("README.md")):
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
            continue
        assert program == "windlass"
        arguments = [text for text in arguments if not text.startswith("model.path=HuggingFaceTB/")]
        if not any(text.startswith("model.path=") for text in arguments):
            arguments.append(f"model.path={small_model}")
        monkeypatch.setattr(sys, "argv", [program, *arguments, *(f"{key}={value}" for key, value in SMALL.items())])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        assert ending.value.code == 0, arguments
    check(capsys.readouterr().out)


def test_the_index_lists_every_example():
    assert sorted(re.findall(r"(?m)^\| \[(\w+)\]\(\1\)", (EXAMPLES / "README.md").read_text())) == FOLDERS


def test_the_tutorial_shows_its_examples_commands_and_files():
    page, folder = ROOT / "docs" / "tutorial.md", EXAMPLES / "extract_json"
    assert commands_in(page) == [["cd", "examples/extract_json"], *commands_in(folder / "README.md")]
    shown = re.findall(r"(?s)```(?:python|yaml)\n(.*?)```", page.read_text())
    assert shown == [(folder / name).read_text() for name in ("json_reward.py", "settings.yaml", "use_model.py")]
