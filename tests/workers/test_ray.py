"""The private Ray: where it listens, whom it calls, and that it is gone afterwards."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid

import learning
import psutil
import pytest
import tiny
import torch
from drivers import HANGS, alive, log_of, training
from harness import REWARDS, ROOT, assert_near, pool_of, run_trainer, running_out, tiny_run, wait_for

import windlass
from trainer.startup.roles import Roles
from trainer.store.checkpoints import checkpoint_paths, newest_whole
from workers.pool import broadcast

pytestmark = pytest.mark.slow


@pytest.fixture
def overrides(model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}, {"prompt": "two"}])
    return tiny_run(model(), rows, "cluster.device=cpu", "cluster.devices_per_node=2", "run.dir=run")


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def wait_for_new_workers(folder, restarts):
    """Wait until the workers of that restart have taken a step."""
    wait_for(lambda: re.search(rf"(?s)(Starting new workers.*?){{{restarts}}} step +\d+/", log_of(folder)))


def head_of(family):
    return next(process for process in alive(family) if process.name() == "gcs_server")


def assert_listens_on_loopback(family):
    listening = [c.laddr.ip for p in alive(family) for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(listening) > 3
    assert all(map(is_loopback, listening)), listening


@pytest.mark.parametrize(
    ("ending", "size", "status"),
    [
        ("ctrl-c", 1, 130),
        pytest.param("ctrl-c", 2, 130, marks=pytest.mark.thorough),
        pytest.param("terminate", 2, 143, marks=pytest.mark.thorough),
    ],
)
def test_it_listens_on_loopback_and_is_gone_however_the_run_ends(overrides, tmp_path, ending, size, status):
    """Before the Ctrl-C, Ray's head hangs and is replaced."""
    overrides += [f"cluster.devices_per_node={size}", "cluster.heartbeat_timeout_s=10"]
    with training(overrides, tmp_path) as (driver, family):
        assert_listens_on_loopback(family)
        if ending == "ctrl-c":
            head_of(family).suspend()
            wait_for_new_workers(tmp_path, 1)
            assert "Ray's head (GCS) has not answered" in log_of(tmp_path)
            family += driver.children(recursive=True)
            os.killpg(driver.pid, signal.SIGINT)
        else:
            getattr(driver, ending)()
        assert driver.wait(120) == status
        assert [process.cmdline() for process in alive(family)] == []
    assert "Traceback" not in (tmp_path / "output").read_text()
    assert newest_whole(tmp_path / "run").state.step == tiny.read_rows(tmp_path / "run" / "metrics.jsonl")[-1]["step"]


def test_a_worker_that_dies_or_hangs_is_replaced_until_the_restarts_are_used_up(overrides, tmp_path):
    def worker():
        return next(
            p for p in alive(driver.children(recursive=True)) if "ray::_RayWorkerProcess" in " ".join(p.cmdline())
        )

    def steps():
        return re.findall(r"(?m)^step +(\d+)/", (tmp_path / "output").read_text())

    overrides += ["run.max_restarts=1", "cluster.heartbeat_timeout_s=8", "run.save_every=0"]
    with training(overrides, tmp_path) as (driver, family):
        assert_listens_on_loopback(family)  # with two ranks, which also listen for each other
        wait_for(steps)
        worker().kill()
        wait_for(lambda: steps().count("1") == 2)
        family += driver.children(recursive=True)
        worker().suspend()
        assert driver.wait(120) == 1
        assert alive(family) == []
    output = (tmp_path / "output").read_text()
    assert re.search(r"(?s)The worker of rank \d .* lost.*Starting new workers.*Error: .*hangs.*used up", output), (
        output
    )
    assert "Traceback" not in output and "is in the state 'stopped'" in output


@pytest.mark.parametrize("trouble", ["holds the GIL", pytest.param("waits", marks=pytest.mark.thorough)])
def test_a_stuck_rank_is_replaced_and_a_signal_to_the_whole_group_saves(overrides, tmp_path, trouble):
    overrides += [f"algorithm.loss={HANGS}:stuck_loss", "cluster.stall_timeout_s=10", "run.save_every=1"]
    with training(overrides, tmp_path) as (driver, family):
        wait_for(lambda: checkpoint_paths(tmp_path / "run"))
        (tmp_path / f"loss {trouble}").touch()
        wait_for_new_workers(tmp_path, 1)
        family += driver.children(recursive=True)
        driver.terminate()  # as `timeout` does
        os.killpg(driver.pid, signal.SIGTERM)
        assert driver.wait(120) == 143
        assert alive(family) == []
    log = log_of(tmp_path)
    stacks = dict(re.findall(r"(?s)The stacks of rank (\d) (.*?)(?=Warning: )", log))
    assert stacks.keys() == {"0", "1"}, log
    assert sorted("in stuck_loss" in stack for stack in stacks.values()) == [False, True]
    assert all("in update" in stack for stack in stacks.values())
    assert re.search(r"(?s)no progress for cluster.stall_timeout_s=10.*go on after step [1-9].*Saving step", log)
    assert log.count("Starting new workers") == 1 and "The driver is stuck" not in log
    assert newest_whole(tmp_path / "run").state.step == tiny.read_rows(tmp_path / "run" / "metrics.jsonl")[-1]["step"]


