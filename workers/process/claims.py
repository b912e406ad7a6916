"""Device locks. Ray only counts devices, so each worker locks a specific one for as long as it lives."""

import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from engine.devices import Device
from framework.errors import InputError, brief

_PATIENCE_S = 10.0  # Ray frees a finished job's resources a moment before its processes are gone


class Claim:
    """A lock on one device. The operating system releases it when its process ends, however that happens."""

    def __init__(self, device: Device, preferred: int) -> None:
        ids = device.visible_ids()
        folder = Path(os.environ.get("WINDLASS_LOCK_DIR", "/tmp"))
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            for index in sorted(range(len(ids)), key=lambda index: (index - preferred) % len(ids)):
                name = f"windlass-device-{device.name}-{ids[index]}-{device.uuid(index)}".replace("/", "-")
                if (descriptor := _lock(folder / name)) is not None:
                    self.index, self._descriptor = index, descriptor
                    return
            time.sleep(0.2)
        raise InputError(
            f"Asked for a free {device.name} device on node {socket.gethostname()}. It has {len(ids)}, and other "
            "Windlass workers hold them all. Wait for those, or to share devices on purpose, set WINDLASS_LOCK_DIR "
            "to a folder of this run's own."
        )

    def release(self) -> None:
        os.close(self._descriptor)


def _lock(path: Path) -> int | None:
    """Lock this path and return its descriptor, or None if another process holds it.

    The path is a directory, which every user of the node can open, whoever made it.
    """
    try:
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            path.chmod(0o755)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Cannot lock a device. Set WINDLASS_LOCK_DIR to a local folder. {brief(error)}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
