"""The processes that run the user's code on one node, seen from outside. The package `host` is their program."""

import asyncio
import os
import pickle
import resource
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import psutil

from framework.agents.host.wire import Request, framed, receive, receive_async
from framework.agents.interface import EpisodeBroken
from framework.agents.slots import Limits, Slots
from framework.errors import InputError, RunError, brief
from framework.guardian import Guardian
from framework.user_code import IMPORTING

IMPORT_TIMEOUT_S = 300.0  # importing the user's file may load a model
_OTHER_FILES = 256  # the open files that are left for the rest of the process


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a node needs to run the user's code."""

    entries: list[dict[str, Any]]
    folder: str  # the driver's working directory
    start_method: str
    processes: int

    def limits(self, nodes: int = 1) -> Limits:
        return Limits(self.processes, has_tools=any(entry["role"] == "tool" for entry in self.entries), nodes=nodes)


class Worker(Protocol):
    async def ask(self, request: Request, timeout_s: float | None) -> Any:
        """Return the result of a request, or raise EpisodeBroken with the cause, which may still hold secrets."""

    def release(self, *, kill: bool) -> None:
        """Give the process back. One whose request has failed or was cancelled is killed in any case."""


class Processes(Protocol):
    async def take(self, *, for_episode: bool) -> Worker:
        """Wait for a free process."""

    def close(self) -> None: ...


class _Loader:
    """The process that imports the user's code and forks workers. It kills a worker whose socket is closed."""

    def __init__(self, setup: Setup) -> None:
        self._guardian = Guardian()
        self._control, theirs = socket.socketpair()
        try:
            # -P keeps our folder off the import path. A session of its own spares it the terminal's Ctrl-C.
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-u", Path(__file__).with_name("host") / "__main__.py", str(theirs.fileno())],
                env=os.environ | self._guardian.mark,
                cwd=setup.folder if os.path.isdir(setup.folder) else None,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
            theirs.close()
            message = {"entries": setup.entries, "importing": IMPORTING, "start_method": setup.start_method}
            self._control.sendall(framed(message))
        except BaseException:
            theirs.close()
            self._control.close()
            self._guardian.close()
            raise
        self._control.setblocking(False)

    @property
    def status(self) -> int | None:
        return self._popen.poll()

    def advice_on_threads(self) -> str:
        with suppress(psutil.Error):
            if psutil.Process(self._popen.pid).num_threads() > 1:
                return (
                    " Importing your code has started threads, which a forked process lacks. If it waits for one, set "
                    "agent.start_method=spawn."
                )
        return ""

    def fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # a dead loader shows as the end of the worker's socket
            socket.send_fds(self._control, [b"w"], [theirs.fileno()])
        ours.setblocking(False)
        return ours

    @contextmanager
    def reporting_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(0.05)
            status = "" if self.status is None else f", with status {self.status}"
            raise EpisodeBroken(f"its process died{status}.") from None

    def close(self) -> None:
        self._guardian.close()
        self._control.close()
        self._popen.kill()
        self._popen.wait()


def _result(message: bytearray) -> Any:
    try:
        is_done, content = pickle.loads(message)
    except Exception as error:  # unpickling can raise anything
        raise EpisodeBroken(f"its answer cannot be read. {brief(error)}") from None
    if not is_done:
        raise EpisodeBroken(content)
    return content


class _LocalWorker:
    def __init__(self, owner: "LocalProcesses", loader: _Loader, connection: socket.socket, for_episode: bool) -> None:
        self._owner, self._loader, self._connection, self._for_episode = owner, loader, connection, for_episode

    async def ask(self, request: Request, timeout_s: float | None) -> Any:
        if self._connection.fileno() < 0:
            raise EpisodeBroken("its process was ended after an earlier failure.")
        message = framed(request)
        try:
            async with asyncio.timeout(timeout_s):
                with self._loader.reporting_death():
                    await asyncio.get_running_loop().sock_sendall(self._connection, message)
                    return _result(await receive_async(self._connection))
        except BaseException as error:
            self._connection.close()
            if isinstance(error, TimeoutError):
                cause = f"it did not return within agent.call_timeout_s={timeout_s:g}."
                raise EpisodeBroken(cause + self._loader.advice_on_threads()) from None
            raise

    def release(self, *, kill: bool) -> None:
        if kill:
            self._connection.close()
        self._owner.give_back(self._loader, self._connection, for_episode=self._for_episode)


