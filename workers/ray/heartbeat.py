"""The heartbeat that a busy worker sends to Ray's head, and how the driver uses it to find a worker that hangs."""

import json
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from engine.progress import Progress, StallClock, progress_so_far
from framework.errors import WorkerLost, brief
from framework.settings.schema import ClusterSettings
from workers.process.stacks import offer_stacks, read_stacks
from workers.ray import head as ray_head

log = logging.getLogger("windlass")

_STACKS_TIMEOUT_S = 30.0


class Target(NamedTuple):
    host: Any
    name: str  # for messages

    @property
    def key(self) -> str:
        return self.host._actor_id.hex()


class _Beat(NamedTuple):
    number: int
    progress: list[Any]
    node_id: str
    pid: int
    stacks_descriptor: int


def start_heartbeat(cluster: ClusterSettings) -> None:
    """Start a thread in a worker that reports its progress, whatever the worker is doing.

    A second thread for Ray's calls would do too, but Ray then moves all calls off the main thread, where glibc maps
    every large tensor afresh.
    """
    context = ray.get_runtime_context()
    key, place = str(context.get_actor_id()), (context.get_node_id(), os.getpid(), offer_stacks())

    def beat() -> None:
        for number in count():
            ray_head.put(key, json.dumps(_Beat(number, list(progress_so_far()), *place)))
            time.sleep(min(cluster.heartbeat_timeout_s / 8, cluster.stall_timeout_s / 8, 5))

    threading.Thread(target=beat, daemon=True).start()


class Watch:
    """A watch follows the heartbeats of the workers that take part in one call."""

    def __init__(self, targets: Iterable[Target], cluster: ClusterSettings, *, is_slow: bool) -> None:
        self._targets, self._is_slow = list(targets), is_slow
        self._timeout_s, self._clock = cluster.heartbeat_timeout_s, StallClock(cluster.stall_timeout_s)
        self._beats: dict[str, _Beat] = {}
        self._heard_at: dict[str, float] = {}

    def note_answer(self) -> None:
        self._clock.restart()

    def look(self, awaited: Iterable[Target]) -> None:
        """Log all stacks and raise WorkerLost if an awaited worker is silent, or if no worker makes progress."""
        found = ray_head.get([target.key for target in self._targets])
        if found is None:  # the workers cannot report either, and the head has a watch of its own
            self._clock.restart()
            self._heard_at.clear()
            return
        now = time.monotonic()
        for key, text in found.items():
            if (beat := _Beat(*json.loads(text))) != self._beats.get(key):
                self._beats[key], self._heard_at[key] = beat, now
        awaited = list(awaited)
        for target in awaited:
            if now - self._heard_at.setdefault(target.key, now) > self._timeout_s:
                self._lose(target.name, f"no heartbeat for cluster.heartbeat_timeout_s={self._timeout_s:g}")
        progress = [Progress(*beat.progress) for beat in self._beats.values()]
        if self._clock.is_stalled(progress, is_slow=self._is_slow):
            self._lose(awaited[0].name + ", or one that it waits for," * (len(awaited) > 1), str(self._clock))

    def _lose(self, name: str, reason: str) -> None:
        names = defaultdict(list)
        for target, stacks in zip(self._targets, self._stacks(), strict=True):
            names[stacks].append(target.name)
        for stacks, alike in names.items():
            log.warning("The stacks of %s:\n%s", "; ".join(alike), stacks)
        raise WorkerLost(f"The worker of {name} hangs: {reason}.")

    def _stacks(self) -> list[str]:
        """Fetch each worker's stacks through a task on its node, since a worker that hangs takes no call."""
        task: Any = ray.remote(num_cpus=0, max_retries=0)(read_stacks)
        calls = {
            key: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(beat.node_id, soft=False)).remote(
                beat.pid, beat.stacks_descriptor
            )
            for key, beat in self._beats.items()
        }
        texts, deadline = {}, time.monotonic() + _STACKS_TIMEOUT_S
        for key, call in calls.items():
            try:
                texts[key] = ray.get(call, timeout=max(deadline - time.monotonic(), 0.1))
            except ray.exceptions.RayError as error:
                texts[key] = f"Its node gave no answer. {brief(error)}"
        return [texts.get(target.key, "It never gave a heartbeat.") for target in self._targets]
