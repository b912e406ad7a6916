"""Jobs on a test cluster, and the checks that hold for every kind of device."""

import json
import uuid
from contextlib import chdir

import psutil
import pytest
import tiny
import torch
from harness import wait_for
from hosts import HEAD

import windlass

TRAINER = ["python", "-m", "trainer"]
PLUGIN = "run.plugins=stand_in"
ALL_FOUR = [("node1", 0), ("node1", 1), ("node2", 0), ("node2", 1)]


class Job:
    def __init__(self, cluster, folder, arguments, *, wait=True, drivers_variables=None, **variables):
        self.id = uuid.uuid4().hex
        self.run, self._log = folder / f"run_{self.id}", folder / f"log_{self.id}"
        self._log.mkdir()
        (folder / "work").mkdir(exist_ok=True)
        environment = json.dumps({"env_vars": {"STAND_IN_LOG": str(self._log), **variables}})
        options = [f"--submission-id={self.id}", f"--working-dir={folder}/work", f"--runtime-env-json={environment}"]
        if not any(str(argument).startswith("run.dir=") for argument in arguments):
            arguments = [*arguments, f"run.dir={self.run}"]
        prefix = ["env", *map("=".join, drivers_variables.items())] if drivers_variables else []
        command = [*prefix, *TRAINER, *arguments, PLUGIN]
        result = cluster.job("submit", *options, *([] if wait else ["--no-wait"]), "--", *command)
        self.status, self.output = result.returncode, result.stdout + result.stderr

    def workers(self):
        return [json.loads(file.read_text()) for file in self._log.iterdir()]

    def devices(self):
        return sorted((worker["node"], worker["index"]) for worker in self.workers())

    def assert_refused(self, *phrases):
        assert self.status != 0 and "exit code 2" in self.output and "Traceback" not in self.output, self.output
        assert all(phrase in self.output for phrase in phrases), self.output


def check_ppo_on_two_nodes_equals_one_process(cluster, layout, ppo, tmp_path):
    # Only the driver has these. Those of the job's runtime environment would reach the workers without our help.
    drivers = {"FI_PROVIDER": "tcp", "NCCL_SOCKET_IFNAME": "eth0", "HF_TOKEN": "secret", "VLLM_API_KEY": "secret"}
    job = Job(cluster, tmp_path, [*ppo, "cluster.nodes=2", *layout], drivers_variables=drivers)
    assert job.status == 0, job.output
    assert job.devices() == ALL_FOUR
    is_xpu = cluster.kind == "xpu"
    assert f"Starting {'xpu' if is_xpu else 'cuda'} workers" in job.output
    log = job.output.partition("Tailing logs")[2].partition("The trained model is in")[0]
    assert "step 3/3" in log and "\r" not in log and "Warning" not in log and "\x1b" not in log.partition("\n")[2]
    for worker in job.workers() if not layout else []:
        found = worker["environment"]
        assert (found["LOCAL_WORLD_SIZE"], found["GLOO_SOCKET_IFNAME"]) == ("2", "eth0")
        assert found.get("CUDA_VISIBLE_DEVICES") == {"node1": None, "node2": "5,3"}[worker["node"]]
        assert "ZE_AFFINITY_MASK" not in found
        assert found["FI_PROVIDER"] == "tcp" and "secret" not in found.values()
        assert found["NCCL_SOCKET_IFNAME"] == {"node1": "eth0", "node2": "its_own"}[worker["node"]]
        assert worker["compiles"] != is_xpu
        if is_xpu:
            assert found["CCL_ATL_TRANSPORT"] == {"node1": "ofi", "node2": "mpi"}[worker["node"]]
    assert ("torch.compile is off" in log) == is_xpu

    with chdir(tmp_path / "work"):
        alone = windlass.train([*ppo, "cluster.launcher=inline", "cluster.device=cpu", f"run.dir={tmp_path}/alone"])
    for step in (1, 2, 3):
        theirs, ours = (tiny.read_rows(run / "rollouts" / f"step_{step}.jsonl") for run in (job.run, alone))
        assert [sample["response_ids"] for sample in theirs] == [sample["response_ids"] for sample in ours]
    for theirs, ours in zip(*(tiny.read_rows(run / "metrics.jsonl") for run in (job.run, alone)), strict=True):
        for name in ("actor/grad_norm", "critic/grad_norm", "critic/vf_loss", "critic/score/mean"):
            assert theirs[name] == pytest.approx(ours[name], rel=1e-3), name
        assert theirs["training/rollout_log_probs_diff_mean"] < 1e-5
    source = next(text.partition("=")[2] for text in ppo if text.startswith("model.path="))
    start, theirs, ours = (
        torch.nn.utils.parameters_to_vector(tiny.eager(folder).parameters())
        for folder in (source, job.run / "model", alone / "model")
    )
    assert (theirs - ours).norm() < 2e-3 * (ours - start).norm()


def check_two_jobs_on_a_node_get_different_devices_and_stop_leaves_nothing(cluster, ppo, tmp_path):
    endless = [*ppo, "cluster.nodes=2", "cluster.devices_per_node=1", "run.steps=1000000"]
    jobs = [Job(cluster, tmp_path, endless, wait=False) for _ in range(2)]
    wait_for(lambda: all((job.run / "metrics.jsonl").exists() for job in jobs))
    assert sorted(jobs[0].devices() + jobs[1].devices()) == ALL_FOUR
    if cluster.kind == "xpu":
        Job(cluster, tmp_path, [*ppo, "cluster.start_timeout_s=2"]).assert_refused("not free", "node1", "another job")

    ours = [psutil.Process(worker["pid"]) for job in jobs for worker in job.workers()]
    ours += [p for p in cluster.head.processes() if any(part in ("trainer", "varied") for part in p.cmdline())]
    assert len(ours) >= 4 + 2 + 2  # workers, drivers and reward processes
    for job in jobs:
        assert cluster.job("stop", job.id).returncode == 0
    wait_for(lambda: not set(ours) & {process for host in cluster.hosts for process in host.processes()}, 30)

    def nothing_is_reserved():  # Ray's report is a few seconds old
        status = cluster.head.run("ray", "status", f"--address={HEAD}:6379").stdout
        return "0.0/8.0 CPU\n" in status and "reserved in placement groups" not in status

    wait_for(nothing_is_reserved, 60)
