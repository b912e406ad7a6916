"""The logic of the Slurm and PBS scripts. Shell scripts play the schedulers' commands and Python.

tests/cluster/test_slurm.py runs the scripts with real Ray.
"""

import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest
import yaml
from harness import ROOT

# The driver notes each signal, and ends when the test writes its status.
PYTHON = """
case $* in
  -c*) echo secret ;;
  *health-check*) ;;
  *start_node.py*) printf '%s\\n' "${@:2}" >"$NODE.options"; echo $$ >"$NODE.pid"; exec sleep 300 ;;
  *) trap 'echo TERM >>signals' TERM
     printf '%s\\n' "${@:3}" >arguments.partial; mv arguments.partial arguments
     until [[ -s status ]]; do sleep 0.02; done
     exit "$(<status)" ;;
esac
"""
COMMANDS = {
    "python": PYTHON,
    "srun": 'NODE=${4#--nodelist=} exec "${@:5}"',
    "scontrol": '[[ $1 == show ]] && printf "node1\\nnode2\\n" || echo "scontrol $*" >>queued',
    "squeue": 'echo "${SQUEUE_END_TIME:-NONE}"',
    "mpiexec": '[[ ${*:1:5} == "-n 1 --cpu-bind none --hosts" ]] && NODE=$6 exec "${@:7}"',
    "qstat": 'printf "Job Id: 7\\n    Resource_List.walltime = 08:09:00\\n    stime = %s\\n" "$(date -d "-9 min" +%c)"',
    "qsub": 'echo "qsub $*" >>queued',
}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


