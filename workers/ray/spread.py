"""The user's tools, environments and programs on several nodes. An actor on each node has that node's processes."""

import asyncio
import itertools
import threading
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from framework.agents.host.wire import Request
from framework.agents.hosts import load_failure
from framework.agents.interface import EpisodeBroken
from framework.agents.processes import IMPORT_TIMEOUT_S, LocalProcesses, Setup, Worker
from framework.errors import InputError, RunError, WorkerLost, brief
from framework.settings.schema import ClusterSettings

_CLOSE_TIMEOUT_S = 10.0


class _NodeProcesses:
    """The actor on one node. The driver gives each use of a process a number, and waits for each of its requests."""

    def __init__(self) -> None:
        self._processes: LocalProcesses | None = None
        self._workers: dict[int, Worker] = {}
        self._running: dict[int, asyncio.Task[Any] | None] = {}
        self._released_early: set[int] = set()  # Ray may start an async actor's calls in any order

    async def load(self, setup: Setup) -> str | None:
        """Import the user's code, and return why that failed, or None."""
        try:
            self._processes = LocalProcesses(setup)
            await asyncio.to_thread(self._processes.describe)
        except (EpisodeBroken, InputError) as error:
            return str(error)
        return None

    async def ask(self, number: int, *, for_episode: bool, request: Request, timeout_s: float | None) -> Any:
        """Return `(True, result)` or `(False, cause)`. Ray would log an exception, with any secret in it."""
        assert self._processes is not None
        if number in self._released_early:
            self._released_early.remove(number)
            return False, "it was cancelled."
        self._running[number] = asyncio.current_task()
        try:
            if number not in self._workers:
                self._workers[number] = await self._processes.take(for_episode=for_episode)
            return True, await self._workers[number].ask(request, timeout_s)
        except (EpisodeBroken, RunError, asyncio.CancelledError) as error:
            return False, str(error)
        finally:
            del self._running[number]

    async def release(self, number: int, *, kill: bool, was_cancelled: bool) -> None:
        if task := self._running.get(number):
            task.cancel()
            while number in self._running:
                await asyncio.sleep(0)
        elif was_cancelled:
            self._released_early.add(number)
        if worker := self._workers.pop(number, None):
            worker.release(kill=kill or was_cancelled)

    async def ping(self) -> None:
        """Show that the actor still answers."""

    async def close(self) -> None:
        if self._processes:
            self._processes.close()


class _Node:
    def __init__(self, entry: dict[str, Any], setup: Setup, cluster: ClusterSettings) -> None:
        self.name = f"{entry['NodeManagerHostname']} ({entry['NodeManagerAddress']})"
        self.uses = Counter[bool]()  # how many processes are taken, by whether they are for an episode
        self._patience_s = cluster.heartbeat_timeout_s
        actor: Any = ray.remote(_NodeProcesses)
        self.actor = actor.options(
            num_cpus=0,
            enable_task_events=False,  # Ray's head would keep a record of every call
            # Ray would kill the guardian with the actor, and the workers that hang would then be left running.
            runtime_env={"env_vars": {"RAY_kill_child_processes_on_worker_exit": "0"}},
            max_concurrency=4 * setup.processes + 1000,  # a release must never queue behind the requests
            scheduling_strategy=NodeAffinitySchedulingStrategy(entry["NodeID"], soft=False),
        ).remote()

    async def result(self, call: Any) -> Any:
        """Wait for a call for as long as the actor answers pings. Ray does not notice an actor that hangs."""
        answer = _awaitable(call)
        while not (await asyncio.wait([answer], timeout=self._patience_s / 2))[0]:
            either = [answer, _awaitable(self.actor.ping.remote())]
            if not (await asyncio.wait(either, timeout=self._patience_s, return_when=asyncio.FIRST_COMPLETED))[0]:
                raise self.lost(f"They gave no answer for cluster.heartbeat_timeout_s={self._patience_s:g}.")
        if isinstance(error := answer.result().exception(), ray.exceptions.RayError):
            raise self.lost(brief(error))
        return answer.result().result()

    def lost(self, cause: str) -> WorkerLost:
        return WorkerLost(f"The processes that run the agent's code on {self.name} were lost. {cause}")


