"""Whether a folder can serve as the run directory: its file system can do what a run does, and the workers see it."""

import socket
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from framework.errors import InputError, brief, is_out_of_space
from workers.pool import Pool, broadcast
from workers.process.worker import Worker

_PATIENCE_S = 10.0  # a network file system may take a moment to show another node's new file


def require_shared(pools: Iterable[Pool], folder: Path) -> None:
    """Check that all workers see the folder. They look for a new one inside it, since a node may have a namesake."""
    try:
        marker = tempfile.TemporaryDirectory(prefix=".windlass-", dir=folder)
    except OSError as error:
        raise InputError(f"run.dir: cannot write in {folder}. {brief(error)}") from None
    with marker as name:
        _require_appends_and_renames(folder, Path(name))
        blind = {node for pool in pools for node in broadcast(pool, _node_if_blind, Path(name)) if node}
    if blind:
        raise InputError(
            f"run.dir: {folder} is not shared with {', '.join(sorted(blind))}. "
            "Set run.dir to a folder that all nodes can write, at the same path."
        )


def _require_appends_and_renames(folder: Path, scratch: Path) -> None:
    """Try what metrics and checkpoints need. A mounted bucket may refuse it, and would lose every save."""
    partial, action = scratch / "partial", "write a file"
    try:
        partial.mkdir()
        (partial / "file").write_text("1")
        action = "append to a file"
        with (partial / "file").open("a") as file:
            file.write("2")
        action = "rename a folder"
        partial.rename(scratch / "whole")
    except OSError as error:
        advice = "Set run.dir to a folder on a POSIX file system, such as NFS or Lustre, rather than a mounted bucket."
        raise InputError(
            f"run.dir: cannot {action} in {folder}. {brief(error)}. "
            + ("Free some space." if is_out_of_space(error) else advice)
        ) from None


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
