"""The schedulers' scripts with real Ray. tests/end_to_end/test_schedulers.py has the cases of their logic."""

import signal
import sys
from pathlib import Path

import pytest
import tiny
from harness import ROOT, tiny_run, wait_for
from hosts import network

import windlass

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


def stand_ins(hosts, folder):
    """Write the schedulers' commands, and return the variables of a job on these hosts."""
    (commands := folder / "bin").mkdir()
    enter = "".join(f'*{host.name}) exec {" ".join(host.command())} "${{@:2}}";;' for host in hosts)
    (commands / "srun").write_text(f"#!/bin/bash\nshift 3; case $1 in {enter} esac")
    (commands / "mpiexec").write_text(f"#!/bin/bash\nshift 5; case $1 in {enter} esac")
    (commands / "scontrol").write_text(f'#!/bin/sh\necho "$@" >>{folder}/calls; echo node1; echo node2')
    for file in commands.iterdir():
        file.chmod(0o755)
    (folder / "nodefile").write_text("node1\nnode2\n")
    slurm = {"SLURM_SUBMIT_DIR": str(ROOT), "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]"}
    slurm |= {"SLURM_CPUS_ON_NODE": "2", "PATH": f"{commands}:{hosts[0].environment['PATH']}"}
    return slurm | {"PBS_JOBID": "7.server", "PBS_NODEFILE": str(folder / "nodefile")}


def test_the_slurm_script_starts_ray_trains_on_all_nodes_and_requeues_at_the_time_limit(model, tmp_path):
    """Slurm is played by two scripts. The nodes have only CPUs."""
    with network(tmp_path, ["node1", "node2"]) as hosts:
        slurm = stand_ins(hosts, tmp_path)
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}, {"prompt": "two"}])
        overrides = tiny_run(
            model(), rows, "cluster.device=cpu", f"run.dir={tmp_path}/run", "run.steps=2", "run.time_limit_s=1"
        )
        result = hosts[0].run(ROOT / "scripts" / "slurm.sh", *overrides, **slurm)
        assert result.returncode == 75, result.stdout + result.stderr
        assert "Starting cpu workers, 2 node(s) x 1" in result.stdout
        assert (tmp_path / "calls").read_text().endswith("requeue 7\n")
        wait_for(lambda: all(len(host.processes()) == 1 for host in hosts), 90)
    run = windlass.train([*overrides, "run.time_limit_s=null", "cluster.launcher=inline"])
    assert [line["step"] for line in tiny.read_rows(run / "metrics.jsonl")] == [1, 2]


def test_slurms_warning_signal_saves_and_requeues(model, tmp_path):
    with network(tmp_path, ["node1", "node2"]) as hosts:
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}, {"prompt": "two"}])
        overrides = tiny_run(model(), rows, f"run.dir={tmp_path}/run", "run.steps=1000000", "run.save_every=0")
        log, slurm = tmp_path / "log", stand_ins(hosts, tmp_path)
        script = hosts[0].start(ROOT / "scripts" / "slurm.sh", *overrides, log=log, **slurm)
        wait_for(lambda: (tmp_path / "run" / "metrics.jsonl").exists() or script.poll() is not None, 400)
        script.send_signal(signal.SIGUSR1)
        assert script.wait(200) == 143, log.read_text()
    assert (tmp_path / "calls").read_text().endswith("requeue 7\n")
    last = tiny.read_rows(tmp_path / "run" / "metrics.jsonl")[-1]["step"]
    assert (tmp_path / "run" / "checkpoints" / f"step_{last}" / "state.json").exists()


def test_the_pbs_script_starts_ray_on_the_named_network_under_a_long_tmpdir(tmp_path):
    """As on Aurora, the hosts' names lead to a network other than the fast one."""
    (long := tmp_path / ("x" * 100)).mkdir()
    Path("/tmp/ray").mkdir(exist_ok=True)
    with network(tmp_path, ["node1", "node2"]) as hosts:
        hosts[0].shell(f"ip link add hsn0 type veth peer name hsn0 netns {hosts[1].pid}")
        for number, host in enumerate(hosts, start=1):
            host.shell(f"ip address add 10.78.0.{number}/24 dev hsn0; ip link set hsn0 up")
            host.shell(f"mount --bind {host.local} /tmp/ray")
            host.environment.pop("RAY_TMPDIR", None)
        wrong = hosts[1].run(sys.executable, ROOT / "scripts" / "start_node.py", "--interface=ib0")
        assert wrong.returncode == 2 and "node2 has no such interface" in wrong.stderr and "hsn0" in wrong.stderr
        arguments = ["--interface=hsn0", "--num-cpus=3", "--", "doctor", f"run.dir={tmp_path}/run"]
        result = hosts[0].run(ROOT / "scripts" / "pbs.sh", *arguments, TMPDIR=str(long), **stand_ins(hosts, tmp_path))
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(f"node{number} (10.78.0.{number}) declares 3 CPU" in result.stdout for number in (1, 2))
