"""This process's place among the ranks of its pool."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from engine.attention.kernels import KERNELS
from engine.devices import CPU, HOST_BACKEND, Device
from engine.devices.host_limits import host_memory_bytes
from framework.planning.flops import Flops
from framework.planning.memory import GIB, Hardware, driver_bytes
from framework.settings.schema import Settings

T = TypeVar("T")

_LEAST_COLLECTIVE_TIMEOUT_S = 1800.0


@dataclass(frozen=True)
class Seat:
    """A worker's place in its pool. The ranks of a node are consecutive."""

    device: Device
    rank: int = 0
    nodes: int = 1
    ranks_per_node: int = 1
    workers_on_node: int = 1  # counting all the run's pools
    hybrid: bool = False  # shard within each node, and keep a copy per node

    @property
    def size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def local_rank(self) -> int:
        return self.rank % self.ranks_per_node

    @property
    def shards(self) -> int:
        return self.ranks_per_node if self.hybrid else self.size


def describe_hardware(seat: Seat, settings: Settings, itemsize: int, *, is_here: bool = True) -> Hardware:
    """Describe a device for the plan. A CPU's memory is its share of the total, so a resumed run chooses alike."""
    device, gib = seat.device, settings.cluster.device_memory_gib
    is_host = not device.ray_resources
    host_bytes = max(host_memory_bytes() - driver_bytes(settings), 0) // seat.workers_on_node if is_here else None
    limits = [] if gib is None else [int(gib * GIB)]
    if host_bytes is not None:
        limits.append(host_bytes if is_host else device.free_bytes(seat.workers_on_node))
    kernel = KERNELS.get(device.attention, KERNELS["segments"])
    return Hardware(
        memory_bytes=min(limits),
        host_bytes=host_bytes,
        is_host=is_host,
        ranks=seat.size,
        shards=seat.shards,
        itemsize=itemsize,
        micro_batch_tokens=device.micro_batch_tokens,
        head_chunk_logits=device.head_chunk_logits,
        copies_prompt_keys=kernel.copies_context,
        decodes_in_fp32=device.decodes_by_prompt,
        packs_weights=device.pack_linear is not None,
        attention_padding=kernel.most_padding,
        cache_block_tokens=device.cache_block_tokens,
    )


class World:
    def __init__(self, seat: Seat, torch_device: torch.device, store: dist.Store, stall_timeout_s: float = 0) -> None:
        self.device, self.rank, self.size, self.torch_device = seat.device, seat.rank, seat.size, torch_device
        self.seat, self.shards = seat, seat.shards
        self.flops, self.waited_s = Flops(), 0.0  # totals so far on this rank
        # The driver should notice a stall first: it shows the ranks' stacks, and XCCL enforces no limit at all.
        self._timeout = timedelta(seconds=max(2 * stall_timeout_s, _LEAST_COLLECTIVE_TIMEOUT_S))
        dist.init_process_group(
            seat.device.process_group, timeout=self._timeout, store=store, rank=seat.rank, world_size=seat.size
        )
        self.mesh = self._new_mesh()
        self._host_group = self.new_host_group()
        # Device libraries connect on first use. If they can't, that should show now, under the start's time limit.
        for group in self.mesh.get_all_groups():
            dist.all_reduce(torch.zeros(1, device=torch_device), group=group)
        self.device.synchronize()

    def _new_mesh(self) -> DeviceMesh:
        if self.shards == self.size:
            return init_device_mesh(self.torch_device.type, (self.size,), mesh_dim_names=("shard",))
        # The groups that a mesh makes for itself would not have our time limit.
        ranks = torch.arange(self.size).view(-1, self.shards)
        groups = [dist.new_subgroups_by_enumeration(rows.tolist(), self._timeout)[0] for rows in (ranks.T, ranks)]
        return DeviceMesh.from_group(groups, self.torch_device.type, ranks, mesh_dim_names=("replicate", "shard"))

    def new_host_group(self) -> Any:
        return dist.new_group(backend=HOST_BACKEND, timeout=self._timeout)

    def close(self, close_other_users: Callable[[], None]) -> None:
        # torch gives a composite group without NCCL no default back end, and then warns of that as it destroys it.
        assert dist.group.WORLD is not None
        dist.group.WORLD._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        close_other_users()  # vLLM also destroys the process group
        if dist.is_initialized():
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Gather a small Python value from every rank. It goes over the host group, not the devices' collectives."""
        values = [value] * self.size
        if self.size > 1:
            began = time.perf_counter()
            with torch.inference_mode(False):
                dist.all_gather_object(values, value, group=self._host_group)
            self.waited_s += time.perf_counter() - began
        return values

    def free_bytes(self) -> int:
        return self.device.free_bytes(self.seat.workers_on_node)

    def free_host_bytes(self) -> int:
        return CPU.free_bytes(self.seat.workers_on_node)

    def compute_dtype(self, setting: str) -> torch.dtype:
        bf16 = all(self.gather(self.device.has_bf16())) if setting == "auto" else setting == "bf16"
        return torch.bfloat16 if bf16 else torch.float32
