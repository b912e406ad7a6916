"""The inline launcher: one worker in the driver's own process."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any, TypeVar

from engine.devices import loopback_environment
from engine.devices.world import Seat
from engine.progress import count_compiling_as_slow, slow_work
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
        self.worker = host.worker

    def map(
        self, method: Callable[..., T], arguments: Iterable[tuple[Any, ...]], timeout_s: float | None = None
    ) -> list[T]:
        with slow_work() if is_slow(method) else nullcontext():
            return [method(self.worker, *own) for own in arguments]

    def stream(
        self, method: Callable[..., Iterator[T]], arguments: Sequence[tuple[Any, ...]]
    ) -> Iterator[tuple[int, T]]:
        return ((0, item) for item in method(self.worker, *arguments[0]))

    def abandon(self) -> None:
        """It has one thread."""

    def interrupt_sampling(self) -> None:
        """Whatever stopped the driver has stopped its sampling too."""

    def relay(self, legs: Iterable[Leg], target: Any) -> None:
        for send, receive in legs:
            receive(target.worker, send(self.worker))


class InlineSite:
    def __init__(self, plan: Placement, cluster: ClusterSettings, stack: ExitStack) -> None:
        self._plan, self._cluster, self._stack = plan, cluster, stack

    def nodes(self) -> list[Node]:
        return list(self._plan.nodes)

    def plan(self, may_shrink: bool = False) -> Placement:
        return self._plan

    def start(self, plan: Placement) -> dict[str, Pool]:
        return {plan.pools[0].name: InlinePool(plan, self._cluster, self._stack)}
