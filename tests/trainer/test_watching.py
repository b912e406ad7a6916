"""Callbacks, warnings, throughput and traces."""

import json
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import tiny
import torch
from harness import ROOT, recipe_on, tiny_run
from torch.utils.flop_counter import FlopCounterMode

import windlass
from engine.devices.meter import Usage
from framework.planning.flops import Flops
from trainer.callbacks import Event
from trainer.monitor.advice import Advice
from trainer.monitor.throughput import Throughput
from trainer.recipes.interface import Meter
from workers.roles.cost import Cost

pytestmark = pytest.mark.long

RECORDER = """
class Recorder(windlass.Callback):
    pass
for hook in [name for name in vars(windlass.Callback) if name.startswith("on_")]:
    def write(self, event, hook=hook):
        with (event.directory / "hooks").open("a") as file:
            print(hook[3:], event.step, file=file)
    setattr(Recorder, hook, write)
"""


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "say " * count} for count in (2, 9, 5)])


def test_a_run_with_callbacks_and_a_trace(model, rows, tmp_path, capsys):
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "watching.md").read_text())[1]
    (tmp_path / "mine.py").write_text(example + RECORDER)
    overrides = [f"run.callbacks=[{tmp_path}/mine.py:Longest,{tmp_path}/mine.py:Recorder]", "run.profile_steps=[2]"]
    overrides += ["run.steps=2", f"data.val_files={rows}", "run.dump_rollouts=true", "cluster.peak_tflops=2"]
    run = windlass.train(tiny_run(model(), rows, *overrides, "cluster.launcher=inline", f"run.dir={tmp_path}/run"))

    def step(number):
        parts = ["step_start", "experience_start", "experience_end", "learning_start", "learning_end", "step_end"]
        return [f"{hook} {number}" for hook in parts]

    first = ["run_start 0", "validation_start 0", "validation_end 0"]
    last = [f"{hook} 2" for hook in ("validation_start", "validation_end", "save_start", "save_end", "run_end")]
    assert (run / "hooks").read_text().splitlines() == [*first, *step(1), *step(2), *last]
    line = tiny.read_rows(run / "metrics.jsonl")[2]
    assert line["mine/longest"] == max(len(row["response"]) for row in tiny.read_rows(run / "rollouts/step_2.jsonl"))
    assert line["perf/learning/share_of_peak"] == line["perf/learning/tflops_per_device"] / 2
    assert line["perf/learning/samples_per_s"] == pytest.approx(12 / line["timing_s/update_actor"])
    (trace,) = (run / "traces").iterdir()
    assert trace.name == "step_2_actor_rank_0.json"
    assert any("backward" in event["name"].lower() for event in json.loads(trace.read_text())["traceEvents"])
    summary = re.search(r"Learning, after the first step: ([\d.]+) samples/s.*", capsys.readouterr().out)
    assert float(summary[1]) == round(line["perf/learning/samples_per_s"], 1)
    assert summary[0] in (run / "log.txt").read_text()


