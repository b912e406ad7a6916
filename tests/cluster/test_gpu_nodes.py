"""A real Ray cluster whose nodes declare `GPU`, so that Ray assigns the devices."""

import jobs
import pytest

pytestmark = pytest.mark.slow
KIND = "cuda"


def test_ppo_on_two_nodes_equals_one_process(cluster, ppo, tmp_path):
    jobs.check_ppo_on_two_nodes_equals_one_process(cluster, [], ppo, tmp_path)


def test_two_jobs_on_a_node_get_different_devices_and_stop_leaves_nothing(cluster, ppo, tmp_path):
    jobs.check_two_jobs_on_a_node_get_different_devices_and_stop_leaves_nothing(cluster, ppo, tmp_path)


def test_a_missing_device_is_named(cluster, ppo, tmp_path):
    job = jobs.Job(cluster, tmp_path, [*ppo, "cluster.start_timeout_s=2", "cluster.device=xpu"])
    job.assert_refused("Asked for xpu", "declares 4 CPU, 2 GPU; torch finds 2 cuda")