@pytest.mark.thorough
def test_a_second_sigterm_ends_a_run_whose_rank_is_stuck(overrides, tmp_path):
    with training([*overrides, f"algorithm.loss={HANGS}:stuck_loss"], tmp_path) as (driver, family):
        (asked := tmp_path / "loss deadlocks").touch()
        wait_for(lambda: not asked.exists())
        driver.terminate()
        wait_for(lambda: "Stopping after this step" in (tmp_path / "output").read_text())
        time.sleep(2)
        driver.terminate()
        assert driver.wait(60) == 143
        assert alive(family) == []
    assert "did not stop" not in log_of(tmp_path) and "Traceback" not in (tmp_path / "output").read_text()


def kill_and_find_nothing_left(driver, family):
    family += driver.children(recursive=True)
    scratch = next(process.cwd() for process in alive(family) if process.name() == "raylet")
    driver.kill()
    wait_for(lambda: not alive(family), 15)
    assert not os.path.exists(scratch)


def test_nothing_outlives_a_killed_driver_and_its_run_resumes(overrides, tmp_path, monkeypatch):
    overrides += ["cluster.devices_per_node=1", "run.save_every=1"]
    with training(overrides, tmp_path) as (driver, family):
        wait_for(lambda: checkpoint_paths(tmp_path / "run"))
        kill_and_find_nothing_left(driver, family)
    monkeypatch.chdir(tmp_path)
    last = newest_whole(tmp_path / "run").state.step + 2
    run = windlass.train([*overrides, "cluster.launcher=inline", f"run.steps={last}"])
    assert "Resuming from" in log_of(tmp_path)
    assert [line["step"] for line in tiny.read_rows(run / "metrics.jsonl")] == list(range(1, last + 1))


@pytest.mark.thorough
def test_a_dead_head_is_replaced_and_nothing_outlives_a_killed_driver(overrides, tmp_path):
    overrides += ["cluster.devices_per_node=1", "cluster.heartbeat_timeout_s=8", "run.save_every=1"]
    with training(overrides, tmp_path) as (driver, family):
        head_of(family).kill()
        wait_for_new_workers(tmp_path, 1)
        kill_and_find_nothing_left(driver, family)
    assert re.search(r"(?s)Ray's head \(GCS\) has not answered.*go on after step [1-9]", log_of(tmp_path))


@pytest.mark.vllm
def test_a_dead_replica_that_samples_ahead_is_replaced_and_no_row_is_lost_or_repeated(tmp_path):
    def steps():
        return tiny.read_rows(tmp_path / "run" / "metrics.jsonl")

    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"row {number}"} for number in range(500)])
    overrides = ["rollout.backend=vllm", "rollout.max_staleness=1", "cluster.pools.sampling.roles=rollout"]
    overrides += ["data.rows_per_step=1", "data.shuffle=false", "run.dump_rollouts=true", "run.save_every=2"]
    overrides += ["data.max_prompt_tokens=40", "actor.lr=1e-3", "cluster.device=cpu", "run.dir=run"]
    with training(tiny_run(tiny.save_model(tmp_path / "model", **tiny.WIDE), rows, *overrides), tmp_path) as started:
        driver, family = started
        wait_for(lambda: len(steps()) > 4)
        next(p for p in alive(family) if any("vllm" in m.path and "_C" in m.path for m in p.memory_maps())).kill()
        wait_for(lambda: "Starting new workers" in (tmp_path / "output").read_text())
        reached = len(steps())
        wait_for(lambda: len(steps()) > reached + 2)
        family += driver.children(recursive=True)
        driver.terminate()
        assert driver.wait(120) == 143
        assert alive(family) == []
    assert "Traceback" not in (tmp_path / "output").read_text()
    assert [line["step"] for line in steps()] == list(range(1, newest_whole(tmp_path / "run").state.step + 1))
    assert [line["training/staleness"] for line in steps()].count(0) == 2
    for line in steps():
        samples = tiny.read_rows(tmp_path / "run" / "rollouts" / f"step_{line['step']}.jsonl")
        assert len(samples) == 4 and all(f"row {line['step'] - 1}<" in sample["prompt"] for sample in samples)


@pytest.mark.thorough
def test_a_slow_call_is_no_hang():
    with pool_of("cluster.device=cpu", "cluster.heartbeat_timeout_s=4") as pool:
        assert broadcast(pool, lambda worker: time.sleep(8) or threading.current_thread().name) == ["MainThread"]


