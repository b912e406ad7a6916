"""Whether the workers see the driver's folder."""

import socket
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from framework.errors import InputError, brief
from workers.pool import Pool, broadcast
from workers.worker import Worker

_PATIENCE_S = 10.0  # a network file system may take a moment to show another node's new file


def require_shared(pools: Iterable[Pool], folder: Path) -> None:
    """A folder of the same name on a node's own disk is not enough, so the workers look for a new one inside it."""
    try:
        marker = tempfile.TemporaryDirectory(prefix=".windlass-", dir=folder)
    except OSError as error:
        raise InputError(f"run.dir: cannot write in {folder}. {brief(error)}") from None
    with marker as name:
        blind = {node for pool in pools for node in broadcast(pool, _node_if_blind, Path(name)) if node}
    if blind:
        raise InputError(
            f"run.dir: {folder} is not shared with {', '.join(sorted(blind))}. "
            "Set run.dir to a folder that all nodes can write, at the same path."
        )


def _node_if_blind(worker: Worker, marker: Path) -> str | None:
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        try:
            tempfile.TemporaryFile(dir=marker).close()
        except OSError:
            time.sleep(0.5)
        else:
            return None
    return socket.gethostname()
