"""Host memory that the workers of one node share."""

import ctypes
import mmap
import os
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np


class Address(NamedTuple):
    hostname: str
    path: str  # the owner's file descriptor, under /proc
    name: str  # random, since the same path may lead elsewhere in another container


class SharedMemory:
    """A memory file that a worker maps: either its own, or one that another worker on the node offers.

    Such a file takes no room in /dev/shm, only its user can open it, and it is freed when the last process that has it
    ends, even by a kill. Only the pages that have been written take memory.
    """

    def __init__(self) -> None:
        self._own_name = f"windlass-{secrets.token_hex(16)}"
        self._descriptor: int | None = None
        self._mapped: tuple[str, mmap.mmap] | None = None

    def offer(self, size: int) -> Address:
        """Create or grow this worker's own file to at least `size` bytes, and return its address."""
        if self._descriptor is None:
            # Python has no os.memfd_create if it was built for an old glibc, as conda's is.
            descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(self._own_name.encode(), 1)  # MFD_CLOEXEC
            if descriptor < 0:
                raise OSError(ctypes.get_errno(), f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
            self._descriptor = descriptor
            os.fchmod(descriptor, 0o600)
        if os.fstat(descriptor := self._descriptor).st_size < size:
            os.ftruncate(descriptor, size)
        return Address(socket.gethostname(), f"/proc/{os.getpid()}/fd/{descriptor}", self._own_name)

    def join(self, offers: Iterable[Address], size: int) -> str | None:
        """Map the first of these files that this process can open, and return its name, or None if there is none."""
        for hostname, path, name in offers:
            if self._mapped and self._mapped[0] == name and len(self._mapped[1]) >= size:
                return name  # a new mapping would cost a fault for every page
            if name == self._own_name and self._descriptor is not None:
                self._mapped = name, mmap.mmap(self._descriptor, size)
                return name
            with suppress(FileNotFoundError, PermissionError):  # its owner is in another container
                if hostname == socket.gethostname() and name in os.readlink(path):
                    with open(path, "r+b", buffering=0) as file:
                        self._mapped = name, mmap.mmap(file.fileno(), size)
                    return name
        self._mapped = None
        return None

    def view(self, offset: int, size: int) -> np.ndarray:
        assert self._mapped is not None
        return np.frombuffer(self._mapped[1], np.uint8, size, offset)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = self._mapped = None
