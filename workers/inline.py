"""The inline launcher: one worker in the driver's own process."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any, TypeVar

from engine.devices import loopback_environment
from engine.devices.world import Seat
from engine.progress import count_compiling_as_slow, slow_work
from framework.agents.hosts import ProcessHosts
from framework.agents.interface import Hosts
from framework.settings.schema import ClusterSettings
from workers.nodes import Node
from workers.placement import Placement
from workers.pool import Leg, Pool, environment, is_slow
from workers.process.bootstrap import WorkerProcess

T = TypeVar("T")


class InlinePool:
    size = devices_per_node = 1

    def __init__(self, plan: Placement, cluster: ClusterSettings, stack: ExitStack) -> None:
        self.device = plan.device
        defaults = {**plan.device.environment, **loopback_environment()}
        stack.enter_context(environment({name: os.environ.get(name, value) for name, value in defaults.items()}))
        host = stack.enter_context(closing(WorkerProcess(Seat(plan.device), cluster)))
        self.seated = [host.take_device({}, None)]
        host.join()
        count_compiling_as_slow()
        assert host.worker is not None
        self.worker = host.worker
        self._sent: deque[Callable[[], Any]] = deque()

    def map(
        self,
        method: Callable[..., T],
        arguments: Iterable[tuple[Any, ...]],
        *,
        role: str | None = None,
        timeout_s: float | None = None,
    ) -> list[T]:
        with slow_work() if is_slow(method) else nullcontext():
            return [method(self.worker.part(role), *own) for own in arguments]

    def send(self, rank: int, method: Callable[..., Any], arguments: tuple[Any, ...], *, role: str) -> None:
        """Defer the call until `receive`, since the driver and the worker share one thread."""
        self._sent.append(partial(method, self.worker.part(role), *arguments))

    def receive(self) -> tuple[int, Any]:
        return 0, self._sent.popleft()()

    def abandon(self) -> None:
        """Do nothing, because no other thread can be waiting."""

    def relay(self, legs: Iterable[Leg], target: Any) -> None:
        for leg in legs:
            leg.finish([leg.receive(target.worker, leg.send(self.worker))])


class InlineSite:
    def __init__(self, plan: Placement, cluster: ClusterSettings, stack: ExitStack) -> None:
        self._plan, self._cluster, self._stack = plan, cluster, stack

    def nodes(self) -> list[Node]:
        return list(self._plan.nodes)

    def plan(self, may_shrink: bool = False) -> Placement:
        return self._plan

    def start(self, plan: Placement) -> dict[str, Pool]:
        return {plan.pools[0].name: InlinePool(plan, self._cluster, self._stack)}

    def spread_hosts(self, hosts: ProcessHosts) -> Hosts:
        return hosts
