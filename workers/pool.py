"""A pool is one worker per device, called like one object. A site is where a launcher can start pools."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from engine.devices import Device
from framework.agents.hosts import ProcessHosts
from framework.agents.interface import Hosts
from workers.nodes import Node
from workers.placement import Placement
from workers.process.bootstrap import Seated
from workers.process.model_worker import ModelWorker
from workers.process.sampler_worker import SamplerWorker
from workers.process.worker import Worker

T = TypeVar("T")


class Leg(NamedTuple):
    """One part of a transfer between pools."""

    send: Callable[..., Any]  # takes a worker
    receive: Callable[..., Any]  # takes a worker of the other pool, and then the result of each rank's `send`
    finish: Callable[[list[Any]], None] = lambda results: None  # runs in the driver, on the results of `receive`


class Pool(Protocol):
    device: Device
    size: int
    devices_per_node: int
    seated: list[Seated]  # by rank

    def map(
        self,
        method: Callable[..., T],
        arguments: Iterable[tuple[Any, ...]],
        *,
        role: str | None = None,
        timeout_s: float | None = None,
    ) -> list[T]:
        """Call a method of a role's part of the worker, or of the worker itself, on all ranks at once.

        Each rank's arguments are sent before the next rank's are taken from the iterable. The first error is raised.
        """

    def send(self, rank: int, method: Callable[..., Any], arguments: tuple[Any, ...], *, role: str) -> None:
        """Start a call on one rank, without waiting for it."""

    def receive(self) -> tuple[int, Any]:
        """Wait for the first of the calls that `send` started to end, and return its rank and its result."""

    def abandon(self) -> None:
        """Interrupt another thread's wait for this pool. The pool cannot be used afterwards."""

    def relay(self, legs: Iterable[Leg], target: Any) -> None:
        """Run each leg's `send` on all ranks, and then its `receive` on all of `target`'s.

        At most BUCKETS_IN_FLIGHT legs are unfinished at a time, counting the last that was taken from `legs`.
        """


class Site(Protocol):
    def nodes(self) -> list[Node]: ...

    def plan(self, may_shrink: bool = False) -> Placement:
        """Wait a limited time for enough nodes, and plan on them. With `may_shrink`, settle for `cluster.min_nodes`."""

    def start(self, plan: Placement) -> dict[str, Pool]:
        """Start the pools and return them by name. They last as long as the site."""

    def spread_hosts(self, hosts: ProcessHosts) -> Hosts:
        """Return hosts that run the same code on every node of the started pools. They last as long as the site."""


def is_slow(method: Callable[..., Any]) -> bool:
    """Return whether a call may go for minutes without a pass, decoding round or weight, as loading and saving do."""
    return method not in (ModelWorker.infer, ModelWorker.update, SamplerWorker.advance, Worker.load_sampler_from)


def broadcast(
    pool: Pool, method: Callable[..., T], *arguments: Any, role: str | None = None, timeout_s: float | None = None
) -> list[T]:
    """Call a method on all ranks with the same arguments."""
    return pool.map(method, [arguments] * pool.size, role=role, timeout_s=timeout_s)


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
