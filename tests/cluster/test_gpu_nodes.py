"""A real Ray cluster whose nodes declare `GPU`, so that Ray assigns the devices."""

from contextlib import chdir

import jobs
import pytest
import tiny
import torch
from harness import wait_for

import windlass

pytestmark = pytest.mark.slow
KIND = "cuda"


@pytest.mark.thorough
def test_ppo_on_two_nodes_equals_one_process(cluster, ppo, tmp_path):
    jobs.check_ppo_on_two_nodes_equals_one_process(cluster, [], ppo, tmp_path)


@pytest.mark.thorough
def test_two_jobs_on_a_node_get_different_devices_and_stop_leaves_nothing(cluster, ppo, tmp_path):
    jobs.check_two_jobs_on_a_node_get_different_devices_and_stop_leaves_nothing(cluster, ppo, tmp_path)


@pytest.mark.thorough
def test_a_missing_device_is_named(cluster, ppo, tmp_path):
    job = jobs.Job(cluster, tmp_path, [*ppo, "cluster.start_timeout_s=2", "cluster.device=xpu"])
    job.assert_refused("Asked for xpu", "declares 4 CPU, 2 GPU; torch finds 2 cuda")


def test_a_run_goes_on_without_a_node_that_is_lost(cluster, ppo, tmp_path):
    """This test comes last, since the node stays lost. In the third step, the reward function waits for the loss."""
    (tmp_path / "work" / "waits.py").write_text(
        "import os, time\nfrom user_rewards import varied\n"
        "def score(*arguments):\n"
        f"    while os.path.exists('{tmp_path}/run/rollouts/step_2.jsonl') and not os.path.exists('{tmp_path}/lost'):\n"
        "        time.sleep(0.1)\n"
        "    return varied(*arguments)\n"
    )
    ppo += ["reward.function=waits.py:score", "reward.timeout_s=300"]
    # The restart waits out this limit. It also bounds the workers' imports, which can take a minute on a busy machine.
    layout = ["cluster.nodes=2", "cluster.min_nodes=1", "cluster.devices_per_node=1", "cluster.start_timeout_s=90"]
    job = jobs.Job(cluster, tmp_path, [*ppo, *layout, "run.save_every=1", f"run.dir={tmp_path}/run"], wait=False)
    before_the_third_step = [tmp_path / "run/rollouts/step_2.jsonl", tmp_path / "run/checkpoints/step_1"]
    wait_for(lambda: all(path.exists() for path in before_the_third_step), 400)
    cluster.nodes[0].close()
    (tmp_path / "lost").touch()
    output = cluster.job("logs", "--follow", job.id).stdout
    assert "Resuming from" in output and "Starting cuda workers, 1 node(s)" in output, output
    assert [line["step"] for line in tiny.read_rows(tmp_path / "run" / "metrics.jsonl")] == [1, 2, 3]
    with chdir(tmp_path / "work"):
        alone = windlass.train([*ppo, "cluster.launcher=inline", "cluster.device=cpu", f"run.dir={tmp_path}/alone"])
    ours, theirs = (dict(tiny.eager(run / "model").named_parameters()) for run in (tmp_path / "run", alone))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
