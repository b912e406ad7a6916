"""Runs that get stuck, are signalled or are killed. test_ray.py has those that need a whole run on Ray."""

import errno
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import offline_rows
import psutil
import pytest
import tiny
import torch
from drivers import HANGS, alive, log_of, training
from harness import ROOT, offline_run, pool_of, tiny_run, wait_for

import windlass
from engine import progress
from engine.progress import Progress, StallClock
from framework.errors import OutOfTime, RunError, WorkerLost
from trainer.recipes.learner import Learner
from trainer.stopping import Stop
from trainer.store.checkpoints import checkpoint_paths, newest_whole
from trainer.store.saver import Saver
from trainer.store.unfinished import UnfinishedSave
from trainer.watchdog import watching_the_driver
from workers.pool import Leg, broadcast
from workers.process.model_worker import ModelWorker

CALLBACK = """
import threading, windlass

class Stuck(windlass.Callback):
    def on_{hook}(self, event):
        if event.step == {step}:
            threading.Event().wait()
"""


@pytest.fixture
def sft(model, tmp_path):
    run = offline_run("sft", model(), offline_rows.write(tmp_path, "sft"), "data.rows_per_step=2", "run.steps=4")
    return [*run, "cluster.launcher=inline", "cluster.device=cpu", f"run.dir={tmp_path}/run"]


def stuck_in(folder, hook, step):
    (folder / "stuck.py").write_text(CALLBACK.format(hook=hook, step=step))
    return [f"run.callbacks=[{folder}/stuck.py:Stuck]", "cluster.stall_timeout_s=3"]


def names(folder):
    return sorted(path.name for path in (folder / "run").glob("checkpoints/*"))


def test_a_stall_is_when_no_process_progresses_and_slow_work_gets_longer(monkeypatch):
    def is_stalled(at_s, *processes, is_slow=False):
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", lambda: at_s)
            return clock.is_stalled([Progress(*process) for process in processes], is_slow=is_slow)

    clock, waiting = StallClock(10), (7, 0, False)
    assert not any(is_stalled(at_s, waiting, (at_s, 0, False)) for at_s in range(0, 100, 9))
    assert not is_stalled(108, waiting, (99, 1, False))
    assert is_stalled(110, waiting, (99, 2, False))  # within a pass, files are no progress
    assert not any(is_stalled(at_s, waiting, (99, 2, True)) for at_s in (111, 1000))  # one rank compiles
    assert not any(is_stalled(at_s, waiting, (99, at_s // 1600, False), is_slow=True) for at_s in (1001, 1900, 2700))
    assert is_stalled(2900, waiting, (99, 1, False), is_slow=True) and "900 s" in str(clock)


@pytest.mark.slow
def test_compiling_is_slow_work():
    def backend(graph, inputs):
        seen.append(progress.progress_so_far().is_slow)
        return graph

    seen = []
    progress.count_compiling_as_slow.cache_clear()  # torch.compiler.reset, in another test, forgets the callbacks
    progress.count_compiling_as_slow()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert seen == [True] and not progress.progress_so_far().is_slow


@pytest.mark.slow
def test_a_stuck_callback_is_logged_loses_no_save_and_ends_on_a_signal(sft, tmp_path, monkeypatch):
    """Step 2's save is still being written when the callback gets stuck, after step 3."""

    def signal_once_it_is_seen():
        wait_for(lambda: "on_step_end" in log_of(tmp_path))
        is_released.set()
        try:
            wait_for(lambda: names(tmp_path) == ["step_2"], 60)
            was_named.set()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    save, is_released, was_named = torch.distributed.checkpoint.save, threading.Event(), threading.Event()
    monkeypatch.setattr("torch.distributed.checkpoint.save", lambda *a, **k: (is_released.wait(), save(*a, **k)))
    threading.Thread(target=signal_once_it_is_seen, daemon=True).start()
    with pytest.raises(SystemExit, match="143"):
        windlass.train([*sft, *stuck_in(tmp_path, "step_end", 3), "run.save_every=2"])
    assert "The driver is stuck" in log_of(tmp_path) and 'stuck.py", line 7, in on_step_end' in log_of(tmp_path)
    assert was_named.is_set() and names(tmp_path) == ["step_2", "step_3"]
    assert [line["step"] for line in tiny.read_rows(tmp_path / "run" / "metrics.jsonl")] == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "error", "kept"),
    [("step_end", OutOfTime, ["step_1"]), pytest.param("learning_end", RunError, [], marks=pytest.mark.thorough)],
)
def test_the_time_limit_ends_a_stuck_driver_and_asks_for_a_requeue_only_after_a_save(sft, tmp_path, hook, error, kept):
    with pytest.raises(RunError, match=r"stuck.*run\.time_limit_s has passed") as raised:
        windlass.train([*sft, *stuck_in(tmp_path, hook, 1), "run.time_limit_s=0.001"])
    assert raised.type is error and names(tmp_path) == kept


@pytest.mark.slow
@pytest.mark.parametrize(("apart_s", "kept"), [(0, ["step_1"]), (3, [])], ids=["an echo", "a second signal"])
def test_a_second_signal_ends_the_run_unless_it_came_with_the_first(sft, tmp_path, monkeypatch, apart_s, kept):
    def signalled(*arguments):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(apart_s)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(60 if apart_s else 1)
        return update(*arguments)

    update = ModelWorker.update
    monkeypatch.setattr(ModelWorker, "update", signalled)
    with pytest.raises(SystemExit, match="143"):
        windlass.train(sft)
    assert names(tmp_path) == kept


@pytest.mark.slow
def test_a_slow_reward_or_save_is_no_stuck_driver(model, tmp_path, monkeypatch):
    monkeypatch.setenv("TROUBLE", str(tmp_path))
    (tmp_path / "reward is slow").touch()
    save = torch.distributed.checkpoint.save
    monkeypatch.setattr("torch.distributed.checkpoint.save", lambda *a, **k: (time.sleep(5), save(*a, **k)))
    monkeypatch.setattr("trainer.run.Reporter", windlass.Callback)  # on a busy machine, it may take as long
    overrides = [f"reward.function={HANGS}:slow_reward", "cluster.stall_timeout_s=3", "cluster.launcher=inline"]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}])
    windlass.train(tiny_run(model(), rows, *overrides, "cluster.device=cpu", f"run.dir={tmp_path}/run"))
    assert not (tmp_path / "reward is slow").exists() and names(tmp_path) == ["step_1"]
    assert "stuck" not in log_of(tmp_path).replace(str(tmp_path), "")


