"""Running a reward function in processes of its own, so that one that hangs or crashes can be ended and named."""

import logging
import os
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from framework.data.messages import Messages
from framework.errors import Failure, InputError, RunError, suggest
from framework.given import given_object, is_given, pickled
from framework.guardian import Guardian
from framework.masking import scrubbed
from framework.rewards import builtin
from framework.rewards.execution import CodeOptions
from framework.rewards.judge import JudgeOptions
from framework.rewards.link import CallFailure, RewardProcess
from framework.rewards.options import Options
from framework.sampling import Completion
from framework.settings.schema import RewardSettings, RewardTerm
from framework.user_code import IMPORTING, locate

log = logging.getLogger("windlass")

_MIN_IMPORT_TIMEOUT_S = 300.0  # importing the user's file may load a model
_GRACE_S = 2.0  # time for an async function to be cancelled, which spares the other calls in its process
_SLOW_CALL_S, _SLOW_TOTAL_S = 0.1, 3.0  # a sync function is slow above this mean and this total time
# The built-ins that need a sandbox or a server. Each is the function of this name in the module of its options.
_WITH_OPTIONS: dict[str, type[Options]] = {"code": CodeOptions, "judge": JudgeOptions}


class RunProgress(NamedTuple):
    step: int = 0  # the step under which the samples' metrics are recorded
    steps_done: int = 0
    total_steps: int = 0


class RewardCall(NamedTuple):
    place: str
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]
    columns: Mapping[str, Any] = {}  # for a TRL-style function, as are the next two
    response_ids: ArrayLike = ()
    prompt: Any = None
    with_special_tokens: str | None = None  # the response, with its special tokens
    prompt_end: str = ""  # the end of the rendered prompt, before the prefill
    prefill: str = ""
    progress: RunProgress = RunProgress()
    messages: Messages | None = None  # an agent's turns and their results, after the prompt
    last_turn: Completion | None = None  # of an agent, which is what the built-ins that find an answer read
    environment: bytes | None = None  # a pickled copy of the episode's environment


class Outcome(NamedTuple):
    score: float | None  # None without a failure means that the function does not apply
    fields: dict[str, float | str]
    failure: Failure | None


def _target(key: str, function: str) -> tuple[Path | str | bytes, str, list[str], list[str]]:
    """Return a file, a module or a pickle, a name in it, and the folders that go before and after the import path."""
    if is_given(function):  # its modules are found on the caller's import path
        return pickled(key, given_object(function)), "", list(sys.path), []
    if function in builtin.BUILT_IN:
        return builtin.__name__, builtin.BUILT_IN[function].__name__, [str(Path(__file__).parents[2])], []
    if function in _WITH_OPTIONS:
        return _WITH_OPTIONS[function].__module__, function, [str(Path(__file__).parents[2])], []
    if ":" not in function:
        names = [*builtin.BUILT_IN, *_WITH_OPTIONS]
        raise InputError(
            f"{key} is not file.py:name, package.module:name or a built-in ({', '.join(names)})."
            f"{suggest(function, names)}"
        )
    source, name = locate(key, function)
    if isinstance(source, str):
        return source, name, [os.getcwd()], list(sys.path)
    return source, name, [str(source.parent), os.getcwd()], []


