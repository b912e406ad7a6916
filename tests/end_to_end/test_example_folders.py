"""The commands in each example's README, run in this process on a tiny model, and the tutorial against its example."""

import json
import os
import re
import runpy
import shlex
import shutil
import signal
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
import torch
from agent_model import call, save_agent_model
from harness import ROOT, assert_near
from sandboxes import needs_sandbox

import windlass
from trainer import cli

EXAMPLES = ROOT / "examples"
FOLDERS = sorted(path.name for path in EXAMPLES.iterdir() if path.is_dir())
SMALL = {"cluster.launcher": "inline", "run.steps": 2, "rollout.max_new_tokens": 6, "reward.processes": 1}
# These examples get a model that often makes the calls below, and room for the results, at a token for each character.
WITH_AGENTS = ("code_and_judge", "openai_agents", "text_game", "tool_use")
CALLS = (call("lookup", person="Maria"), call("python", code="print(1)"))
SMALL_AGENT = SMALL | {"rollout.max_new_tokens": 200, "data.rows_per_step": 1, "data.max_val_rows": 2}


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


def steps_of(run):
    return [row for row in tiny.read_rows(Path(run) / "metrics.jsonl") if row["step"]]


def assert_tool_answered(run):
    assert any(step["tools/call_frequency"] > 0 and step["tools/failure_frequency"] < 1 for step in steps_of(run))


def check_tool_use(printed):
    assert last_metrics("outputs/warm_up")["actor/grad_norm"] > 0
    assert_tool_answered("outputs/grpo")
    assert "val/score" in last_metrics("outputs/mcp")
    staff, tool = json.loads(Path("staff.json").read_text()), runpy.run_path("directory.py")
    train, test, warm_up = (
        set(re.findall(r"\w+", Path(f"{name}.jsonl").read_text())) for name in ("train", "test", "warm_up")
    )
    assert test & staff.keys() and not test & train & staff.keys()
    assert warm_up.isdisjoint({"lookup", "person", *staff})
    for row in tiny.read_rows(Path("test.jsonl")):
        (person,) = staff.keys() & re.findall(r"\w+", row["prompt"])
        assert int(row["answer"]) in json.loads(tool["lookup"](person)).values()
    endings = [("assistant", "She is 41."), ("assistant", "It is 410."), ("assistant", "41 or 52"), ("tool", "41")]
    episodes = [[{"role": role, "content": content}] for role, content in endings]
    assert tool["correct"](episodes, ["41"] * 4) == [1, 0, 0, 0]


def check_text_game(printed):
    assert {"reward/environment/mean", "val/score"} <= last_metrics("outputs/grpo").keys()
    assert max(step["agent/turns/max"] for step in steps_of("outputs/grpo")) == 3
    game = runpy.run_path("game.py")["GuessTheNumber"]()
    for seed in range(20):
        game.reset(seed)
        guess, rewards = 4, []
        for jump in (2, 1, 0):
            hint, reward, is_over, _, _ = game.step(f"I pick {guess}.")
            guess += jump if "higher" in hint else -jump
            rewards.append(reward)
            if is_over:
                break
        assert is_over and sum(rewards) == 1
    game.reset(0)
    assert [game.step(text)[1:3] for text in ("No.", "9", "0")] == [(0, False), (0, False), (0, True)]


def check_openai_agents(printed):
    assert_tool_answered("outputs/grpo")
    assert "reward/program/mean" in last_metrics("outputs/grpo")


def check_code_and_judge(printed):
    assert "val-core/tasks/acc/mean@1" in last_metrics("outputs/code")
    assert_tool_answered("outputs/judged")
    assert last_metrics("outputs/judged")["reward/style/mean"] == pytest.approx(0.8)


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": "Score: 8"}}]}).encode())


@pytest.fixture
def judge(monkeypatch):
    """Serve a judge that always gives 8, and name it in the variables that a README uses."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("JUDGE_MODEL", "judge")
        yield
        server.shutdown()


@pytest.mark.slow
@pytest.mark.usefixtures("judge")
@pytest.mark.parametrize(
    "folder", [pytest.param(name, marks=[needs_sandbox] if name == "code_and_judge" else []) for name in FOLDERS]
)
def test_an_example_runs_as_its_readme_says(folder, model, tmp_path, monkeypatch, capsys):
    check, small_model, small = globals()[f"check_{folder}"], str(model(max_position_embeddings=256)), SMALL
    if folder in WITH_AGENTS:
        small_model, small = str(save_agent_model(tmp_path / "model", CALLS, call_logit=5.5)), SMALL_AGENT
    copy = shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=shutil.ignore_patterns("outputs"))
    monkeypatch.chdir(copy / folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # as if it were activated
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
        arguments = [os.path.expandvars(text) for text in arguments if not text.startswith("model.path=HuggingFaceTB/")]
        if not any(text.startswith("model.path=") for text in arguments):
            arguments.append(f"model.path={small_model}")
        sizes = SMALL if "run.dir=outputs/warm_up" in arguments else small
        monkeypatch.setattr(sys, "argv", [program, *arguments, *(f"{key}={value}" for key, value in sizes.items())])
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
