"""A real Ray cluster with token authentication, whose nodes declare `xpu`, and jobs submitted to it."""

import json
import shutil

import jobs
import pytest
from hosts import HEAD
from jobs import PLUGIN, TRAINER, Job

pytestmark = pytest.mark.slow
KIND = "xpu"
SEPARATE = ["cluster.devices_per_node=1", "cluster.pools.a.roles=[rollout,reward]", "cluster.pools.b.roles=critic"]


@pytest.mark.parametrize(
    "layout",
    [[], *(pytest.param(layout, marks=pytest.mark.thorough) for layout in (["cluster.sharding=hybrid"], SEPARATE))],
    ids=["full", "hybrid", "three pools"],
)
def test_ppo_on_two_nodes_equals_one_process(cluster, layout, ppo, tmp_path):
    jobs.check_ppo_on_two_nodes_equals_one_process(cluster, layout, ppo, tmp_path)


@pytest.mark.thorough
def test_two_jobs_on_a_node_get_different_devices_and_stop_leaves_nothing(cluster, ppo, tmp_path):
    jobs.check_two_jobs_on_a_node_get_different_devices_and_stop_leaves_nothing(cluster, ppo, tmp_path)


def doctor(cluster, tmp_path, *overrides, **variables):
    arguments = ["doctor", "--json", PLUGIN, f"cluster.address={HEAD}:6379", "cluster.nodes=2", *overrides]
    environment = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": variables}})}
    result = cluster.head.run(*TRAINER, *arguments, cwd=tmp_path, **environment)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report["checks"], {check["name"]: check for check in report["checks"] if not check["ok"]}


@pytest.mark.thorough
def test_doctor_passes_a_sound_cluster(cluster, tmp_path):
    checks, failed = doctor(cluster, tmp_path, "cluster.sharding=hybrid")
    assert failed == {}
    names = ["run directory", "collectives", "attention", "attention memory", "sampling", "update"]
    names += ["matmul rate", "collective bandwidth"]
    assert [check["name"] for check in checks] == ["driver", "sandbox", "node", "node", "node", "workers", *names]
    assert [check["data"]["devices"] for check in checks[2:5]] == [{}, {"xpu": 2}, {"xpu": 2}]
    assert checks[3]["data"]["resources"] == {"CPU": 4, "xpu": 2}


def test_doctor_finds_wrong_sums_and_a_directory_that_is_not_shared(cluster, tmp_path):
    overrides = ["cluster.devices_per_node=1", f"run.dir={cluster.local}/run"]
    _, failed = doctor(cluster, tmp_path, *overrides, STAND_IN_FAULT="wrong-sums")
    assert list(failed) == ["run directory", "collectives", "update"]
    assert "not shared with node1, node2" in failed["run directory"]["detail"]
    assert "all-reduce gave 7.5 for 15" in failed["collectives"]["detail"]
    assert "collective library" in failed["collectives"]["fix"]


@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        (["cluster.nodes=3"], ["3 node(s) x 2", "node2 (10.77.0.3) declares 4 CPU, 2 xpu", "start_timeout_s=2"]),
        (["run.dir=outputs/run"], ["working directory", "absolute path"]),
    ],
    ids=["too small", "run directory that Ray deletes"],
)
def test_a_request_that_cannot_be_met(cluster, ppo, tmp_path, overrides, phrases):
    Job(cluster, tmp_path, [*ppo, "cluster.start_timeout_s=2", *overrides]).assert_refused(*phrases)


@pytest.mark.thorough
def test_a_rank_that_never_joins_is_named(cluster, ppo, tmp_path):
    overrides = ["cluster.nodes=2", "cluster.devices_per_node=1", "cluster.start_timeout_s=15"]
    job = Job(cluster, tmp_path, [*ppo, *overrides], STAND_IN_FAULT="hang:node2")
    job.assert_refused("Asked 2 worker(s)", "on node2 (10.77.0.3)")


@pytest.mark.thorough
def test_what_only_the_driver_has(cluster, ppo, model, tmp_path):
    """Rows and reward code stay with the driver. A model gets there in the working directory, or is named."""
    cluster.head.shell(f"cp -r {tmp_path}/work/* {cluster.local}; cp -r {model()} {cluster.local}/model")
    ppo += ["cluster.devices_per_node=1", "run.steps=1", f"data.train_files={cluster.local}/rows.jsonl"]
    ppo.append(f"reward.function={cluster.local}/user_rewards.py:varied")
    Job(cluster, tmp_path, [*ppo, f"model.path={cluster.local}/model"]).assert_refused("model.path=", "on node node")
    shutil.copytree(model(), tmp_path / "work" / "model")
    job = Job(cluster, tmp_path, [*ppo, "model.path=model"])
    assert job.status == 0, job.output


def test_a_file_in_the_working_directory_that_hides_a_package_is_named(cluster, ppo, tmp_path):
    (tmp_path / "work" / "engine.py").touch()
    Job(cluster, tmp_path, ppo).assert_refused("engine.py hides")


@pytest.mark.parametrize(
    ("address", "variables", "phrase"),
    [
        pytest.param("10.77.0.2:6379", {}, "no answer within 2 s", marks=pytest.mark.thorough),
        pytest.param(f"{HEAD}:8265", {}, "not Ray's head", marks=pytest.mark.thorough),
        pytest.param(f"http://{HEAD}:8265", {}, "ray job submit", marks=pytest.mark.thorough),
        (f"{HEAD}:6379", {"RAY_AUTH_TOKEN": "wrong"}, "token"),
    ],
    ids=["nothing there", "dashboard's port", "job server's address", "wrong token"],
)
def test_an_address_that_cannot_be_joined(cluster, ppo, tmp_path, address, variables, phrase):
    overrides = [*ppo, f"cluster.address='{address}'", "cluster.start_timeout_s=2"]
    result = cluster.head.run(*TRAINER, *overrides, cwd=tmp_path / "work", **variables)
    assert result.returncode == 2 and phrase in result.stderr and "Traceback" not in result.stderr, result.stderr
