"""`windlass.train` and `windlass.evaluate` where people call them: a script, a notebook and a Hydra program."""

import json
import os
import re
import sys

import pytest
import tiny
import yaml
from harness import ROOT, run_trainer
from jupyter_client import KernelManager

import windlass
from trainer.commands.export import export_checkpoint
from trainer.monitor.report import report

pytestmark = pytest.mark.slow

HYDRA_PROGRAM = """
import hydra

@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    rows = [{"prompt": "a"}, {"prompt": "b"}]
    metrics = windlass.evaluate(config.windlass, data=rows, reward=lambda *_: config.score)
    print("score", metrics["val/score"], hydra.compose("config").score)

main()
"""


def test_the_readmes_example_and_then_a_hydra_program_in_one_script_without_a_guard(model, tmp_path):
    (example,) = re.findall(r"(?s)```python\n(import windlass\n.*?)```", (ROOT / "README.md").read_text())
    example, models = re.subn(r"HuggingFaceTB/[\w-]+", str(model()), example)
    example, lengths = re.subn(r'"run.steps": \d+', '"run.steps": 2', example)
    assert (models, lengths) == (1, 1)
    (tmp_path / "example.py").write_text(example + HYDRA_PROGRAM)
    ours = {"model": {"path": "${folder}"}, "rollout": {"max_new_tokens": 4}, "cluster": {"launcher": "inline"}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"score": 1, "folder": str(model()), "windlass": ours}))
    result = run_trainer("score=0.25", cwd=tmp_path, command=[sys.executable, "example.py"])
    assert result.returncode == 0, result.stderr
    (exported,) = re.findall(r"(?m)^\S+/model$", result.stdout)
    assert (tmp_path / exported / "model.safetensors").is_file() and "score 0.25 1" in result.stdout
    (hydras_log,) = tmp_path.glob("outputs/*/*/example.log")
    assert result.stdout.count("2 validation rows.") == hydras_log.read_text().count("2 validation rows.") == 1
    metrics = tiny.read_rows((tmp_path / exported).parent / "metrics.jsonl")
    assert len(metrics) == 2 and all(line["actor/grad_norm"] > 0 for line in metrics)


CELLS = [
    """
import json, windlass
LETTER = "a"
def count(text): return text.count(LETTER)
async def letters(completions, **_): return [count(text) + 1 for text in completions]
class Steps(windlass.Callback):
    seen = []
    def on_step_end(self, event): self.seen.append((event.step, event.metrics["critic/score/min"] >= 1))
rows = [{"prompt": "one"}, {"prompt": "two"}]
settings = {"model.path": MODEL, "rollout.max_new_tokens": 6, "reward.processes": 1, "run.dir": "run"}
windlass.train(settings | {"run.steps": 1}, data=rows, reward=letters, callbacks=[Steps])
""",
    'windlass.train(settings | {"run.steps": 2}, data=rows, reward=letters, callbacks=[Steps()])',
    "print(json.dumps(Steps.seen))",
]


def test_a_jupyter_kernel_trains_and_then_resumes(model, tmp_path):
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=tmp_path, env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    client, outputs = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        for cell in [f"MODEL = {str(model())!r}", *CELLS]:
            outputs.append(messages := [])
            reply = client.execute_interactive(cell, timeout=400, output_hook=messages.append)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    _, first, second, seen = (
        "".join(message["content"]["text"] for message in cell if message["content"].get("name") == "stdout")
        for cell in outputs
    )
    assert "step 1/1" in first and "\x1b" not in first
    assert "Resuming from" in second and json.loads(seen) == [[1, True], [2, True]]


def test_a_run_on_objects_is_stored_resumed_exported_and_evaluated(model, tmp_path):
    rows, run = [{"prompt": "one"}, {"prompt": "two"}], tmp_path / "run"
    settings = {"model.path": model(), "rollout.max_new_tokens": 6, "cluster.launcher": "inline", "reward.processes": 1}
    arguments = {"val_data": rows[:1], "reward": lambda solution_str, **_: len(set(solution_str))}
    windlass.train(settings | {"run.dir": run}, data=rows, **arguments)
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (stored["data"]["train_files"], stored["reward"]["function"]) == (["python:data"], "python:lambda")

    stored["run"]["steps"] = 2
    with pytest.raises(windlass.InputError, match="holds a run with another data"):
        windlass.train(stored, data=[rows[0], {"prompt": "six"}], **arguments)
    windlass.train(stored, data=iter(rows), **arguments)
    lines = tiny.read_rows(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [0, 1, 2]

    report([str(run), "--output", str(tmp_path / "report.html")])
    assert "python:lambda" in (tmp_path / "report.html").read_text()
    export_checkpoint([str(run / "checkpoints" / "step_2"), str(tmp_path / "export")])

    class Samples(windlass.Callback):
        def on_validation_end(self, event):
            event.metrics["scores"] = sum(sample["score"] for sample in event.samples)

    settings |= {"model.path": tmp_path / "export" / "model", "run.dir": tmp_path / "eval"}
    metrics = windlass.evaluate(settings, data=rows, callbacks=[Samples], **arguments)
    assert metrics["val/score"] == metrics["scores"] == lines[-1]["val/score"]
