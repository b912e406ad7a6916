"""A lock on a shared file system that holds across nodes, names its holder, and frees itself if the holder is killed.

No one mechanism does that everywhere, so three are combined:

- `flock` on the lock file, which is all that earlier releases take. GPFS keeps it within a node.
- An `fcntl` lock on a holder file beside it, which GPFS does share. It needs a file of its own, because NFS turns
  `flock` into an `fcntl` lock with another owner, and the two would exclude each other.
- A lease: the holder file gives host, process id and a time that a thread renews. This is for mounts whose locks all
  stay within a node, such as Lustre with `localflock`, and for those that have none.
"""

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger("windlass")

_RENEWAL_S = 5.0
_LEASE_S = 60.0
_RECORD_BYTES = 512  # every record has this size, so one write replaces the one before
# Closing any descriptor of a file drops the process's fcntl lock on it, so a second attempt must not even open it.
_HELD_HERE: dict[Path, "Lock"] = {}


class Holder(NamedTuple):
    host: str
    pid: int
    renewed: float  # in seconds since 1970

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


class Held(Exception):
    """Another holder has the lock. The message names it."""

    def __init__(self, holder: Holder | None) -> None:
        super().__init__(str(holder or "a process that left no name"))


class Lock:
    def __init__(self, file: Path) -> None:
        """Take the lock, or raise Held. A lease that a killed process left on another node is first waited out."""
        self._file = file.resolve()
        self._holder_file = self._file.with_name(f"{file.name}.holder")
        self._closing = threading.Event()
        self.lost_to: Holder | None = None  # who took over the lease, as after a long suspension of this process
        if _HELD_HERE.setdefault(self._file, self) is not self:
            raise Held(_this_process())
        with ExitStack() as stack:
            stack.callback(_HELD_HERE.pop, self._file)
            self._try(fcntl.flock, stack.enter_context(self._file.open("a")).fileno())
            self._descriptor = os.open(self._holder_file, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, self._descriptor)
            has_locks = self._try(fcntl.lockf, self._descriptor)
            holder = self._holder()
            # A live holder on this node would still have the file locks, so only other cases need the lease.
            if holder and not (has_locks and holder.host == socket.gethostname()):
                self._wait_out(holder)
            self._write()
            stack.callback(self._give_up)
            renewer = threading.Thread(target=self._renew, name="lock renewal", daemon=True)
            renewer.start()
            stack.callback(renewer.join)
            stack.callback(self._closing.set)
            self.close = stack.pop_all().close

    def _try(self, lock: Callable[[int, int], object], descriptor: int) -> bool:
        """Return whether the file system has this kind of lock. Raise Held if another process has taken it."""
        try:
            lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise Held(self._holder()) from None
            return False
        return True

    def _holder(self) -> Holder | None:
        """Read the holder file. It is opened anew, because NFS may otherwise answer from its cache."""
        try:
            host, pid, renewed = Holder(**json.loads(self._holder_file.read_bytes()))
            return Holder(host, pid, float(renewed))
        except (FileNotFoundError, ValueError, TypeError):  # a clean release leaves the file empty
            return None

    def _wait_out(self, holder: Holder) -> None:
        left_s = min(holder.renewed + _LEASE_S - time.time(), _LEASE_S)  # the other node's clock may be ahead
        if left_s > 0:
            log.info("%s was last held by %s. Waiting up to %.0f s to see if it lives.", self._file, holder, left_s)
        deadline = time.monotonic() + left_s
        while (latest := self._holder()) == holder and time.monotonic() < deadline:
            time.sleep(_RENEWAL_S / 10)
        if latest not in (None, holder):
            raise Held(latest)

    def _write(self) -> None:
        self._try(fcntl.lockf, self._descriptor)  # Lock again, because reading the file has dropped the lock.
        os.pwrite(self._descriptor, json.dumps(_this_process()._asdict()).ljust(_RECORD_BYTES).encode(), 0)
        os.fsync(self._descriptor)

    def _is_ours(self) -> bool:
        if (holder := self._holder()) and (holder.host, holder.pid) != (socket.gethostname(), os.getpid()):
            self.lost_to = holder
        return self.lost_to is None

    def _renew(self) -> None:
        while not self._closing.wait(_RENEWAL_S) and self.lost_to is None:
            # By the next renewal, the file system may have recovered or the competing process may have gone.
            with suppress(OSError, Held):
                if self._is_ours():
                    self._write()

    def _give_up(self) -> None:
        with suppress(OSError):  # if this fails, the lease expires by itself
            if self._is_ours():
                os.ftruncate(self._descriptor, 0)


def _this_process() -> Holder:
    return Holder(socket.gethostname(), os.getpid(), time.time())
