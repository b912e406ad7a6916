"""A worker's part in moving a bucket of weights between two pools.

The samplers of a node read each bucket from a slot in their shared memory. The actor's ranks on that node write their
own rows straight into it. The rows of ranks on other nodes come through Ray's object store, and the samplers copy them
into the slot.
"""

import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from engine.devices import HOST
from engine.devices.world import World
from engine.sampler.interface import Bucket
from engine.training.rows import Rows
from workers.process.shared_memory import SharedMemory

_ALIGNMENT_BYTES = 64


class BucketLayout(NamedTuple):
    """Where a bucket's weights are in a slot."""

    dtype: torch.dtype
    shapes: dict[str, tuple[int, ...]]
    spans: dict[str, slice]  # in bytes
    size: int

    @classmethod
    def of(cls, shapes: dict[str, tuple[int, ...]], dtype: torch.dtype) -> Self:
        spans, size = {}, 0
        for name, shape in shapes.items():
            spans[name] = slice(size, end := size + math.prod(shape) * dtype.itemsize)
            size = end + -end % _ALIGNMENT_BYTES
        return cls(dtype, shapes, spans, size)


class Routes(NamedTuple):
    """How the rows of each of the actor's ranks reach the samplers."""

    writers: set[int]  # the ranks that share memory with a sampler
    senders: set[int]  # the ranks whose rows some sampler needs from the object store
    fetched_by: list[list[int]]  # for each sampler, the senders whose rows it puts into its node's slot


class Piece(NamedTuple):
    """Rows of a weight as a NumPy array, which Ray maps from its object store, whereas it would pickle a tensor."""

    offset: int  # in bytes, within the weight
    data: np.ndarray


class Delivery(NamedTuple):
    """The transfer of one bucket between the pools."""

    layout: BucketLayout
    slot_offset: int
    routes: Routes

    def write(self, rows_of_weights: Iterable[Rows], memory: SharedMemory, world: World) -> dict[str, Piece]:
        """Put an actor rank's rows into the slot, and return those that have to travel to other nodes."""
        dtype, pieces = self.layout.dtype, {}
        is_writer, is_sender = world.rank in self.routes.writers, world.rank in self.routes.senders
        for name, first, rows in rows_of_weights:  # an idle rank still takes part in merging an adapter
            if not rows.numel() or not (is_writer or is_sender):
                continue
            offset = first * math.prod(rows.shape[1:]) * dtype.itemsize
            if is_writer:
                start = self.slot_offset + self.layout.spans[name].start + offset
                data = memory.view(start, rows.numel() * dtype.itemsize)
                # Cast on the accelerator first, or the copy would leave the cast to the host.
                _tensor(data, dtype, rows.shape).copy_(rows if rows.device == HOST else rows.to(dtype))
            else:  # a non-blocking copy goes to pinned memory that torch reuses
                data = rows.to(dtype).reshape(-1).view(torch.uint8).to(HOST, non_blocking=True).numpy()
            if is_sender:
                pieces[name] = Piece(offset, data)
        world.device.synchronize()
        return pieces

    def read(
        self, sent: Sequence[Mapping[str, Piece]], memory: SharedMemory, world: World, load: Callable[[Bucket], None]
    ) -> bool:
        """Complete the slot with what each actor rank sent, load it, and return whether the slot can be reused.

        It cannot while the sampler holds a view of it. vLLM keeps a padded layer's tensors until the transfer ends.
        """
        slot = memory.view(self.slot_offset, self.layout.size)
        is_in_use = weakref.ref(slot)  # every view keeps the array alive
        bucket = self._assemble(slot, sent, world)
        load(bucket)
        del slot, bucket
        return is_in_use() is None

    def _assemble(self, slot: np.ndarray, sent: Sequence[Mapping[str, Piece]], world: World) -> Bucket:
        arrays = {name: slot[span] for name, span in self.layout.spans.items()}
        for rank, pieces in enumerate(sent):
            for name, (offset, data) in pieces.items():
                if len(data) == len(arrays[name]):  # a whole weight is read from the object store as it is
                    arrays[name] = data
                elif rank in self.routes.fetched_by[world.rank]:
                    arrays[name][offset : offset + len(data)] = data
        if self.routes.senders:
            world.gather(None)  # wait for the other samplers' share of the copies
        return [(name, _tensor(arrays[name], self.layout.dtype, shape)) for name, shape in self.layout.shapes.items()]


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        return torch.from_numpy(data).view(dtype).view(shape)
