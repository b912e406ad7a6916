"""`doctor` and `prepare` on this machine, and pools in a private Ray."""

import json
import os

import pytest
import tiny
from harness import ROOT, run_trainer, tiny_run

from framework.errors import InputError
from trainer.commands.export import export_checkpoint
from trainer.monitor.report import report as report_command

STAND_IN = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "cluster"), "STAND_IN_DEVICES": "xpu:3"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["docter"], "Did you mean doctor?"),
        (["--json"], "doctor"),
        (["doctor", "run.plugins=absent"], "cannot import absent"),
    ],
)
def test_a_wrong_command_line(tmp_path, arguments, message):
    result = run_trainer(*arguments, cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("command", "arguments"),
    [(export_checkpoint, ["s3://a/b", "c"]), (export_checkpoint, ["a", "s3://b"]), (report_command, ["s3://a/b"])],
)
def test_object_storage_is_refused_by_name(command, arguments):
    with pytest.raises(InputError, match="does not read or write s3://"):
        command(arguments)


@pytest.mark.slow
def test_doctor_needs_no_settings_and_leaves_no_files(tmp_path, device):
    result = run_trainer("doctor", "--json", f"cluster.device={device}", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (0, True), result.stderr
    assert {"collectives", "attention", "update", "matmul rate"} < {check["name"] for check in report["checks"]}
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_doctor_reports_a_missing_device(tmp_path):
    result = run_trainer("doctor", "cluster.device=npu", "cluster.devices_per_node=99", cwd=tmp_path)
    assert result.returncode == 1
    assert "FAILED cluster: cluster.device=npu: asked for 99" in result.stdout


@pytest.mark.slow
def test_prepare_checks_a_run_for_devices_that_are_not_here(model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}])
    result = run_trainer("prepare", *tiny_run(model(), rows, "cluster.device=xpu", "cluster.nodes=8"), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"is in {model()}" in result.stdout and "1 training and 0 validation rows" in result.stdout
    assert list(tmp_path.iterdir()) == [rows]


@pytest.mark.slow
def test_two_pools_of_a_private_ray_take_different_devices(model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}, {"prompt": "two"}])
    overrides = ["run.plugins=stand_in", "cluster.devices_per_node=2", "cluster.pools.sampling.roles=rollout"]
    overrides += ["cluster.device=xpu", "run.steps=2", "actor.lr=1e-2", "run.dir=run"]
    result = run_trainer(
        *tiny_run(model(), rows, *overrides),
        cwd=tmp_path,
        env=STAND_IN | {"STAND_IN_LOG": str(tmp_path), "WINDLASS_LOCK_DIR": str(tmp_path)},
    )
    assert result.returncode == 0, result.stderr
    assert sorted(json.loads(file.read_text())["index"] for file in tmp_path.glob("*.json")) == [0, 1, 2]
    assert tiny.read_rows(tmp_path / "run" / "metrics.jsonl")[1]["training/rollout_log_probs_diff_mean"] < 1e-5