@pytest.mark.slow
def test_a_resume_completes_a_save_whose_driver_died_only_if_it_is_whole(sft, tmp_path, monkeypatch, capsys):
    def die_once_it_is_written(saver, wait=True):
        if saver._pending:
            wait_for(saver._pending.written_files)
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(UnfinishedSave, "complete", lambda *_: None)
        patch.setattr(Saver, "finish", die_once_it_is_written)
        windlass.train([*sft, "run.save_every=2"])
    (whole,) = (tmp_path / "run").glob("checkpoints/step_2.*.partial")
    half = shutil.copytree(whole, whole.with_name("step_3.abc.partial"))
    (half / "pending.json").write_text((half / "pending.json").read_text().replace('"step": 2', '"step": 3'))
    os.truncate(half / "actor" / "receipt_0.json", 10)
    run = windlass.train(sft)
    assert f"Resuming from {run}/checkpoints/step_2\n" in capsys.readouterr().out
    assert names(tmp_path) == ["step_2", "step_4"]
    for path in checkpoint_paths(run):  # nothing but format 1 stays
        assert {file.name for file in path.rglob("*")} == {"state.json", "actor", ".metadata", "__0_0.distcp"}


@pytest.mark.slow
def test_saves_that_cannot_be_renamed_are_kept_pruned_and_resumed(sft, tmp_path, monkeypatch, capsys):
    def rename(path, target):
        if path.parent.name == "checkpoints":
            raise OSError(errno.EMFILE, "Too many open files")  # what gcsfuse answers
        return real_rename(path, target)

    real_rename = Path.rename
    monkeypatch.setattr(Path, "rename", rename)
    overrides = [*sft, "run.save_every=1", "run.keep_checkpoints=2"]
    run = windlass.train([*overrides, "run.steps=3"])
    assert "Step 3 is saved, but keeps the name step_3." in capsys.readouterr().out
    newest = newest_whole(run).path
    windlass.train(overrides)
    assert f"Resuming from {newest}\n" in capsys.readouterr().out
    assert [name.partition(".")[0] for name in names(tmp_path)] == ["step_3", "step_4"]