@pytest.mark.parametrize(
    ("body", "error", "complaint"),
    [
        ("class C: pass", windlass.InputError, "not a subclass"),
        ("class C(windlass.Callback):\n def on_stepend(self, e): pass", windlass.InputError, "never be called"),
        ("class C(windlass.Callback):\n def on_step_end(self, e): 1 / 0", windlass.RunError, 'mine.py", line 3'),
    ],
)
def test_a_faulty_callback_is_named(model, rows, tmp_path, body, error, complaint):
    (tmp_path / "mine.py").write_text(f"import windlass\n{body}")
    overrides = [f"run.callbacks={tmp_path}/mine.py:C", "cluster.launcher=inline", f"run.dir={tmp_path}/run"]
    with pytest.raises(error, match=complaint):
        windlass.train(tiny_run(model(), rows, *overrides))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "fault", "complaint", "kept"),
    [
        ("step_end", "open('/absent/file')", "FileNotFoundError", "checkpoints/step_1"),
        ("step_end", "event.metrics['mine'] = 'text'", "one number.*'mine': 'text'", "checkpoints/step_1"),
        ("save_start", "1 / 0", "ZeroDivisionError", "checkpoints/step_2"),
        ("run_end", "1 / 0", "ZeroDivisionError", "model"),
    ],
)
def test_a_callback_that_fails_loses_no_training(model, rows, tmp_path, hook, fault, complaint, kept):
    (tmp_path / "mine.py").write_text(
        f"import windlass\nclass C(windlass.Callback):\n def on_{hook}(_, event): {fault}"
    )
    overrides = [f"run.callbacks={tmp_path}/mine.py:C", "cluster.launcher=inline", f"run.dir={tmp_path}/run"]
    with pytest.raises(windlass.RunError, match=f"(?s)C.on_{hook} failed.*{complaint}"):
        windlass.train(tiny_run(model(), rows, "run.steps=2", *overrides))
    run = tmp_path / "run"
    assert (run / kept).is_dir() and (run / "report.html").exists()
    assert tiny.read_rows(run / "metrics.jsonl")[0]["step"] == 1
    assert f"Error: C.on_{hook} failed" in (run / "log.txt").read_text()


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", ["algorithm.kl_loss_coef=0.1"]),
        ("gpt2", ["recipe=ppo", "actor.activation_checkpointing=true"]),
        ("gemma2", ["model.lora.rank=4"]),
        ("llama", ["model.fast_path=false"]),
    ],
)
def test_operations_are_within_5_percent_of_torchs_count(pool, model, rows, family, more, monkeypatch):
    """Attention runs as plain products here, since torch does not count the CPU's fused kernel."""
    monkeypatch.setattr(
        "engine.attention.interface.causal_lower_right", lambda q, k: torch.ones(q, k).tril(k - q).bool()
    )
    if pool.device.attention != "tiles":  # torch counts what flash kernels skip
        pool.worker.world.device = windlass.Device(**vars(pool.device) | {"attention": "segments"})
    with recipe_on(pool, tiny_run(model(family), rows, *more)) as (recipe, _, _):
        rollouts, counter = recipe._source.take(1, [0, 1, 2], Meter()), FlopCounterMode(display=False)
        recipe._source.take = lambda *_: rollouts
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), counter:
            costs = recipe.step(1, [0, 1, 2]).costs
    ours = sum(sum(usage.flops) for own in costs.values() for cost in own for usage in cost.usages)
    assert ours == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_so_are_those_of_sampling(pool, model, rows, monkeypatch):
    """The weights are plain here, since torch does not count products with packed ones."""
    monkeypatch.setattr(
        "engine.attention.interface.causal_lower_right", lambda q, k: torch.ones(q, k).tril(k - q).bool()
    )
    with recipe_on(pool, tiny_run(model(hidden_size=128), rows)) as (recipe, _, _):
        pool.worker.world.device = windlass.Device(
            **vars(pool.device) | {"tokens_between_syncs": 1, "pack_linear": None}
        )
        with (
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            played = recipe._source.take(1, [0, 1, 2], Meter()).sampled
    assert played.cost.usages[0].flops.useful == pytest.approx(counter.get_total_flops(), rel=0.05)


@pytest.mark.parametrize(
    ("name", "sound", "wasteful", "words"),
    [
        ("reward/alike_groups", 0.5, 1.0, "same score for"),
        ("response_length/clip_ratio", 0.2, 0.9, "were cut off"),
        ("actor/entropy", 2.0, 0.01, "entropy fell"),
        ("actor/reward_kl_penalty", 0.3, 4.0, "KL from the reference"),
        ("tools/call_frequency", 0.1, 0.0, "never called a tool"),
        ("tools/failure_frequency", 0.5, 1.0, "tool calls got an error"),
        ("agent/end/failed", 0.0, 0.2, "hung or crashed"),
    ],
)
def test_a_warning_comes_once_per_spell(name, sound, wasteful, words, caplog):
    advice, counts = Advice(), []
    for value in (sound, wasteful, sound, wasteful):
        for step in range(8):
            advice.on_step_end(Event(step, 32, Path(), {"algorithm": {"advantage": "grpo"}}, {name: value}))
        counts.append(len(caplog.records))
    assert counts == [0, 1, 1, 2] and words in caplog.text


@pytest.mark.parametrize(("later_peak", "share"), [(4.0, 0.375), (1.0, None)])
def test_a_peak_that_was_measured_under_load_is_measured_again(later_peak, share, caplog):
    peaks = [later_peak, 1.0]
    pool = Mock(size=1, map=lambda *_, **__: [peaks.pop()])
    throughput = Throughput(pool, None, "fp32")
    costs = {"update_actor": [Cost(pool, [Usage(seconds=1.0, flops=Flops(1.5e12, 0))])]}
    for _ in range(2):
        found = throughput.measure({"timing_s/update_actor": 1, "perf/samples": 1, "perf/total_num_tokens": 1}, costs)
        assert found.get("perf/learning/share_of_peak") == share
    with caplog.at_level("INFO", "windlass"):
        throughput.on_run_end(Event(2, 2, Path(), {}))
    assert re.findall(r"\d+% of its peak", caplog.text) == (["38% of its peak"] if share else [])


def test_entropy_is_held_against_the_steps_before_a_resume(tmp_path, caplog):
    tiny.write_rows(tmp_path / "metrics.jsonl", [{"step": step, "actor/entropy": 2.0} for step in range(1, 6)])
    advice, event = Advice(), Event(5, 32, tmp_path, {"algorithm": {"advantage": "grpo"}}, {"actor/entropy": 0.01})
    advice.on_run_start(event)
    for _ in range(5):
        advice.on_step_end(event)
    assert "entropy fell to 0.010 from 2.00" in caplog.text
