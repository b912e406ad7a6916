"""Running a reward function in processes of its own, so that one that hangs or crashes can be ended and named."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from framework.errors import InputError, RunError, suggest
from framework.rewards import builtin
from framework.settings import RewardSettings

_MIN_IMPORT_TIMEOUT_S = 300.0  # importing the user's file may load a model


class RewardCall(NamedTuple):
    place: str
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]


class Outcome(NamedTuple):
    score: float | None
    failure: str | None


def _locate(function: str) -> tuple[Path, str]:
    if function in builtin.BUILT_IN:
        return Path(builtin.__file__), function
    file, colon, name = function.rpartition(":")
    if not colon:
        raise InputError(
            f"reward.function={function} is neither file.py:name nor a built-in "
            f"({', '.join(builtin.BUILT_IN)}).{suggest(function, builtin.BUILT_IN)}"
        )
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"reward.function={function}: there is no file {path}.")
    return path, name


class _Process:
    def __init__(self, file: Path, name: str) -> None:
        self.connection, theirs = Pipe()
        # -P keeps our folder off its import path. In a session of its own, it can be ended with its children.
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-u", Path(__file__).with_name("child.py"), str(theirs.fileno()), file, name],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()

    def call(self, call: RewardCall, timeout_s: float) -> Outcome:
        with suppress(ConnectionError):  # it has died, which `receive` reports
            self.connection.send(tuple(call)[1:])
        return self.receive(timeout_s, f"it did not return within reward.timeout_s={timeout_s:g}.")

    def receive(self, wait_s: float, timeout_message: str) -> Outcome:
        if not self.connection.poll(wait_s):
            self.end()
            return Outcome(None, timeout_message)
        try:
            return Outcome(*self.connection.recv())
        except (EOFError, ConnectionError):
            self.end()
            return Outcome(None, f"its process died, with status {self._popen.returncode}.")

    @property
    def ended(self) -> bool:
        return self._popen.returncode is not None

    def end(self) -> None:
        if not self.ended:
            with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a process that has exited
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._popen.wait()


class RewardFunction:
    """Loads the function at once, so that a broken one is found before any model is."""

    def __init__(self, function: str, settings: RewardSettings) -> None:
        self._name, self._settings = function, settings
        self._target = _locate(function)
        self._processes: set[_Process] = set()
        self._idle: SimpleQueue[_Process] = SimpleQueue()
        self._threads, self._lock, self._is_closed = ThreadPoolExecutor(settings.processes), threading.Lock(), False
        try:
            for process in [self._start() for _ in range(settings.processes)]:
                self._idle.put(self._loaded(process))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._threads.shutdown(wait=False, cancel_futures=True)
            for process in self._processes:
                process.end()
        self._threads.shutdown()

    def submit(self, call: RewardCall) -> Future[Outcome]:
        """Unless `reward.on_error` is `skip`, the result of a call that failed is an error that ends the run."""
        return self._threads.submit(self._call, call)

    def _call(self, call: RewardCall) -> Outcome:
        process = self._idle.get()
        try:
            if process.ended:
                process = self._loaded(self._start())
            return self._judged(process.call(call, self._settings.timeout_s), call)
        finally:
            self._idle.put(process)

    def _judged(self, outcome: Outcome, call: RewardCall) -> Outcome:
        if outcome.failure is None:
            return outcome
        failure = f"reward.function={self._name} failed on {call.place}: {outcome.failure}"
        if self._settings.on_error == "stop":
            raise RunError(
                f"{failure}\nThe response was {call.solution_str[:300]!r}.\n"
                "To leave such samples out instead, set reward.on_error=skip."
            )
        return Outcome(None, failure)

    def _start(self) -> _Process:
        with self._lock:
            if self._is_closed:
                raise RunError("The run is ending.")
            process = _Process(*self._target)
            self._processes = {other for other in self._processes if not other.ended} | {process}
        return process

    def _loaded(self, process: _Process) -> _Process:
        timeout_s = max(self._settings.timeout_s, _MIN_IMPORT_TIMEOUT_S)
        if failure := process.receive(timeout_s, f"importing it took over {timeout_s:g} s.").failure:
            raise InputError(f"reward.function={self._name} cannot be loaded: {failure}")
        return process
