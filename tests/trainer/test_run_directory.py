"""Exports during a run, and run directories that something else has changed."""

import errno
import json
import shutil
from contextlib import closing

import pytest
import tiny
from harness import tiny_run

import windlass
from trainer.commands.export import export_checkpoint
from trainer.store.checkpoints import Checkpoint, Damaged
from trainer.store.rundir import RunDirectory
from trainer.store.write_errors import explaining_write_errors


@pytest.fixture
def overrides(model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"say {number}"} for number in range(6)])
    more = ["cluster.launcher=inline", "actor.lr=1e-2", "rollout.max_new_tokens=5", f"run.dir={tmp_path}/run"]
    return tiny_run(model(), rows, f"data.val_files={rows}", *more)


def weights(folder):
    return (folder / "model" / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_exports_and_the_summary_across_a_resume_from_a_changed_checkpoint(overrides, tmp_path, capsys):
    overrides += ["run.export_every=2", "run.save_every=2", "run.dump_rollouts=true", "run.val_every=3"]
    run = windlass.train([*overrides, "run.steps=4"])
    first = {step: weights(run / "exports" / f"step_{step}") for step in (2, 4)}
    export_checkpoint([str(run / "checkpoints" / "step_2"), str(tmp_path / "two")])
    assert weights(tmp_path / "two") == first[2] != first[4] == weights(run)

    state = run / "checkpoints" / "step_4" / "state.json"
    tiny.edit_json(state, rows_done=json.loads(state.read_text())["rows_done"] + 1)
    with pytest.raises(Damaged, match=r"state\.json .*not what was written"):
        Checkpoint(state.parent)
    shutil.move(run / "exports" / "step_2", run / "exports" / ".step_2.partial")  # as after a kill
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"note": "mine"}\n{"step": "3"}\n')
    with (run / "first_validation.jsonl").open("r+") as file:
        record = json.loads(file.readlines()[0])
        for damage in ({"score": "text"}, {"step": "0"}, {"prompt": []}, {"response": None}):
            file.write(json.dumps(record | damage) + "\n")
    (run / ".lock.holder").write_text('{"host": "elsewhere", "pid": 1, "renewed": "text"}')
    identity = json.loads((run / "identity.json").read_text())
    for tree in ([], None, {}, identity | {"commits": None}, identity | {"commits": {"models": {"a@main": 1}}}):
        (run / "identity.json").write_text(json.dumps(tree))
        with pytest.raises(windlass.InputError, match=r"identity\.json is not what a run stores"):
            windlass.train([*overrides, "run.steps=5"])
    (run / "identity.json").write_text(json.dumps(identity))
    capsys.readouterr()
    windlass.train([*overrides, "run.steps=5", "actor.lr=3e-2"])
    shown = capsys.readouterr().out
    assert "step_4 is damaged" in shown and {"note": "mine"} in tiny.read_rows(run / "metrics.jsonl")
    assert sorted(path.name for path in run.glob("exports*/*")) == ["step_2", "step_4"]
    assert weights(run / "exports" / "step_2") == first[2] and weights(run / "exports" / "step_4") != first[4]

    before, after = (tiny.read_rows(run / "validation" / f"step_{step}.jsonl") for step in (0, 5))
    gains = [new["score"] - old["score"] for old, new in zip(before, after, strict=True)]
    assert f"{sum(g > 0 for g in gains)} score higher than before, and {sum(g < 0 for g in gains)} lower" in shown
    befores = [line for line in shown.split("\n") if line.startswith("  before")]
    expected = {f"  before ({old['score']:.2f}): {old['response']}".replace("\n", "\\n") for old in before}
    assert len(befores) == 4 and set(befores) <= expected


@pytest.mark.parametrize("hook", ["step_start", "save_start"])
def test_a_run_directory_that_is_moved_during_the_run_is_named(overrides, tmp_path, hook):
    (tmp_path / "mover.py").write_text(
        "import windlass\nclass C(windlass.Callback):\n"
        f" def on_{hook}(self, event): event.directory.rename(event.directory.with_name('moved'))"
    )
    with pytest.raises(windlass.RunError, match="was moved or deleted during the run"):
        windlass.train([*overrides, f"run.callbacks={tmp_path}/mover.py:C", "run.export_every=1"])
    assert not (tmp_path / "run").exists() and (tmp_path / "moved" / "metrics.jsonl").exists()


def test_only_errors_of_the_run_directory_are_blamed_on_it(tmp_path):
    with pytest.raises(windlass.RunError, match="can no longer be written"), explaining_write_errors(tmp_path):
        raise PermissionError(errno.EACCES, "Permission denied", str(tmp_path / "metrics.jsonl"))
    with pytest.raises(PermissionError), explaining_write_errors(tmp_path):
        raise PermissionError(errno.EACCES, "Permission denied", "/elsewhere")


@pytest.mark.parametrize("content", [b"", b"four", b"\xff\0"])
def test_a_damaged_record_of_the_last_export_is_named(tmp_path, content):
    (tmp_path / "exported_step").write_bytes(content)
    with closing(RunDirectory(str(tmp_path))) as run, pytest.raises(windlass.InputError, match="_step is damaged"):
        run.exported_step()