class RewardFunction:
    """One reward function in its processes. It is loaded at once, so that a broken one fails before any model loads."""

    def __init__(self, key: str, term: RewardTerm, settings: RewardSettings) -> None:
        self._key, self._kwargs, self._settings = f"{key}={term.function}", term.kwargs, settings
        self._target = _target(self._key, term.function)
        self._is_users = term.function not in (*builtin.BUILT_IN, *_WITH_OPTIONS)
        self._reads_tags = term.function in builtin.READING_TAGS
        self._options, concurrency = None, settings.concurrency
        if term.function in _WITH_OPTIONS:
            self._options = _WITH_OPTIONS[term.function].read(self._key, term.kwargs)
            self._kwargs, concurrency = {"options": self._options.model_dump()}, self._options.most_calls(concurrency)
        self._guardian = Guardian()  # a call that hangs, and whatever it has started, must not outlive the driver
        self._lanes = -(-concurrency // settings.processes)
        self._idle: SimpleQueue[tuple[int, int]] = SimpleQueue()  # lanes, each with its process's number
        self._threads = ThreadPoolExecutor(settings.processes)
        self._lock, self._restarting, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._processes: list[RewardProcess] = []
        self._calls, self._calls_s, self._warnings = 0, 0.0, set[str]()
        try:
            for _ in range(settings.processes):
                self._processes.append(RewardProcess(self._lanes, self._guardian))
            self.form, self._is_async, self._columns = [self._load(process) for process in self._processes].pop()
        except BaseException:
            self.close()
            raise
        if self._is_async:
            self._threads = ThreadPoolExecutor(concurrency)
        for number in range(concurrency if self._is_async else settings.processes):
            self._idle.put(divmod(number, settings.processes))

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._threads.shutdown(wait=False, cancel_futures=True)
            for process in self._processes:
                process.end()
        self._guardian.close()
        self._threads.shutdown()

    def require_columns(self, columns: Collection[str]) -> None:
        """Refuse a function of TRL's kind that needs a column which no row has."""
        for name in self._columns:
            if name not in columns:
                raise InputError(
                    f"{self._key} takes {name}, but no row has that column. The columns are {sorted(columns)[:30]}."
                    f"{suggest(name, columns)} Add it with data.transform, or give the argument in the reward's kwargs."
                )

    def submit(self, calls: Sequence[RewardCall]) -> list[Future[list[Outcome]]]:
        """Start the calls. Unless `reward.on_error` is `skip`, the future of one that fails raises a RunError."""
        parts = [[call] for call in calls] if self.form == "single" else [calls]
        return [self._threads.submit(self._call, part) for part in parts if part]  # all episodes may have failed

    def _call(self, calls: Sequence[RewardCall]) -> list[Outcome]:
        samples, attempts = [self._sample(call) for call in calls], 0
        while True:
            results, attempts = self._attempt(samples), attempts + 1
            failure = results[0][2]  # a function that raises fails all the samples of its call
            if not (failure and failure.kind == "raised" and attempts <= self._settings.retries):
                break
            error = scrubbed(failure.text).splitlines()[-1][:300]
            self._warn_once("retry", f"{self._key} raised, and is called again (reward.retries). The first: {error}")
            if self._closed.wait(self._settings.retry_pause_s * 2 ** (attempts - 1)):
                raise RunError("The run is ending.")
        return [
            self._failed(failure, call, attempts) if failure else Outcome(score, fields, None)
            for (score, fields, failure), call in zip(results, calls, strict=True)
        ]

    def _sample(self, call: RewardCall) -> dict[str, Any]:
        """Return what this function's process needs of a call."""
        sees_special = self._reads_tags or (self._is_users and self._settings.keep_special_tokens)
        text = call.with_special_tokens if sees_special and call.with_special_tokens is not None else call.solution_str
        if call.last_turn and not self._is_users and self._options is None:  # a tool's result is not an answer
            text = call.last_turn.text_with_special_tokens if sees_special else call.last_turn.text
        sample = {"solution_str": text} | call.progress._asdict()
        if self.form == "trl":
            ids = np.asarray(call.response_ids).tolist()
            sample |= {"messages": call.messages, "environment": call.environment}
            return sample | {"columns": call.columns, "prompt": call.prompt, "response_ids": ids}
        info = {"step": call.progress.step, "total_steps": call.progress.total_steps} | call.extra_info
        if self._reads_tags:
            info |= {"prompt_end": call.prompt_end, "prefill": call.prefill}
        if self._options is not None:  # the row may have columns of these names
            info |= {"prompt": call.prompt, "messages": call.messages}
        return sample | {"data_source": call.data_source, "ground_truth": call.ground_truth, "extra_info": info}

    def _attempt(self, samples: list[dict[str, Any]]) -> list[tuple[float | None, dict[str, Any], CallFailure | None]]:
        timeout_s = self._settings.timeout_s * len(samples)
        if self._options is not None:
            timeout_s += self._options.own_time_s(samples[0]["ground_truth"], samples[0]["extra_info"])
        lane, number = self._idle.get()
        try:
            process, began = self._running(number), time.monotonic()
            reply = process.ask(lane, (samples, timeout_s), timeout_s + _GRACE_S * self._is_async)
        finally:
            self._idle.put((lane, number))
        if isinstance(reply, CallFailure):
            return [(None, {}, reply)] * len(samples)
        self._note_duration(time.monotonic() - began)
        return [(score, fields, CallFailure(*failure) if failure else None) for score, fields, failure in reply]

    def _note_duration(self, seconds: float) -> None:
        settings = self._settings
        if not self._is_users or self._is_async or self.form == "batch" or settings.concurrency <= settings.processes:
            return
        self._calls, self._calls_s = self._calls + 1, self._calls_s + seconds
        if self._calls > settings.processes and self._calls_s > max(_SLOW_TOTAL_S, _SLOW_CALL_S * self._calls):
            self._warn_once(
                "slow",
                f"{self._key} takes {self._calls_s / self._calls:.1f} s a call, and runs {settings.processes} at a "
                f"time. If it waits for a server, write it with `async def`, which runs up to reward.concurrency="
                f"{settings.concurrency} calls at once. If it computes, raise reward.processes.",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        with self._lock:
            if kind not in self._warnings:
                self._warnings.add(kind)
                log.warning("%s", message)

    def _failed(self, failure: CallFailure, call: RewardCall, attempts: int) -> Outcome:
        cause = scrubbed(failure.text)
        if failure.returned:  # scrub before cutting, since a truncated secret would not be recognised
            cause = f"it returned {scrubbed(failure.returned)[:200]}, {cause}"
        if failure.kind == "timeout":
            cause = f"it did not return within reward.timeout_s={self._settings.timeout_s:g}."
        times = f" {attempts} times" if attempts > 1 else ""
        return failed(f"{self._key} failed{times} on {call.place}: {cause}", call, self._settings)

    def _running(self, number: int) -> RewardProcess:
        with self._restarting:
            if self._processes[number].ended:
                with self._lock:
                    if self._closed.is_set():
                        raise RunError("The run is ending.")
                    self._processes[number] = RewardProcess(self._lanes, self._guardian)
                self._load(self._processes[number])
            return self._processes[number]

    def _load(self, process: RewardProcess) -> tuple[str, bool, list[str]]:
        timeout_s = max(self._settings.timeout_s, _MIN_IMPORT_TIMEOUT_S)
        reply = process.ask(0, (self._target, self._kwargs, {IMPORTING: self._key}), timeout_s)
        if isinstance(reply, CallFailure):
            reply = f"importing it took over {timeout_s:g} s." if reply.kind == "timeout" else reply.text
        if isinstance(reply, str):
            raise InputError(f"{self._key} cannot be loaded: {reply}")
        return reply


def failed(failure: str, call: RewardCall, settings: RewardSettings) -> Outcome:
    if settings.on_error == "stop":
        raise RunError(
            f"{failure}\nThe response was {scrubbed(call.solution_str)[:300]!r}.\n"
            "To leave such samples out instead, set reward.on_error=skip. "
            "To call a function again when it raises, set reward.retries."
        )
    return Outcome(None, {}, Failure(failure))