class Job:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        (folder / ".venv" / "bin").mkdir(parents=True)
        (folder / "scripts").symlink_to(ROOT / "scripts")
        (folder / "nodefile").write_text("node1\nnode1\nnode2\nnode2\n")
        (folder / "job.pbs").touch()
        for name, script in COMMANDS.items():
            (file := folder / ".venv" / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
            file.chmod(0o755)

    def start(self, scheduler, *arguments, waits=True, **variables):
        variables |= {"PATH": f"{self.folder}/.venv/bin:{os.environ['PATH']}", "SLURM_SUBMIT_DIR": str(self.folder)}
        variables |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_CPUS_ON_NODE": "2"}
        variables |= {"PBS_JOBID": "7.server", "PBS_NODEFILE": "nodefile"}
        command = [self.folder / "scripts" / f"{scheduler}.sh", *arguments]
        self.process = subprocess.Popen(command, cwd=self.folder, env=variables, start_new_session=True)
        until(lambda: not waits or all(map(self.lines, ["arguments", "node1.pid", "node2.pid"])))

    def lines(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []

    def save(self, step, run="outputs/slurm_7"):
        (self.folder / run / "checkpoints" / f"step_{step}").mkdir(parents=True)

    def end(self, status):
        """Let the driver exit, and return what the script queued."""
        (self.folder / "status").write_text(str(status))
        assert self.process.wait(60) == status
        assert not any(psutil.pid_exists(int(self.lines(f"{node}.pid")[0])) for node in ("node1", "node2"))
        return self.lines("queued")


@pytest.fixture
def job(tmp_path):
    yield (job := Job(tmp_path))
    with suppress(ProcessLookupError):
        os.killpg(job.process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("scheduler", "variable"), [("slurm", "SLURM_JOB_END_TIME"), ("slurm", "SQUEUE_END_TIME"), ("pbs", "UNUSED")]
)
def test_options_reach_every_node_and_the_run_gets_the_jobs_time(job, scheduler, variable):
    text = "data.system_prompt='$(touch made) *  run.dir=x'"
    job.start(scheduler, "--interface=hsn0", "--labels=a b", "--", text, **{variable: str(int(time.time()) + 8 * 3600)})
    *arguments, limit = job.lines("arguments")
    assert arguments == [text, f"run.dir=outputs/{scheduler}_7", "cluster.nodes=2"]
    assert 8 * 3600 - 240 < int(limit.removeprefix("run.time_limit_s=")) <= 8 * 3600 - 180
    options = ["--interface=hsn0", "--labels=a b"]
    assert job.lines("node1.options") == ["--head", "--port=6407", "--include-dashboard=false", *options]
    assert job.lines("node2.options") == ["--address=node1:6407", *options]
    assert job.end(0) == []


def test_given_settings_stay(job):
    given = ["run.dir=mine", "++cluster.nodes=1", "run.time_limit_s=null"]
    job.start("slurm", *given, SLURM_JOB_END_TIME=str(int(time.time()) + 3600))
    assert job.lines("arguments") == given
    job.save(1, "mine")
    assert job.end(1) == []


def test_a_command_that_cannot_save_gets_all_of_the_jobs_time(job):
    job.start("slurm", "eval", SLURM_JOB_END_TIME=str(int(time.time()) + 100))
    assert job.lines("arguments") == ["eval", "run.dir=outputs/slurm_7", "cluster.nodes=2"]
    job.process.send_signal(signal.SIGUSR1)
    time.sleep(0.3)
    assert job.end(0) == job.lines("signals") == []


@pytest.mark.parametrize(
    ("signals", "saves", "status", "goes_on"),
    [
        ([], True, 75, True),
        (["USR1"], True, 143, True),
        (["USR1", "USR1"], True, 143, True),
        (["USR1"], False, 143, False),
        (["USR1"], True, 1, False),
        (["TERM"], True, 143, False),
        (["TERM"], True, 75, False),
        (["USR1", "TERM"], True, 143, False),
        (["TERM", "USR1"], True, 143, False),
    ],
)
def test_the_schedulers_stop_requeues_and_a_cancel_does_not(job, signals, saves, status, goes_on):
    job.save(1, "my run")
    job.start("slurm", "run.dir='my run'")
    assert not any("time_limit" in argument for argument in job.lines("arguments"))
    for name in signals:
        job.process.send_signal(signal.Signals[f"SIG{name}"])
        until(lambda: job.lines("signals"))
        time.sleep(0.1)
    assert all(psutil.pid_exists(int(job.lines(f"{node}.pid")[0])) for node in ("node1", "node2"))
    if saves:
        job.save(2, "my run")
    assert job.end(status) == ["scontrol requeue 7"] * goes_on
    assert job.lines("signals") == ["TERM"] * bool(signals)


@pytest.mark.parametrize(("saves", "status", "goes_on"), [(True, 2, True), (False, 2, False), (True, 0, False)])
def test_a_run_that_cannot_do_without_a_lost_node_is_requeued(job, saves, status, goes_on):
    job.start("slurm")
    os.kill(pid := int(job.lines("node2.pid")[0]), signal.SIGKILL)
    until(lambda: not psutil.pid_exists(pid))
    if saves:
        job.save(1)
    assert job.end(status) == ["scontrol requeue 7"] * goes_on


@pytest.mark.parametrize("resubmits", [True, False])
def test_pbs_goes_on_by_submitting_the_job_script_again(job, capfd, resubmits):
    job.start("pbs", *["--resubmit=job.pbs"] * resubmits, "run.dir=mine")
    assert job.end(75) == ["qsub -W depend=afterany:7.server job.pbs"] * resubmits
    assert ("submit it again with run.dir=mine" in capfd.readouterr().err) != resubmits


@pytest.mark.parametrize("arguments", [["--resubmit=job.pbs"], ["--resubmit=missing.pbs", "run.dir=mine"]])
def test_pbs_refuses_a_resubmission_that_could_not_resume(job, capfd, arguments):
    job.start("pbs", *arguments, waits=False)
    assert job.process.wait(60) == 2 and "--resubmit needs" in capfd.readouterr().err


def test_the_schedulers_are_asked_for_what_saving_and_going_on_need():
    header = (ROOT / "scripts" / "slurm.sh").read_text().partition("\nset ")[0].splitlines()
    assert {f"#SBATCH --{option}" for option in ("mem=0", "no-kill", "requeue", "signal=B:USR1@120")} <= set(header)
    spec = yaml.safe_load((ROOT / "scripts" / "rayjob.yaml").read_text())["spec"]
    assert spec["backoffLimit"] > 0
    for group in (spec["rayClusterSpec"]["headGroupSpec"], *spec["rayClusterSpec"]["workerGroupSpecs"]):
        (container,) = (pod := group["template"]["spec"])["containers"]
        variables = {entry["name"]: entry["value"] for entry in container["env"]}
        assert pod["terminationGracePeriodSeconds"] == int(variables["RAY_JOB_STOP_WAIT_TIME_S"]) > 30
        assert container["lifecycle"]["preStop"]
