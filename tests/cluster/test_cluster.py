"""Real Ray clusters of three hosts, with token authentication, and jobs submitted to them."""

import json
import shutil
import uuid

import psutil
import pytest
import tiny
import torch
from harness import REWARDS, ROOT, tiny_run
from hosts import HEAD, Cluster, can_make_hosts, network, wait_for

import windlass

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_make_hosts(), reason="cannot make network namespaces here")]
TRAINER = ["python", "-m", "trainer"]
PLUGIN = "run.plugins=stand_in"


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory):
    """Two nodes with two devices each. The second has a variable of its own that Windlass has a default for."""
    folder = tmp_path_factory.mktemp("cluster")
    with network(folder, ["head", "node1", "node2"]) as hosts:
        variables = [{}, {"CCL_ATL_TRANSPORT": "mpi", "CUDA_VISIBLE_DEVICES": "5,3"}]
        yield Cluster(folder, hosts, f"{request.param}:2", variables)


on_xpu = pytest.mark.parametrize("cluster", ["xpu"], indirect=True)
on_both = pytest.mark.parametrize("cluster", ["xpu", "cuda"], indirect=True)


@pytest.fixture
def ppo(model, tmp_path):
    """All five roles. The rows and the reward function are in the job's working directory."""
    work = tmp_path / "work"
    work.mkdir()
    tiny.write_rows(work / "rows.jsonl", [{"prompt": "say " + "x" * number} for number in range(5)])
    shutil.copy(REWARDS, work)
    judge = model(classifier=True, num_labels=1)
    overrides = ["recipe=ppo", "reward.function=user_rewards.py:varied", f"reward.model.path={judge}"]
    overrides += ["algorithm.kl_reward_coef=0.1", "actor.lr=1e-3", "actor.tokens_per_micro_batch=60", "run.steps=3"]
    return tiny_run(model("gemma2"), "rows.jsonl", *overrides, "rollout.samples_per_prompt=2", "run.dump_rollouts=true")


class Job:
    def __init__(self, cluster, folder, arguments, *, wait=True, **variables):
        self.id = uuid.uuid4().hex
        self.run, self._log = folder / f"run_{self.id}", folder / f"log_{self.id}"
        self._log.mkdir()
        (folder / "work").mkdir(exist_ok=True)
        environment = json.dumps({"env_vars": {"STAND_IN_LOG": str(self._log), **variables}})
        options = [f"--submission-id={self.id}", f"--working-dir={folder}/work", f"--runtime-env-json={environment}"]
        if not any(str(argument).startswith("run.dir=") for argument in arguments):
            arguments = [*arguments, f"run.dir={self.run}"]
        result = cluster.job("submit", *options, *([] if wait else ["--no-wait"]), "--", *TRAINER, *arguments, PLUGIN)
        self.status, self.output = result.returncode, result.stdout + result.stderr

    def workers(self):
        return [json.loads(file.read_text()) for file in self._log.iterdir()]

    def devices(self):
        return sorted((worker["node"], worker["index"]) for worker in self.workers())

    def assert_refused(self, *phrases):
        assert self.status != 0 and "exit code 2" in self.output and "Traceback" not in self.output, self.output
        assert all(phrase in self.output for phrase in phrases), self.output


ALL_FOUR = [("node1", 0), ("node1", 1), ("node2", 0), ("node2", 1)]
SEPARATE = ["cluster.devices_per_node=1", "cluster.pools.a.roles=[rollout,reward]", "cluster.pools.b.roles=critic"]


