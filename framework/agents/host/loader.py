"""The loader, which forks a worker for each socket that the driver sends it, and kills it when the driver hangs up."""

import gc
import os
import pickle
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil

from . import programs, worker
from .code import Code
from .errors import Unusable
from .wire import framed, receive


class _Loader:
    def __init__(self, control: socket.socket, load: Callable[[], Code]) -> None:
        self._control, self._load = control, load
        self._connections: dict[int, socket.socket] = {}  # by pid; these are copies of the workers' ends
        self._unreaped: set[int] = set()
        self._exits, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        self._users_handler = signal.signal(signal.SIGCHLD, lambda number, frame: None)
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)
        self._poll.register(self._exits, select.POLLIN)

    def serve(self) -> None:
        try:
            while True:
                ready = {descriptor for descriptor, _ in self._poll.poll()}
                self._kill([pid for pid, connection in self._connections.items() if connection.fileno() in ready])
                if self._exits.fileno() in ready:
                    self._exits.recv(4096)
                    self._reap()
                if self._control.fileno() in ready:
                    _, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
                    if not descriptors:
                        return
                    self._fork(_connection(descriptors[0]))
        finally:
            self._kill(list(self._connections))

    def _fork(self, connection: socket.socket) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            _report(connection, f"no process could be started for it: {error}. Lower agent.processes.")
            connection.close()
            return
        if pid:
            self._connections[pid] = connection
            self._unreaped.add(pid)
            self._poll.register(connection, select.POLLHUP)
            return
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, self._users_handler or signal.SIG_DFL)
            for other in (self._control, self._exits, self._wakeup, *self._connections.values()):
                other.close()
            worker.serve(connection, self._load)
        finally:
            os._exit(0)

    def _reap(self) -> None:
        """Tell the driver of each worker that has died, and end what that worker has started."""
        for pid in list(self._unreaped):
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if not has_ended:
                continue
            self._unreaped.remove(pid)
            if pid in self._connections:
                _report(self._connections[pid], f"its process died, with status {os.waitstatus_to_exitcode(status)}.")
                _kill_group(pid)
                self._forget(pid)

    def _kill(self, pids: list[int]) -> None:
        """Kill these workers and their descendants, of which some may have left the worker's process group."""
        doomed, found = set[int](), set(pids)
        while found:
            for pid in found:  # a stopped process cannot start a child that the next listing would miss
                with suppress(OSError):
                    os.kill(pid, signal.SIGSTOP)
            doomed |= found
            found = {one.pid for one in psutil.process_iter(["ppid"]) if one.info["ppid"] in doomed} - doomed
        for pid in doomed:
            _kill_group(pid)
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for pid in pids:
            self._forget(pid)

    def _forget(self, pid: int) -> None:
        with self._connections.pop(pid) as connection, suppress(OSError):
            self._poll.unregister(connection)
            connection.shutdown(socket.SHUT_RDWR)


def _kill_group(pid: int) -> None:
    with suppress(OSError):  # it may lead no process group
        os.killpg(pid, signal.SIGKILL)


def _report(connection: socket.socket, failure: str) -> None:
    with suppress(OSError):
        connection.send(framed((False, failure)), socket.MSG_DONTWAIT)


def _connection(descriptor: int) -> socket.socket:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    connection.setblocking(True)  # the user's code may have set a default timeout
    return connection


def _loaded_now(load: Callable[[], Code]) -> Callable[[], Code]:
    """Import the code, and return a function that gives each worker the outcome."""
    pid, outcome = os.getpid(), None
    try:
        outcome = load()
    except Unusable as error:
        failure = str(error)
    if os.getpid() != pid:  # the user's code has forked, and its child has returned
        os._exit(0)

    def loaded() -> Code:
        if outcome is None:
            raise Unusable(failure)
        return outcome

    return loaded


def main(descriptor: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block signals, and children inherit that
    control = _connection(descriptor)
    try:
        setup = pickle.loads(receive(control))
        if any(entry["role"] == "program" for entry in setup["entries"]):
            programs.prepare_variables()
        load: Callable[[], Code] = partial(Code, setup["entries"], setup["importing"])
        if setup["start_method"] == "fork":
            load = _loaded_now(load)
        gc.freeze()  # a collection in a worker would copy every page that holds an object
        _Loader(control, load).serve()
    except (EOFError, ConnectionError):  # the driver is gone
        pass
    os.killpg(0, signal.SIGKILL)  # this ends the threads and processes that the import has started
