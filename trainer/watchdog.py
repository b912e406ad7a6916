"""A thread that reports where the driver is stuck, and makes sure that a signal still ends the run."""

import faulthandler
import logging
import math
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from engine.progress import StallClock, progress_so_far
from framework.guardian import STOP_SIGNALS, Guardian
from trainer.stopping import Stop

log = logging.getLogger("windlass")

_SECONDS_BETWEEN_LOOKS = 0.5
_ECHO_S = 1.0  # `timeout` signals its child and then the child's group, which is one request that arrives twice
_UNWIND_S = 20.0

_wakeup_sockets: list[socket.socket] = []


def _forget_in_a_fork() -> None:
    """Detach a forked child from the wake-up socket, so that its signals don't count as the driver's.

    A callback's process pool, for example, signals its children when it ends.
    """
    if _wakeup_sockets:
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_forget_in_a_fork)


@contextmanager
def watching_the_driver(stop: Stop, stall_timeout_s: float, log_file: Path) -> Iterator[None]:
    with ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        if threading.current_thread() is threading.main_thread():
            # Python runs signal handlers only between the main thread's bytecodes, but writes to this socket at once.
            theirs.setblocking(False)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(theirs.fileno()))
            _wakeup_sockets.append(theirs)
            stack.callback(_wakeup_sockets.clear)
            stack.enter_context(closing(Guardian(signals=ours)))
        file = None
        with suppress(OSError):  # if the disk is full, the run reports that elsewhere
            file = stack.enter_context(log_file.open("a"))
            stack.callback(faulthandler.cancel_dump_traceback_later)
        (watchdog := _Watchdog(stop, stall_timeout_s, ours, file)).start()
        stack.callback(watchdog.join)
        stack.callback(ours.shutdown, socket.SHUT_RD)
        yield


class _Watchdog(threading.Thread):
    def __init__(self, stop: Stop, stall_timeout_s: float, signals: socket.socket, file: TextIO | None) -> None:
        super().__init__(daemon=True)
        self._run_stop, self._signals, self._file = stop, signals, file
        self._clock, self._driver = StallClock(stall_timeout_s), threading.get_ident()
        self._signal: int | None = None  # the first stop signal that arrived
        self._signalled_at = 0.0
        self._is_stuck = self._is_signalled_twice = False
        self._exit_at = math.inf

    def run(self) -> None:
        while True:
            if select.select([self._signals], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
                if not (numbers := self._signals.recv(256)):
                    return
                for number in numbers:
                    if number in STOP_SIGNALS:
                        self._on_signal(number)
            self._look()
            # This timer fires only if native code holds the GIL, which stops this thread from resetting it.
            if self._file is not None:
                faulthandler.dump_traceback_later(self._clock.limit_s + 2, file=self._file)
            if time.monotonic() > self._exit_at:
                log.error("The driver did not stop within %g s, and exits from here:\n%s", _UNWIND_S, self._stack())
                os._exit(128 + self._signal if self._signal else self._run_stop.overtime_status())

    def _on_signal(self, number: int) -> None:
        if self._signal is None:
            self._signal, self._signalled_at = number, time.monotonic()
        elif not self._is_signalled_twice and (
            number == signal.SIGINT or time.monotonic() - self._signalled_at > _ECHO_S
        ):
            self._is_signalled_twice, self._exit_at = True, time.monotonic() + _UNWIND_S
            if number != signal.SIGINT:  # the SIGINT handler has already interrupted the driver
                self._run_stop.interrupt(may_save=False)

    def _look(self) -> None:
        stop, was_stuck = self._run_stop, self._is_stuck
        self._is_stuck = self._clock.is_stalled([progress_so_far()], is_slow=not stop.is_training)
        if self._is_stuck and not was_stuck:
            log.warning("The driver is stuck: %s. A signal ends the run. It is at:\n%s", self._clock, self._stack())
        if self._is_signalled_twice:
            return
        if not self._is_stuck:
            self._exit_at = math.inf
        elif self._exit_at == math.inf and (self._signal or stop.is_overtime):
            self._exit_at = time.monotonic() + _UNWIND_S
            stop.interrupt(may_save=True)

    def _stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames()[self._driver])).rstrip()
