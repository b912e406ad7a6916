"""Ending a run early, by a signal or its time limit, at a point where it can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from framework.errors import OutOfTime, RunError
from framework.guardian import STOP_SIGNALS

_SAVE_MARGIN_S = 30.0  # the assumed duration of a save, until one has been timed
_INTERRUPT = signal.SIGURG  # this signal is ignored while it has no handler


class Stop:
    def __init__(self, time_limit_s: float | None = None) -> None:
        self._deadline = None if time_limit_s is None else time.monotonic() + time_limit_s
        self.signal: int | None = None
        self.longest_step_s = 0.0
        # This stays set if an error ends an abandonable phase, since no weight has changed after the last finished
        # step.
        self.is_abandonable = False
        self.is_training = False
        self.has_saved = False  # whether this process has added a checkpoint
        self.was_stuck = False  # whether the watchdog interrupted a stuck driver, which may then still save
        self._is_interrupt_due = False

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Defer stop signals to the end of the step.

        A KeyboardInterrupt is turned into the exit that its cause calls for.
        """
        self.is_abandonable = False
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:
                    # an ignored signal stays ignored, as under nohup
                    if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                        stack.callback(signal.signal, number, handler)
                        signal.signal(number, self._on_signal)
                stack.callback(signal.signal, _INTERRUPT, signal.signal(_INTERRUPT, self._on_interrupt))
            self.is_training = True
            try:
                yield
            except KeyboardInterrupt:
                if self.signal not in (None, signal.SIGINT):
                    raise SystemExit(128 + self.signal) from None
                if self.signal is None and self.was_stuck:
                    raise self.overtime_error("The driver was stuck.") from None
                raise
            finally:
                self.is_training = False

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """Mark a phase that a signal ends at once.

        The signal raises KeyboardInterrupt, which Ray's waits let through.
        """
        self.is_abandonable = True
        if self.signal is not None:
            raise KeyboardInterrupt
        yield
        self.is_abandonable = False

    def interrupt(self, *, may_save: bool) -> None:
        """From another thread, raise KeyboardInterrupt in the main one, even if it is in a blocking system call."""
        if self.is_training:
            self.was_stuck, self._is_interrupt_due = may_save, True
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def would_overrun(self, save_s: float) -> bool:
        """Return whether another step and a save would exceed the time limit.

        This is false before the first step, or a run with too short a limit would be requeued for ever.
        """
        needed_s = 1.2 * self.longest_step_s + (save_s or _SAVE_MARGIN_S)
        return self._deadline is not None and self.longest_step_s > 0 and time.monotonic() + needed_s > self._deadline

    @property
    def is_overtime(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def overtime_error(self, cause: str) -> RunError:
        """Return the error for a run that hung past its time limit.

        It asks to be requeued only if the run has saved a new checkpoint.
        """
        if self.has_saved:
            return OutOfTime(f"{cause} run.time_limit_s has passed.")
        return RunError(f"{cause} run.time_limit_s has passed, and no new checkpoint was saved.")

    def overtime_status(self) -> int:
        return os.EX_TEMPFAIL if self.has_saved else 1

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Record the first signal, and interrupt at once on a later SIGINT.

        A later SIGTERM or SIGHUP is left to the watchdog, which can tell from its timing whether it is a second
        request.
        """
        if self.signal is None:
            self.signal = number
            if self.is_abandonable:
                raise KeyboardInterrupt
            with suppress(OSError):  # write unbuffered, since the signal may have interrupted a buffered write
                os.write(2, b"Stopping after this step. A second Ctrl-C or signal exits at once, without saving.\n")
        elif number == signal.SIGINT:
            self.is_abandonable = self.was_stuck = False
            raise KeyboardInterrupt

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._is_interrupt_due:
            self.is_abandonable = self._is_interrupt_due = False
            raise KeyboardInterrupt
