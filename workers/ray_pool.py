"""A pool as a Ray placement group: one bundle and one process per device."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from engine.devices import Device
from framework.errors import InputError, RunError, brief
from workers.pool import PoolShape, broadcast
from workers.ray_cluster import ray_session
from workers.worker import Seat, Worker

T = TypeVar("T")


class _Host:
    """The Ray actor around a worker."""

    def __init__(self) -> None:
        self._worker = Worker()

    def run(self, method: Callable[..., T], *arguments: Any) -> T:
        return method(self._worker, *arguments)


def _whereabouts(worker: Worker, device: Device) -> tuple[str, str, int | None]:
    """The node's id and address, and the index of the device that Ray assigned, if it assigns this kind."""
    import ray

    context = ray.get_runtime_context()
    assigned = context.get_accelerator_ids().get(device.ray_resource or "")
    index = None
    if assigned:
        shown = os.environ.get(device.visibility_variable or "")
        index = shown.split(",").index(assigned[0]) if shown else int(assigned[0])
    return context.get_node_id(), ray.util.get_node_ip_address(), index


class RayPool:
    def __init__(self, shape: PoolShape, start_timeout_s: float, scratch: Path) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self.device, self.size = shape.device, shape.size
        resource = shape.device.ray_resource
        bundle = {"CPU": 1.0} | ({resource: 1.0} if resource else {})
        group = ray.util.placement_group([bundle] * self.size, strategy="STRICT_PACK" if shape.nodes == 1 else "PACK")
        if not group.wait(start_timeout_s):
            found = [{name: node["Resources"].get(name, 0) for name in bundle} for node in ray.nodes() if node["Alive"]]
            raise InputError(
                f"Asked Ray for {shape.nodes} node(s) with {shape.devices_per_node} x {bundle} each, and they were not "
                f"free within cluster.start_timeout_s={start_timeout_s:g}. Its nodes have {found}."
            )
        host: Any = ray.remote(_Host)
        self._hosts = [
            host.options(
                num_cpus=1,
                num_gpus=bundle.get("GPU", 0),
                resources={name: 1 for name in bundle if name not in ("CPU", "GPU")},
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index),
                runtime_env={"env_vars": shape.worker_environment()},
            ).remote()
            for index in range(self.size)
        ]
        # On one machine the ranks meet in a file, because torch's TCP store asks the name server about its clients.
        self._seat_workers(scratch / "store" if shape.address is None else None)

    def _seat_workers(self, store_file: Path | None) -> None:
        import ray

        # Bundles come in no order, and the ranks of a node have to be neighbours.
        found = zip(broadcast(self, _whereabouts, self.device), self._hosts, strict=True)
        places, hosts = zip(*sorted(found, key=lambda pair: (pair[0][0], pair[0][2] or 0)), strict=True)
        self._hosts = list(hosts)
        store = None
        if self.size > 1:
            store = store_file or ray.get(self._hosts[0].run.remote(Worker.open_store, places[0][1]))
        nodes = [node for node, _, _ in places]
        on_node = Counter(nodes)
        seats = []
        for rank, (node, _, index) in enumerate(places):
            local_rank = rank - nodes.index(node)
            index = local_rank if index is None else index
            seats.append((Seat(self.device, rank, self.size, local_rank, on_node[node], index, store),))
        self.map(Worker.join, seats)

    def map(self, method: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
        import ray

        calls = [host.run.remote(method, *own) for host, own in zip(self._hosts, arguments, strict=True)]
        results: dict[Any, T] = {}
        pending = calls
        while pending:  # in order of arrival: after one rank fails, the others may wait for it for ever
            (call,), pending = ray.wait(pending)
            try:
                results[call] = ray.get(call)
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, InputError | RunError):
                    raise error.cause from None
                raise
            except ray.exceptions.RayError as error:
                raise RunError(f"The worker of rank {calls.index(call)} was lost. {brief(error)}") from None
        return [results[call] for call in calls]


@contextmanager
def open_ray_pool(shape: PoolShape, start_timeout_s: float) -> Iterator[RayPool]:
    with ray_session(shape) as scratch:
        yield RayPool(shape, start_timeout_s, scratch)
