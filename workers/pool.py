"""A pool is one worker per device, called like one object. The launcher decides where the workers live."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from engine.devices import Device, loopback_environment
from engine.registry import find_device
from framework.errors import InputError
from framework.settings import ClusterSettings
from workers.worker import Seat, Worker

T = TypeVar("T")


class Pool(Protocol):
    device: Device
    size: int

    def map(self, method: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
        """Run `method(worker, *arguments[rank])` on all ranks at once. The first error is raised."""


def broadcast(pool: Pool, method: Callable[..., T], *arguments: Any) -> list[T]:
    return pool.map(method, [arguments] * pool.size)


@dataclass(frozen=True)
class PoolShape:
    device: Device
    nodes: int
    devices_per_node: int
    address: str | None  # None: on this machine

    @classmethod
    def of(cls, cluster: ClusterSettings) -> "PoolShape":
        """Settle what was left open, and refuse what this machine plainly can't give."""
        device = find_device(cluster.device)
        is_inline = cluster.launcher == "inline"
        address = None if is_inline else cluster.address or os.environ.get("RAY_ADDRESS")
        address = None if address == "local" else address  # Ray's word for a new one
        per_node = cluster.devices_per_node or (1 if is_inline else max(device.count(), 1))
        if address is None and cluster.nodes > 1:
            raise InputError(f"cluster.nodes={cluster.nodes} needs the cluster.address of a running Ray cluster.")
        if address is None and device.ray_resource and per_node > device.count():
            raise InputError(
                f"cluster.device={device.name}: asked for {per_node}, and torch finds {device.count()} on this "
                "machine. Check cluster.devices_per_node, and that torch was built for this device."
            )
        return cls(device, cluster.nodes, per_node, address)

    @property
    def size(self) -> int:
        return self.nodes * self.devices_per_node

    def worker_environment(self) -> dict[str, str]:
        ours = {**self.device.environment, **(loopback_environment() if self.address is None else {})}
        return {name: os.environ.get(name, value) for name, value in ours.items()}


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class InlinePool:
    """One worker in the driver's own process."""

    size = 1

    def __init__(self, device: Device) -> None:
        self.device = device
        self.worker = Worker()
        self.worker.join(Seat(device))

    def map(self, method: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
        return [method(self.worker, *arguments[0])]


@contextmanager
def open_pool(cluster: ClusterSettings) -> Iterator[Pool]:
    shape = PoolShape.of(cluster)
    if cluster.launcher == "ray":
        from workers.ray_pool import open_ray_pool  # the inline launcher never imports Ray

        with open_ray_pool(shape, cluster.start_timeout_s) as ray_pool:
            yield ray_pool
        return
    with environment(shape.worker_environment()):
        pool = InlinePool(shape.device)
        try:
            yield pool
        finally:
            pool.worker.world.close()
