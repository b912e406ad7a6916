"""Waiting for Ray workers' answers, and telling a lost worker from a slow one or a failed call."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import ray
import torch.distributed as dist
from ray.experimental import internal_kv

from framework.errors import InputError, OutOfMemory, RunError, WorkerLost, brief

_NAMESPACE = "windlass"
_SECONDS_BETWEEN_LOOKS = 1.0
# gloo reports a peer that is gone, or that never came, as a plain RuntimeError.
_GLOO_FAILURES = ("closed by peer", "reset by peer", "Broken pipe", "Timed out waiting")


class Late(RunError):
    pass


class Target(NamedTuple):
    host: Any
    name: str  # for messages


def start_heartbeat(timeout_s: float) -> None:
    """In a worker: a count in Ray's head that rises whatever the worker is doing.

    A second thread for Ray's calls would do too, but Ray then moves all calls off the main thread, where glibc maps
    every large tensor afresh.
    """
    key = ray.get_runtime_context().get_actor_id()

    def beat() -> None:
        for number in count():
            with suppress(ray.exceptions.RayError):  # the head may be busy, and the next beat will do
                internal_kv._internal_kv_put(str(key), str(number), namespace=_NAMESPACE)
            time.sleep(min(timeout_s / 8, 5))

    threading.Thread(target=beat, daemon=True).start()


def interrupt(host: Any) -> None:
    """The request goes through Ray's head, since a busy worker takes no call and NFS shows a new file late."""
    internal_kv._internal_kv_put(f"{host._actor_id.hex()}/interrupted", "1", namespace=_NAMESPACE)


def is_interrupted() -> bool:
    key = f"{ray.get_runtime_context().get_actor_id()}/interrupted"
    return internal_kv._internal_kv_exists(key, namespace=_NAMESPACE)


class Caller:
    """Once it has lost a worker it waits for nothing more, since the others may be stuck in a collective."""

    def __init__(self, heartbeat_timeout_s: float | None) -> None:
        self._heartbeat_timeout_s = heartbeat_timeout_s
        self._loss: str | None = None

    def give_up(self, reason: str) -> None:
        self._loss = reason

    def results(self, calls: Mapping[Any, Target], timeout_s: float | None) -> list[Any]:
        results = dict(self.arrivals(calls, timeout_s))
        return [results[place] for place in range(len(calls))]

    def arrivals(self, calls: Mapping[Any, Target], timeout_s: float | None) -> Iterator[tuple[int, Any]]:
        """Each result with its call's place. A call of a method that yields has several."""
        try:
            yield from self._arrivals(calls, timeout_s)
        except (WorkerLost, OutOfMemory) as error:
            if isinstance(error, WorkerLost) or len(calls) > 1:
                self.give_up(str(error))
            raise

    def _arrivals(self, calls: Mapping[Any, Target], timeout_s: float | None) -> Iterator[tuple[int, Any]]:
        places = {call: place for place, call in enumerate(calls)}
        heartbeats: dict[Any, tuple[Any, float]] = {}  # by call: its worker's count, and since when it stands
        pending: list[Any] = list(calls)
        ready: list[Any]
        began = time.monotonic()
        while pending:  # in order of arrival: after one rank fails, the others may wait for it for ever
            if self._loss is not None:
                raise WorkerLost(self._loss)
            ready, pending = ray.wait(pending, timeout=_SECONDS_BETWEEN_LOOKS)
            if ready and not isinstance(call := ready[0], ray.ObjectRefGenerator):
                yield places[call], _result(call, calls[call], calls, pending)
            elif ready:
                if (item := next(call, None)) is not None:
                    yield places[call], _result(item, calls[call], calls, [])
                    pending.append(call)
            elif timeout_s is not None and time.monotonic() - began > timeout_s:
                late = "; ".join(calls[call].name for call in pending[:8]) + (" ..." if len(pending) > 8 else "")
                answered = len(calls) - len(pending)
                raise Late(f"{answered} of {len(calls)} answered within {timeout_s:g} s. Missing: {late}.")
            elif self._heartbeat_timeout_s is not None:
                for call in pending:
                    heartbeats[call] = self._heartbeat(calls[call], heartbeats.get(call))

    def _heartbeat(self, target: Target, last: tuple[Any, float] | None) -> tuple[Any, float]:
        number = internal_kv._internal_kv_get(target.host._actor_id.hex(), namespace=_NAMESPACE)
        if last is None or number != last[0]:
            return number, time.monotonic()
        if time.monotonic() - last[1] > (limit := self._heartbeat_timeout_s or 0):
            raise WorkerLost(
                f"The worker of {target.name} hangs: no heartbeat for cluster.heartbeat_timeout_s={limit:g}."
            )
        return last


def _result(call: Any, target: Target, calls: Mapping[Any, Target], pending: list[Any]) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        if isinstance(cause, InputError | RunError):
            raise cause from None
        if isinstance(cause, ray.exceptions.RayError):  # the call waited for another worker's result
            raise _lost(cause, f"from which {target.name} expected weights") from None
        if not isinstance(cause, dist.DistError) and not any(words in str(cause) for words in _GLOO_FAILURES):
            raise
        # A peer notices a death before Ray does, and Ray knows more of it.
        for other in ray.wait(pending, num_returns=len(pending), timeout=5)[0] if pending else ():
            try:
                ray.get(other)
            except ray.exceptions.RayError as theirs:
                if not isinstance(theirs, ray.exceptions.RayTaskError):
                    raise _lost(theirs, f"of {calls[other].name}") from None
        raise WorkerLost(f"The worker of {target.name} lost touch with the others. {brief(cause)}") from None
    except ray.exceptions.RayError as error:
        raise _lost(error, f"of {target.name}") from None


def _lost(error: BaseException, which: str) -> WorkerLost:
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error):
        return WorkerLost(f"The worker {which} was killed by Ray's memory monitor: its node ran low on host memory.")
    return WorkerLost(f"The worker {which} was lost. {brief(error)}")