def marked_processes(mark):
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("WINDLASS_TEST_MARK") == mark]


def test_an_error_leaves_a_message_and_no_process(overrides, tmp_path):
    mark = uuid.uuid4().hex
    environment = os.environ | {"WINDLASS_TEST_MARK": mark, "SPT_NOENV": "1"}  # or Ray's titles overwrite the mark
    overrides += [f"reward.function={REWARDS}:fails_on_odd", "cluster.devices_per_node=1"]
    result = run_trainer(*overrides, cwd=tmp_path, env=environment)
    assert result.returncode == 1
    assert re.search(r"(?s)rows\.jsonl, row \d.*user_rewards\.py.*ValueError: odd", result.stderr)
    assert alive(marked_processes(mark)) == []


@pytest.mark.thorough
def test_a_workers_complaint_about_the_input_exits_with_2(overrides, model, tmp_path):
    result = run_trainer(*overrides, f"model.path={model('bert')}", cwd=tmp_path)
    assert result.returncode == 2
    assert "not a causal language model" in result.stderr and "Traceback" not in result.stderr


def can_trace():
    return shutil.which("strace") and subprocess.run(["strace", "-o", os.devnull, "true"]).returncode == 0


@pytest.fixture(scope="module")
def whole_run(model, tmp_path_factory):
    """Train on two ranks, under strace if that works here, and return the folder that holds `run` and `calls`."""
    folder = tmp_path_factory.mktemp("whole")
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s", "0", "-o", "calls"]
    command = [*(trace if can_trace() else []), sys.executable, "-m", "trainer"]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_USAGE_STATS_ENABLED"}
    overrides = learning.overrides(model, folder, "recipe=grpo", "cluster.devices_per_node=2")
    result = run_trainer(*overrides, cwd=folder, command=command, env=environment)
    assert result.returncode == 0, result.stderr
    return folder


def test_a_tiny_model_learns_on_two_ranks(whole_run):
    learning.assert_has_learned(whole_run / "run")


@pytest.mark.skipif(not can_trace(), reason="strace is not available")
@pytest.mark.skipif(set(psutil.net_if_addrs()) != {"lo"}, reason="runs only where there is no network but loopback")
def test_it_contacts_no_other_host(whole_run):
    """strace waits for every process that the run started, so its exit also shows that none is left."""
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (whole_run / "calls").read_text()))
    assert addresses
    assert all(map(is_loopback, addresses)), addresses


@pytest.mark.thorough
def test_the_soak_script_in_short(tmp_path):
    """A worker is killed in sampling, and the driver in an update. None of the driver's processes may outlive it."""
    result = run_trainer("kills", 2, "--ranks=1", cwd=tmp_path, command=(sys.executable, ROOT / "scripts" / "soak.py"))
    assert result.returncode == 0, result.stderr
    assert "rank 0, aimed at" in result.stdout and "driver, aimed at" in result.stdout


def test_one_of_two_ranks_runs_out_in_backward(model, tmp_path, monkeypatch, capsys):
    """Rank 1 runs out in step 2, while rank 0 waits for it in a collective. That costs none of the restarts."""
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": text} for text in ("one", "two", "three", "four")])
    common = ["recipe=ppo", "actor.lr=1e-3", "critic.lr=1e-3"]
    common += ["cluster.device=cpu", "run.steps=3", "run.max_restarts=0", "actor.tokens_per_micro_batch=60"]
    whole = windlass.train(tiny_run(model(), rows, *common, "cluster.launcher=inline", f"run.dir={tmp_path}/whole"))
    build = Roles.__init__

    def is_too_much(number, tokens, engine):
        return bool(engine.optimizer.state) and engine._spec.micro_batch.budget_tokens == 60

    def built_with_a_fault(roles, pools, *arguments, **options):
        build(roles, pools, *arguments, **options)
        broadcast(pools["actor"], running_out("actor", "backward", is_too_much, ranks=[1]))

    monkeypatch.setattr(Roles, "__init__", built_with_a_fault)
    run = windlass.train(tiny_run(model(), rows, *common, "cluster.devices_per_node=2", f"run.dir={tmp_path}/run"))
    assert "The actor ran out of memory, and goes on with actor.tokens_per_micro_batch=" in capsys.readouterr().out
    ours, theirs = (tiny.read_rows(folder / "metrics.jsonl") for folder in (run, whole))
    assert [line["actor/grad_norm"] for line in ours] == pytest.approx(
        [line["actor/grad_norm"] for line in theirs], rel=1e-3
    )
    assert_near(*(torch.nn.utils.parameters_to_vector(tiny.eager(f / "model").parameters()) for f in (run, whole)))