def _awaitable(call: Any) -> asyncio.Future[Any]:
    """Return a future of the call's finished future. It may be abandoned, and its loop closed, before the call ends."""
    loop = asyncio.get_running_loop()
    answer = loop.create_future()

    def deliver(finished: Any) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(answer.set_result, finished)

    call.future().add_done_callback(deliver)
    return answer


class _RemoteWorker:
    def __init__(self, owner: "SpreadProcesses", node: _Node, number: int, *, for_episode: bool) -> None:
        self._owner, self._node, self._number, self._for_episode = owner, node, number, for_episode
        self._is_released = False

    async def ask(self, request: Request, timeout_s: float | None) -> Any:
        self._owner.require_open()
        if self._is_released:
            raise EpisodeBroken("its process was ended after an earlier failure.")
        call = self._node.actor.ask.remote(
            self._number, for_episode=self._for_episode, request=request, timeout_s=timeout_s
        )
        try:
            is_done, content = await self._node.result(call)
        except BaseException:
            self._release_there(kill=True, was_cancelled=True)
            raise
        if not is_done:
            raise EpisodeBroken(f"on {self._node.name}, {content}")
        return content

    def release(self, *, kill: bool) -> None:
        self._release_there(kill=kill, was_cancelled=False)
        self._owner.give_back(self._node, for_episode=self._for_episode)

    def _release_there(self, *, kill: bool, was_cancelled: bool) -> None:
        if not self._is_released and not self._owner.is_closed:
            self._node.actor.release.remote(self._number, kill=kill, was_cancelled=was_cancelled)
        self._is_released = True


class SpreadProcesses:
    """The processes of several nodes. Each call or episode goes to the least busy one."""

    def __init__(self, setup: Setup, node_ids: Collection[str], cluster: ClusterSettings) -> None:
        self._setup, self._cluster, self.is_closed = setup, cluster, False
        self._nodes = [_Node(entry, setup, cluster) for entry in ray.nodes() if entry["NodeID"] in node_ids]
        self._limits, self._numbers, self._lock = setup.limits(len(self._nodes)), itertools.count(), threading.Lock()

    def load(self) -> None:
        """Import the user's code on all nodes at once."""
        timeout_s = self._cluster.start_timeout_s + IMPORT_TIMEOUT_S
        calls, deadline = [node.actor.load.remote(self._setup) for node in self._nodes], time.monotonic() + timeout_s
        for node, call in zip(self._nodes, calls, strict=True):
            try:
                failure = ray.get(call, timeout=max(deadline - time.monotonic(), 0.1))
            except ray.exceptions.RayError as error:
                raise node.lost(brief(error)) from None
            if failure:
                raise InputError(
                    f"On {node.name}, {load_failure(self._setup, failure)}\n"
                    "With agent.spread, every node needs the modules, files and variables that your code uses."
                )

    async def take(self, *, for_episode: bool) -> Worker:
        await self._limits.take(for_episode=for_episode)
        with self._lock:
            # Episodes are balanced among themselves, so that none waits for a node that is full of other episodes.
            node = min(self._nodes, key=lambda node: (node.uses[True] * for_episode, node.uses.total()))
            node.uses[for_episode] += 1
            return _RemoteWorker(self, node, next(self._numbers), for_episode=for_episode)

    def give_back(self, node: _Node, *, for_episode: bool) -> None:
        with self._lock:
            node.uses[for_episode] -= 1
        self._limits.give_back(for_episode=for_episode)

    def require_open(self) -> None:
        if self.is_closed:  # a call to an actor after Ray has shut down would start another Ray
            raise RunError("The run is ending.")

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            calls = [node.actor.close.remote() for node in self._nodes]
            ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_TIMEOUT_S)
