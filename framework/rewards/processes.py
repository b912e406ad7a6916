"""Running a reward function in processes of its own, so that one that hangs or crashes can be ended and named."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from framework.errors import InputError, RunError, suggest
from framework.guardian import Guardian
from framework.rewards import builtin
from framework.settings import RewardSettings, RewardTerm

_MIN_IMPORT_TIMEOUT_S = 300.0  # importing the user's file may load a model
_GRACE_S = 2.0  # for an async function to be cancelled, which spares the other calls in its process


class RewardCall(NamedTuple):
    place: str
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]
    columns: Mapping[str, Any] = {}  # for TRL's form, as are the next
    response_ids: ArrayLike = ()
    prompt: Any = None


class Outcome(NamedTuple):
    score: float | None  # None without a failure: the function does not apply
    fields: dict[str, float | str]
    failure: str | None


def _locate(key: str, function: str) -> tuple[Path, str]:
    if function in builtin.BUILT_IN:
        return Path(builtin.__file__), builtin.BUILT_IN[function].__name__
    file, colon, name = function.rpartition(":")
    if not colon:
        names = builtin.BUILT_IN
        raise InputError(
            f"{key} is neither file.py:name nor a built-in ({', '.join(names)}).{suggest(function, names)}"
        )
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}.")
    return path, name


class _Process:
    """Each of its lanes carries one call at a time."""

    def __init__(self, file: Path, name: str, lanes: int, guardian: Guardian) -> None:
        self._lanes, theirs = zip(*(Pipe() for _ in range(lanes)), strict=True)
        numbers = [end.fileno() for end in theirs]
        # -P keeps our folder off its import path. In a session of its own, it can be ended with its children.
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-u", Path(__file__).with_name("child.py"), file, name, *map(str, numbers)],
            env=os.environ | guardian.mark,
            pass_fds=numbers,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        for end in theirs:
            end.close()

    def ask(self, lane: int, request: Any, wait_s: float) -> Any:
        """Its reply, or a text that says why there is none. That is empty if the time ran out."""
        try:
            self._lanes[lane].send(request)
            if self._lanes[lane].poll(min(wait_s, 10**6)):
                return self._lanes[lane].recv()
        except (EOFError, ConnectionError):
            self.end()
            return f"its process died, with status {self._popen.returncode}."
        self.end()
        return ""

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

    def __init__(self, key: str, term: RewardTerm, settings: RewardSettings) -> None:
        self._key, self._kwargs, self._settings = f"{key}={term.function}", term.kwargs, settings
        file, name = _locate(self._key, term.function)
        self._guardian = Guardian()  # a call that hangs, and whatever it has started, must not outlive the driver
        self._target = (file, name, -(-settings.concurrency // settings.processes), self._guardian)
        self._idle: SimpleQueue[tuple[int, int]] = SimpleQueue()  # lanes, each with its process's number
        self._threads = ThreadPoolExecutor(settings.processes)
        self._lock, self._restarting, self._is_closed = threading.Lock(), threading.Lock(), False
        self._processes: list[_Process] = []
        try:
            for _ in range(settings.processes):
                self._processes.append(_Process(*self._target))
            self.form, self._is_async = [self._load(process) for process in self._processes].pop()
        except BaseException:
            self.close()
            raise
        if self._is_async:
            self._threads = ThreadPoolExecutor(settings.concurrency)
        for number in range(settings.concurrency if self._is_async else settings.processes):
            self._idle.put(divmod(number, settings.processes))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._threads.shutdown(wait=False, cancel_futures=True)
            for process in self._processes:
                process.end()
        self._guardian.close()
        self._threads.shutdown()

    def submit(self, calls: Sequence[RewardCall]) -> list[Future[list[Outcome]]]:
        """Unless `reward.on_error` is `skip`, the result of a call that failed is an error that ends the run."""
        parts = [[call] for call in calls] if self.form == "single" else [calls]
        return [self._threads.submit(self._call, part) for part in parts]

    def _call(self, calls: Sequence[RewardCall]) -> list[Outcome]:
        unused = () if self.form == "trl" else ("columns", "response_ids", "prompt")
        samples = [{name: value for name, value in call._asdict().items() if name not in unused} for call in calls]
        for sample in samples if self.form == "trl" else ():
            sample["response_ids"] = np.asarray(sample["response_ids"]).tolist()
        timeout_s = self._settings.timeout_s * len(calls)
        lane, number = self._idle.get()
        try:
            reply = self._running(number).ask(lane, (samples, timeout_s), timeout_s + _GRACE_S * self._is_async)
        finally:
            self._idle.put((lane, number))
        replies = [(None, {}, reply)] * len(calls) if isinstance(reply, str) else reply
        return [self._judged(Outcome(*values), call) for values, call in zip(replies, calls, strict=True)]

    def _judged(self, outcome: Outcome, call: RewardCall) -> Outcome:
        if outcome.failure is None:
            return outcome
        cause = outcome.failure or f"it did not return within reward.timeout_s={self._settings.timeout_s:g}."
        return failed(f"{self._key} failed on {call.place}: {cause}", call, self._settings)

    def _running(self, number: int) -> _Process:
        with self._restarting:
            if self._processes[number].ended:
                with self._lock:
                    if self._is_closed:
                        raise RunError("The run is ending.")
                    self._processes[number] = _Process(*self._target)
                self._load(self._processes[number])
            return self._processes[number]

    def _load(self, process: _Process) -> tuple[str, bool]:
        timeout_s = max(self._settings.timeout_s, _MIN_IMPORT_TIMEOUT_S)
        if isinstance(reply := process.ask(0, self._kwargs, timeout_s), str):
            raise InputError(f"{self._key} cannot be loaded: {reply or f'importing it took over {timeout_s:g} s.'}")
        return reply


def failed(failure: str, call: RewardCall, settings: RewardSettings) -> Outcome:
    if settings.on_error == "stop":
        raise RunError(
            f"{failure}\nThe response was {call.solution_str[:300]!r}.\n"
            "To leave such samples out instead, set reward.on_error=skip."
        )
    return Outcome(None, {}, failure)
