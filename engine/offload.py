"""Keeping idle roles' tensors on the host."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from engine.devices import HOST


class Parking:
    """For one role. Only its tensors' storages are emptied, so FSDP2 and the optimizer keep their references."""

    def __init__(self, *, is_constant: bool) -> None:
        self._is_constant = is_constant
        self._copies: list[Tensor] = []  # kept for the next time, since fresh host memory is slow to write
        self._emptied: list[torch.UntypedStorage] = []

    def leave(self, tensors: Iterable[Tensor]) -> None:
        if self._emptied:
            return
        shards = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in tensors)
        storages = list({id(storage := shard.untyped_storage()): storage for shard in shards}.values())
        is_new = [len(copy) for copy in self._copies] != [storage.nbytes() for storage in storages]
        if is_new:
            self._copies.clear()
            self._copies += [torch.empty(storage.nbytes(), dtype=torch.uint8, device=HOST) for storage in storages]
        for storage, copy in zip(storages, self._copies, strict=True):
            if is_new or not self._is_constant:
                copy.untyped_storage().copy_(storage)
            storage.resize_(0)
        self._emptied = storages

    def come_back(self) -> None:
        for storage, copy in zip(self._emptied, self._copies, strict=False):
            storage.resize_(len(copy))
            storage.copy_(copy.untyped_storage())
        self._emptied = []