@pytest.mark.parametrize(
    ("cluster", "layout"),
    [("xpu", []), ("xpu", ["cluster.sharding=hybrid"]), ("xpu", SEPARATE), ("cuda", [])],
    indirect=["cluster"],
    ids=["xpu", "xpu-hybrid", "xpu-three-pools", "gpu"],
)
def test_ppo_on_two_nodes_equals_one_process(cluster, layout, ppo, tmp_path, monkeypatch, request):
    job = Job(cluster, tmp_path, [*ppo, "cluster.nodes=2", *layout])
    assert job.status == 0, job.output
    assert job.devices() == ALL_FOUR
    is_xpu = "xpu" in request.node.name
    assert f"Starting {'xpu' if is_xpu else 'cuda'} workers" in job.output
    log = job.output.partition("Tailing logs")[2].partition("The trained model is in")[0]
    assert "step 3/3" in log and "\r" not in log and "Warning" not in log and "\x1b" not in log.partition("\n")[2]
    for worker in job.workers() if not layout else []:
        found = worker["environment"]
        assert (found["LOCAL_WORLD_SIZE"], found["GLOO_SOCKET_IFNAME"]) == ("2", "eth0")
        assert found.get("CUDA_VISIBLE_DEVICES") == {"node1": None, "node2": "5,3"}[worker["node"]]
        assert "ZE_AFFINITY_MASK" not in found
        assert worker["compiles"] != is_xpu
        if is_xpu:
            assert found["CCL_ATL_TRANSPORT"] == {"node1": "ofi", "node2": "mpi"}[worker["node"]]
    assert ("torch.compile is off" in log) == is_xpu

    monkeypatch.chdir(tmp_path / "work")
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


@on_both
def test_two_jobs_on_a_node_get_different_devices_and_stop_leaves_nothing(cluster, ppo, tmp_path):
    endless = [*ppo, "cluster.nodes=2", "cluster.devices_per_node=1", "run.steps=1000000"]
    jobs = [Job(cluster, tmp_path, endless, wait=False) for _ in range(2)]
    wait_for(lambda: all((job.run / "metrics.jsonl").exists() for job in jobs))
    assert sorted(jobs[0].devices() + jobs[1].devices()) == ALL_FOUR
    Job(cluster, tmp_path, [*ppo, "cluster.start_timeout_s=2"]).assert_refused("not free", "node1", "another job")

    ours = [psutil.Process(worker["pid"]) for job in jobs for worker in job.workers()]
    ours += [p for p in cluster.head.processes() if any(part in ("trainer", "varied") for part in p.cmdline())]
    assert len(ours) >= 4 + 2 + 2  # workers, drivers and reward processes
    for job in jobs:
        assert cluster.job("stop", job.id).returncode == 0
    wait_for(lambda: not set(ours) & {process for host in cluster.hosts for process in host.processes()}, 30)
    assert "no resource demands" in (status := cluster.head.run("ray", "status", f"--address={HEAD}:6379").stdout)
    assert "reserved in placement groups" not in status


def doctor(cluster, tmp_path, *overrides, **variables):
    arguments = ["doctor", "--json", PLUGIN, f"cluster.address={HEAD}:6379", "cluster.nodes=2", *overrides]
    environment = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": variables}})}
    result = cluster.head.run(*TRAINER, *arguments, cwd=tmp_path, **environment)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report["checks"], {check["name"]: check for check in report["checks"] if not check["ok"]}


@on_xpu
def test_doctor_passes_a_sound_cluster(cluster, tmp_path):
    checks, failed = doctor(cluster, tmp_path, "cluster.sharding=hybrid")
    assert failed == {}
    names = ["run directory", "collectives", "attention", "update", "matmul rate", "collective bandwidth"]
    assert [check["name"] for check in checks] == ["driver", "node", "node", "node", "workers", *names]
    assert [check["data"]["devices"] for check in checks[1:4]] == [{}, {"xpu": 2}, {"xpu": 2}]
    assert checks[2]["data"]["resources"] == {"CPU": 4, "xpu": 2}


@on_xpu
def test_doctor_finds_wrong_sums_and_a_directory_that_is_not_shared(cluster, tmp_path):
    overrides = ["cluster.devices_per_node=1", f"run.dir={cluster.local}/run"]
    _, failed = doctor(cluster, tmp_path, *overrides, STAND_IN_FAULT="wrong-sums")
    assert list(failed) == ["run directory", "collectives", "update"]
    assert "not shared with node1, node2" in failed["run directory"]["detail"]
    assert "all-reduce gave 7.5 for 15" in failed["collectives"]["detail"]
    assert "collective library" in failed["collectives"]["fix"]


