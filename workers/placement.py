"""From what the settings ask and the nodes have, to pools and seats. Nothing here starts a process."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from engine.devices import Device
from engine.registry import find_device, known_devices
from engine.world import Seat
from framework.errors import InputError
from framework.settings import ClusterSettings
from workers.nodes import Node, this_node


class TooSmall(InputError):
    """The nodes do not have what was asked for. More may yet join."""


@dataclass(frozen=True)
class PoolShape:
    name: str
    roles: tuple[str, ...]
    nodes: int
    devices_per_node: int

    @property
    def size(self) -> int:
        return self.nodes * self.devices_per_node

    def __str__(self) -> str:
        return f"{self.nodes} node(s) x {self.devices_per_node} for {', '.join(self.roles)}"


@dataclass(frozen=True)
class Plan:
    device: Device
    resource: str | None  # of which each worker takes one unit, beside a CPU
    pools: tuple[PoolShape, ...]  # the actor's comes first
    nodes: tuple[Node, ...]  # those that may get workers

    @property
    def per_worker(self) -> dict[str, float]:
        return {"CPU": 1.0} | ({self.resource: 1.0} if self.resource else {})

    def bundles(self, pool: PoolShape) -> list[dict[str, float]]:
        """One per node: Ray's strategies can't promise equal numbers of one-device bundles on each."""
        return [{name: amount * pool.devices_per_node for name, amount in self.per_worker.items()}] * pool.nodes

    def seats(self, node_ids: Mapping[str, Sequence[str]], hybrid: bool) -> dict[str, list[Seat]]:
        """For each pool, by rank, given the node that each of its bundles is on."""
        workers: Counter[str] = Counter()
        for pool in self.pools:
            workers.update(dict.fromkeys(node_ids[pool.name], pool.devices_per_node))
        return {
            pool.name: [
                Seat(self.device, rank, pool.nodes, pool.devices_per_node, workers[node], hybrid)
                for rank, node in enumerate(node for node in node_ids[pool.name] for _ in range(pool.devices_per_node))
            ]
            for pool in self.pools
        }

    def __str__(self) -> str:
        return f"{self.device.name} workers, {' and '.join(map(str, self.pools))}"


def plan_here(cluster: ClusterSettings, roles: Collection[str]) -> Plan:
    """On this machine, which declares to a private Ray just what the plan takes."""
    device, node = find_device(cluster.device), this_node(known_devices())
    found = device.count()
    pools = pool_shapes(cluster, roles, device, 1 if cluster.launcher == "inline" else max(found, 1))
    if (nodes := max(pool.nodes for pool in pools)) > 1:
        raise InputError(
            f"Asked for {nodes} nodes, which needs a Ray cluster: submit a Ray job, or set cluster.address."
        )
    workers = sum(pool.size for pool in pools)
    if device.ray_resources and workers > found:
        raise InputError(
            f"cluster.device={device.name}: asked for {workers}, and torch finds {found} on this machine. "
            "Check cluster.devices_per_node, and that torch was built for this device."
        )
    plan = Plan(device, next(iter(device.ray_resources), None), pools, ())
    return replace(plan, nodes=(replace(node, resources=dict.fromkeys(plan.per_worker, workers)),))


def plan_on(nodes: Sequence[Node], cluster: ClusterSettings, roles: Collection[str]) -> Plan:
    """On a cluster, by what its nodes have in all. Whether that is free is for Ray to say."""
    found = "".join(f"\n  {node}" for node in nodes)
    device = _preferred_device(nodes, found) if cluster.device == "auto" else find_device(cluster.device)
    able = [node for node in nodes if not node.failure and (node.devices.get(device.name) or not device.ray_resources)]
    resource = next((name for name in device.ray_resources if any(node.resources.get(name) for node in able)), None)
    if device.ray_resources and resource is None:
        raise TooSmall(
            f"Asked for {device.name}, and no node both declares {' or '.join(device.ray_resources)} and has a torch "
            f"that finds the device. Start the nodes with scripts/start_node.py. Found:{found}"
        )
    for node in able:
        if resource and node.resources.get(resource, 0) > node.devices[device.name]:
            raise InputError(f"A node declares more than it has. Start it with scripts/start_node.py.\n  {node}")

    devices = sorted((int(node.resources.get(resource or "", 0)) for node in able), reverse=True)
    all_of_a_node = min(filter(None, devices[: cluster.nodes]), default=1)
    plan = Plan(device, resource, pool_shapes(cluster, roles, device, all_of_a_node), tuple(able))
    room = [min(int(node.resources.get(name, 0)) for name in plan.per_worker) for node in able]
    for pool in sorted(plan.pools, key=lambda pool: -pool.devices_per_node):
        room.sort(reverse=True)
        if len(room) < pool.nodes or room[pool.nodes - 1] < pool.devices_per_node:
            raise TooSmall(f"Asked for {plan}, each with 1 {' and 1 '.join(plan.per_worker)}. Found:{found}")
        room[: pool.nodes] = [slots - pool.devices_per_node for slots in room[: pool.nodes]]
    return plan


def _preferred_device(nodes: Sequence[Node], found: str) -> Device:
    """The CPU only if there is no sign of an accelerator, so that a faulty set-up can't train there unnoticed."""
    for device in known_devices():
        if any(node.devices.get(device.name) for node in nodes):
            return device
    if any(node.resources.get(name) for node in nodes for kind in known_devices() for name in kind.ray_resources):
        raise InputError(
            "The nodes declare accelerators, and none can be used. Each node needs Windlass, the driver and the build "
            f"of torch for its devices; or set cluster.device=cpu. Found:{found}"
        )
    return find_device("cpu")


def pool_shapes(
    cluster: ClusterSettings, roles: Collection[str], device: Device, all_of_a_node: int
) -> tuple[PoolShape, ...]:
    """A pool is left out if the run needs none of its roles."""
    others = [
        PoolShape(name, wanted, pool.nodes, pool.devices_per_node)
        for name, pool in cluster.pools.items()
        if (wanted := tuple(role for role in roles if role in pool.roles))
    ]
    rest = tuple(role for role in roles if not any(role in pool.roles for pool in others))
    per_node = cluster.devices_per_node or (all_of_a_node if device.ray_resources else 1)
    return (PoolShape("main", rest, cluster.nodes, per_node), *others)
