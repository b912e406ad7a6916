"""Running a reward function in processes of its own, so that one that hangs or crashes can be ended and named."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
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

    @property
    def ended(self) -> bool:
        return self.connection.closed

    def send(self, call: RewardCall) -> None:
        with suppress(ConnectionError):  # it has died, which `receive` reports
            self.connection.send(tuple(call)[1:])

    def receive(self, wait_s: float, timeout_message: str) -> Outcome:
        if not self.connection.poll(wait_s):
            self.end()
            return Outcome(None, timeout_message)
        try:
            return Outcome(*self.connection.recv())
        except (EOFError, ConnectionError):
            self.end()
            return Outcome(None, f"its process died, with status {self._popen.returncode}.")

    def end(self) -> None:
        if not self.ended:
            with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a process that has exited
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._popen.wait()
            self.connection.close()


class RewardFunction:
    """Loads the function at once, so that a broken one is found before any model is."""

    def __init__(self, function: str, settings: RewardSettings) -> None:
        self._name, self._settings = function, settings
        self._target = _locate(function)
        self._processes: list[_Process] = []
        try:
            self._start(settings.processes)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for process in self._processes:
            process.end()

    def score(self, calls: Sequence[RewardCall]) -> list[Outcome]:
        """An outcome for each call. Unless `reward.on_error` is `skip`, the first failure ends the run."""
        timeout_s = self._settings.timeout_s
        outcomes: dict[int, Outcome] = {}
        waiting = deque(range(len(calls)))
        running: dict[_Process, tuple[int, float]] = {}  # the call's index, and its deadline
        while waiting or running:
            for process in self._processes:
                if waiting and process not in running:
                    process.send(calls[waiting[0]])
                    running[process] = (waiting.popleft(), time.monotonic() + timeout_s)
            soonest = min(deadline for _, deadline in running.values())
            ready = wait([process.connection for process in running], max(soonest - time.monotonic(), 0))
            for process, (index, deadline) in list(running.items()):
                if process.connection in ready or time.monotonic() >= deadline:
                    del running[process]
                    outcome = process.receive(0, f"it did not return within reward.timeout_s={timeout_s:g}.")
                    outcomes[index] = self._judged(outcome, calls[index])
                    if process.ended:
                        self._processes.remove(process)
                        self._start(1)
        return [outcomes[index] for index in range(len(calls))]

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

    def _start(self, count: int) -> None:
        self._processes += [_Process(*self._target) for _ in range(count)]
        timeout_s = max(self._settings.timeout_s, _MIN_IMPORT_TIMEOUT_S)
        for process in self._processes[-count:]:
            if failure := process.receive(timeout_s, f"importing it took over {timeout_s:g} s.").failure:
                raise InputError(f"reward.function={self._name} cannot be loaded: {failure}")