@on_xpu
@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        (["cluster.nodes=3"], ["3 node(s) x 2", "node2 (10.77.0.3) declares 4 CPU, 2 xpu", "start_timeout_s=2"]),
        (["cluster.device=cuda"], ["Asked for cuda", "torch finds 2 xpu"]),
        (["run.dir=outputs/run"], ["working directory", "absolute path"]),
    ],
    ids=["too small", "missing device", "run directory that Ray deletes"],
)
def test_a_request_that_cannot_be_met(cluster, ppo, tmp_path, overrides, phrases):
    Job(cluster, tmp_path, [*ppo, "cluster.start_timeout_s=2", *overrides]).assert_refused(*phrases)


@on_xpu
def test_a_rank_that_never_joins_is_named(cluster, ppo, tmp_path):
    overrides = ["cluster.nodes=2", "cluster.devices_per_node=1", "cluster.start_timeout_s=40"]
    job = Job(cluster, tmp_path, [*ppo, *overrides], STAND_IN_FAULT="hang:node2")
    job.assert_refused("Asked 2 worker(s)", "on node2 (10.77.0.3)")


@on_xpu
def test_what_only_the_driver_has(cluster, ppo, model, tmp_path):
    """Rows and reward code stay with the driver. A model gets there in the working directory, or is named."""
    cluster.head.shell(f"cp -r {tmp_path}/work/* {cluster.local}; cp -r {model()} {cluster.local}/model")
    ppo += ["cluster.devices_per_node=1", "run.steps=1", f"data.train_files={cluster.local}/rows.jsonl"]
    ppo.append(f"reward.function={cluster.local}/user_rewards.py:varied")
    Job(cluster, tmp_path, [*ppo, f"model.path={cluster.local}/model"]).assert_refused("model.path=", "on node node")
    shutil.copytree(model(), tmp_path / "work" / "model")
    job = Job(cluster, tmp_path, [*ppo, "model.path=model"])
    assert job.status == 0, job.output


@on_xpu
def test_a_file_in_the_working_directory_that_hides_a_package_is_named(cluster, ppo, tmp_path):
    (tmp_path / "work" / "engine.py").touch()
    Job(cluster, tmp_path, ppo).assert_refused("engine.py hides")


@on_xpu
@pytest.mark.parametrize(
    ("address", "variables", "phrase"),
    [
        ("10.77.0.2:6379", {}, "no answer within 2 s"),
        (f"{HEAD}:8265", {}, "not Ray's head"),
        (f"http://{HEAD}:8265", {}, "ray job submit"),
        (f"{HEAD}:6379", {"RAY_AUTH_TOKEN": "wrong"}, "token"),
    ],
    ids=["nothing there", "dashboard's port", "job server's address", "wrong token"],
)
def test_an_address_that_cannot_be_joined(cluster, ppo, tmp_path, address, variables, phrase):
    overrides = [*ppo, f"cluster.address='{address}'", "cluster.start_timeout_s=2"]
    result = cluster.head.run(*TRAINER, *overrides, cwd=tmp_path / "work", **variables)
    assert result.returncode == 2 and phrase in result.stderr and "Traceback" not in result.stderr, result.stderr


def test_the_slurm_script_starts_ray_trains_on_all_nodes_and_ends(model, tmp_path):
    """Slurm is played by two scripts. The nodes have only CPUs."""
    with network(tmp_path, ["node1", "node2"]) as hosts:
        (commands := tmp_path / "bin").mkdir()
        enter = "".join(f'--nodelist={host.name}) exec {" ".join(host.command())} "${{@:5}}";;' for host in hosts)
        (commands / "srun").write_text(f"#!/bin/bash\ncase $4 in {enter} esac")
        (commands / "scontrol").write_text("#!/bin/sh\necho node1; echo node2")
        for file in commands.iterdir():
            file.chmod(0o755)
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}, {"prompt": "two"}])
        slurm = {"SLURM_SUBMIT_DIR": str(ROOT), "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]"}
        slurm |= {"SLURM_CPUS_ON_NODE": "2", "PATH": f"{commands}:{hosts[0].environment['PATH']}"}
        overrides = tiny_run(model(), rows, "cluster.device=cpu", f"run.dir={tmp_path}/run")
        result = hosts[0].run(ROOT / "scripts" / "slurm.sh", *overrides, **slurm)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Starting cpu workers, 2 node(s) x 1" in result.stdout
        assert (tmp_path / "run" / "model" / "model.safetensors").is_file()
        wait_for(lambda: all(len(host.processes()) == 1 for host in hosts), 90)
