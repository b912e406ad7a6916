"""Trackers whose service fails, and what MLflow shows of a resumed run."""

from types import SimpleNamespace

import pytest
import tiny

from trainer.callbacks import Event
from trainer.monitor import trackers
from trainer.monitor.mlflow_writer import valid_name
from trainer.monitor.trackers import Tracker


def event_of(folder, step, metrics=None, lr=0.1):
    settings = {"run": {"project": "p", "name": None}, "actor": {"lr": lr}, "reward": {"kwargs": {"api_key": "Zq9"}}}
    return Event(step, 9, folder, settings, metrics or {})


@pytest.mark.parametrize("down_from", [0, 3])
def test_steps_are_kept_through_an_outage_and_tried_after_growing_pauses(tmp_path, monkeypatch, down_from):
    clock, failed_at, taken = SimpleNamespace(now=0), [], []

    class Service:
        def __init__(self, *_):
            self.reach()

        def reach(self):
            if down_from <= clock.now < 50:
                failed_at.append(clock.now - down_from)
                raise ConnectionError

        def write(self, step, metrics, when):
            self.reach()
            taken.append((step, metrics["x"], when))

        def close(self, is_finished):
            pass

    monkeypatch.setitem(trackers._WRITERS, "tensorboard", Service)
    monkeypatch.setattr(trackers, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    tracker = Tracker("tensorboard")
    tracker.on_run_start(event_of(tmp_path, 0))
    for clock.now in range(1, 61):
        tracker.on_step_end(event_of(tmp_path, clock.now, {"x": -clock.now}))
    tracker.on_run_end(event_of(tmp_path, 60))
    assert failed_at == [0, 5, 15, 35]
    assert taken == [(step, -step, step) for step in range(1, 61)]


def test_tensorboard_follows_a_moved_directory_and_drops_redone_steps(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run := tmp_path / "run").mkdir()
    for start in (0, 1):
        tracker = Tracker("tensorboard")
        tracker.on_run_start(event_of(run, start))
        run = run.rename(tmp_path / f"moved_{start}")
        for step in range(start + 1, 4):
            tracker.on_step_end(event_of(run, step, {"x": start}))
        tracker.on_run_end(event_of(run, 3))
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("x")
    assert [(event.step, event.value) for event in events] == [(1, 0), (2, 1), (3, 1)]


@pytest.mark.slow
def test_mlflow_shows_a_resumed_run_as_it_is(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    import mlflow

    sources = ["/data/x", "data/x", "./x", "../x", "x/", "x", "", "a:b\x1b", "é 数", "x" * 300, "x" * 301]
    names = [f"val-core/{source}/acc/mean@1" for source in sources]

    def train(tracker, steps, value):
        for step in steps:
            tracker.on_step_end(event_of(tmp_path, step, {"timing_s/step": 1, "x": value}))

    first = Tracker("mlflow")
    first.on_run_start(event_of(tmp_path, 0))
    first.on_validation_end(event_of(tmp_path, 0, dict.fromkeys(["timing_s/testing", *names], 0.5)))
    train(first, [1, 3], 1.0)  # step 2 is in metrics.jsonl alone
    first.on_run_end(event_of(tmp_path, 3))
    tiny.write_rows(tmp_path / "metrics.jsonl", [{"step": step, "timing_s/step": 1, "x": 1.0} for step in (1, 2)])
    client, run_id = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db"), (tmp_path / "mlflow_id").read_text()
    assert client.get_run(run_id).info.status == "KILLED"

    second = Tracker("mlflow")
    second.on_run_start(event_of(tmp_path, 2, lr=0.2))
    train(second, [3, 4], 2.0)
    run = client.get_run(run_id)
    assert run.info.status == "RUNNING" and "Zq9" not in str(run.data.params)
    tags = {key: value for key, value in run.data.tags.items() if not key.startswith("mlflow.")}
    assert (run.data.params["actor.lr"], tags) == ("0.1", {"changed.actor.lr": "0.2", "resumed_after_step": "2"})
    curves = [sorted((m.step, m.value) for m in client.get_metric_history(run_id, key)) for key in ("x", "redone/x")]
    assert curves == [[(1, 1.0), (2, 1.0), (3, 1.0), (4, 2.0)], [(3, 2.0)]]
    assert len(set(map(valid_name, names)) & run.data.metrics.keys()) == len(names)
    second.on_run_end(event_of(tmp_path, 9))
    assert client.get_run(run_id).info.status == "FINISHED" and "mlflow did not" not in caplog.text
