"""Planning pools and each worker's place from the settings and the nodes' resources. Nothing here starts a process."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from engine.devices import Device
from engine.devices.world import Seat
from engine.registry import find_device, known_devices
from framework.errors import InputError
from framework.settings.schema import ClusterSettings
from workers.nodes import Node, this_node


class TooSmall(InputError):
    """The nodes do not have what was asked for. More may yet join."""

    def __init__(self, message: str, wanted: Sequence["Placement"]) -> None:
        """Record in `wanted` what to ask an autoscaler for.

        It has several plans while the name of the nodes' Ray resource is unknown.
        """
        super().__init__(message)
        self.wanted = wanted


@dataclass(frozen=True)
class PoolShape:
    name: str
    roles: tuple[str, ...]
    nodes: int
    devices_per_node: int
    label_selector: Mapping[str, str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.nodes * self.devices_per_node

    def __str__(self) -> str:
        labels = "".join(f" [{name}: {condition}]" for name, condition in self.label_selector.items())
        return f"{self.nodes} node(s){labels} x {self.devices_per_node} for {', '.join(self.roles)}"


@dataclass(frozen=True)
class Placement:
    device: Device
    resource: str | None  # the Ray resource of which each worker takes one unit, besides a CPU
    pools: tuple[PoolShape, ...]  # the actor's pool comes first, if there is one
    nodes: tuple[Node, ...]  # the nodes that may get workers

    @property
    def per_worker(self) -> dict[str, float]:
        return {"CPU": 1.0} | ({self.resource: 1.0} if self.resource else {})

    @property
    def placing_order(self) -> list[PoolShape]:
        """Return the pools with the fewest eligible nodes first, then the widest, so no other takes their nodes."""
        choices = {pool.name: sum(node.matches(pool.label_selector) for node in self.nodes) for pool in self.pools}
        return sorted(self.pools, key=lambda pool: (choices[pool.name], -pool.devices_per_node))

    def bundles(self, pool: PoolShape) -> list[dict[str, float]]:
        """Return one bundle per node, since Ray's strategies can't guarantee an even spread of one-device bundles."""
        return [{name: amount * pool.devices_per_node for name, amount in self.per_worker.items()}] * pool.nodes

    def seats(self, node_ids: Mapping[str, Sequence[str]], hybrid: bool) -> dict[str, list[Seat]]:
        """Return each pool's seats by rank, given the node that each of its bundles is on."""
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


def plan_here(cluster: ClusterSettings, roles: Collection[str]) -> Placement:
    """Plan a run on this machine. Its private Ray instance declares only the resources that the plan needs."""
    device, node = find_device(cluster.device), this_node(known_devices())
    found = device.count()
    pools = pool_shapes(cluster, roles, device, 1 if cluster.launcher == "inline" else max(found, 1))
    if (nodes := max(pool.nodes for pool in pools)) > 1:
        raise InputError(
            f"Asked for {nodes} nodes, which needs a Ray cluster: submit a Ray job, or set cluster.address."
        )
    for key in cluster.label_selectors:
        raise InputError(f"{key} chooses among the nodes of a Ray cluster: submit a Ray job, or set cluster.address.")
    workers = sum(pool.size for pool in pools)
    if device.ray_resources and workers > found:
        why = None if found else device.why_absent()
        raise InputError(
            f"cluster.device={device.name}: asked for {workers}, and torch finds {found} on this machine. "
            + (why or "Check cluster.devices_per_node, and that torch was built for this device.")
        )
    plan = Placement(device, next(iter(device.ray_resources), None), pools, ())
    return replace(plan, nodes=(replace(node, resources=dict.fromkeys(plan.per_worker, workers)),))


