"""Ray's head (its GCS): a key-value store that never blocks for long, and a watch on whether it still answers."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import ray
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from framework.errors import WorkerLost

log = logging.getLogger("windlass")

_NAMESPACE = b"windlass"
_CALL_TIMEOUT_S = 5.0
_WARN_AFTER_S = 20.0  # on a joined cluster, Ray itself ends the driver after 60 s without a head
_LEAVE_WITHIN_S = 60.0

_loss: str | None = None


def put(key: str, value: str) -> None:
    """Store a value, unless the head is too busy to answer."""
    with suppress(ray.exceptions.RayError):
        internal_kv_get_gcs_client().internal_kv_put(key.encode(), value.encode(), True, _NAMESPACE, _CALL_TIMEOUT_S)


def get(keys: Sequence[str]) -> dict[str, str] | None:
    """Return the values that exist, or None if the head does not answer."""
    client, encoded = internal_kv_get_gcs_client(), [key.encode() for key in keys]
    try:
        found = client.internal_kv_multi_get(encoded, _NAMESPACE, _CALL_TIMEOUT_S)
    except ray.exceptions.RayError:
        return None
    return {key.decode(): value.decode() for key, value in found.items()}


def require_head() -> None:
    if _loss is not None:
        raise WorkerLost(_loss)


class HeadWatch:
    """The watch pings the head every second. Calls to workers bypass the head, and would not show that it is gone."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._is_over = timeout_s, threading.Event()
        self._exit = threading.Timer(_LEAVE_WITHIN_S, self._end_the_driver)
        self._exit.daemon = True

    @contextmanager
    def asking(self) -> Iterator[None]:
        (thread := threading.Thread(target=self._ask, daemon=True)).start()
        try:
            yield
        finally:
            self._is_over.set()
            thread.join()

    def close(self) -> None:
        """Forget a lost head, once the driver has left Ray."""
        global _loss
        self._exit.cancel()
        _loss = None

    def _ask(self) -> None:
        global _loss
        silent_s, has_warned = 0.0, False
        while not self._is_over.wait(1):
            began = time.monotonic()
            if get(["ping"]) is not None:
                silent_s, has_warned = 0.0, False
                continue
            # the cap excludes time spent suspended by Ctrl-Z
            silent_s += 1 + min(time.monotonic() - began, 2 * _CALL_TIMEOUT_S)
            if silent_s > self._timeout_s:
                _loss = f"Ray's head (GCS) has not answered for cluster.heartbeat_timeout_s={self._timeout_s:g}."
                self._exit.start()
                return
            if silent_s > _WARN_AFTER_S and not has_warned:
                log.warning("Ray's head (GCS) has not answered for %.0f s. The run cannot go on without it.", silent_s)
                has_warned = True

    def _end_the_driver(self) -> None:
        """Exit at once, since most of Ray's calls wait for the head without a limit, and no signal interrupts them."""
        log.error("%s The driver could not leave Ray, and exits. The same command resumes the run.", _loss)
        os._exit(1)
