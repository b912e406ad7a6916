"""A small process that ends the driver's other processes when the driver ends, even by SIGKILL.

This file is also that process's program, so it imports nothing of Windlass.
"""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_UNREAD_LIMIT_S = 20.0
_SECONDS_BETWEEN_LOOKS = 0.5


class Guardian:
    """The guardian ends every process that was started with `mark` in its environment, and their descendants."""

    def __init__(self, scratch: Path | None = None, signals: socket.socket | None = None) -> None:
        """Start the guardian process. `scratch` is a folder that it removes at the end.

        `signals` is the socket from which the driver reads the numbers of the signals that it gets. A stop signal that
        stays unread there means that no Python code can run in the driver, and the guardian then kills the driver.
        """
        name = f"WINDLASS_GUARDED_{uuid.uuid4().hex}"
        self.mark = {name: "1"}
        descriptors = [signals.fileno()] if signals else []
        # The guardian inherits the blocked signals, so it survives a scheduler that signals every process of a job.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(os.getpid()), name, scratch or "", *map(str, descriptors)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def close(self) -> None:
        """End the processes now, and wait until they are gone."""
        if self._process.returncode is None:
            self._process.communicate(b"\n")  # closing the pipe is not enough, since a fork of the driver may hold it


def _wait_for_the_end(driver: int, signals: socket.socket | None) -> None:
    unread_s = 0.0
    while os.getppid() == driver and not select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
        unread_s = unread_s + _SECONDS_BETWEEN_LOOKS if signals and _has_stop_signal(signals) else 0.0
        if unread_s > _UNREAD_LIMIT_S and psutil.Process(driver).status() != psutil.STATUS_STOPPED:
            os.kill(driver, signal.SIGKILL)
            print(f"The driver was killed: it did not react to a signal for {_UNREAD_LIMIT_S:g} s.", file=sys.stderr)
            return


def _has_stop_signal(signals: socket.socket) -> bool:
    try:
        return any(number in STOP_SIGNALS for number in signals.recv(256, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except BlockingIOError:
        return False


def _kill_marked(name: str) -> bool:
    """Kill the processes that have this environment variable, and return whether there were any.

    Their descendants and process groups are killed too, which covers processes that cleared their environment.
    """
    marked = [process for process in psutil.process_iter(["environ"]) if name in (process.info["environ"] or ())]
    doomed = set(marked)
    for process in marked:
        with suppress(psutil.Error):
            doomed.update(process.children(recursive=True))
    for process in doomed:
        with suppress(OSError):  # it may not lead a process group
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 3
    while any(map(_is_alive, doomed)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(marked)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _guard(driver: str, name: str, scratch: str, descriptor: str | None = None) -> None:
    _wait_for_the_end(int(driver), socket.socket(fileno=int(descriptor)) if descriptor else None)
    for _ in range(3):  # a process may have been starting another when it was killed
        if not _kill_marked(name):
            break
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _guard(*sys.argv[1:])