def plan_on(
    nodes: Sequence[Node], cluster: ClusterSettings, roles: Collection[str], *, may_grow: bool = False
) -> Placement:
    """Plan from the total resources of a cluster's nodes. Ray decides later whether they are free.

    `may_grow` says that the cluster has an autoscaler, so its present nodes don't show whether it has accelerators.
    """
    found = "".join(f"\n  {node}" for node in nodes)
    first_pool = pool_shapes(cluster, roles, find_device("cpu"), 1)[0]  # the actor's pool, if there is an actor
    for_actor = [node for node in nodes if node.matches(first_pool.label_selector)]
    device = find_device(cluster.device) if cluster.device != "auto" else _preferred_device(for_actor, found)
    if device is None and may_grow:
        raise TooSmall(
            "No node has an accelerator yet, and the cluster has an autoscaler. To train on its CPUs, set "
            f"cluster.device=cpu. Found:{found}",
            _first_nodes(known_devices(), cluster, roles),
        )
    device = device or _preferred_device(nodes, found) or find_device("cpu")
    able = [node for node in nodes if can_work(node, device)]
    for_actor = [node for node in for_actor if node in able]
    resource = next((name for name in device.ray_resources if any(n.resources.get(name) for n in for_actor)), None)
    if device.ray_resources and resource is None:
        group = "cluster" if first_pool.name == "main" else f"cluster.pools.{first_pool.name}"
        which = f" that matches {group}.label_selector" if first_pool.label_selector else ""
        raise TooSmall(
            f"Asked for {device.name}, and no node{which} both declares {' or '.join(device.ray_resources)} and has a "
            f"torch that finds the device. Start the nodes with scripts/start_node.py. Found:{found}",
            _first_nodes([device], cluster, roles),
        )
    for node in able:
        if resource and node.resources.get(resource, 0) > node.devices[device.name]:
            raise InputError(f"A node declares more than it has. Start it with scripts/start_node.py.\n  {node}")

    devices = sorted((int(node.resources.get(resource or "", 0)) for node in for_actor), reverse=True)
    all_of_a_node = min(filter(None, devices[: cluster.nodes]), default=1)
    plan = Placement(device, resource, pool_shapes(cluster, roles, device, all_of_a_node), tuple(able))
    if not _has_room(plan):
        raise TooSmall(f"Asked for {plan}, each with 1 {' and 1 '.join(plan.per_worker)}. Found:{found}", [plan])
    return plan


def can_work(node: Node, device: Device) -> bool:
    return not node.failure and bool(node.devices.get(device.name) or not device.ray_resources)


def _has_room(plan: Placement) -> bool:
    room = [min(int(node.resources.get(name, 0)) for name in plan.per_worker) for node in plan.nodes]
    for pool in plan.placing_order:
        matching = [index for index, node in enumerate(plan.nodes) if node.matches(pool.label_selector)]
        chosen = sorted(matching, key=lambda index: -room[index])[: pool.nodes]
        if len(chosen) < pool.nodes or room[chosen[-1]] < pool.devices_per_node:
            return False
        for index in chosen:
            room[index] -= pool.devices_per_node
    return True


def _first_nodes(devices: Sequence[Device], cluster: ClusterSettings, roles: Collection[str]) -> list[Placement]:
    """Return a plan for each Ray resource name of these devices. A node that has yet to join counts as one device."""
    by_resource = {resource: device for device in devices for resource in device.ray_resources}
    return [Placement(device, name, pool_shapes(cluster, roles, device, 1), ()) for name, device in by_resource.items()]


def _preferred_device(nodes: Sequence[Node], found: str) -> Device | None:
    """Return the most preferred accelerator that the nodes have, or None if there is no sign of one.

    Accelerators that are declared but unusable are an error, so that a faulty set-up can't end up on the CPU.
    """
    for device in known_devices():
        if any(node.devices.get(device.name) for node in nodes):
            return device
    if any(node.resources.get(name) for node in nodes for kind in known_devices() for name in kind.ray_resources):
        raise InputError(
            "The nodes declare accelerators, and none can be used. Each node needs Windlass, the driver and the build "
            f"of torch for its devices; or set cluster.device=cpu. Found:{found}"
        )
    return None


def pool_shapes(
    cluster: ClusterSettings, roles: Collection[str], device: Device, all_of_a_node: int
) -> tuple[PoolShape, ...]:
    """Return the shape of each pool, leaving out any pool whose roles the run does not need."""
    others = [
        PoolShape(name, wanted, pool.nodes, pool.devices_per_node, pool.label_selector)
        for name, pool in cluster.pools.items()
        if (wanted := tuple(role for role in roles if role in pool.roles))
    ]
    rest = tuple(role for role in roles if not any(role in pool.roles for pool in others))
    per_node = cluster.devices_per_node or (all_of_a_node if device.ray_resources else 1)
    main = PoolShape("main", rest, cluster.nodes, per_node, cluster.label_selector)
    return (main, *others) if rest or not others else tuple(others)