@pytest.mark.slow
def test_signals_to_a_forked_child_are_not_the_drivers(tmp_path):
    def twice():
        signal.raise_signal(signal.SIGTERM)
        time.sleep(1.5)
        signal.raise_signal(signal.SIGTERM)

    stop, before = Stop(), [signal.getsignal(number) for number in range(1, 32)]
    with watching_the_driver(stop, 600, tmp_path / "log.txt"), stop.handling_signals():
        (child := multiprocessing.get_context("fork").Process(target=twice)).start()
        child.join()
        time.sleep(0.2)
    assert stop.signal is None and [signal.getsignal(number) for number in range(1, 32)] == before


@pytest.mark.slow
def test_workers_that_are_lost_after_the_time_limit_are_not_replaced(sft, tmp_path, monkeypatch):
    def learn(learner, batch, step, meter):
        if step == 2:
            wait_for(lambda: names(tmp_path) == ["step_1"])
            monkeypatch.setattr(Stop, "is_overtime", True)
            raise WorkerLost("It hangs.")
        return real(learner, batch, step, meter)

    real = Learner.learn
    monkeypatch.setattr(Learner, "learn", learn)
    with pytest.raises(OutOfTime, match=r"It hangs. run\.time_limit_s has passed"):
        windlass.train([*sft, "run.save_every=1"])


REWARD = """
import ctypes, os, subprocess

def score(**_):
    subprocess.Popen(["sleep", "600"], env={})
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    open("is stuck", "w").close()
    ctypes.PyDLL(None).sleep(600)
"""
DRIVER = """
from framework.rewards.processes import RewardCall, RewardFunction
from trainer.startup.compose import compose

reward = compose(["model.path=m", "data.train_files=t", "reward.function=mine.py:score"]).reward
RewardFunction("", reward.terms["function"], reward).submit([RewardCall("", "", "", "", {})])[0].result()
"""


@pytest.mark.slow
def test_a_stuck_reward_and_its_subprocesses_end_with_a_killed_driver(tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    driver = psutil.Popen([sys.executable, "-c", DRIVER], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    family = [driver]
    try:
        wait_for((tmp_path / "is stuck").exists)
        family += driver.children(recursive=True)
        assert [process.name() for process in family].count("sleep") == 2
        driver.kill()
        wait_for(lambda: not alive(family), 15)
    finally:
        for process in alive(family):
            process.kill()
        driver.wait()


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(("trouble", "status"), [("waits", 143), ("deadlocks", 143), ("holds the GIL", -9)])
def test_with_the_inline_launcher_the_log_says_where_and_a_signal_ends_it(model, tmp_path, trouble, status):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}])
    overrides = [f"algorithm.loss={HANGS}:stuck_loss", "cluster.stall_timeout_s=4", "cluster.launcher=inline"]
    with training(tiny_run(model(), rows, *overrides, "cluster.device=cpu", "run.dir=run"), tmp_path) as started:
        driver, family = started
        (tmp_path / f"loss {trouble}").touch()
        wait_for(lambda: "in stuck_loss" in log_of(tmp_path))
        driver.terminate()
        assert driver.wait(90) == status
        wait_for(lambda: not alive(family), 15)


@pytest.mark.slow
@pytest.mark.thorough
def test_waiting_for_a_rank_that_progresses_is_no_stall_and_stuck_slow_work_is_one(caplog, monkeypatch):
    def send(worker):
        for _ in range(12):
            time.sleep(0.5)
            progress.note_progress()

    with pool_of("cluster.device=cpu", "cluster.stall_timeout_s=4") as pool:
        pool.relay([Leg(send, lambda worker, sent: None)], pool)
        monkeypatch.setattr("engine.progress._MIN_SLOW_LIMIT_S", 0)
        with pytest.raises(WorkerLost, match="no progress for 8 s, the limit for slow work"):
            broadcast(pool, lambda worker: threading.Event().wait())
    assert "in <lambda>" in caplog.text
