"""Keeping idle roles' tensors on the host."""

from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from engine.devices import HOST


class Offload:
    """Named sets of tensors. While it is on, only those that are asked for stay on the device."""

    def __init__(self) -> None:
        self.is_on = False
        self._sets: dict[str, _Parking] = {}

    def add(self, name: str, tensors: Callable[[], Iterable[Tensor]], *, is_constant: bool = False) -> None:
        self._sets[name] = _Parking(tensors, is_constant)

    def keep_only(self, names: Collection[str]) -> None:
        for name, parking in self._sets.items():
            if self.is_on and name not in names:
                parking.leave()
        for name in names:
            self._sets[name].come_back()


class _Parking:
    """Only the tensors' storages are emptied, so FSDP2 and the optimizer keep their references."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], is_constant: bool) -> None:
        self._tensors, self._is_constant = tensors, is_constant
        self._copies: list[Tensor] = []  # kept for the next time, since fresh host memory is slow to write
        self._emptied: list[torch.UntypedStorage] = []

    def leave(self) -> None:
        if self._emptied:
            return
        shards = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in self._tensors())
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
