"""Keeping idle roles' tensors on the host."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from engine.devices import HOST

# torch rounds pinned allocations up to a power of two, so a buffer per tensor could take twice the memory.
_SLAB_BYTES = 2**26

Keeping = Literal["always", "once", "never"]  # when tensors that leave the device are copied to the host


class Offload:
    """Named sets of tensors. While offload is on, only the requested sets stay on the device."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.is_on, self._synchronize = False, synchronize
        self._sets: dict[str, _Parking] = {}

    def add(self, name: str, tensors: Callable[[], Iterable[Tensor]], keeping: Keeping = "always") -> None:
        """Register a set of tensors. With `keeping="never"`, they come back to the device with arbitrary contents."""
        self._sets[name] = _Parking(tensors, keeping)

    def keep_only(self, names: Collection[str]) -> None:
        for name, parking in self._sets.items():
            if self.is_on and name not in names:
                parking.leave(self._synchronize)
        for name in names:
            self._sets[name].come_back()


class _Parking:
    """Moves a set of tensors off the device by emptying their storages, so FSDP2's and Adam's references stay valid."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], keeping: Keeping) -> None:
        self._tensors, self._keeping = tensors, keeping
        self._slabs: list[Tensor] = []  # kept for the next time, since pinning memory is slow
        self._sizes: list[int] = []
        self._emptied: list[torch.UntypedStorage] = []

    def leave(self, synchronize: Callable[[], None]) -> None:
        if self._emptied:
            return
        shards = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in self._tensors())
        storages = list({id(storage := shard.untyped_storage()): storage for shard in shards}.values())
        sizes = [storage.nbytes() for storage in storages]
        is_new, self._sizes = sizes != self._sizes, sizes
        if self._keeping != "never" and is_new:
            is_pinned, total = any(storage.device != HOST for storage in storages), sum(sizes)
            self._slabs.clear()
            for first in range(0, total, _SLAB_BYTES):
                self._slabs.append(
                    torch.empty(min(total - first, _SLAB_BYTES), dtype=torch.uint8, pin_memory=is_pinned)
                )
        if self._slabs and (is_new or self._keeping == "always"):
            for on_device, on_host in self._pieces(storages):
                on_host.copy_(on_device, non_blocking=True)
            synchronize()
        for storage in storages:
            storage.resize_(0)
        self._emptied = storages

    def come_back(self) -> None:
        """Restore the tensors on the device. The copies are not awaited, since they are queued before any later use."""
        for storage, size in zip(self._emptied, self._sizes, strict=False):
            storage.resize_(size)
        for on_device, on_host in self._pieces(self._emptied) if self._slabs else ():
            on_device.copy_(on_host, non_blocking=True)
        self._emptied = []

    def _pieces(self, storages: list[torch.UntypedStorage]) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair the storages' bytes, laid end to end, with their places in the slabs."""
        used = 0
        for storage in storages:
            rest = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            while len(rest):
                place = self._slabs[used // _SLAB_BYTES][used % _SLAB_BYTES :][: len(rest)]
                yield rest[: len(place)], place
                rest, used = rest[len(place) :], used + len(place)