class LocalProcesses:
    """The processes of this node. Workers are forked when they are needed, and reused."""

    def __init__(self, setup: Setup) -> None:
        _allow_open_files(setup.processes)
        self._setup, self._limits = setup, setup.limits()
        # Starting a few at a time lets a burst of quick calls share the first workers, and spares the node 256 imports.
        self._starts = Slots(min(max(os.cpu_count() or 1, 4), 16))
        self._lock, self._is_closed = threading.Lock(), False
        self._idle: list[socket.socket] = []
        self._loader = _Loader(setup)

    def describe(self) -> dict[str, Any]:
        """Wait for the import, and return the tools' signatures and the environments' kinds.

        The worker that answers is not reused, since it has made an instance of each environment.
        """
        try:
            with closing(self._loader.fork()) as connection, self._loader.reporting_death():
                connection.settimeout(IMPORT_TIMEOUT_S)
                _result(receive(connection))
                connection.sendall(framed(("describe", {})))
                return _result(receive(connection))
        except TimeoutError:
            raise EpisodeBroken(f"it took over {IMPORT_TIMEOUT_S:g} s.") from None

    async def take(self, *, for_episode: bool) -> Worker:
        await self._limits.take(for_episode=for_episode)
        try:
            loader, connection = self._take_idle()
            if connection is None:
                loader, connection = await self._start()
        except BaseException:
            self._limits.give_back(for_episode=for_episode)
            raise
        return _LocalWorker(self, loader, connection, for_episode)

    def give_back(self, loader: _Loader, connection: socket.socket, *, for_episode: bool) -> None:
        with self._lock:
            if connection.fileno() >= 0 and loader is self._loader and not self._is_closed:
                self._idle.append(connection)
            else:
                connection.close()
        self._limits.give_back(for_episode=for_episode)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._loader.close()
            while self._idle:
                self._idle.pop().close()

    def _take_idle(self) -> tuple[_Loader, socket.socket | None]:
        with self._lock:
            if self._is_closed:
                raise RunError("The run is ending.")
            if self._loader.status is not None:  # without it, no worker could be started or killed
                self._loader.close()
                self._loader = _Loader(self._setup)
            while self._idle:
                (poll := select.poll()).register(connection := self._idle.pop(), select.POLLIN)
                if not poll.poll(0):
                    return self._loader, connection
                connection.close()  # it has died while it was idle
            return self._loader, None

    async def _start(self) -> tuple[_Loader, socket.socket]:
        await self._starts.take()
        try:
            loader, connection = self._take_idle()
            if connection is None:
                await _wait_for_import(loader, connection := loader.fork())
            return loader, connection
        except OSError as error:
            raise EpisodeBroken(f"no process could be started for it. {brief(error)}") from None
        finally:
            self._starts.give_back()


async def _wait_for_import(loader: _Loader, connection: socket.socket) -> None:
    try:
        async with asyncio.timeout(IMPORT_TIMEOUT_S):
            with loader.reporting_death():
                _result(await receive_async(connection))
    except BaseException as error:
        connection.close()
        if isinstance(error, TimeoutError):
            raise EpisodeBroken(f"its process did not start within {IMPORT_TIMEOUT_S:g} s.") from None
        raise


def _allow_open_files(processes: int) -> None:
    """Raise the limit on open files, which is often 1,024. Each process takes one here, and its program a few more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed, wanted = processes + _OTHER_FILES, 8 * processes + 1024
    if hard != resource.RLIM_INFINITY:
        if hard < needed:
            raise InputError(
                f"agent.processes={processes} needs {needed} open files, and the limit is {hard}. Lower the setting, "
                "or raise the limit (ulimit -n)."
            )
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
