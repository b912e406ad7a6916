"""This process's place among the ranks of its pool."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from engine.devices import HOST_BACKEND, Device

T = TypeVar("T")


class World:
    def __init__(
        self, device: Device, device_index: int, store: dist.Store, rank: int, size: int, workers_on_node: int
    ) -> None:
        self.device, self.rank, self.size = device, rank, size
        self._workers_on_node = workers_on_node
        self.torch_device = device.bind(device_index, workers_on_node)
        dist.init_process_group(device.process_group, store=store, rank=rank, world_size=size)
        self.mesh = init_device_mesh(self.torch_device.type, (size,))
        self._host_group = dist.new_group(backend=HOST_BACKEND)

    def close(self) -> None:
        # torch gives a composite group without NCCL no default back end, and then warns of that as it destroys it.
        self.mesh.get_group()._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Every rank's small value, on every rank. It travels between hosts, so devices only ever have to sum."""
        values = [value] * self.size
        if self.size > 1:
            with torch.inference_mode(False):
                dist.all_gather_object(values, value, group=self._host_group)
        return values

    def free_bytes(self) -> int:
        return self.device.free_bytes(self._workers_on_node)

    def compute_dtype(self, setting: str) -> torch.dtype:
        bf16 = all(self.gather(self.device.has_bf16())) if setting == "auto" else setting == "bf16"
        return torch.bfloat16 if bf16 else torch.float32
