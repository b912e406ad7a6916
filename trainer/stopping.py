"""Ending a run early, by a signal or its time limit, at a point where it can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

_SAVE_MARGIN_S = 30.0  # until a save has been timed


class Stop:
    def __init__(self, time_limit_s: float | None = None) -> None:
        self._deadline = None if time_limit_s is None else time.monotonic() + time_limit_s
        self.signal: int | None = None
        self.longest_step_s = 0.0
        # Stays set if an error ends such a phase: no weight has then changed since the last finished step.
        self.is_abandonable = False

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        self.is_abandonable = False
        with ExitStack() as stack:
            is_main = threading.current_thread() is threading.main_thread()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ():
                if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):  # ignored, as under nohup
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, self._on_signal)
            yield

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """A phase that a signal ends at once, with KeyboardInterrupt: it is what Ray lets through a wait."""
        self.is_abandonable = True
        if self.signal is not None:
            raise KeyboardInterrupt
        yield
        self.is_abandonable = False

    def would_overrun(self, save_s: float) -> bool:
        """Never before the first step, or a run with too short a limit would be requeued for ever."""
        needed_s = 1.2 * self.longest_step_s + (save_s or _SAVE_MARGIN_S)
        return self._deadline is not None and self.longest_step_s > 0 and time.monotonic() + needed_s > self._deadline

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal = number
            if self.is_abandonable:
                raise KeyboardInterrupt
            with suppress(OSError):  # not through a buffer, which the signal may have caught in use
                os.write(2, b"Stopping after this step. Press Ctrl-C again to exit at once, without saving.\n")
        elif number == signal.SIGINT:
            self.is_abandonable = False
            raise KeyboardInterrupt
