"""Plans for clusters that are only described, and sharding for ranks that are only pretended."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from harness import settings_of, spec_of

from engine.devices import CPU
from engine.devices import world as world_module
from engine.devices.world import Seat, World
from engine.model.networks import Policy
from engine.model.pretrained import Pretrained
from engine.training.sharding import fill, shard
from framework.errors import InputError
from workers.nodes import Node
from workers.placement import TooSmall, plan_here, plan_on

ROLES = ["actor", "critic", "reference", "reward", "rollout"]
HEAD = Node("head", resources={"CPU": 8}, id="head")


def nodes(count, devices, kind="xpu", resource="xpu", cpus=104):
    return [
        Node(f"{kind}{n}", {kind: devices}, {"CPU": cpus, resource: devices}, id=f"{kind}{n}") for n in range(count)
    ]


def plan(cluster_nodes, *overrides, roles=ROLES, may_grow=False):
    return plan_on([HEAD, *cluster_nodes], settings_of(*overrides).cluster, roles, may_grow=may_grow)


def labelled(label, cluster_nodes):
    return [replace(node, id=f"{label}{node.id}", labels={"ray.io/accelerator-type": label}) for node in cluster_nodes]


def test_an_evaluation_reserves_nothing_for_an_actor_that_it_lacks():
    overrides = ["cluster.nodes=4", "cluster.pools.sampling.roles=rollout", "cluster.label_selector={kind:absent}"]
    found = plan(nodes(1, 8), *overrides, roles=["rollout"])
    assert (found.device.name, [(pool.name, pool.roles) for pool in found.pools]) == (
        "xpu",
        [("sampling", ("rollout",))],
    )


@pytest.mark.parametrize(("kind", "resource"), [("xpu", "xpu"), ("xpu", "GPU"), ("cuda", "GPU"), ("npu", "NPU")])
def test_eight_nodes_of_twelve_devices(kind, resource):
    found = plan(nodes(8, 12, kind, resource), "cluster.nodes=8")
    (pool,) = found.pools
    assert (found.device.name, pool.size, pool.roles) == (kind, 96, tuple(ROLES))
    assert found.bundles(pool) == [{"CPU": 12, resource: 12}] * 8
    assert HEAD not in found.nodes
    seats = found.seats({"main": [node.id for node in reversed(found.nodes)]}, hybrid=True)["main"]
    assert [(seat.rank, seat.local_rank, seat.size, seat.workers_on_node) for seat in seats] == [
        (rank, rank % 12, 96, 12) for rank in range(96)
    ]


def test_pools_share_nodes_and_one_without_work_is_left_out():
    pools = "cluster.pools={a:{roles:rollout,nodes:2,devices_per_node:4},b:{roles:[critic,reward]}}"
    found = plan(nodes(8, 12), "cluster.nodes=8", "cluster.devices_per_node=8", pools, roles=["actor", "rollout"])
    assert [(pool.name, pool.roles, pool.size) for pool in found.pools] == [
        ("main", ("actor",), 64),
        ("a", ("rollout",), 8),
    ]
    seats = found.seats({"main": [f"xpu{n}" for n in range(8)], "a": ["xpu7", "xpu0"]}, hybrid=False)
    assert [seat.workers_on_node for seat in seats["main"][::8]] == [12, 8, 8, 8, 8, 8, 8, 12]
    assert [seat.local_rank for seat in seats["a"]] == [0, 1, 2, 3] * 2


def test_auto_asks_the_nodes():
    assert plan([]).device.name == "cpu"
    assert plan([*nodes(1, 4), *nodes(1, 2, "cuda", "GPU")]).device.name == "cuda"
    mixed = plan([*nodes(1, 4, "xpu", "GPU"), *nodes(1, 2, "cuda", "GPU")], "cluster.device=xpu")
    assert ([node.id for node in mixed.nodes], mixed.pools[0].size) == (["xpu0"], 4)


@pytest.mark.parametrize(
    ("cluster_nodes", "overrides", "wanted"),
    [
        ([], [], {"GPU": [1, 1], "xpu": [1, 1], "NPU": [1, 1]}),
        ([], ["cluster.device=xpu", "cluster.devices_per_node=6"], {"xpu": [6, 6], "GPU": [6, 6]}),
        (nodes(1, 8, "cuda", "GPU"), [], {"GPU": [8, 8]}),
        (nodes(1, 8, "cuda", "GPU"), ["cluster.pools.a.roles=rollout"], {"GPU": [8, 8, 1]}),
        (nodes(2, 8, "cuda", "GPU"), ["cluster.label_selector.zone=a"], {"GPU": [1, 1], "xpu": [1, 1], "NPU": [1, 1]}),
    ],
)
def test_what_an_autoscaler_is_asked_for(cluster_nodes, overrides, wanted):
    with pytest.raises(TooSmall) as refusal:
        plan(cluster_nodes, "cluster.nodes=2", *overrides, may_grow=True)
    assert wanted == {
        asked.resource: [bundle[asked.resource] for pool in asked.pools for bundle in asked.bundles(pool)]
        for asked in refusal.value.wanted
    }


def test_a_cluster_that_may_grow_trains_on_cpus_only_if_they_are_named():
    with pytest.raises(TooSmall, match=r"autoscaler.*cluster\.device=cpu"):
        plan([], may_grow=True)
    assert plan([], "cluster.device=cpu", may_grow=True).device.name == "cpu"


def test_pools_choose_their_nodes_by_label():
    mixed = [*labelled("H100", nodes(1, 8, "cuda", "GPU")), *labelled("L4", nodes(2, 2, "cuda", "GPU"))]
    small = "cluster.label_selector={ray.io/accelerator-type:L4}"
    large = (
        "cluster.pools.a={roles:rollout,devices_per_node:8,label_selector:{ray.io/accelerator-type:'in(H100,B200)'}}"
    )
    assert [(pool.name, pool.size) for pool in plan(mixed, small, large).placing_order] == [("a", 8), ("main", 2)]
    assert plan([*mixed, *labelled("L4", nodes(1, 4))][::3], small).device.name == "xpu"
    with pytest.raises(TooSmall, match=r"3 node\(s\) \[ray.io/accelerator-type: L4\] x 2"):
        plan(mixed, small, "cluster.nodes=3")
    with pytest.raises(TooSmall, match=r"no node that matches cluster\.label_selector"):
        plan(mixed[:1], small)
    conditions = ["L4", "!L4", "in(A10, L4)", "!in(A10,L4)", "L40"]
    for node, expected in [(mixed[1], ["L4", "in(A10, L4)"]), (HEAD, ["!L4", "!in(A10,L4)"])]:
        assert [text for text in conditions if node.matches({"ray.io/accelerator-type": text})] == expected


@pytest.mark.parametrize(
    ("cluster_nodes", "overrides", "error", "message"),
    [
        (nodes(7, 12), ["cluster.nodes=8"], TooSmall, r"8 node\(s\) x 12.*xpu6 \(127.0.0.1\) declares 104 CPU, 12 xpu"),
        (nodes(8, 6), ["cluster.nodes=4", "cluster.devices_per_node=12"], TooSmall, "6 xpu"),
        (nodes(1, 12, cpus=8), [], TooSmall, "1 CPU and 1 xpu.*8 CPU"),
        (nodes(1, 2), ["cluster.pools.a.roles=critic"], TooSmall, "x 2 for actor.*x 1 for critic"),
        ([Node("a", {"xpu": 2}, {"CPU": 4})], [], TooSmall, "start_node.py"),
        ([Node("a", {}, {"CPU": 4, "xpu": 2})], [], InputError, "none can be used"),
        ([Node("a", {"xpu": 1}, {"CPU": 4, "xpu": 2})], [], InputError, "declares more than it has"),
        ([Node("a", failure="No module named 'workers'")], ["cluster.nodes=2"], TooSmall, "No module named"),
    ],
)
def test_what_cannot_be_placed_says_what_was_asked_and_found(cluster_nodes, overrides, error, message):
    with pytest.raises(error, match=f"(?s){message}"):
        plan(cluster_nodes, *overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.nodes=2"], "needs a Ray cluster"),
        (["cluster.label_selector.zone=a"], "chooses among the nodes of a Ray cluster"),
        (["cluster.device=npu", "cluster.devices_per_node=99"], "asked for 99"),
    ],
)
def test_what_this_machine_cannot_give(overrides, message):
    with pytest.raises(InputError, match=message):
        plan_here(settings_of(*overrides).cluster, ROLES)


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.slow
def test_sharding_over_eight_nodes_of_twelve_devices(model, monkeypatch, hybrid):
    """This process plays each rank in turn, in torch's fake process group."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr(world_module, "HOST_BACKEND", "fake")
    pretrained, pieces = Pretrained(spec_of(model("qwen3")).source), []
    for rank in range(96):
        world = World(
            Seat(replace(CPU, process_group="fake"), rank, 8, 12, 12, hybrid), torch.device("cpu"), FakeStore()
        )
        try:
            groups = [dist.get_process_group_ranks(group) for group in world.mesh.get_all_groups()]
            node = list(range(rank // 12 * 12, rank // 12 * 12 + 12))
            assert groups == ([list(range(rank % 12, 96, 12)), node] if hybrid else [list(range(96))])
            network = Policy(pretrained, torch.float32, temperature=1.0, chunk_logits=1)
            shard(network, world, torch.float32, torch.float32, trainable=True, checkpointing=False)
            fill(network, network.initial_weights(pretrained.stored), world)
            pieces.append({name: p.to_local().detach() for name, p in network.model.named_parameters()})
        finally:
            dist.destroy_process_group()
    copies = [pieces[first : first + 12] for first in range(0, 96, 12)] if hybrid else [pieces]
    for name, whole in pretrained.stored.named_parameters():
        assert all(torch.equal(torch.cat([piece[name] for piece in copy]), whole) for copy in copies), name
