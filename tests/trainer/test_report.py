"""`report`, `compare` and the trackers."""

import html
import json
import math
import random
import shutil
import sys
from pathlib import Path

import pytest
import tiny
from harness import ROOT, page_in_browser, run_trainer, tiny_run

import windlass
from trainer.commands.compare import compare
from trainer.monitor.report import report
from trainer.startup.compose import compose

pytestmark = pytest.mark.long

HOSTILE = "</script><img src=x onerror=\"document.title='taken'\"><b>bold</b><!--/*SLOT*/"


def recorded(folder, steps, score, kl=lambda step: step / 100, seed=0):
    rng = random.Random(seed)
    folder.mkdir()
    lines = [
        {
            "step": step,
            "critic/score/mean": score(step) + rng.gauss(0, 0.03),
            "actor/kl_loss": kl(step),
            "timing_s/gen": 1,
        }
        for step in range(1, steps + 1)
    ]
    tiny.write_rows(folder / "metrics.jsonl", lines)
    (folder / "config.yaml").write_text(json.dumps({"run": {"seed": seed}, "data": {"system_prompt": HOSTILE * seed}}))
    samples = [{"step": step, "score": 0.5, "prompt": f"question {step}", "response": HOSTILE} for step in (1, steps)]
    tiny.write_rows(folder / "samples.jsonl", samples)
    return str(folder)


def rising(step):
    return step / 40


@pytest.mark.parametrize(
    ("changes", "verdicts"),
    [
        ({}, ["agrees", "agrees"]),
        ({"score": lambda step: 0}, ["DIFFERS", "agrees"]),
        ({"kl": lambda step: step / 30}, ["agrees", "DIFFERS"]),
        ({"score": lambda step: rising(step) if step < 30 else math.nan}, ["DIFFERS", "agrees"]),
        ({"steps": 20}, ["DIFFERS", "DIFFERS"]),
    ],
)
def test_compare(tmp_path, changes, verdicts, capsys):
    baselines = [recorded(tmp_path / str(seed), 40, rising, seed=seed) for seed in range(3)]
    run = recorded(tmp_path / "run", **{"steps": 40, "score": rising, "seed": 3} | changes)
    assert compare([run, *baselines]) == ("DIFFERS" not in verdicts)
    assert [line.split()[1][:-1] for line in capsys.readouterr().out.splitlines()] == verdicts


def test_baselines_that_would_weaken_the_check_are_refused(tmp_path):
    run, whole, short = (recorded(tmp_path / str(steps), steps, rising) for steps in (41, 40, 3))
    no_kl = tiny.write_rows(tmp_path / "a.jsonl", [{"step": step + 1, "critic/score/mean": 0} for step in range(40)])
    for other, complaint in ((short, "only 3 of"), (no_kl, "kl_loss at only 0 of"), (run, "the run itself")):
        with pytest.raises(windlass.InputError, match=complaint):
            compare([run, whole, str(other)])


def test_the_report_goes_into_a_folder_that_is_named(tmp_path):
    report([recorded(tmp_path / "run", 3, rising), "--output", str(tmp_path)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "run"]


def test_the_report_of_an_older_run_has_no_secret_and_no_infinity(tmp_path, capsys):
    run = Path(recorded(tmp_path / "\x1b[2Jrun", 3, lambda step: sys.float_info.max))
    (run / "config.yaml").write_text("reward: {kwargs: {api_key: Zq9xK}}")
    report([str(run)])
    data = (run / "report.html").read_text().partition('id="data">')[2].partition("</script>")[0]
    assert "reward.kwargs.api_key" in data and "Zq9xK" not in data and "Infinity" not in data
    assert "\\x1b[2Jrun/report.html" in capsys.readouterr().out


def test_the_commands_exit_with_1_for_a_difference_and_2_for_no_run(tmp_path):
    good, flat = recorded(tmp_path / "good", 40, rising), recorded(tmp_path / "flat", 40, lambda step: 0)
    alike = recorded(tmp_path / "alike", 40, rising, seed=1)
    commands = [["compare", alike, good], ["compare", flat, good], ["compare", good, "absent"], ["report", "absent"]]
    assert [run_trainer(*command, cwd=tmp_path).returncode for command in commands] == [0, 1, 2, 2]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_report_of_two_long_runs_in_a_browser(tmp_path):
    runs = [recorded(tmp_path / f"<i>run{seed}", 10_000, rising, seed=seed) for seed in (0, 1)]
    report([*runs, "--output", str(file := tmp_path / "both.html")])
    assert file.stat().st_size < 8e6
    body = page_in_browser(file, tmp_path)
    assert not any(tag in body for tag in ("<img", "<b>", "<i>"))
    assert body.count(f"<td>{html.escape(HOSTILE, quote=False)}</td>") == 2 and "question 10000" in body
    assert body.count('class="js-line"') == 4 and "<td>run.seed</td><td>0</td><td>1</td>" in body


@pytest.fixture
def overrides(model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}, {"prompt": "two"}])
    return tiny_run(model(), rows, f"data.val_files={rows}", "cluster.launcher=inline", f"run.dir={tmp_path}/run")


