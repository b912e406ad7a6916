"""Limits on how many processes are in use, which hold across event loops and threads."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future


class Slots:
    """A fair semaphore. asyncio's own belongs to one event loop."""

    def __init__(self, count: int) -> None:
        self._free, self._lock = count, threading.Lock()
        self._waiting: deque[Future[None]] = deque()

    async def take(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting.append(ticket := Future[None]())
        try:
            await asyncio.wrap_future(ticket)
        except BaseException:
            if not ticket.cancel():  # the slot was granted meanwhile
                self.give_back()
            raise

    def give_back(self) -> None:
        with self._lock:
            while self._waiting:
                if (ticket := self._waiting.popleft()).set_running_or_notify_cancel():
                    break
            else:
                self._free += 1
                return
        ticket.set_result(None)


def processes_for_episodes(processes: int, *, has_tools: bool) -> int:
    """Return how many of a node's processes may be held by environments or programs."""
    return max(processes - max(processes // 4, 1) * has_tools, 1)


class Limits:
    """Episodes that hold a process may call tools too, so a share of the processes is kept for those calls.

    With a limit of one, such a call gets a second process.
    """

    def __init__(self, processes: int, *, has_tools: bool, nodes: int = 1) -> None:
        episodes = processes_for_episodes(processes, has_tools=has_tools)
        self._all = Slots(max(processes, episodes + has_tools) * nodes)
        self._episodes, self._calls = Slots(episodes * nodes), Slots(processes * nodes)

    async def take(self, *, for_episode: bool) -> None:
        await (own := self._episodes if for_episode else self._calls).take()
        try:
            await self._all.take()
        except BaseException:
            own.give_back()
            raise

    def give_back(self, *, for_episode: bool) -> None:
        self._all.give_back()
        (self._episodes if for_episode else self._calls).give_back()
