"""A pool is one worker per device, called like one object. A site is where a launcher can start pools."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from engine.devices import Device
from workers.nodes import Node
from workers.placement import Placement
from workers.process.bootstrap import Seated
from workers.process.worker import Worker

T = TypeVar("T")


class Leg(NamedTuple):
    """One part of a transfer between pools. Both functions take a worker first."""

    send: Callable[..., Any]
    receive: Callable[..., None]


class Pool(Protocol):
    device: Device
    size: int
    devices_per_node: int
    seated: list[Seated]  # by rank

    def map(
        self, method: Callable[..., T], arguments: Iterable[tuple[Any, ...]], timeout_s: float | None = None
    ) -> list[T]:
        """Run `method(worker, *own)` on all ranks at once, each with its own arguments. The first error is raised.

        A rank's arguments are sent before the next one's are asked for.
        """

    def stream(
        self, method: Callable[..., Iterator[T]], arguments: Sequence[tuple[Any, ...]]
    ) -> Iterator[tuple[int, T]]:
        """Like `map` for a method that yields. Each item comes with its rank, as soon as it is there."""

    def abandon(self) -> None:
        """End another thread's wait for this pool, which is of no use afterwards."""

    def interrupt_sampling(self) -> None:
        """Make the workers give up sampling, now and from here on."""

    def relay(self, legs: Iterable[Leg], target: Any) -> None:
        """Run each leg's `send` on all ranks, and its `receive` on all of `target` with what rank 0 returned."""


class Site(Protocol):
    def nodes(self) -> list[Node]: ...

    def plan(self, may_shrink: bool = False) -> Placement:
        """Waits, for a bounded time, until there are nodes enough. Then it may settle for `cluster.min_nodes`."""

    def start(self, plan: Placement) -> dict[str, Pool]:
        """The pools by name. They last as long as the site."""


def is_slow(method: Callable[..., Any]) -> bool:
    """Return whether a call may go for minutes without a pass, decoding round or weight, as loading and saving do."""
    return method not in (Worker.measured, Worker.generate, Worker.load_sampler_from)


def broadcast(pool: Pool, method: Callable[..., T], *arguments: Any, timeout_s: float | None = None) -> list[T]:
    return pool.map(method, [arguments] * pool.size, timeout_s)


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