def test_a_run_writes_its_report_and_outlives_a_failing_tracker(overrides, monkeypatch, capsys):
    monkeypatch.setattr("trainer.monitor.trackers._TensorBoard.write", lambda *_: 1 / 0)
    run = windlass.train([*overrides, "run.steps=4", "run.trackers=tensorboard"])
    assert "tensorboard did not close. It lacks the steps from 0 on" in capsys.readouterr().out
    page = (run / "report.html").read_text()
    (data,) = json.loads(page.partition('id="data">')[2].partition("</script>")[0])
    assert data["curves"]["val/score"]["x"] == [0, 4] and list(data["samples"]) == ["1", "2", "3", "4"]


@pytest.mark.slow
def test_the_trackers_get_a_run_that_was_resumed_and_nothing_gets_its_secret(overrides, tmp_path, monkeypatch, capsys):
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }.items():
        monkeypatch.setenv(name, value)
    import mlflow
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reward = tmp_path / "judge.py"
    reward.write_text("def f(source, text, answer, info, api_key):\n assert api_key[:5] == 'Zq9xK'\n return len(text)")
    for steps in (1, 2):
        more = [f"run.steps={steps}", f"reward.function={reward}:f", f"reward.kwargs.api_key=Zq9xK-{steps}"]
        monkeypatch.setattr("sys.argv", ["windlass", *more])
        run = windlass.train([*overrides, *more, "run.trackers=[tensorboard,wandb,mlflow]"])
    wandb.teardown()
    assert [file for file in run.rglob("*") if file.is_file() and b"Zq9xK" in file.read_bytes()] == []
    shown = capsys.readouterr().out
    assert "Zq9xK" not in shown and "reward.kwargs" not in shown and "Changed since the last start: run.steps" in shown
    expected = [line["actor/grad_norm"] for line in tiny.read_rows(run / "metrics.jsonl")[1:]]
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("actor/grad_norm")
    assert [event.value for event in events] == pytest.approx(expected)
    client, run_id = mlflow.MlflowClient(f"sqlite:///{run}/mlflow.db"), (run / "mlflow_id").read_text()
    assert [metric.value for metric in client.get_metric_history(run_id, "actor/grad_norm")] == expected
    assert "val-core/rows/reward/mean_at_1" in client.get_run(run_id).data.metrics
    files = sorted(run.glob(f"wandb/offline-run-*/run-{(run / 'wandb_id').read_text()}.wandb"))
    assert all(any(repr(value).encode() in file.read_bytes() for file in files) for value in expected)


def test_samples_that_cannot_be_read_are_named(tmp_path):
    tiny.write_rows(tmp_path / "metrics.jsonl", [{"step": 1}])
    (tmp_path / "samples.jsonl").mkdir()
    with pytest.raises(windlass.InputError, match=r"samples\.jsonl cannot be read"):
        report([str(tmp_path)])


@pytest.mark.parametrize(("preset", "curves"), [("quickstart", 1), ("sentiment", 2)])
def test_the_shipped_baselines_cover_their_presets_steps(tmp_path, preset, curves, capsys):
    files = sorted(map(str, ROOT.glob(f"docs/baselines/{preset}_*.jsonl")))
    steps = list(range(compose([f"recipe={preset}"]).run.steps + 1))
    assert [[line["step"] for line in tiny.read_rows(Path(file))] for file in files] == [steps] * 3
    assert compare([shutil.copy(files[0], tmp_path), *files])
    assert capsys.readouterr().out.count("agrees") == curves
