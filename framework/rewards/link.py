"""The driver's link to one reward process, which runs child.py."""

import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from framework.guardian import Guardian

_LONGEST_WAIT_S = 10**6


class CallFailure(NamedTuple):
    kind: Literal["raised", "unusable", "timeout", "died"]
    text: str = ""
    returned: str = ""  # the whole repr of an unusable result


class RewardProcess:
    """A process that runs one reward function. Each of its lanes is a socket that carries one call at a time."""

    def __init__(self, lanes: int, guardian: Guardian) -> None:
        self._lanes, theirs = zip(*(socket.socketpair() for _ in range(lanes)), strict=True)
        for lane in self._lanes:
            weakref.finalize(self, lane.close)  # close no sooner, since another thread may still be using it
        descriptors = [end.fileno() for end in theirs]
        # -P keeps our folder off the child's import path. A session of its own lets it be killed with its children.
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-u", Path(__file__).with_name("child.py"), *map(str, descriptors)],
            env=os.environ | guardian.mark,
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        for end in theirs:
            end.close()
        self._request_numbers = itertools.count()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def ask(self, lane: int, request: Any, wait_s: float) -> Any:
        """Return the reply to this request, or a CallFailure. The time limit covers sending too."""
        number, connection, wait_s = next(self._request_numbers), self._lanes[lane], min(wait_s, _LONGEST_WAIT_S)
        message, deadline = pickle.dumps((number, request)), time.monotonic() + wait_s
        try:
            connection.settimeout(wait_s)
            connection.sendall(message)
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            with connection.makefile("rb") as stream:
                answered, reply = pickle.load(stream)
        except TimeoutError:
            self.end()
            return CallFailure("timeout")
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            self.end()
            return CallFailure("died", f"its process died, with status {self._popen.returncode}.")
        if answered != number:
            self.end()
            return CallFailure("unusable", "its process answered another request, and was ended.")
        return reply

    @property
    def ended(self) -> bool:
        return self._popen.returncode is not None

    def end(self) -> None:
        if not self.ended:
            self._kill_group()
        self._watcher.join()

    def _watch(self) -> None:
        """Wake the callers when the process dies, even if a child of it has kept the sockets open."""
        self._popen.wait()
        self._kill_group()
        for lane in self._lanes:
            with suppress(OSError):
                lane.shutdown(socket.SHUT_RDWR)

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a process that has exited
            os.killpg(self._popen.pid, signal.SIGKILL)
