"""A cluster that scales from zero, with Ray's own autoscaler. Its fake provider starts the nodes as processes."""

import json
import sys
from contextlib import contextmanager

import pytest
from harness import wait_for
from hosts import HEAD, network

pytestmark = pytest.mark.slow
ADDRESS = f"{HEAD}:6379"
HEAD_ID = "f" * 51 + "0" * 5  # as the fake provider expects
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
# It prints what it gets at each stage, and the placement groups that it has not given back.
DRIVER = """
import json, sys, ray, stand_in
from trainer.startup.compose import compose
from workers.launch import open_site

def groups():
    return sorted(group["state"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED")

with open_site(compose(sys.argv[1:], "doctor").cluster, ["actor"]) as site:
    plan = site.plan()
    found = {"plan": str(plan), "after the wait": groups()}
    if plan.pools[0].label_selector:
        ray.get(ray.util.placement_group([{"xpu": 2}]).ready())  # as if another job took the only node's devices
        found["on"] = [node["Labels"]["kind"] for node in site.start(plan)["main"].nodes]
    print(json.dumps(found | {"nodes": sorted(node.labels.get("kind", "head") for node in site.nodes())}))
"""


@contextmanager
def head_with(folder, version, node_types):
    """Yield a head with two CPUs. An autoscaler runs beside it, as under KubeRay, unless `node_types` is None."""
    with network(folder, ["head"]) as (head,):
        head.environment |= {"RAY_enable_autoscaler_v2": str(int(version == 2)), "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        options = ["--head", "--num-cpus=2", "--include-dashboard=false", "--object-store-memory=100000000"]
        options += [f"--node-ip-address={HEAD}", "--disable-usage-stats", *["--no-monitor"] * bool(node_types)]
        ids = {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID, "RAY_CLOUD_INSTANCE_ID": HEAD_ID}
        ids["RAY_NODE_TYPE_NAME"] = "ray.head.default"
        head.start("ray", "start", "--block", *options, log=(log := folder / "head.log"), **ids)
        wait_for(lambda: "Ray runtime started" in log.read_text())
        if node_types:
            (folder / "autoscaler.json").write_text(json.dumps(autoscaler_config(node_types)))
            module = f"ray.autoscaler.{'v2' if version == 2 else '_private'}.monitor"
            options = [f"--gcs-address={ADDRESS}", f"--autoscaling-config={folder}/autoscaler.json"]
            options += [f"--logs-dir={folder}", "--logging-rotate-bytes=0", "--logging-rotate-backup-count=0"]
            variables = {"RAY_FAKE_CLUSTER": "1", "STAND_IN_DEVICES": "xpu:2"}
            head.start(sys.executable, "-m", module, *options, log=folder / "autoscaler.log", **variables)
        yield head


def autoscaler_config(kinds):
    resources = {"CPU": 2, "xpu": 2, "object_store_memory": 100000000}
    types = {kind: {"resources": resources, "labels": {"kind": kind}, "max_workers": 2} for kind in kinds}
    types["ray.head.default"] = {"resources": {"CPU": 2}, "max_workers": 0}
    # As an external provider, because Ray's wheel lacks the file with this one's defaults.
    provider = {"type": "external", "module": PROVIDER}
    provider |= {"gcs_address": ADDRESS, "head_node_id": HEAD_ID, "launch_multiple": True}
    provider |= dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True)
    commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    return {
        "cluster_name": "test",
        "provider": provider,
        "available_node_types": {name: entry | {"node_config": {}, "min_workers": 0} for name, entry in types.items()},
        "head_node_type": "ray.head.default",
        "max_workers": 4,
        "idle_timeout_minutes": 10,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    } | {f"{name}_commands": [] for name in commands}


def drive(head, *overrides):
    overrides = [f"cluster.address={ADDRESS}", "cluster.start_timeout_s=150", *overrides]
    result = head.run(sys.executable, "-c", DRIVER, *overrides)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(next(line for line in result.stdout.splitlines() if line.startswith("{"))), result.stderr


@pytest.mark.thorough
def test_a_run_gets_the_kind_of_node_that_it_names_and_a_new_one_if_that_is_busy(tmp_path):
    with head_with(tmp_path, 2, ["a", "b", "c"]) as head:
        found, _ = drive(head, "cluster.label_selector.kind=b", "cluster.devices_per_node=1")
    plan = "xpu workers, 1 node(s) [kind: b] x 1 for actor"
    assert found == {"plan": plan, "after the wait": [], "on": ["b"], "nodes": ["b", "b", "head"]}


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.thorough), 2])
def test_the_defaults_take_a_whole_new_node_and_not_the_heads_cpus(tmp_path, version):
    with head_with(tmp_path, version, ["a"]) as head:
        found, _ = drive(head)
    plan = "xpu workers, 1 node(s) x 2 for actor"
    assert found == {"plan": plan, "after the wait": [], "nodes": ["a", "head"]}


@pytest.mark.thorough
@pytest.mark.parametrize("version", [1, 2])
def test_a_fixed_cluster_without_accelerators_uses_its_cpus_and_says_so(tmp_path, version):
    with head_with(tmp_path, version, None) as head:
        found, log = drive(head)
    assert found["plan"] == "cpu workers, 1 node(s) x 1 for actor" and "so the run uses CPUs" in log
