"""A pool's process from its start: it takes a device, meets the other ranks, and then holds a worker."""

import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from engine.devices import is_device_lost
from engine.devices.world import Seat, World
from framework.errors import WorkerLost, brief
from framework.settings.schema import ClusterSettings
from workers.process.claims import Claim
from workers.process.worker import Worker

T = TypeVar("T")


class Seated(NamedTuple):
    hostname: str
    device_index: int
    device_model: str
    notes: list[str]
    warnings: list[str]


class WorkerProcess:
    def __init__(self, seat: Seat, cluster: ClusterSettings) -> None:
        self._seat, self._cluster = seat, cluster
        self._store: dist.Store | None = None
        self._claim: Claim | None = None
        self.worker: Worker | None = None

    def take_device(self, environment: Mapping[str, str], assigned_id: str | None) -> Seated:
        """Bind the device that Ray assigned, or else a free one.

        `environment` has defaults for variables that the node does not set.
        """
        seat, device = self._seat, self._seat.device
        for name, value in environment.items():
            os.environ.setdefault(name, value)
        # Outside MPI, oneCCL reads its local rank from these. Inherited values would belong to another process.
        if seat.size > 1:
            os.environ.update(LOCAL_RANK=str(seat.local_rank), LOCAL_WORLD_SIZE=str(seat.ranks_per_node))
        notes = [note] if (note := device.load_extensions()) else []
        if seat.size > 1 and not (device.compiles_on_several or self._cluster.force_compile):
            torch.compiler.set_stance("force_eager")
            notes.append(
                f"torch.compile is off: it is unreliable on several {device.name} devices (cluster.force_compile)."
            )
        index = seat.local_rank
        if assigned_id is not None:
            ids = device.visible_ids()
            index = ids.index(assigned_id) if assigned_id in ids else int(assigned_id)
        elif device.ray_resources:
            self._claim = Claim(device, preferred=seat.local_rank)
            index = self._claim.index
        self._torch_device = device.bind(index, seat.workers_on_node)
        warnings = device.check(self._torch_device, seat.size)
        if seat.size > 1 and device.leaks_when_emptied and self._cluster.optimize_device_cache:
            warnings.append(
                f"On several {device.name} devices, cluster.optimize_device_cache=true loses memory at every step. "
                "Leave it off."
            )
        return Seated(socket.gethostname(), index, device.describe(index), notes, warnings)

    def open_store(self, address: str) -> tuple[str, int]:
        """Start the server at which the ranks meet. Given a port instead of a socket, it listens on all interfaces."""
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return address, port

    def reach_store(self, place: tuple[str, int] | Path) -> None:
        """Connect to the rendezvous store.

        This is a separate stage, so that a rank which can't reach it can be told from those that would wait for it.
        """
        if isinstance(place, Path):
            self._store = dist.FileStore(str(place), self._seat.size)
        elif self._store is None:
            self._store = dist.TCPStore(*place)

    def join(self) -> None:
        world = World(self._seat, self._torch_device, self._store or dist.HashStore(), self._cluster.stall_timeout_s)
        self.worker = Worker(world, frees_cache=bool(self._cluster.optimize_device_cache))

    def run(self, role: str | None, method: Callable[..., T], *arguments: Any) -> T:
        """Call a method of a role's part of the worker, or of the worker itself."""
        assert self.worker is not None
        try:
            return method(self.worker.part(role), *arguments)
        except RuntimeError as error:
            if not is_device_lost(error):
                raise
            raise WorkerLost(
                f"Rank {self._seat.rank} on {socket.gethostname()} lost its device or its link to the others, which "
                f"can also mean that it ran out of memory. {brief(error)}"
            ) from None

    def close(self) -> None:
        if self.worker is not None:
            self.worker.close()
        if self._claim is not None:
            self._claim.release()
