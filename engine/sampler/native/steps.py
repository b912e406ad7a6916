"""Decoding steps, each of which computes one new token of every running sequence.

On an accelerator they have a few fixed sizes. A captured graph, which spares the host from launching each of a step's
kernels, needs that. Without graphs it matters too, since libraries such as oneDNN compile anew for each shape.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from engine.attention.interface import Attender, fast_inputs
from engine.devices import Device
from engine.sampler.native.blocks import Block, BlockPool
from engine.sampler.native.cache import KvCache, Places, longs
from engine.sampler.native.tables import TableAttention
from engine.sampler.native.tiers import Tier, TierAttention, by_readers, seating

Step = Callable[[Tensor, Tensor], Tensor]  # maps tokens and positions to logits, which the next call may overwrite

_SMALLEST_UNIT = 8
_GRAPHS_KEPT = 4  # each has its own memory


class Sizes(NamedTuple):
    rows: int
    width: int  # of the block table, in blocks
    tiers: tuple[Tier, ...]  # none if the kernel follows the table itself


class _Graph(NamedTuple):
    """A step and the tensors that it reads."""

    inputs: Tensor  # tokens and positions
    tables: Tensor  # slots and seats
    call: Callable[[], Tensor]


class Steps:
    """Builds and caches the decoding steps. It has to be replaced whenever the KV cache's tensors are."""

    def __init__(self, model: Any, cache: KvCache, device: Device) -> None:
        self._model, self._cache, self._device = model, cache, device
        self._graphs: OrderedDict[Sizes, _Graph] = OrderedDict()  # the least recently used comes first

    def over(self, tables: Sequence[Sequence[Block]], pool: BlockPool) -> Step:
        """Return the step for sequences with these blocks. Rows that pad the batch decode a token that nobody reads."""
        cache, used = self._cache, len(tables)
        groups = {} if self._device.reads_block_tables else by_readers(tables)
        cache.move(pool.arrange(groups.values()))
        rows, width = (size + -size % self._unit(size) for size in (used, max(map(len, tables))))
        slots_BW = np.full((rows, width), cache.slots - 1)
        for row, table in enumerate(tables):
            slots_BW[row, : len(table)] = [block.slot for block in table]
        tiers, seats_BW = seating(slots_BW, groups, cache.slots, self._unit) if groups else ((), slots_BW)
        graph = self._graph(Sizes(rows, width, tiers), longs([slots_BW, seats_BW], cache.device))

        def step(tokens_B: Tensor, positions_B: Tensor) -> Tensor:
            graph.inputs[0, :used], graph.inputs[1, :used] = tokens_B, positions_B
            return graph.call()[:used]

        return step

    def _unit(self, size: int) -> int:
        """Return the multiple to which this size is rounded up."""
        if self._device.decodes_by_prompt:
            return 1
        # Graphs are captured anew after each rest, and shapes are compiled only once.
        sizes_per_doubling = 2 if self._device.capture else 4
        return max((1 << (size - 1).bit_length()) // 2 // sizes_per_doubling, _SMALLEST_UNIT)

    def _graph(self, sizes: Sizes, tables: Tensor) -> _Graph:
        if sizes not in self._graphs:
            if len(self._graphs) == _GRAPHS_KEPT:
                self._graphs.popitem(last=False)
            # Capturing runs the step, so until then all rows write to the slot that belongs to no block.
            inputs, spare = tables.new_zeros(2, sizes.rows), tables.clone()
            spare[0].fill_(self._cache.slots - 1)
            call = partial(_step, self._model, self._cache, sizes.tiers, inputs, spare)
            self._graphs[sizes] = _Graph(inputs, spare, self._device.capture(call) if self._device.capture else call)
        self._graphs.move_to_end(sizes)
        graph = self._graphs[sizes]
        graph.inputs.zero_()
        graph.tables.copy_(tables)
        return graph


def _step(model: Any, cache: KvCache, tiers: Sequence[Tier], inputs: Tensor, tables: Tensor) -> Tensor:
    (tokens_B, positions_B), (slots_BW, seats_BW), size = inputs, tables, cache.block_tokens
    new = Places(slots_BW.gather(1, positions_B[:, None] // size)[:, 0] * size + positions_B % size, size)
    attention: Attender
    if tiers:
        attention = TierAttention(cache, new, positions_B, tiers, slots_BW, seats_BW)
    else:
        attention = TableAttention(cache, new, positions_B, slots_BW)
    return model(**fast_inputs(tokens_B[:, None], positions_B[:, None], attention)).logits[:, 0]
