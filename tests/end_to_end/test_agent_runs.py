"""Whole runs and commands with an agent."""

import html
import json
import re
import shutil

import pytest
import tiny
from agent_model import save_agent_model
from harness import ROOT, SUPPORT, expanded_names, page_in_browser

import windlass
from trainer.commands.inspect_data import inspect_data
from trainer.commands.plan import plan
from trainer.startup.compose import compose

pytestmark = pytest.mark.slow

CODE = SUPPORT / "user_agents.py"
ROWS = [{"prompt": "one"}, {"prompt": "two"}]
HOSTILE = "</td><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def runs(folder, tmp_path_factory):
    """Return a run of two steps, another that was resumed after its first, and the arguments of both."""

    def add(a: int, b: int) -> str:
        return f"{a + b}{HOSTILE}"

    def reward(completions, **_):
        return [sum(message["role"] == "tool" for message in messages) for messages in completions]

    settings = {"model.path": folder, "cluster.launcher": "inline", "rollout.max_new_tokens": 200, "actor.lr": 1e-3}
    settings |= {"rollout.samples_per_prompt": 4, "reward.processes": 1, "model.dtype": "fp32"}
    arguments = {"data": ROWS, "val_data": ROWS, "tools": [add], "reward": reward}
    whole, resumed = (tmp_path_factory.mktemp(name) for name in ("whole", "resumed"))
    for run, steps in ((whole, 2), (resumed, 1), (resumed, 2)):
        windlass.train(settings | {"run.dir": run, "run.steps": steps, "run.dump_rollouts": True}, **arguments)
    return whole, resumed, settings, arguments


def test_a_resumed_run_plays_the_same_episodes_and_its_export_evaluates_alike(runs, tmp_path):
    whole, resumed, settings, arguments = runs
    lines = tiny.read_rows(whole / "rollouts" / "step_2.jsonl")
    assert lines == tiny.read_rows(resumed / "rollouts" / "step_2.jsonl") and max(one["score"] for one in lines) > 0
    for line in lines:
        roles = [message["role"] for message in line["messages"]]
        assert (line["turns"], line["score"]) == (roles.count("assistant"), roles.count("tool"))
    metrics = windlass.evaluate(settings | {"model.path": whole / "model", "run.dir": tmp_path}, **arguments)
    last = tiny.read_rows(whole / "metrics.jsonl")[-1]
    assert all(metrics[name] == last[name] for name in ("val/score", "val-aux/agent/turns/mean"))


def test_the_documented_metrics_of_agents_are_those_that_a_run_writes(runs):
    written = tiny.read_rows(runs[0] / "metrics.jsonl")[-1]
    ours = {name for name in written if re.match("agent/|tools/|num_turns/", name)}
    table = (ROOT / "docs" / "agents.md").read_text().partition("## Metrics")[2].partition("\n## ")[0]
    assert expanded_names(table) == ours and all(f"val-aux/{name}" in written for name in ours)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_report_shows_conversations_as_text(runs, tmp_path):
    body = page_in_browser(runs[0] / "report.html", tmp_path)
    assert '<td>assistant</td><td>add({"a": ' in body and "<img" not in body
    assert re.search(rf"<td>tool</td><td>\d{re.escape(html.escape(HOSTILE, quote=False))}</td>", body)


@pytest.mark.parametrize(
    ("agent", "trained", "untrained"),
    [
        (f"agent.tools={CODE}:add", '{"name": "add", "arguments": {"a": 1, "b": 1}}', "tool\n2<|im_end|>"),
        (f"agent.environment={CODE}:Game", "This is a scripted answer.<|im_end|>", "one\n\nGame "),
        (f"agent.program={CODE}:forking", "This is a scripted answer.<|im_end|>", "user\nmore<|im_end|>"),
    ],
    ids=["tools", "environment", "program"],
)
def test_inspect_plays_a_scripted_episode(folder, tmp_path, capsys, agent, trained, untrained):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    settings = compose([f"model.path={folder}", f"data.train_files={rows}", agent], "inspect")
    inspect_data(settings, as_json=True)
    episode = json.loads(capsys.readouterr().out)["episode"]
    stretches = episode["sequences"][0]["stretches"]
    assert [stretch["trained"] for stretch in stretches[:4]] == [False, True, False, True] and not episode["error"]
    assert trained in stretches[1]["text"] and untrained in stretches[0]["text"] + stretches[2]["text"]
    if episode["tools"]:
        inspect_data(settings, as_json=False)
        shown = capsys.readouterr().out
        assert "1 tool(s), called in the format hermes" in shown and "⟦<tool_call>" in shown


def test_plan_counts_a_programs_sequences_at_their_limit(folder, capsys):
    overrides = [f"model.path={folder}", "agent.program=a.py:f", "agent.processes=10", "data.max_prompt_tokens=100"]
    plan(compose([*overrides, "rollout.max_new_tokens=20", "data.rows_per_step=4"], "plan"), as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert report["agent"]["episodes_at_once"] == 10 and report["batch"]["tokens_per_sequence"] == 120
    assert report["batch"]["tokens_per_step"] >= 32 * 119


def test_an_environment_needs_no_data_and_eval_plays_it(folder, tmp_path):
    settings = {"model.path": folder, "cluster.launcher": "inline", "data.max_val_rows": 3, "run.dir": tmp_path}
    metrics = windlass.evaluate(settings | {"rollout.max_new_tokens": 150}, environment=f"{CODE}:Game")
    assert metrics["val-aux/agent/turns/max"] == 3 and len(tiny.read_rows(tmp_path / "validation/step_0.jsonl")) == 3


class Needy:
    def reset(self, promt, seed, level=1):
        return None


class Silent:
    def reset(self, **row):
        return None


@pytest.mark.parametrize(
    ("arguments", "more", "message"),
    [
        ({"tools": [lambda city: city]}, {}, "hint.*city|city.*hint"),
        ({"tools": [lambda: (yield)]}, {}, "is a generator"),
        ({"environment": Needy}, {"reward.function": f"{CODE}:varied"}, "reset takes promt.*Did you mean prompt"),
        ({"environment": Silent}, {}, "no get_reward"),
        ({"environment": Silent()}, {}, "not an instance"),
        ({"environment": f"{CODE}:Game"}, {"model.chat_template": "none"}, "needs a chat template"),
        ({"environment": f"{CODE}:Game"}, {"model.chat_template": "{{ messages[-1].content }}"}, "cannot be continued"),
        ({"tools": [f"{CODE}:add"]}, {"agent.default_loop": "single_turn_agent"}, "No row gets the tools"),
    ],
)
def test_what_cannot_work_is_refused_before_a_worker_starts(folder, tmp_path, arguments, more, message):
    if "tools" in arguments:
        arguments |= {"reward": f"{CODE}:varied"}
    with pytest.raises(windlass.InputError, match=message):
        windlass.train({"model.path": folder, "run.dir": tmp_path / "run"} | more, data=ROWS, **arguments)
    assert not (tmp_path / "run").exists()
