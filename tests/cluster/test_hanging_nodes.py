"""Hangs and stops on a Ray cluster that the run has joined."""

import re
import shutil
import sys

import psutil
import pytest
import tiny
from harness import REWARDS, wait_for
from hosts import HEAD
from jobs import PLUGIN, Job

from trainer.store.checkpoints import newest_whole

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
KIND = "cuda"
ENDLESS = ["cluster.devices_per_node=1", "run.steps=1000000"]


def test_a_stuck_rank_on_another_node_is_shown_and_replaced_and_a_job_stop_saves(cluster, ppo, tmp_path):
    shutil.copy(REWARDS.with_name("user_hangs.py"), tmp_path / "work")
    overrides = [*ppo, *ENDLESS, "cluster.nodes=2", "algorithm.loss=user_hangs.py:stuck_loss"]
    variables = {"TROUBLE": str(tmp_path), "RAY_JOB_STOP_WAIT_TIME_S": "200"}
    job = Job(cluster, tmp_path, [*overrides, "cluster.stall_timeout_s=10"], wait=False, **variables)
    wait_for((job.run / "metrics.jsonl").exists, 400)
    first_workers, log = {psutil.Process(worker["pid"]) for worker in job.workers()}, job.run / "log.txt"
    (tmp_path / "loss holds the GIL").touch()
    wait_for(lambda: re.search(r"(?s)Starting new workers.* step +2/", log.read_text()), 400)
    assert all(
        re.search(rf"The stacks of rank \d on {node} .*\nThread", log.read_text()) for node in ("node1", "node2")
    )
    assert "in stuck_loss" in log.read_text()
    assert not first_workers & {process for host in cluster.nodes for process in host.processes()}
    assert cluster.job("stop", job.id).returncode == 0
    wait_for(lambda: "To resume" in log.read_text())
    assert newest_whole(job.run).state.step == tiny.read_rows(job.run / "metrics.jsonl")[-1]["step"]


def test_a_head_that_hangs_ends_the_run(cluster, ppo, tmp_path):
    """This test comes last, since the head stays stopped."""
    overrides = [f"data.train_files={tmp_path}/work/rows.jsonl", f"reward.function={REWARDS}:varied", PLUGIN]
    overrides += [f"cluster.address={HEAD}:6379", "cluster.heartbeat_timeout_s=10", f"run.dir={tmp_path}/run"]
    command = [sys.executable, "-m", "trainer", *ppo, *ENDLESS, *overrides]
    driver = cluster.head.start(*command, log=tmp_path / "output", STAND_IN_LOG=str(tmp_path))
    wait_for((tmp_path / "run" / "metrics.jsonl").exists, 400)
    next(process for process in cluster.head.processes() if process.name() == "gcs_server").suspend()
    assert driver.wait(200) in (1, 2)
    assert "Ray's head (GCS) has not answered" in (tmp_path / "run" / "log.txt").read_text()
